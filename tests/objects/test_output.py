"""Ended jobs' output in a store."""

import time

import pytest
from rq import Queue
from rq.job import Job

from farhand import JobNotFound, Output
from farhand_protocol.keys import KEY
from farhand_protocol.scheduling.rules import KEEP_SESSIONS
from tests.objects.helpers import move_output_now, wait_until_empty
from tests.support.s3 import TestStore
from tests.support.waiting import until

NUMBERS = "".join(f"{n + 1}\n" for n in range(400_000)).encode()


def output_of(events):
    return b"".join(each.data for each in events if isinstance(each, Output))


def test_output_reads_the_same_after_it_has_left_redis(cluster, any_store):
    cluster.worker()
    job = cluster.fleet.submit("seq 400000; echo last >&2", max_output="2M")
    job.wait()
    cluster.redis.zadd(KEY["unmoved"], {job.id: 2**50})

    def readings():
        events, result = list(job.events()), cluster.client().job(job.id).wait()
        return (
            events,
            [list(job.events(since=each.cursor)) for each in events[::7]],
            [list(job.events(tail=size)) for size in (1, 700_000, 10**8)],
            (result.stdout, result.stderr, result.status),
            cluster.cli("logs", "-f", job.id).stdout,
        )

    before = readings()
    move_output_now(cluster, job)
    assert readings() == before
    assert int(cluster.redis.get(KEY["usage"])) < 10_000
    job.remove()
    wait_until_empty(cluster, any_store)
    assert not [key for key in cluster.stored_keys() if job.id in key]


def test_reader_goes_on_across_the_move(cluster, folder_store):
    cluster.worker()
    job = cluster.fleet.submit("seq 400000; seq 400000; seq 400000")
    job.wait()
    events = job.events()
    first = [next(events), next(events)]
    move_output_now(cluster, job)
    assert output_of([*first, *events]) == 3 * NUMBERS


@pytest.mark.parametrize("way", ["retry", "rq requeue"])
def test_earlier_attempts_stay_after_another(cluster, folder_store, way):
    cluster.worker()
    job = cluster.fleet.submit("seq 400000; exit 1")
    for attempt in (2, 3):
        move_output_now(cluster, job)
        if way == "retry":
            job.retry()
        else:
            Job.fetch(job.id, cluster.redis, serializer="json").requeue()
        until(lambda n=attempt: (it := job.status()).attempt == n and it.state.final)
        assert job.wait().stdout == NUMBERS
        assert output_of(job.events()) == attempt * NUMBERS
        assert next(job.events(tail=1)).attempt == attempt
    move_output_now(cluster, job)
    assert output_of(job.events()) == 3 * NUMBERS
    job.remove()
    wait_until_empty(cluster, folder_store)


def test_plain_job_leaves_the_store_alone(cluster, folder_store):
    cluster.worker()
    cluster.fleet.submit("echo hello").wait()
    assert not cluster.redis.exists(KEY["unmoved"])


def test_output_from_before_the_store_moves_too(cluster, disks, monkeypatch):
    cluster.worker()
    (job := cluster.fleet.submit("seq 400000")).wait()
    TestStore.in_folder(disks / "store").attach(cluster, monkeypatch)
    until(lambda: not cluster.redis.exists(KEY["events"] + job.id))
    assert output_of(job.events()) == NUMBERS


def test_producer_that_reads_redis_gets_an_hour_and_then_still_the_end(cluster, folder_store):
    cluster.worker()
    queue = Queue("farhand.default", connection=cluster.redis, serializer="json")
    job = cluster.fleet.job(queue.enqueue("farhand.run", shell="seq 400000").id)
    job.wait()
    events = KEY["events"] + job.id
    cluster.redis.zadd(KEY["unmoved"], {job.id: 0})
    until(lambda: cluster.redis.zscore(KEY["unmoved"], job.id) > 1000 * (time.time() + 3000))
    assert cluster.redis.xlen(events) > 2
    cluster.redis.hincrby(KEY["job"] + job.id, "finished_at", -3_600_000)
    cluster.redis.zadd(KEY["unmoved"], {job.id: 0})
    until(lambda: cluster.redis.xlen(events) == 1)
    assert cluster.redis.xread({events: "1-9999999999998"})
    assert output_of(job.events()) == NUMBERS
    assert [type(each).__name__ for each in job.events()].count("Finished") == 1


@pytest.mark.slow
def test_nothing_is_evicted_before_its_time(cluster, folder_store):
    cluster.worker("--max-data", "6M")
    jobs = []
    for _ in range(5):
        jobs.append(job := cluster.fleet.submit("seq 400000"))
        move_output_now(cluster, job)
        cluster.redis.zincrby(KEY["ended"], -3_600_000, job.id)
    cluster.redis.incrby(KEY["usage"], 6 << 20)
    cluster.redis.zadd(KEY["ended"], {jobs[0].id: 1})
    until(lambda: not cluster.redis.exists(KEY["job"] + jobs[0].id))
    assert [output_of(each.events()) for each in jobs[1:]] == [NUMBERS] * 4


@pytest.mark.slow
def test_sessions_logs_are_kept_for_90_days(cluster, folder_store):
    cluster.worker("--keep", "1s")
    cluster.fleet.shell("old").run("seq 400000")
    [turn] = [
        cluster.fleet.job(it.id) for it in cluster.fleet.jobs(session="old") if it.state.final
    ]
    until(lambda: cluster.redis.zscore(KEY["old_turns"], turn.id))
    move_output_now(cluster, turn)
    assert NUMBERS[-1000:] in cluster.cli("session", "log", "old").stdout
    cluster.redis.hincrby(KEY["job"] + turn.id, "finished_at", -KEEP_SESSIONS)
    cluster.redis.zincrby(KEY["old_turns"], -KEEP_SESSIONS, turn.id)
    until(lambda: not folder_store.chunks())
    with pytest.raises(JobNotFound):
        list(turn.events())
