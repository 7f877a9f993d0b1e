"""More attempts, delays and queue timeouts."""

import signal
from datetime import timedelta

import pytest
from rq import Queue, Retry

from farhand import Finished, Heartbeat, RequestRefused, Started
from tests.support.waiting import (
    processes_of,
    until,
    wait_for_output,
    wait_for_processes,
    wait_for_state,
)

SLOW_AT_FIRST = "echo try $FARHAND_ATTEMPT; [ $FARHAND_ATTEMPT != 1 ] || sleep 300"


def endings(job):
    return [(e.state, e.final) for e in job.events() if isinstance(e, Finished)]


def test_run_prints_and_announces_every_attempt(cli, fleet):
    script = "echo try $FARHAND_ATTEMPT; [ $FARHAND_ATTEMPT = 3 ]"
    run = cli("run", "--name", "third", "--retries", "5", "-c", script)
    assert (run.returncode, run.stdout) == (0, b"try 1\ntry 2\ntry 3\n")
    assert run.stderr.count(b"failed (exit code 1); retrying") == 2
    assert b"attempt 3 has started" in run.stderr
    job = fleet.job("third")
    assert endings(job) == [("failed", False), ("failed", False), ("succeeded", True)]
    assert (job.wait().stdout, job.status().retries_left) == (b"try 3\n", 3)
    assert cli("logs", "third", "--attempt", "2").stdout == b"try 2\n"


def test_retries_run_out_and_the_result_is_the_last(fleet):
    result = fleet.run("echo $FARHAND_ATTEMPT; exit $FARHAND_ATTEMPT", retries=1)
    assert (result.state, result.returncode, result.stdout) == ("failed", 2, b"2\n")


def test_timeout_is_retried(fleet):
    job = fleet.submit(SLOW_AT_FIRST, retries=1, timeout=2)
    job.wait()
    assert endings(job) == [("timed_out", False), ("succeeded", True)]


def test_backoff_doubles_up_to_a_minute_with_jitter(cluster):
    jobs = cluster.fleet.map([["false"]] * 12, retries=30)
    for job, failures in zip(jobs, [4] * 6 + [20] * 6, strict=True):
        cluster.redis.hset(f"farhand:job:{job.id}", "retried", failures)
    cluster.worker()
    waits = []
    for job in jobs:
        ended = next(event for event in job.events(follow=True) if isinstance(event, Finished))
        waits.append((job.status().due_at - ended.time).total_seconds())
    assert all(8 <= wait <= 16 for wait in waits[:6])
    assert all(30 <= wait <= 60 for wait in waits[6:])
    assert len(set(waits)) > 9
    assert cluster.redis.zcard("rq:scheduled:farhand.default") == 12
    assert jobs[0].kill().state == "killed"
    assert cluster.redis.zcard("rq:scheduled:farhand.default") == 11


def test_killed_job_is_never_retried(fleet):
    job = fleet.submit(SLOW_AT_FIRST, retries=3)
    wait_for_output(job, b"try")
    job.kill()
    assert endings(job) == [("killed", True)]


def test_interrupted_run_is_not_retried(cli, fleet):
    run = cli.start("run", "--retries", "3", "-c", "echo $FARHAND_JOB_ID; sleep 300")
    job = fleet.job(run.stdout.readline().decode().strip())
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert job.status().state == "killed"


@pytest.mark.slow
def test_kill_of_a_job_with_retries_whose_worker_has_just_died(cluster):
    worker = cluster.worker("--lease", "3")
    job = cluster.fleet.submit(SLOW_AT_FIRST, retries=3)
    wait_for_output(job, b"try")
    cluster.worker()
    worker.kill()
    job.kill()
    assert endings(job) == [("killed", True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "sandboxed"),
    [
        ("killed", False),
        ("frozen", False),
        ("cut off", False),
        pytest.param("frozen", True, id="frozen-sandboxed"),
    ],
    indirect=["sandboxed"],
)
def test_two_attempts_never_run_at_the_same_time(cluster, tmp_path, fault):
    proxy = cluster.proxy()
    worker = cluster.worker("--lease", "3", url=proxy.url)
    command = ["flock", "--nonblock", tmp_path / "lock", "sh", "-c", SLOW_AT_FIRST]
    retried, plain = cluster.fleet.submit(command, retries=1), cluster.fleet.submit("sleep 300")
    wait_for_output(retried, b"try")
    wait_for_processes(plain, "sleep", 1)
    cluster.worker()
    if fault == "cut off":
        proxy.stall(new_ones_too=True)
    else:
        worker.signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    result = retried.wait()
    assert (result.state, result.stdout, result.status.worker) == ("succeeded", b"try 2\n", "w2")
    assert plain.wait().state == "lost"
    assert bool(processes_of(plain.id)) == (fault != "killed")


