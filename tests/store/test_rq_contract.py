"""RQ's own API and command line, against a live Farhand."""

import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib.resources import files
from pathlib import Path

import pytest
from rq import Callback, Queue, Worker
from rq.command import send_shutdown_command, send_stop_job_command
from rq.job import Job

from farhand import JobNotFound
from tests.support.waiting import processes_of, until, wait_for_processes, wait_for_state


@pytest.fixture
def queue(cluster):
    return Queue("farhand.default", connection=cluster.redis, serializer="json")


def rq(cluster, *arguments):
    command = [Path(sys.executable).with_name("rq"), *arguments, "--url", cluster.url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def fetch(cluster, job):
    return Job.fetch(job.id, connection=cluster.redis, serializer="json")


def test_job_enqueued_by_plain_rq_runs(cluster, queue):
    plain = queue.enqueue("farhand.run", argv=["printenv", "A"], env={"A": "secret"}, ttl=60)
    [listed] = cluster.fleet.jobs()
    assert (listed.id, listed.command) == (plain.id, ["printenv", "A"])
    assert b"secret" not in cluster.cli("show", plain.id).stdout
    cluster.worker()
    assert cluster.fleet.job(plain.id).wait().stdout == b"secret\n"
    assert (plain.get_status(), plain.return_value()) == ("finished", 0)
    assert cluster.redis.ttl(plain.key) == -1


def test_our_job_is_an_rq_job(cluster, queue):
    job = cluster.fleet.submit(["sleep", "300"], timeout=600)
    theirs = fetch(cluster, job)
    assert queue.job_ids == [job.id]
    assert (theirs.func_name, theirs.description) == ("farhand.run", "sleep 300")
    assert theirs.kwargs == {"argv": ["sleep", "300"], "timeout": 600}
    assert abs(theirs.enqueued_at - job.status().submitted_at) < timedelta(milliseconds=2)
    cluster.worker()
    wait_for_state(job, "running")
    until(theirs.get_executions, "the worker's next heartbeat")
    # That heartbeat may have been sent before the worker had the reply to its claim.
    workers = partial(Worker.all, connection=cluster.redis, serializer="json")
    [worker] = until(lambda: [each for each in workers() if each.get_state() == "busy"])
    assert worker.get_current_job_id() == job.id
    assert [each.worker_name for each in theirs.get_executions()] == [worker.name]
    job.kill()
    assert (theirs.get_status(), theirs.get_executions()) == ("stopped", [])


def test_rq_info_counts_are_true(cluster):
    fleet = cluster.fleet
    cluster.worker("--slots", "2")
    list(fleet.as_completed(fleet.map(["true", "true", "true", "false"])))
    jobs = fleet.map([["sleep", "300"]] * 7)
    wait_for_state(jobs[1], "running")
    reported = "busy farhand.default. jobs: 3 finished, 1 failed"
    until(lambda: reported in rq(cluster, "info", "--raw", "-W"), "a heartbeat")
    for _ in range(2):  # It also cleans up, which must change nothing.
        info = rq(cluster, "info", "--raw")
        assert "queue farhand.default 5, 2 executing, 3 finished, 1 failed" in info
        assert re.search(
            r"worker w1\.\w+ .* busy farhand.default. jobs: 3 finished, 1 failed", info
        )


@pytest.mark.slow
def test_suspend_and_resume(cluster):
    cluster.worker()
    rq(cluster, "suspend")
    run = cluster.cli.start("run", "echo", "hi")
    assert b"suspended" in run.stderr.readline()
    until(lambda: "suspended" in rq(cluster, "info", "--raw"))
    rq(cluster, "resume")
    assert run.stdout.read() == b"hi\n"


@pytest.mark.slow
def test_requeue_adds_an_attempt(cluster):
    cluster.worker()
    job = cluster.fleet.submit("echo try $FARHAND_ATTEMPT; [ $FARHAND_ATTEMPT = 2 ]")
    assert job.wait().state == "failed"
    rq(cluster, "requeue", "--queue", "farhand.default", job.id)
    result = job.wait()
    assert (result.state, result.reason, result.stdout) == ("succeeded", None, b"try 2\n")
    assert cluster.cli("logs", job.id).stdout == b"try 2\n"
    assert cluster.cli("logs", job.id, "--attempt", "1").stdout == b"try 1\n"
    assert "0 executing, 1 finished, 0 failed" in rq(cluster, "info", "--raw")


def test_cancel_of_a_queued_and_of_a_running_job(cluster, queue):
    cluster.worker("--slots", "1")
    running, queued = cluster.fleet.map([["sleep", "300"]] * 2)
    wait_for_processes(running, "sleep", 1)
    fetch(cluster, queued).cancel()
    fetch(cluster, running).cancel()
    until(lambda: not processes_of(running.id), "the worker to notice by itself")
    for job in (running, queued):
        assert (job.wait().state, job.status().reason) == ("killed", "canceled")
    assert queued.status().started_at is None
    assert sorted(queue.canceled_job_registry.get_job_ids()) == sorted([running.id, queued.id])


def test_stop_job_and_shutdown_commands(cluster):
    worker = cluster.worker()
    job = cluster.fleet.submit(["sleep", "300"])
    wait_for_state(job, "running")
    until(lambda: cluster.redis.pubsub_channels("rq:pubsub:*"))
    send_stop_job_command(cluster.redis, job.id, serializer="json")
    assert job.wait().state == "killed"
    send_shutdown_command(cluster.redis, fetch(cluster, job).worker_name)
    assert worker.process.wait() == 0
    assert Worker.all(connection=cluster.redis) == []


@pytest.mark.slow
def test_delete_and_empty(cluster):
    cluster.worker("--slots", "1")
    running, queued = cluster.fleet.map([["sleep", "300"]] * 2, name="n")
    wait_for_processes(running, "sleep", 1)
    rq(cluster, "empty", "farhand.default")
    fetch(cluster, running).delete()
    until(lambda: not processes_of(running.id), "the worker to notice by itself")
    for job in (running, queued):
        with pytest.raises(JobNotFound):
            job.wait()
    assert [key for key in cluster.stored_keys() if running.id in key or queued.id in key] == []


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_and_foreign_jobs_fail_and_import_nothing(cluster, queue, tmp_path):
    marker = tmp_path / "imported"
    (tmp_path / "trap.py").write_text(f"open({str(marker)!r}, 'w')\ndef go(*_): pass")
    pickling = Queue("farhand.default", connection=cluster.redis)
    garbage = queue.enqueue("farhand.run", argv=["true"])
    cluster.redis.hset(garbage.key, "data", b"[" * 100_000)
    causes = {
        pickling.enqueue("farhand.run", argv=Bomb(marker)).id: "pickles are never loaded",
        queue.enqueue("trap.go").id: "not a call of farhand.run",
        queue.enqueue("farhand.run", ["true"]).id: "keyword arguments",
        queue.enqueue("farhand.run", argv="true").id: "Expected `array",
        queue.enqueue("farhand.run", argv=["a\0"]).id: "NUL",
        queue.enqueue("farhand.run", argv=["true"], later_option=1).id: "later_option",
        garbage.id: "not JSON",
    }
    cluster.redis.rpush(queue.key, "no-such-job")
    cluster.worker(env={"PYTHONPATH": str(tmp_path)})
    for job_id, cause in causes.items():
        status = cluster.fleet.job(job_id).wait().status
        assert (status.state, status.reason) == ("failed", "bad_spec")
        assert cause in status.message
    hooked = queue.enqueue("farhand.run", argv=["true"], on_success=Callback("trap.go"))
    assert cluster.fleet.job(hooked.id).wait().state == "succeeded"
    assert queue.failed_job_registry.count == len(causes)
    assert not marker.exists()


def test_an_rq_application_in_the_same_redis_is_untouched(cluster):
    theirs = Queue("default", connection=cluster.redis).enqueue("os.getpid")
    before = cluster.redis.hgetall(theirs.key)
    cluster.worker()
    cluster.fleet.run("true")
    with pytest.raises(JobNotFound):
        cluster.fleet.job(theirs.id)
    assert len(cluster.fleet.jobs()) == 1
    assert cluster.redis.hgetall(theirs.key) == before


def test_scripts_write_dates_as_rq_does(cluster):
    module = (files("farhand_protocol") / "lua/lib/job/rq.lua").read_text()
    names = "local clock, RQ, QUEUE_PREFIX, Rq, memo = {ARGV[1], '42'}, {queue = ''}, '', {}, {}"
    source = f"{names}\n{module}return format_now()"
    start = datetime(1999, 12, 31, 23, 59, 59, 42, UTC)
    moments = [start + timedelta(days=days) for days in (*range(1500), *range(36500, 36700))]
    pipeline = cluster.redis.pipeline(transaction=False)
    for moment in moments:
        pipeline.eval(source, 0, int(moment.timestamp()))
    assert pipeline.execute() == [m.strftime("%Y-%m-%dT%H:%M:%S.%fZ").encode() for m in moments]
