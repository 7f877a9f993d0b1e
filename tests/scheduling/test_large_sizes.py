"""However much is stored, a script does a bounded part of the work, and the whole gets done."""

import asyncio

import pytest
from rq.job import Job

from farhand_protocol.connection.address import Address
from farhand_protocol.keys import KEY
from farhand_protocol.store.worker import WorkerStore
from tests.support.filling import fill
from tests.support.puppet import Puppet
from tests.support.scripts import call

LARGE_FLEET = 40


class NeverSilent(Puppet):
    """It does not count as silent however long the test takes."""

    def stay_recent(self):
        self._redis.hset(KEY["worker"] + self.id, "renewed_at", 10**13)

    def claim_once(self):
        result = super().claim_once()
        self.stay_recent()
        return result


@pytest.fixture
def redis(cluster):
    return cluster.redis


@pytest.fixture
def worker(redis):
    def worker(name, slots=1, sessions=0, **options):
        made = NeverSilent(redis, name, slots, more={"disk": name, "sessions": sessions}, **options)
        made.stay_recent()
        return made

    return worker


def cost(redis, work):
    """How many commands and how many scripts it takes."""
    redis.config_resetstat()
    work()
    stats = redis.info("commandstats")
    scripts = sum(
        each["calls"] - each["failed_calls"] for name, each in stats.items() if "eval" in name
    )
    return sum(each["calls"] for each in stats.values()), scripts


def upkeep(redis):
    redis.hdel(KEY["upkeep"], "swept_at")
    while call(redis, "upkeep", 10**9, 1 << 30):
        pass


def count(redis, state):
    return redis.zcard(KEY["state"] + state)


class TestManyLanes:
    def test_claims_pass_them_in_parts_and_reach_the_last_queue(self, redis, worker):
        worker("owner", queues=["default", "second"])
        for queue in ("default", "second"):
            fill(redis, ({"workspace": f"{queue}{n}", "queue": queue} for n in range(1100)))
        wanted = fill(redis, [{"queue": "second", "cpus": 1}])
        other = worker("other", queues=["default", "second"], cpus=1)
        commands, scripts = cost(redis, other.claim)
        assert list(other.running) == wanted
        assert scripts >= 3
        assert commands < 4 * 2200  # Passing a lane takes three, so few were passed twice.

    def test_room_is_held_for_the_first_big_job_however_far_back_the_small_one_is(
        self, redis, worker
    ):
        only = worker("only", slots=2, cpus=4)
        fill(redis, [{"cpus": 3}])
        only.claim()
        big = fill(redis, ({"cpus": 2 + n / 1000, "priority": 1} for n in range(1500)))
        fill(redis, [{"cpus": 1}])
        assert only.claim() == []
        assert call(redis, "place", big[0])[2] == b"only"
        only.finish(next(iter(only.running)))
        assert only.claim()[0] == big[0]

    def test_small_jobs_are_found_in_order_without_passing_each_batch(self, redis, worker):
        only = worker("only", slots=9, cpus=4)
        fill(redis, [{"cpus": 3}])
        only.claim()
        fill(redis, ({"cpus": 2, "batch": f"big{n}"} for n in range(500)))
        small = fill(redis, ({"cpus": n / 10, "batch": f"small{n}"} for n in (3, 1, 2)))
        assert cost(redis, only.claim)[0] < 250
        assert list(only.running)[1:] == small

    @pytest.mark.parametrize("priority", [1, -1], ids=["ahead of them", "behind them"])
    def test_worker_keeps_its_turn_for_a_limit_while_it_passes_them(self, redis, worker, priority):
        worker("owner")
        fill(redis, ({"workspace": f"s{n}"} for n in range(1100)))
        limited = {"limits": {"db": 1}}
        fill(redis, [limited | {"queue": "second"}] * 2)
        wanted = fill(redis, [limited | {"priority": priority}])
        rival, waiter = worker("rival", queues=["second"]), worker("waiter")
        [first] = rival.claim()
        assert waiter.claim() == []
        rival.finish(first)
        assert rival.claim() == []
        while waiter.claim_once() == ([], True):
            assert rival.claim() == []
        assert list(waiter.running) == wanted

    def test_place_behind_them_is_an_estimate(self, redis):
        last = fill(redis, ({"gpus": n} for n in range(1, 1101)))[-1]
        assert call(redis, "place", last) == [1100, 0, b""]

    def test_renewal_does_not_read_them_each_time(self, redis, worker):
        fill(redis, ({"route": f"rack={n}"} for n in range(1000)))
        assert cost(redis, worker("w").renew)[0] < 50
        assert redis.info("commandstats")["cmdstat_smembers"]["calls"] == 1  # Its own jobs.

    @pytest.mark.parametrize("may_scan", [True, False])
    def test_upkeep_comes_to_each_a_page_at_a_time(self, redis, may_scan):
        redis.execute_command("ACL", "SETUSER", "default", "+sscan" if may_scan else "-sscan")
        fill(redis, ({"route": f"rack={n}"} for n in range(2500)))
        used = redis.smembers("rq:queues")
        redis.sadd("rq:queues", *(f"rq:queue:farhand.unused{n}" for n in range(2500)))
        for _ in range(500):
            if (before := redis.scard("rq:queues")) == len(used):
                break
            upkeep(redis)
            assert before - redis.scard("rq:queues") <= 200
        assert redis.smembers("rq:queues") == used
        scans = redis.info("commandstats").get("cmdstat_sscan", {"calls": 0})["calls"]
        assert (scans > 0) == may_scan

    def test_worker_is_still_poked_for_a_new_one(self, redis, worker):
        fill(redis, ({"route": f"rack={n}"} for n in range(100)))
        idle = worker("w", labels={"os": "x"})
        idle.claim()
        fill(redis, [{"route": "os=x"}])
        assert idle.pokes() == 1


