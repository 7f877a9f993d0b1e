"""What speed rests on, counted rather than timed."""

import json

import psutil
import pytest

from farhand_protocol.keys import KEY
from tests.support.cluster import gate
from tests.support.puppet import Puppet
from tests.support.scripts import TRUE, call, call_bundled
from tests.support.waiting import until, wait_for_state

JOBS = 300


def run_in_pairs(redis, count):
    """Returns the replies to the last bundle, in which two jobs ended and two started."""
    worker, running = Puppet(redis, slots=2).id, []
    record = json.dumps({"queue": "default", "command": '["true"]', "user": "u", "batch": "b"})
    call_bundled(
        redis, *(("submit", f"j{i}", TRUE, "", record, 0, "", 0) for i in range(count + 2))
    )
    for number in range(1, count // 2 + 2):
        outcome = '{"state":"succeeded","exit_code":0}', 1, 0, 0, 0, 0
        finishes = [("finish", job, worker, 1, *outcome) for job in running]
        replies = call_bundled(redis, *finishes, ("claim", worker, number, 2, "", ""))
        running = [job for job, *_ in replies[-1][1:]]
    return replies


def test_short_job_costs_few_commands(cluster):
    run_in_pairs(cluster.redis, JOBS)
    assert cluster.redis.zcard(KEY["state"] + "succeeded") == JOBS
    assert sum(each["calls"] for each in cluster.redis.info("commandstats").values()) <= 42 * JOBS


@pytest.mark.slow
def test_idle_worker_sends_one_small_heartbeat_and_nothing_else(cluster):
    cluster.worker()  # The scheduler.
    proxy = cluster.proxy()
    cluster.worker("--lease", "3", url=proxy.url)
    until(lambda: sum(b"heartbeat" in each for each in proxy.round_trips) >= 5)
    start = len(proxy.round_trips)
    until(lambda: len(proxy.round_trips) >= start + 15)
    sent = proxy.round_trips[start : start + 15]
    assert [each for each in sent if each.count(b"FCALL") != 1 or b"heartbeat" not in each] == []
    assert max(map(len, sent)) < 200


def test_heartbeat_costs_few_commands(cluster):
    worker = Puppet(cluster.redis)
    cluster.redis.config_resetstat()
    for _ in range(100):
        call(cluster.redis, "heartbeat", worker.id, 30_000, 0, 0)
    assert sum(each["calls"] for each in cluster.redis.info("commandstats").values()) <= 750


def test_overwritten_index_costs_a_bundle_none_of_its_jobs(cluster):
    cluster.redis.set("rq:finished:farhand.default", "text")
    *finishes, (_, *claimed) = run_in_pairs(cluster.redis, 2)
    assert (finishes, len(claimed)) == ([None, None], 2)
    assert b"WRONGTYPE" in cluster.redis.hget(KEY["contained"], "last record")


@pytest.mark.slow
def test_job_costs_its_worker_one_round_trip_and_its_client_a_fraction(cluster):
    workers, clients = cluster.proxy(), cluster.proxy()
    fleet = cluster.client(clients.url)
    jobs = fleet.map([["true"]] * JOBS)
    results = fleet.as_completed(jobs)
    cluster.worker("--slots", "1", url=workers.url)
    assert sum(result.returncode == 0 for result in results) == JOBS
    for_jobs = [
        each for each in workers.round_trips if any(job.id.encode() in each for job in jobs)
    ]
    with_claims = [each for each in for_jobs if b"\nfinish\r" in each and b"\nclaim\r" in each]
    # The others are renewals of the lease, which name the job that is running.
    assert len(with_claims) >= 0.9 * JOBS
    assert len(for_jobs) <= 1.1 * JOBS
    assert len(clients.round_trips) <= 0.2 * JOBS


@pytest.mark.slow
def test_short_output_comes_with_the_end_of_its_job(cluster):
    proxy = cluster.proxy()
    jobs = (fleet := cluster.client(proxy.url)).map([["echo", "hi"]] * JOBS)
    results = fleet.as_completed(jobs)
    cluster.worker("--slots", "1")
    assert [result.stdout for result in results] == [b"hi\n"] * JOBS
    # A busy machine can stretch a job until its output leaves ahead of its end.
    assert sum(each.count(b"XRANGE") for each in proxy.round_trips) <= 0.5 * JOBS


def test_short_output_keeps_its_streams(fleet):
    results = list(fleet.as_completed(fleet.map(["echo out; echo err >&2"] * 20)))
    assert {(result.stdout, result.stderr) for result in results} == {(b"out\n", b"err\n")}


@pytest.mark.slow
def test_worker_keeps_no_descriptors_of_ended_jobs(cluster):
    worker = psutil.Process(cluster.worker("--slots", "1").process.pid)

    def descriptors_after(count):
        list(cluster.fleet.as_completed(cluster.fleet.map(["echo x"] * count)))
        return worker.num_fds()

    # A few connections open only when they are first needed.
    assert descriptors_after(10) + 4 >= descriptors_after(200)


def test_report_of_an_end_is_dropped_when_the_job_is_retried(fleet, tmp_path):
    first = fleet.submit("true")
    second = fleet.submit(gate(f"{tmp_path}/$FARHAND_ATTEMPT"))
    results = fleet.as_completed([first, second])
    assert next(results).id == first.id
    (tmp_path / "1").touch()
    second.wait()
    second.retry()
    wait_for_state(second, "running")
    fleet.submit(f"sleep 0.2; touch {tmp_path}/2")
    assert next(results).status.attempt == 2
