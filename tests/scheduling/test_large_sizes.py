"""However much is stored, a script does a bounded part of the work, and the whole gets done.

The policy's work for each decision does not grow with the number of lanes or of workers either.
"""

import asyncio
import sys

import pytest
from rq.job import Job

from farhand_protocol.connection.address import Address
from farhand_protocol.keys import KEY
from farhand_protocol.model.requests import Kill
from farhand_protocol.store.lanes import read_place
from farhand_protocol.store.worker import WorkerStore
from tests.scheduling.fleet_model import Model
from tests.support.filling import fill
from tests.support.puppet import Puppet, finish, stage
from tests.support.scripts import call

LARGE_FLEET = 40


@pytest.fixture
def redis(cluster):
    return cluster.redis


@pytest.fixture
def worker(redis):
    def worker(name, slots=1, sessions=0, **options):
        return Puppet(redis, name, slots, more={"disk": name, "sessions": sessions}, **options)

    return worker


def cost(redis, work):
    """How many commands it takes."""
    redis.config_resetstat()
    work()
    return sum(each["calls"] for each in redis.info("commandstats").values())


def place(redis, job_id):
    return finish(read_place(stage(redis).pipeline, job_id))


def count(redis, state):
    return redis.zcard(KEY["state"] + state)


def calls_per_job(model, arrive=lambda: None):
    """The policy's calls of functions, while the fleet's jobs end one by one and others start."""
    model.settle()
    calls, handle, before = [0], model.scheduler.handle, len(model.started)

    def note(_frame, event, _argument):
        calls[0] += event in ("call", "c_call")

    def counted(*arguments):
        sys.setprofile(note)
        try:
            return handle(*arguments)
        finally:
            sys.setprofile(None)

    model.scheduler.handle = counted
    for _ in range(20):
        busy = next(each for each in model.workers.values() if each.jobs)
        model.finish(busy, busy.jobs[0])
        arrive()
        model.settle()
    return calls[0] / (len(model.started) - before)


class TestPolicy:
    @pytest.mark.parametrize(
        "lane",
        [
            pytest.param(lambda n: {"user": f"u{n}"}, id="users"),
            pytest.param(lambda n: {"batch": f"b{n}", "cpus": 1}, id="batches"),
            pytest.param(lambda n: {"priority": n}, id="priorities"),
            pytest.param(lambda n: {"cpus": 30_000 + n}, id="sizes"),
            pytest.param(lambda n: {"batch": f"b{n}", "limits": ["one"]}, id="under a limit"),
            pytest.param(lambda n: {"batch": f"b{n}", "limits": ["none"]}, id="stopped by a limit"),
            pytest.param(lambda n: {"batch": f"b{n}", "gpus": 1}, id="waiting for a GPU"),
            pytest.param(lambda n: {"on": [f"rack={n}"]}, id="without a worker"),
            pytest.param(lambda n: {"batch": f"b{n}", "tried": ["w"]}, id="retries"),
        ],
    )
    def test_work_does_not_grow_with_the_lanes(self, lane):
        def work(lanes):
            model = Model()
            model.join("w", slots=4, cpus=40_000, gpus=1)
            model.set_limit("one", 1), model.set_limit("none", 0)
            for number in range(lanes):
                model.submit(**lane(number))
            model.submit(100, priority=-1)
            return calls_per_job(model)

        assert work(10_000) < 1.5 * work(100)

    @pytest.mark.parametrize(
        "jobs",
        [
            pytest.param(lambda n: {}, id="plain"),
            pytest.param(lambda n: {"cpus": 2}, id="slots to spare"),
            pytest.param(lambda n: {"limits": ["few"]}, id="under a limit"),
            pytest.param(lambda n: {"cpus": 2, "limits": ["ample"]}, id="under an ample limit"),
            pytest.param(lambda n: {"user": f"u{n}"}, id="a user each"),
            pytest.param(lambda n: {"on": [f"worker=w{n}"]}, id="routed to each"),
        ],
    )
    def test_work_does_not_grow_with_the_workers(self, jobs):
        def work(workers):
            model = Model()
            model.set_limit("few", 5), model.set_limit("ample", 10**6)
            for number in range(workers):
                model.join(f"w{number}", slots=2, cpus=2)
                model.submit(25, **jobs(number))
            return calls_per_job(model)

        assert work(1000) < 1.5 * work(20)

    def test_nor_does_that_for_a_job_that_comes_to_an_idle_fleet(self):
        def work(workers):
            model = Model()
            for number in range(workers):
                model.join(f"w{number}", slots=2, cpus=2)
            model.submit(cpus=1)
            return calls_per_job(model, arrive=lambda: model.submit(cpus=1))

        assert work(1000) < 1.5 * work(20)


