"""Promises 3 and 4, when workers die or freeze."""

import asyncio
import signal

import pytest

from farhand import AsyncClient, Finished, Heartbeat
from tests.support.cluster import also_sandboxed, gate
from tests.support.waiting import processes_of, until, wait_for_processes, wait_for_state


def outcomes(job):
    return [event.state for event in job.events() if isinstance(event, Finished)]


def backdate_contact(cluster, seconds=600):
    """As if nobody had looked for that long, and every lease had run out meanwhile."""
    last = int(cluster.redis.hget("farhand:contact", "last"))
    cluster.redis.hset("farhand:contact", "last", last - 1000 * seconds)
    for worker_id in cluster.redis.zrange("farhand:leases", 0, -1):
        cluster.redis.zincrby("farhand:leases", -600_000, worker_id)


@pytest.mark.slow
@also_sandboxed
def test_no_job_vanishes(cluster):
    worker = cluster.worker("--lease", "3")
    run = cluster.cli.start("run", "-c", "echo started; sleep 300")
    assert run.stdout.readline() == b"started\n"
    worker.kill()
    assert run.wait() == 125
    assert b"was lost" in run.stderr.read()
    assert cluster.fleet.workers() == []
    assert [key for key in cluster.stored_keys() if "worker" in key or "inbox" in key] == []


def test_dead_worker_is_spared_once_however_seldom_one_looks(cluster):
    worker = cluster.worker()
    job = cluster.fleet.submit(["sleep", "300"])
    wait_for_state(job, "running")
    worker.kill()
    backdate_contact(cluster)
    assert job.status().state == "running"
    backdate_contact(cluster)
    assert job.status().state == "lost"


def test_short_lease_is_spared_after_a_silence_of_a_third_of_it(cluster):
    worker = cluster.worker("--lease", "5")
    job = cluster.fleet.submit(["sleep", "300"])
    wait_for_state(job, "running")
    worker.kill()
    backdate_contact(cluster, seconds=2)
    assert job.status().state == "running"


@pytest.mark.slow
@also_sandboxed
def test_no_surprise_rerun(cluster, tmp_path):
    worker = cluster.worker("--name", "same")
    job = cluster.fleet.submit(f"echo ran >> {tmp_path}/runs; sleep 300")
    wait_for_processes(job, "sleep", 1)
    cluster.lose(worker)
    cluster.worker("--name", "same")
    assert job.wait().state == "lost"
    cluster.fleet.run("true")
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.slow
def test_kill_of_a_job_whose_worker_has_died(cluster):
    worker = cluster.worker("--lease", "3")
    job = cluster.fleet.submit(["sleep", "300"])
    wait_for_state(job, "running")
    worker.kill()
    assert job.kill().state == "killed"


def test_frozen_worker_cannot_rewrite_the_outcome(cluster, tmp_path):
    worker = cluster.worker("--lease", "3")
    ends, stays = cluster.fleet.map([f"{gate(tmp_path / 'go')}; echo late", "sleep 300"])
    wait_for_processes(stays, "sleep", 1)
    worker.signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    assert ends.wait().state == stays.wait().state == "lost"
    worker.signal(signal.SIGCONT)
    until(lambda: not processes_of(stays.id), "the worker to kill what is no longer its own")
    worker.wait_for_log("longer than the lease")
    assert cluster.fleet.run("echo again").stdout == b"again\n"
    assert outcomes(ends) == outcomes(stays) == ["lost"]
    assert ends.wait().stdout == b""


@pytest.mark.slow
def test_job_that_outlasts_the_lease_runs_once(cluster):
    for _ in range(2):
        cluster.worker("--lease", "3", "--heartbeat", "0.5")
    job = cluster.fleet.submit(["sleep", "300"])
    beats = (event for event in job.events(follow=True) if isinstance(event, Heartbeat))
    next(beat for beat in beats if beat.silent_for > 9)
    assert (job.status().state, job.status().attempt) == ("running", 1)


@pytest.mark.slow
def test_submit_and_kill_at_once(cluster):
    for _ in range(2):
        cluster.worker()

    async def race():
        async with AsyncClient(cluster.url) as fleet:
            return [await (await fleet.submit(["sleep", "300"])).kill() for _ in range(200)]

    statuses = asyncio.run(race())
    assert {status.state for status in statuses} == {"killed"}
    assert [worker.running for worker in cluster.fleet.workers()] == [0, 0]
    assert processes_of(statuses[-1].id) == []


@pytest.mark.slow
def test_sweeping_never_rewrites_a_success(cluster):
    workers = [cluster.worker() for _ in range(3)]
    jobs = cluster.fleet.map(["sleep 0.02"] * 600)
    jobs[20].wait()
    cluster.lose(workers[0])
    results = {result.id: result.state for result in cluster.fleet.as_completed(jobs)}
    assert 596 <= list(results.values()).count("succeeded") <= 600
    assert all(outcomes(job) == [results[job.id]] for job in jobs)


def test_finish_that_redis_forgot_leaves_no_job_running(cluster, tmp_path):
    cluster.worker()
    job = cluster.fleet.submit(gate(tmp_path / "go"))
    wait_for_state(job, "running")
    keys = [key for key in cluster.stored_keys() if job.id in key or ":owned:" in key]
    replica = {key: cluster.redis.dump(key) for key in keys}
    (tmp_path / "go").touch()
    job.wait()
    with cluster.redis.pipeline() as failover:
        for key, value in replica.items():
            failover.restore(key, 0, value, replace=True)
        failover.execute()
    assert job.wait().state.final
