"""Jobs cross from one container to another."""

from collections import Counter

from tests.compose.jobs import ANNOUNCE, GATED, host_of, release
from tests.compose.stack import SLOTS, WORKERS
from tests.support.waiting import until


def test_producer_runs_a_command_on_a_worker(stack):
    hostname = stack.producer("run", "--", "hostname").stdout
    assert hostname in [f"{worker.name}\n" for worker in stack.workers]
    assert stack.producer("run", "-c", "exit 7", check=False).returncode == 7


def test_work_spreads_over_three_workers(stack):
    jobs = stack.fleet.map([GATED] * WORKERS * SLOTS)
    hosts = [host_of(job) for job in jobs]
    assert Counter(hosts) == dict.fromkeys(stack.workers, SLOTS)
    for job, host in zip(jobs, hosts, strict=True):
        release(job, host)
        result = job.wait(text=True, check=True)
        assert result.stdout == f"attempt 1 on {host.name}\ndone\n"
        assert result.status.worker == host.name


def test_kill_from_one_container_reaches_a_job_in_another(stack):
    job = stack.fleet.submit(f"{ANNOUNCE}; setsid sleep 300 & sleep 300 & wait")
    host = host_of(job)
    until(lambda: len(host.processes_of(job)) == 3, "the shell and both of its children")
    stack.producer("kill", job.id)
    assert host.processes_of(job) == []
    assert (job.status().state, job.status().signal) == ("killed", "SIGTERM")