class TestLargeFleet:
    @pytest.fixture
    def workers(self, worker):
        return [worker(f"w{n}", cpus=1) for n in range(LARGE_FLEET)]

    def test_new_lane_workspace_or_session_costs_no_more_in_a_larger_one(
        self, redis, fleet, worker
    ):
        def submit(name):
            fill(redis, [{"route": f"{name}=x"}, {"workspace": name}])
            fill(redis, [{"session": name}], setup='{"dialect": "shell"}')

        def grow(names):
            for name in names:
                worker(f"w{name}", sessions=1, labels={"a": "x", "b": "x"}).claim()

        fleet.shell("a").submit("true"), fleet.shell("b").submit("true")
        grow(range(LARGE_FLEET))
        before = cost(redis, lambda: submit("a"))[0]
        grow(range(LARGE_FLEET, 5 * LARGE_FLEET))
        assert cost(redis, lambda: submit("b"))[0] < 1.5 * before

    def test_only_worker_that_fits_gets_the_workspace(self, redis, workers, worker):
        with_gpu = worker("gpu", slots=3, gpus=3)
        wanted = fill(redis, ({"workspace": f"s{n}", "gpus": 1} for n in range(3)))
        assert with_gpu.claim() == wanted

    def test_others_pass_a_busy_workers_workspaces_once_and_their_order_stays(self, redis, workers):
        owner, other = workers[:2]
        other.claim()
        before = cost(redis, other.claim)[0]
        records = [{"workspace": f"s{n}", "route": "worker=w0"} for n in range(20)]
        plain = fill(redis, records)
        urgent = fill(redis, [records[-1] | {"priority": 1}])
        other.claim()
        assert cost(redis, other.claim)[0] < before + 10
        order = []
        while started := owner.claim():
            order += started
            assert other.claim() == []
            owner.finish(*started)
        assert order == urgent + plain
        assert not redis.exists(KEY["aside"])

    def test_others_get_past_the_workspaces_of_one_that_keeps_claiming(self, redis, workers):
        owner, other = workers[:2]
        fill(redis, ({"workspace": f"s{n}", "route": "worker=w0"} for n in range(1100)))
        wanted = fill(redis, [{"cpus": 1}])
        for _ in range(10):
            owner.finish(*owner.claim())
            other.claim_once()
        assert list(other.running) == wanted

    def test_job_set_aside_for_a_worker_that_has_gone_goes_to_another(self, redis, workers, worker):
        owner = worker("owner", labels={"os": "x"})
        wanted = fill(redis, [{"workspace": "s", "route": "os=x"}])
        heir = worker("heir", labels={"os": "x"})
        assert heir.claim() == []
        call(redis, "leave", owner.id)
        redis.zadd(KEY["aside"], dict.fromkeys(redis.zrange(KEY["aside"], 0, -1), 1))
        upkeep(redis)
        assert heir.claim() == wanted


