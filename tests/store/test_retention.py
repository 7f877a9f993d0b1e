"""Old jobs go, the data stays within its budget, and every key has an owner."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from rq import Queue

from farhand import Client, RedisFull
from farhand_protocol.scheduling.retention import Limits
from tests.support.cluster import Cluster, child
from tests.support.puppet import finish, stage
from tests.support.scripts import call
from tests.support.waiting import until, wait_for_output, wait_for_state

MIB = 1 << 20
DAY = 86_400_000
FLEET_WIDE = ["farhand:contact", "farhand:format", "farhand:sequence", "farhand:upkeep"]


def ids(cluster):
    return [job.id for job in reversed(cluster.fleet.jobs())]


def usage(cluster):
    return int(cluster.redis.get("farhand:usage"))


def produce(cluster, size):
    job = cluster.fleet.submit(["head", "-c", str(size), "/dev/zero"])
    until(lambda: job.status().state.final)
    return job


def test_jobs_are_kept_for_seven_days(cluster):
    cluster.worker()
    old, young = produce(cluster, 1), produce(cluster, 1)
    cluster.redis.zincrby("farhand:ended", -6.9 * DAY, young.id)
    cluster.redis.zincrby("farhand:ended", -7.1 * DAY, old.id)
    until(lambda: ids(cluster) == [young.id])


@pytest.mark.slow
def test_no_key_is_left_without_an_owner(cluster):
    fleet = cluster.fleet
    doomed = cluster.worker("-q", "doomed", "--label", "a=b")
    lost = fleet.submit("sleep 300", queue="doomed", on={"a": "b"})
    wait_for_state(lost, "running")
    cluster.lose(doomed)
    fleet.submit("true", queue="emptied", name="gone", tags={"x": "y"}, idempotency_key="e")
    Queue("farhand.emptied", connection=cluster.redis).empty()
    Queue("farhand.default", connection=cluster.redis, serializer="json").enqueue(
        "farhand.run", argv=["true"]
    )
    worker = cluster.worker("--keep", "3s", "--heartbeat", "0.05")
    signalled = fleet.submit(child("reports_signals"), name="n", tags={"a": "b"})
    wait_for_output(signalled, b"armed")
    signalled.send_signal("TERM")
    fleet.submit("seq 9999; false", retries=1, max_output=100, on={"worker": "w2"})
    fleet.submit("true", queue="nobody", queue_timeout=0.1, idempotency_key="k")
    fleet.submit("true", delay="1h").kill()
    fleet.run("true", input=bytes(200_000))
    vanishing = cluster.cli.start("run", "seq", "2000000", env={"FARHAND_HOLD_TIMEOUT": "0.5"})
    vanishing.stdout.read(1)
    vanishing.kill()
    until(lambda: not cluster.redis.exists("farhand:ids"), "every job to go, though nobody looks")
    until(lambda: cluster.redis.smembers("rq:queues") == {b"rq:queue:farhand.default"})
    worker.signal(signal.SIGTERM)
    worker.process.wait()
    cluster.redis.delete("farhand:changed", "farhand:wakeup")  # For the next scheduler.
    assert cluster.stored_keys() == [*FLEET_WIDE, "farhand:usage", "rq:queues"]
    assert usage(cluster) == 0


def test_oldest_ended_jobs_go_first_but_not_one_that_is_being_read(cluster):
    cluster.worker("--max-data", "6M")
    watched = produce(cluster, MIB)
    reader = watched.events(follow=True)
    next(reader)
    until(lambda: cluster.redis.pubsub_channels(f"*{watched.id}"))
    queued = cluster.fleet.submit("true", queue="nobody")
    until(lambda: cluster.redis.exists("farhand:upkeep"))
    jobs = []
    for _ in range(8):
        jobs.append(produce(cluster, MIB))
        for job in (watched, jobs[-1]):
            cluster.redis.zadd("farhand:ended", {job.id: -70_000}, xx=True, incr=True)
        # A job that runs ahead of the eviction loses its tail, and more such jobs fit.
        until(lambda: usage(cluster) < 0.9 * 6 * MIB)
    kept = ids(cluster)
    assert kept[:2] == [watched.id, queued.id]
    assert kept[2:] == [job.id for job in jobs[-len(kept[2:]) :]]
    assert 3 <= len(kept[2:]) <= 4


def test_job_is_kept_until_its_dependant_has_learnt_how_it_ended(cluster):
    parent, other = cluster.fleet.map(["true", "true"])
    child = cluster.fleet.submit("true", after=[parent])
    # By the scripts themselves, since any look at a job would tell the dependant first.
    for job in (other, parent):
        call(cluster.redis, "request", job.id, "id", '{"type":"kill"}')
    finish(stage(cluster.redis).upkeep.evictor.enforce(Limits(keep=0, budget=1 << 30)))
    assert ids(cluster) == [parent.id, child.id]
    assert child.status().message == f"it needs job {parent.id}, which did not succeed"


def test_fresh_job_outlasts_a_noisy_neighbour(cluster):
    cluster.worker("--max-data", "12M")
    until(lambda: cluster.redis.exists("farhand:upkeep"))
    noisy = cluster.fleet.submit(["yes"])
    until(lambda: noisy.status().truncated)
    fresh = produce(cluster, 200_000)
    written = noisy.status().output_bytes
    until(lambda: noisy.status().output_bytes > written + 50 * MIB, "retention to be asked often")
    assert len(fresh.wait().stdout) == 200_000


def test_earlier_attempts_make_room_for_later_ones(cluster):
    cluster.worker("--max-data", "8M")
    until(lambda: cluster.redis.exists("farhand:upkeep"))
    job = cluster.fleet.submit("head -c 5M /dev/zero; sleep 0.2; false", retries=2)
    assert not job.wait().truncated
    assert usage(cluster) < 1.05 * 8 * MIB
    job.remove()
    assert usage(cluster) == 0
    assert not [key for key in cluster.stored_keys() if job.id in key]


@pytest.mark.slow
def test_running_jobs_tails_shrink_to_fit_maxmemory(tmp_path):
    with Cluster(tmp_path, "--maxmemory", "40mb") as cluster:
        cluster.worker()
        until(lambda: cluster.redis.exists("farhand:upkeep"))
        floods = cluster.fleet.map(["head -c 40M /dev/zero; echo end; sleep 300"] * 3)
        for job in floods:
            until(lambda job=job: job.status().output_bytes > 40 * MIB)
        assert 20 * MIB < usage(cluster) < 33 * MIB
        assert cluster.fleet.run("echo hi").stdout == b"hi\n"
        assert all(job.status().truncated for job in floods)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda job: wait_for_output(job, b"end\n"), floods))


def test_backlog_past_the_limit_refuses_submits(cluster):
    cluster.worker("--max-data", "1M")
    until(lambda: cluster.redis.exists("farhand:upkeep"))
    with pytest.raises(RedisFull, match=r"limit of 1 MiB.*; \d+ of 500 jobs were queued"):
        cluster.fleet.map(["true"] * 500, queue="nobody")
    assert {check.name: check.level for check in cluster.fleet.doctor()}["memory"] == "error"


@pytest.mark.parametrize("size", [0, 3000, 20_000, 70_000, 500_000])
def test_usage_is_a_fair_estimate_of_what_redis_spends(cluster, size):
    cluster.worker()
    with Client(cluster.url) as fleet:
        jobs = fleet.map([["head", "-c", str(size), "/dev/zero"]] * 40)
        list(fleet.as_completed(jobs, output=False))
    spent = sum(cluster.redis.memory_usage(key, samples=0) or 0 for key in cluster.stored_keys())
    # Valkey stores a job without output in under two fifths of the estimate.
    assert 0.9 * spent < usage(cluster) < 3.5 * spent
