"""Promise 7, and whatever else Redis can do to us."""

import subprocess

import pytest

from farhand import Gap, JobNotFound, RedisFull
from tests.support.cluster import also_sandboxed, gate
from tests.support.servers import free_port
from tests.support.waiting import (
    processes_of,
    until,
    wait_for_output,
    wait_for_processes,
    wait_for_state,
)


@pytest.mark.slow
@also_sandboxed
def test_a_redis_outage_kills_nothing(durable_cluster, tmp_path):
    cluster = durable_cluster
    worker = cluster.worker("--lease", "2")
    run = cluster.cli.start("run", "-c", f"echo before; {gate(tmp_path / 'go')}; seq 1000000")
    chatty = cluster.fleet.submit(
        f"{gate(tmp_path / 'go')}; seq 1000000; touch {tmp_path}/done", max_output="64k"
    )
    quiet = cluster.fleet.submit(["sleep", "300"])
    assert run.stdout.readline() == b"before\n"
    wait_for_state(quiet, "running")
    cluster.server.kill()
    (tmp_path / "go").touch()
    # A job that nobody holds is let run only after a silence that outlasts this lease.
    until((tmp_path / "done").exists, "the job to get past its output")
    worker.wait_for_log("cannot renew")
    cluster.server.start_again()
    assert run.stdout.read() == subprocess.check_output(["seq", "1000000"])
    assert run.wait() == 0
    result = chatty.wait()
    assert (result.state, result.truncated) == ("succeeded", True)
    assert result.stdout.startswith(b"1\n2\n")
    assert result.stdout.endswith(b"\n1000000\n")
    assert quiet.status().state == "running"


def test_passing_refusals_leave_jobs_supervised(cluster, tmp_path):
    worker = cluster.worker()
    run = cluster.cli.start(
        "run", "-c", f"echo before; {gate(tmp_path / 'go')}; head -c 5000 /dev/zero"
    )
    assert run.stdout.readline() == b"before\n"
    cluster.redis.script_flush()
    assert cluster.fleet.run("echo hi").stdout == b"hi\n"
    cluster.redis.replicaof("127.0.0.1", free_port())  # UNBLOCKED, then READONLY.
    (tmp_path / "go").touch()
    worker.wait_for_log("read-only replica")
    cluster.redis.replicaof("NO", "ONE")
    assert run.stdout.read() == bytes(5000)
    assert run.wait() == 0


def test_loading_is_waited_out(cluster):
    worker = cluster.worker()
    job = cluster.fleet.submit(["sleep", "300"])
    wait_for_state(job, "running")
    # A loading server answers only after every 2 MiB.
    cluster.redis.mset({f"filler:{number}": "x" * 65536 for number in range(200)})
    cluster.redis.config_set("rdbcompression", "no")
    cluster.redis.save()
    cluster.server.kill()
    cluster.server.options += ["--key-load-delay", "10000"]
    cluster.server.start_again()
    assert "errorstat_LOADING" in cluster.redis.info("errorstats")
    assert job.kill().signal == "SIGTERM"
    assert worker.process.poll() is None


@pytest.mark.slow
def test_full_redis_refuses_submits_while_jobs_still_end(cluster, tmp_path):
    cluster.worker()
    go = gate(tmp_path / "go")
    doomed, talker = cluster.fleet.map(["sleep 300", f"{go}; head -c 5000 /dev/zero; exit 3"])
    held = cluster.cli.start("run", "-c", f"echo armed; {go}; seq 500000")
    assert held.stdout.readline() == b"armed\n"
    cluster.redis.config_set("maxmemory", 1)
    with pytest.raises(RedisFull, match="is full"):
        cluster.fleet.submit("true")
    assert doomed.kill().state == "killed"
    (tmp_path / "go").touch()
    assert held.stdout.read() == subprocess.check_output(["seq", "500000"])
    assert held.wait() == 0
    result = talker.wait()
    assert (result.returncode, result.truncated) == (3, True)
    assert [event.bytes for event in talker.events() if isinstance(event, Gap)] == [5000]


def test_briefly_full_redis_loses_no_output(cluster, tmp_path):
    cluster.worker()
    job = cluster.fleet.submit(f"echo armed; {gate(tmp_path / 'go')}; head -c 5000 /dev/zero")
    wait_for_output(job, b"armed")
    cluster.redis.config_set("maxmemory", 1)
    (tmp_path / "go").touch()
    until(lambda: cluster.redis.info("errorstats"))
    cluster.redis.config_set("maxmemory", 0)
    assert job.wait().stdout == b"armed\n" + bytes(5000)


def test_flush_tells_the_reader_and_the_worker_goes_on(cluster):
    cluster.worker()
    run = cluster.cli.start("run", "--name", "n", "-c", "echo armed; sleep 300")
    assert run.stdout.readline() == b"armed\n"
    job = cluster.fleet.job("n")
    cluster.redis.flushall()
    assert run.wait() == 125
    assert b"is gone" in run.stderr.read()
    until(lambda: not processes_of(job.id))
    assert cluster.fleet.run("echo hi").stdout == b"hi\n"


def test_evicted_keys_leave_nobody_waiting(cluster):
    queued = cluster.fleet.submit("true")
    cluster.redis.delete("rq:queue:farhand.default")
    assert queued.wait().state == "lost"
    cluster.worker()
    running = cluster.fleet.submit(["sleep", "300"])
    wait_for_processes(running, "sleep", 1)
    cluster.redis.delete(f"farhand:job:{running.id}")
    assert running.wait().state == "lost"
    until(lambda: not processes_of(running.id))
    assert cluster.fleet.jobs(states=["running"]) == []
    ended = cluster.fleet.job(cluster.fleet.run("echo hi").id)
    cluster.redis.delete(f"farhand:events:{ended.id}")
    with pytest.raises(JobNotFound, match="events"):
        list(ended.events(follow=True))