class TestManyLanes:
    def test_claim_does_not_read_them_and_the_last_queue_is_reached(self, redis, worker):
        worker("owner", queues=["default", "second"])
        for queue in ("default", "second"):
            fill(redis, ({"workspace": f"{queue}{n}", "queue": queue} for n in range(1100)))
        stage(redis).schedule()
        wanted = fill(redis, [{"queue": "second", "cpus": 1}])
        other = worker("other", queues=["default", "second"], cpus=1)
        assert cost(redis, other.claim) < 200
        assert list(other.running) == wanted

    def test_scheduler_reads_them_a_page_at_a_time(self, redis, worker):
        fill(redis, ({"route": f"rack={n}"} for n in range(2500)))
        redis.set(KEY["scheduler"], "token")
        *_, has_more, facts = call(redis, "changes", "token", "next", 1)
        assert (has_more, len(facts) < 500) == (1, True)
        stage(redis).resign()
        stage(redis).schedule()
        assert len(stage(redis).leader.scheduler.state.lanes) == 2500

    def test_room_is_held_for_the_first_big_job_however_far_back_the_small_one_is(
        self, redis, worker
    ):
        only = worker("only", slots=2, cpus=4)
        fill(redis, [{"cpus": 3}])
        only.claim()
        big = fill(redis, ({"cpus": 2 + n / 1000, "priority": 1} for n in range(1500)))
        fill(redis, [{"cpus": 1}])
        assert only.claim() == []
        assert place(redis, big[0])[2] == "only"
        only.finish(next(iter(only.running)))
        assert only.claim()[0] == big[0]

    def test_small_jobs_are_found_in_order_without_passing_each_batch(self, redis, worker):
        only = worker("only", slots=9, cpus=4)
        fill(redis, [{"cpus": 3}])
        only.claim()
        fill(redis, ({"cpus": 2, "batch": f"big{n}"} for n in range(500)))
        stage(redis).schedule()
        small = fill(redis, ({"cpus": n / 10, "batch": f"small{n}"} for n in (3, 1, 2)))
        assert cost(redis, only.claim) < 250
        assert list(only.running)[1:] == small

    @pytest.mark.parametrize("priority", [1, -1], ids=["ahead of them", "behind them"])
    def test_worker_gets_its_turn_at_a_limit(self, redis, worker, priority):
        worker("owner")
        fill(redis, ({"workspace": f"s{n}"} for n in range(1100)))
        stage(redis).schedule()
        limited = {"limits": {"db": 1}, "priority": priority}
        fill(redis, [limited | {"queue": "second"}] * 2)
        wanted = fill(redis, [limited])
        rival, waiter = worker("rival", queues=["second"]), worker("waiter")
        [first] = rival.claim()
        assert waiter.claim() == []
        rival.finish(first)
        assert rival.claim() == []
        assert waiter.claim() == wanted

    def test_place_behind_them_is_an_estimate(self, redis):
        last = fill(redis, ({"gpus": n} for n in range(1, 1101)))[-1]
        assert place(redis, last) == (1100, False, None, set())

    def test_renewal_does_not_read_them(self, redis, worker):
        fill(redis, ({"route": f"rack={n}"} for n in range(1000)))
        assert cost(redis, worker("w").renew) < 50

    def test_sweeps_come_to_each_a_page_at_a_time(self, redis):
        fill(redis, ({"route": f"rack={n}"} for n in range(2500)))
        used = redis.smembers("rq:queues")
        redis.sadd("rq:queues", *(f"rq:queue:farhand.unused{n}" for n in range(2500)))
        for _ in range(500):
            if (before := redis.scard("rq:queues")) == len(used):
                break
            stage(redis).sweep()
            assert before - redis.scard("rq:queues") <= 200
        assert redis.smembers("rq:queues") == used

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
        before = cost(redis, lambda: submit("a"))
        grow(range(LARGE_FLEET, 5 * LARGE_FLEET))
        assert cost(redis, lambda: submit("b")) < 1.5 * before

    def test_only_worker_that_fits_gets_the_workspace(self, redis, workers, worker):
        with_gpu = worker("gpu", slots=3, gpus=3)
        wanted = fill(redis, ({"workspace": f"s{n}", "gpus": 1} for n in range(3)))
        assert with_gpu.claim() == wanted

    def test_jobs_in_a_busy_workers_workspaces_keep_their_order(self, redis, workers):
        owner, other = workers[:2]
        records = [{"workspace": f"s{n}", "route": "worker=w0"} for n in range(20)]
        plain = fill(redis, records)
        urgent = fill(redis, [records[-1] | {"priority": 1}])
        order = []
        while started := owner.claim():
            order += started
            assert other.claim() == []
            owner.finish(*started)
        assert order == urgent + plain

    def test_others_get_past_the_workspaces_of_one_that_keeps_claiming(self, redis, workers):
        owner, other = workers[:2]
        fill(redis, ({"workspace": f"s{n}", "route": "worker=w0"} for n in range(1100)))
        stage(redis).schedule()
        wanted = fill(redis, [{"cpus": 1}])
        for _ in range(10):
            owner.finish(*owner.claim())
            other.claim()
        assert list(other.running) == wanted

    def test_job_offered_to_a_worker_that_has_gone_goes_to_another(self, redis, workers, worker):
        owner = worker("owner", labels={"os": "x"})
        wanted = fill(redis, [{"workspace": "s", "route": "os=x"}])
        owner.claim_once(), stage(redis).schedule()
        heir = worker("heir", labels={"os": "x"})
        assert heir.claim() == []
        owner.leave()
        stage(redis).sweep()
        assert heir.claim() == wanted


