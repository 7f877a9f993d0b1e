"""A worker outlives its own troubles, and a connection one bad call."""

import asyncio
import os
import resource
import urllib.request

import psutil
import pytest

from farhand import FarhandError, InvalidInput
from farhand_protocol.connection.address import Address
from farhand_protocol.connection.pipeline import Pipeline
from tests.support.cluster import gate
from tests.support.scripts import call
from tests.support.servers import free_port
from tests.support.waiting import until, wait_for_output, wait_for_state


@pytest.mark.parametrize("bad", [True, None, "\ud800", [1], pytest.param(10**5000, id="huge")])
def test_bad_argument_fails_only_its_own_call(shared, bad):
    async def calls():
        pipeline = Pipeline(Address(shared.url))
        replies = [
            pipeline.call("PING", "a"),
            pipeline.call("PING", bad),
            pipeline.call("PING", "\udc80"),
        ]
        try:
            return await asyncio.gather(*replies, return_exceptions=True)
        finally:
            await pipeline.close()

    first, failure, last = asyncio.run(calls())
    assert (first, type(failure), last) == (b"a", InvalidInput, b"\x80")


def test_failing_script_fails_only_its_own_call_of_a_bundle(shared):
    async def calls():
        pipeline = Pipeline(Address(shared.url))
        replies = [
            pipeline.run("claim", "nobody", 1, 1, "", ""),
            pipeline.run("submit"),
            pipeline.run("claim", "", 1, 1, "", ""),
        ]
        try:
            return await asyncio.gather(*replies, return_exceptions=True)
        finally:
            await pipeline.close()

    first, failure, last = asyncio.run(calls())
    assert (first, isinstance(failure, FarhandError), last) == ([-1], True, [-1])


@pytest.mark.slow
def test_worker_without_a_free_descriptor_keeps_its_lease_and_its_jobs(cluster, tmp_path):
    worker = cluster.worker("--lease", "3", "--heartbeat", "0.1")
    job = cluster.fleet.submit(f"{gate(tmp_path / 'go')}; seq 100000", max_memory="1G")
    wait_for_state(job, "running")
    process = psutil.Process(worker.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    renewals = set()
    until(lambda: renewals.add(cluster.fleet.workers()[0].seen_at) or len(renewals) > 12)
    unlucky = cluster.fleet.submit("true")
    assert os.strerror(24) in until(lambda: cluster.fleet.workers()[0].problem)
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    (tmp_path / "go").touch()
    assert job.wait().stdout.endswith(b"\n100000\n")
    assert unlucky.wait().state == "succeeded"


# Makes each duty's first two starts fail, as a bug would.
_FAILING_DUTIES = """
import farhand_worker.faults.containment as containment

keep_running = containment.Containment.keep_running

def with_faults(self, name, duty, *more):
    faults = [RuntimeError("secret"), KeyError("secret")]

    async def failing():
        if faults:
            raise faults.pop()
        await duty()

    return keep_running(self, name, failing, *more)

containment.Containment.keep_running = with_faults
"""


@pytest.mark.slow
def test_failed_duties_start_again_and_are_counted(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_FAILING_DUTIES)
    address = f"127.0.0.1:{free_port()}"
    worker = cluster.worker("--metrics", address, env={"PYTHONPATH": str(tmp_path)})
    job = cluster.fleet.submit("echo started; exec sleep 300")
    wait_for_output(job, b"started")
    assert job.kill().signal == "SIGTERM"
    bad = cluster.fleet.submit("true", delay="1h")
    cluster.redis.hset(f"farhand:job:{bad.id}", "due_at", "")
    assert bad.status().reason == "bad_record"

    def has_metric(line):
        with urllib.request.urlopen(f"http://{address}/metrics") as page:
            return line in page.read().decode().splitlines()

    until(lambda: has_metric("farhand_set_aside_jobs_total 1.0"))
    failures = worker.log.count("failed, and starts again")
    assert failures >= 18
    assert has_metric(f'farhand_contained_faults_total{{kind="duty"}} {failures}.0')
    assert "contained: the duty claim_jobs failed, and starts again: KeyError" in worker.log
    [check] = [each for each in cluster.fleet.doctor() if each.name == "contained"]
    assert (check.level, check.message.partition(";")[0]) == (
        "warning",
        f"duty {failures}, record 1",
    )


@pytest.mark.slow
def test_requests_writers_and_abandoned_probes_are_bounded(shared):
    redis, job = shared.redis, shared.fleet.submit("cat > /dev/null", stdin=True)
    wait_for_state(job, "running")
    for number in range(1100):
        call(redis, "request", job.id, f"r{number}", '{"type":"check_long_line"}')
        call(redis, "write", job.id, f"w{number}", 1, 1 << 20, 0, "x")
    for number in range(100):
        call(redis, "request", job.id, f"p{number}", '{"type":"examine","window":0}')
    assert redis.hlen(f"farhand:requests:{job.id}") == 1000 + 1000 + 64
    job.kill()
    job.remove()
    assert not [key for key in shared.stored_keys() if job.id in key]