@pytest.mark.slow
def test_fence_moves_while_the_lease_is_renewed(cluster):
    cluster.worker("--lease", "3", "--heartbeat", "0.5")
    job = cluster.fleet.submit(["sleep", "300"], retries=1)
    beats = (event for event in job.events(follow=True) if isinstance(event, Heartbeat))
    assert next(beat for beat in beats if beat.silent_for > 5 or beat.attempt > 1).attempt == 1


@pytest.mark.slow
def test_retry_adds_an_attempt_and_a_lost_job_needs_force(cluster):
    worker = cluster.worker()
    job = cluster.fleet.submit(SLOW_AT_FIRST)
    wait_for_output(job, b"try")
    with pytest.raises(RequestRefused, match="has not ended"):
        job.retry()
    cluster.lose(worker)
    assert job.wait().state == "lost"
    refused = cluster.cli("retry", job.id)
    assert (refused.returncode, b"--force" in refused.stderr) == (125, True)
    assert cluster.cli("retry", "--force", job.id).returncode == 0
    assert cluster.cli("logs", job.id).stdout == b"try 1\n"
    cluster.worker()
    assert job.wait().stdout == b"try 2\n"
    job.retry()
    assert job.wait().stdout == b"try 3\n"


@pytest.mark.slow
def test_retry_of_a_kill_that_nobody_confirmed_needs_force(cluster):
    worker = cluster.worker("--lease", "3")
    job = cluster.fleet.submit(SLOW_AT_FIRST)
    wait_for_output(job, b"try")
    worker.signal(signal.SIGSTOP)
    assert job.kill().state == "killed"
    with pytest.raises(RequestRefused, match="may still run"):
        job.retry()


def test_dropped_reply_to_a_retry(cluster):
    proxy = cluster.proxy()
    job = cluster.client(proxy.url).submit("true")
    job.kill()
    proxy.drop_reply_to("retry")
    job.retry()
    assert (proxy.dropped.is_set(), job.status().attempt) == (True, 2)


def test_delay(cluster):
    cluster.worker()
    late, soon = (cluster.fleet.submit("true", delay=delay) for delay in ("1h", 0.3))
    until(
        lambda: cluster.redis.zcard("rq:finished:farhand.default"), "the worker to run it unasked"
    )
    assert soon.status().started_at - soon.status().submitted_at >= timedelta(seconds=0.3)
    status = late.status()
    assert (status.state, status.due_at - status.submitted_at) == ("waiting", timedelta(hours=1))


def test_queue_timeout_needs_no_worker_and_starts_after_the_delay(cluster):
    run = cluster.cli("run", "--delay", "0.3", "--queue-timeout", "0.2", "--retries", "2", "true")
    assert run.returncode == 124
    [status] = cluster.fleet.jobs()
    assert (status.state, status.reason, status.attempt) == ("timed_out", "queue_timeout", 1)
    assert status.finished_at - status.submitted_at >= timedelta(seconds=0.5)
    assert not cluster.redis.exists("rq:queue:farhand.default", "farhand:timers")


def test_expired_job_is_never_started_and_a_started_one_never_expires(cluster):
    expired = cluster.fleet.submit("true", queue_timeout=0.01)
    cluster.worker()
    until(lambda: cluster.redis.zcard("rq:failed:farhand.default"))
    assert not any(isinstance(event, Started) for event in expired.events())
    job = cluster.fleet.submit("sleep 300", queue_timeout="1h")
    wait_for_state(job, "running")
    assert not cluster.redis.exists("farhand:timers")


def test_plain_rq_can_schedule_and_ask_for_retries(cluster):
    cluster.worker()
    plain = Queue("farhand.default", connection=cluster.redis, serializer="json").enqueue_in(
        timedelta(seconds=1), "farhand.run", shell="[ $FARHAND_ATTEMPT = 2 ]", retry=Retry(max=1)
    )
    until(lambda: plain.get_status() == "finished")
    assert cluster.fleet.job(plain.id).status().attempt == 2