class TestManyJobs:
    def test_all_dependants_are_queued(self, redis, puppet):
        fill(redis, [{"after": fill(redis, [{}]), "queue": "later"}] * 1200)
        only = puppet()
        [parent] = only.claim()
        assert cost(redis, lambda: only.finish(parent)) < 200
        only.claim()
        assert count(redis, "queued") == 1200

    def test_dependants_of_a_deleted_parent_are_skipped(self, redis, puppet):
        [parent] = fill(redis, [{"queue": "later"}])
        fill(redis, [{"after": [parent]}] * 1200)
        redis.delete(f"rq:job:{parent}")
        call(redis, "status", parent)
        puppet().claim()
        assert count(redis, "skipped") == 1200
        assert not redis.exists(KEY["awaited"])

    def test_offers_that_one_claim_leaves_are_not_made_again(self, redis, puppet):
        fill(redis, [{"priority": 1}] * 200)
        only = puppet(slots=100)
        for _ in range(2):
            only.claim_once()
            stage(redis).schedule()
        assert 0 < redis.llen(KEY["ready"] + only.id) == 100 - len(only.running)

    def test_dead_workers_jobs_are_lost_a_page_at_a_time(self, redis, puppet):
        fill(redis, [{}] * 250)
        dead = puppet(slots=250)
        dead.claim()
        redis.hset(KEY["worker"] + dead.id, "spared", 1)
        redis.zadd(KEY["leases"], {dead.id: 0})
        call(redis, "status")
        assert 0 < count(redis, "lost") <= 100
        stage(redis).schedule()
        assert (count(redis, "lost"), redis.zcard(KEY["leases"])) == (250, 0)

    def test_busy_workers_renewal_notices_kills_and_deletions(self, redis, puppet):
        fill(redis, [{}] * 150)
        busy = puppet(slots=150)
        killed, canceled, deleted, *_ = busy.claim()
        call(redis, "kill", killed, "killed", "", "")
        Job.fetch(canceled, connection=redis, serializer="json").cancel()
        redis.delete(f"rq:job:{deleted}")
        assert busy.renew() == [Kill(), Kill(), "drop", *["keep"] * 147]

    @pytest.mark.parametrize("has_one_left", [True, False])
    def test_tag_whose_jobs_alternate_with_others_is_searched_by_pages(self, redis, has_one_left):
        redis.zadd(KEY["tag"] + "a=b", {f"j{n}": n for n in range(2, 6000, 2)})
        redis.zadd(KEY["state"] + "queued", {f"j{n}": n for n in range(1, 6000, 2)})
        if has_one_left:
            redis.zadd(KEY["state"] + "queued", {"j100": 100})
        search = "transact", "unfinished", 1, KEY["tag"] + "a=b"
        assert cost(redis, lambda: call(redis, *search)) < 200
        assert call(redis, *search) == [b"j100" if has_one_left else None]

    def test_place_far_back_in_a_lane_is_found(self, redis):
        older = fill(redis, [{}])
        redis.lpush("rq:queue:farhand.default", *older * 21_000)
        ids = fill(redis, [{}] * 10)
        assert place(redis, ids[6]) == (21_008, True, None, set())


