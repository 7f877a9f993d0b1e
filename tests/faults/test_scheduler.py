"""One worker is the scheduler. The fleet outlives its loss, and Redis ignores a former one."""

import signal

import pytest

from farhand_protocol.connection.address import Address
from farhand_protocol.keys import KEY
from farhand_protocol.store.leader import Deposed, Leader
from tests.support.cluster import gate
from tests.support.election import is_refusal, scheduler_name, wait_for_scheduler
from tests.support.puppet import Puppet, finish
from tests.support.waiting import TIMEOUT, until, wait_for_state


def start_scheduler(cluster, *options, url=None):
    """It serves a queue of its own, so that the test's jobs go to other workers."""
    worker = cluster.worker("-q", "own", *options, url=url)
    assert wait_for_scheduler(cluster.redis) == "w1"
    return worker


def keep_vacant(redis):
    """No worker schedules until the key is deleted."""
    redis.set(KEY["scheduler"], "nobody at-all")


def stored_state(redis, job):
    """Unlike a status, this look does none of the scheduler's work."""
    return redis.hget(KEY["job"] + job.id, "state").decode()


def wait_for_success(redis, jobs):
    for job in jobs:
        until(lambda job=job: stored_state(redis, job) == "succeeded", f"{job} to succeed")


def submit_waiting_jobs(fleet, path):
    """Jobs that only a scheduler starts. They wait for the first, which waits for `path`."""
    first = fleet.submit(gate(path), cpus=2, limits={"db": 1})
    wait_for_state(first, "running")
    return [
        first,
        fleet.submit("true", cpus=1),
        fleet.submit("true", limits={"db": 1}),
        fleet.submit("true", cpus=2, priority=1),
        fleet.submit("true", after=first),
        fleet.submit("true", after=first, delay=0.5),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off", "drained"])
def test_another_worker_takes_over(cluster, tmp_path, fault):
    fleet, redis, proxy = cluster.fleet, cluster.redis, cluster.proxy()
    first = start_scheduler(cluster, url=proxy.url)
    heir = cluster.worker("--cpus", "2")
    jobs = submit_waiting_jobs(fleet, tmp_path / "go")
    if fault == "cut off":
        proxy.cut()
    elif fault == "drained":
        first.signal(signal.SIGTERM)
        assert first.process.wait(TIMEOUT) == 0
    else:
        first.signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    jobs += [fleet.submit("true", delay=0.5), fleet.shell("new").submit("true")]
    (tmp_path / "go").touch()
    assert fleet.workspace("new").run("echo hi").stdout == b"hi\n"
    wait_for_success(redis, jobs)
    assert scheduler_name(redis) == "w2"
    assert "contained" not in heir.log

    if fault in ("frozen", "cut off"):
        first.signal(signal.SIGCONT)
        proxy.heal()
        wait_for_success(redis, [fleet.submit("true", queue="own", priority=1)])
        assert "contained" not in first.log


@pytest.mark.slow
def test_new_scheduler_keeps_the_order_of_priorities(cluster, tmp_path):
    fleet, redis, order = cluster.fleet, cluster.redis, tmp_path / "order"
    first = start_scheduler(cluster)
    cluster.worker("--slots", "1")
    wait_for_state(fleet.submit(gate(tmp_path / "go")), "running")
    jobs = [fleet.submit(f"echo {each} >> {order}", priority=each) for each in (0, -1, 2, 1)]
    first.kill()
    (tmp_path / "go").touch()
    wait_for_success(redis, jobs)
    assert order.read_text().split() == ["2", "1", "0", "-1"]


def test_much_goes_on_without_a_scheduler(cluster, tmp_path):
    fleet, redis = cluster.fleet, cluster.redis
    cluster.worker()
    space, shell = fleet.workspace("old"), fleet.shell("live")
    space.run("echo kept > note")
    shell.run("word=kept")
    running = fleet.submit(f"{gate(tmp_path / 'go')}; echo done")
    wait_for_state(running, "running")
    until(lambda: not redis.exists(KEY["contested"]))
    keep_vacant(redis)

    (tmp_path / "go").touch()
    assert running.wait(TIMEOUT).stdout == b"done\n"
    assert fleet.submit("echo plain").wait(TIMEOUT).stdout == b"plain\n"
    assert space.run("cat note").stdout == b"kept\n"
    assert shell.run("echo $word").stdout == b"kept\n"
    assert redis.get(KEY["scheduler"]) == b"nobody at-all"


def test_live_sessions_and_workspaces_go_on_while_jobs_wait_for_a_scheduler(cluster):
    fleet, redis = cluster.fleet, cluster.redis
    cluster.worker()
    space, shell = fleet.workspace("old"), fleet.shell("live")
    shell.run("word=kept")
    # For a moment after a worker starts or was full, only the scheduler may fill its slots.
    [key] = redis.keys(KEY["worker"] + "*")
    until(lambda: redis.time()[0] * 1000 > int(redis.hget(key, "full_at")) + 250)
    keep_vacant(redis)
    waiting = [fleet.submit("true", priority=1), fleet.submit("true")]
    assert shell.run("echo $word").stdout == b"kept\n"
    assert space.submit("echo hi").wait(TIMEOUT).stdout == b"hi\n"
    assert stored_state(redis, waiting[0]) == "queued"
    redis.delete(KEY["scheduler"])
    wait_for_success(redis, waiting)


@pytest.mark.slow
def test_clients_notice_a_dead_worker_without_a_scheduler(cluster):
    worker = cluster.worker("--lease", "2")
    job = cluster.fleet.submit("sleep 300")
    dependant = cluster.fleet.submit("true", after=job)
    wait_for_state(job, "running")
    worker.kill()
    assert job.wait(TIMEOUT).reason == "worker_lost"
    assert dependant.wait(TIMEOUT).state == "skipped"
    assert cluster.fleet.workers() == []


@pytest.mark.slow
def test_commit_that_arrives_after_a_takeover_is_refused(cluster):
    fleet, redis, proxy = cluster.fleet, cluster.redis, cluster.proxy()
    first = start_scheduler(cluster, url=proxy.url)
    cluster.worker()
    proxy.lag_at("offer")
    job = fleet.submit("true", priority=1)
    until(lambda: proxy.held, "a commit to be in flight")
    first.signal(signal.SIGSTOP)
    wait_for_success(redis, [job])
    proxy.heal()
    first.signal(signal.SIGCONT)
    assert all(map(is_refusal, until(lambda: proxy.late_replies)))
    wait_for_success(redis, [fleet.submit("true", queue="own", priority=1)])
    assert "contained" not in first.log


@pytest.mark.parametrize("successor", [None, "other token"])
def test_decisions_are_dropped_once_the_lease_has_passed(cluster, successor):
    redis, leader = cluster.redis, Leader(Address(cluster.url), "old", lease=600)
    worker = Puppet(redis)
    worker.claim_once()
    cluster.fleet.submit("true", priority=1)
    assert finish(leader.take_lease())
    assert finish(leader.take_round(waits=False))  # It has decided on an offer.
    redis.set(KEY["scheduler"], successor) if successor else redis.delete(KEY["scheduler"])
    with pytest.raises(Deposed):
        finish(leader.take_round(waits=False))
    assert not redis.exists(KEY["ready"] + worker.id)
    assert redis.get(KEY["scheduler"]) == (successor and successor.encode())
    finish(leader.close())


def test_replayed_commit_is_refused(cluster):
    proxy, worker = cluster.proxy(), Puppet(cluster.redis)
    leader = Leader(Address(proxy.url), "only", lease=600)
    worker.claim_once()
    cluster.fleet.submit("true", priority=1)
    assert finish(leader.take_lease())
    assert finish(leader.take_round(waits=False))
    proxy.drop_reply_to("offer")
    with pytest.raises(Deposed):
        finish(leader.take_round(waits=False))
    assert proxy.dropped.is_set()
    assert cluster.redis.llen(KEY["ready"] + worker.id) == 1
    finish(leader.close())


@pytest.mark.parametrize("script", ["offer", "changes"])
def test_scheduler_starts_afresh_after_a_lost_reply(cluster, script):
    proxy = cluster.proxy()
    worker = cluster.worker(url=proxy.url)
    wait_for_scheduler(cluster.redis)
    proxy.drop_reply_to(script, b"lane default" if script == "changes" else b"")
    jobs = [cluster.fleet.submit("true", priority=1) for _ in range(8)]
    wait_for_success(cluster.redis, jobs)
    assert proxy.dropped.is_set()
    assert "contained" not in worker.log


@pytest.mark.parametrize("fault", ["restart", "function flush"])
def test_scheduler_goes_on_after_redis_has_lost_something(durable_cluster, tmp_path, fault):
    cluster = durable_cluster
    worker = cluster.worker("--cpus", "2")
    jobs = submit_waiting_jobs(cluster.fleet, tmp_path / "go")
    if fault == "restart":
        cluster.server.kill()
        cluster.server.start_again()
    else:
        cluster.redis.function_flush()
    (tmp_path / "go").touch()
    wait_for_success(cluster.redis, jobs)
    wait_for_success(cluster.redis, [cluster.fleet.submit("true", priority=1)])
    assert "contained" not in worker.log


def test_scheduler_starts_afresh_when_redis_comes_back_empty(cluster):
    worker = cluster.worker("--cpus", "2")
    wait_for_state(cluster.fleet.submit("sleep 300", cpus=2, limits={"db": 1}), "running")
    cluster.fleet.submit("true", cpus=1)
    cluster.server.kill()
    cluster.server.start_again()
    wait_for_success(cluster.redis, [cluster.fleet.submit("true", cpus=2, limits={"db": 1})])
    assert "contained" not in worker.log


@pytest.mark.slow
def test_a_worker_far_from_redis_becomes_the_scheduler(cluster):
    proxy = cluster.proxy()
    proxy.delay = 0.4
    cluster.worker(url=proxy.url)
    wait_for_success(cluster.redis, [cluster.fleet.submit("true", priority=1)])


def test_a_job_that_is_retried_again_and_again_is_not_taken_for_a_refused_one(cluster):
    cluster.worker()
    job = cluster.fleet.submit("true", priority=1)
    for _ in range(120):
        assert job.wait().state == "succeeded"
        job.retry()


def test_doctor_misses_the_scheduler(cluster):
    Puppet(cluster.redis)
    [check] = [each for each in cluster.fleet.doctor() if each.name == "scheduler"]
    assert check.level == "error"


def test_a_turn_is_offered_once_to_a_suspended_worker(cluster):
    worker = Puppet(cluster.redis, more={"sessions": 1})
    cluster.redis.set("rq:suspended", 1)
    turn = cluster.fleet.shell("key").submit("true")
    for _ in range(60):
        assert worker.claim_once()[0] == []
        worker.stage.schedule()
    assert cluster.redis.llen(KEY["ready"] + worker.id) == 1
    cluster.redis.delete("rq:suspended")
    assert turn.id in worker.claim()


_SLOW_FIRST_ROUND = """
import time
from farhand_protocol.scheduling.scheduler import Scheduler

handle = Scheduler.handle

def slow_at_first(self, now, facts):
    if not self.state.now:
        time.sleep(4)
    return handle(self, now, facts)

Scheduler.handle = slow_at_first
"""


@pytest.mark.slow
def test_a_first_round_may_outlast_the_lease(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_SLOW_FIRST_ROUND)
    job = cluster.fleet.submit("true", priority=1)
    worker = cluster.worker(env={"PYTHONPATH": str(tmp_path)})
    wait_for_success(cluster.redis, [job])
    assert worker.log.count("it is the fleet's scheduler") == 1