class TestManyJobs:
    @pytest.mark.parametrize("may_scan", [True, False])
    def test_all_dependants_are_queued(self, redis, puppet, may_scan):
        fill(redis, [{"after": fill(redis, [{}]), "queue": "later"}] * 1200)
        redis.execute_command("ACL", "SETUSER", "default", "+sscan" if may_scan else "-sscan")
        only = puppet()
        assert cost(redis, lambda: only.finish(*only.claim()))[0] < 200
        only.claim()
        assert count(redis, "queued") == 1200

    def test_dependants_of_a_deleted_parent_are_skipped(self, redis, puppet):
        [parent] = fill(redis, [{"queue": "later"}])
        fill(redis, [{"after": [parent]}] * 1200)
        redis.delete(f"rq:job:{parent}")
        call(redis, "status", parent)
        puppet().claim()
        assert count(redis, "skipped") == 1200
        assert redis.keys(KEY["waking"] + "*") == []

    def test_dead_workers_jobs_are_lost_a_page_at_a_time(self, redis, puppet):
        fill(redis, [{}] * 250)
        dead = puppet(slots=250)
        dead.claim()
        redis.hset(KEY["worker"] + dead.id, "spared", 1)
        redis.zadd(KEY["leases"], {dead.id: 0})
        call(redis, "status")
        assert count(redis, "lost") == 100
        upkeep(redis)
        assert (count(redis, "lost"), redis.zcard(KEY["leases"])) == (250, 0)

    def test_busy_workers_renewal_notices_kills_and_deletions(self, redis, puppet):
        fill(redis, [{}] * 150)
        busy = puppet(slots=150)
        killed, canceled, deleted, *_ = busy.claim()
        call(redis, "kill_tagged", "", killed)
        Job.fetch(canceled, connection=redis, serializer="json").cancel()
        redis.delete(f"rq:job:{deleted}")
        kill = b'{"type":"kill"}'
        assert busy.renew() == [kill, kill, b"drop", *[b"keep"] * 147]

    @pytest.mark.parametrize("has_one_left", [True, False])
    def test_tag_whose_jobs_alternate_with_others_is_searched_by_pages(self, redis, has_one_left):
        redis.zadd(KEY["tag"] + "a=b", {f"j{n}": n for n in range(2, 6000, 2)})
        redis.zadd(KEY["state"] + "queued", {f"j{n}": n for n in range(1, 6000, 2)})
        if has_one_left:
            redis.zadd(KEY["state"] + "queued", {"j100": 100})
        assert cost(redis, lambda: call(redis, "pending", "a=b"))[0] < 200
        assert call(redis, "pending", "a=b") == (b"j100" if has_one_left else None)

    def test_place_far_back_in_a_lane_is_found(self, redis):
        older = fill(redis, [{}])
        redis.lpush("rq:queue:farhand.default", *older * 21_000)
        ids = fill(redis, [{}] * 10)
        assert call(redis, "place", ids[6]) == [21_008, 1, b""]


def test_jobs_with_many_parents_are_updated_and_killed_in_parts(redis, fleet):
    tags = {"a": "b"}
    ids = fill(redis, [{"after": fill(redis, [{}] * 500), "tags": tags}] * 20)
    assert call(redis, "kill_tagged", "", *ids) == [12, []]
    assert cost(redis, lambda: fleet.kill(tags=tags))[1] > 1
    assert count(redis, "killed") == 20


def test_large_records_are_read_in_parts(redis, fleet):
    tags = {"a": "b"}
    ids = fill(redis, [{"after": fill(redis, [{}] * 1000), "tags": tags}] * 60)
    assert 1 < len(call(redis, "status_page", *ids)) < len(call(redis, "status", *ids)) == 60
    assert [job.id for job in fleet.jobs(tags=tags)] == ids[::-1]


def test_queues_adds_up_lanes_that_it_reads_in_parts(redis, fleet):
    fill(redis, ({"workspace": f"s{n}"} for n in range(1100)))  # RQ does not list the last.
    redis.sadd("rq:queues", "rq:queue:not-ours")
    assert call(redis, "lanes", "") is None
    assert [(each.name, each.queued) for each in fleet.queues()] == [("default", 1100)]


def test_queues_looks_through_a_large_fleet_in_parts(redis, fleet, worker):
    for n in range(100):
        worker(f"w{n}")
    routes = [f"worker=w{n}" for n in range(300)]
    fill(redis, ({"route": route} for route in routes))
    rows, left = call(redis, "lanes", "")
    assert rows
    assert left
    found = {each.on["worker"]: (each.queued, each.served) for each in fleet.queues() if each.on}
    assert found == {f"w{n}": (1, n < 100) for n in range(300)}


def test_every_page_of_a_disks_workspaces_is_read(cluster, redis, fleet, worker):
    owner, names = worker("owner"), {f"s{n}" for n in range(700)}
    fill(redis, ({"workspace": name} for name in names))
    redis.sadd(KEY["unsaved"] + "owner", *names)
    with redis.pipeline() as pipeline:
        for name in names:
            pipeline.hset(KEY["workspace"] + name, "used_at", 1)
        pipeline.execute()

    async def read():
        store = WorkerStore(Address(cluster.url), owner.id, lease=30)
        found = (await store.checkpoints.due("owner"))[0], await store.retention.stale("owner", 0)
        await store.close()
        return found

    for found in (*asyncio.run(read()), fleet.workspaces()):
        assert {each.name for each in found} == names