def test_jobs_with_many_parents_are_killed(redis, fleet):
    tags = {"a": "b"}
    fill(redis, [{"after": fill(redis, [{}] * 500), "tags": tags}] * 20)
    fleet.kill(tags=tags)
    assert count(redis, "killed") == 20


def test_large_records_are_read_in_parts(redis, fleet):
    tags = {"a": "b"}
    ids = fill(redis, [{"after": fill(redis, [{}] * 1000), "tags": tags}] * 60)
    assert 1 < len(call(redis, "status", *ids)) < 60
    assert [job.id for job in fleet.jobs(tags=tags)] == ids[::-1]


def test_queues_adds_up_lanes_that_it_reads_in_parts(redis, fleet):
    fill(redis, ({"workspace": f"s{n}"} for n in range(1100)))
    redis.sadd("rq:queues", "rq:queue:not-ours")
    assert [(each.name, each.queued) for each in fleet.queues()] == [("default", 1100)]


def test_queues_looks_through_a_large_fleet_in_parts(redis, fleet, worker):
    for n in range(100):
        worker(f"w{n}")
    routes = [f"worker=w{n}" for n in range(300)]
    fill(redis, ({"route": route} for route in routes))
    found = {each.on["worker"]: (each.queued, each.served) for each in fleet.queues() if each.on}
    assert found == {f"w{n}": (1, n < 100) for n in range(300)}


def test_every_page_of_a_disks_workspaces_is_read(cluster, redis, fleet, worker):
    owner, names = worker("owner"), {f"s{n}" for n in range(700)}
    fill(redis, ({"workspace": name} for name in names))
    stage(redis).schedule()
    redis.sadd(KEY["unsaved"] + "owner", *names)
    with redis.pipeline() as pipeline:
        for name in names:
            pipeline.hset(KEY["workspace"] + name, "used_at", 1)
        pipeline.execute()

    async def read():
        store = WorkerStore(Address(cluster.url), owner.id, lease=30)
        found = await store.checkpoints.on_disk("owner"), await store.retention.stale("owner", 0)
        assert set(await store.checkpoints.unsaved("owner")) == names
        await store.close()
        return found

    for found in (*asyncio.run(read()), fleet.workspaces()):
        assert {each.name for each in found} == names
