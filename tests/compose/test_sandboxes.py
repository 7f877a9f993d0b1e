"""Sandboxes work on the `sandbox-worker` service, and under Docker's defaults they are refused."""

import re

import pytest

from tests.compose.containers import docker
from tests.compose.stack import CHECKOUT, DRAIN_TIMEOUT
from tests.support.images import MORE_PROGRAMS, base_layer
from tests.support.waiting import until

CURE = ("seccomp=unconfined", "apparmor=unconfined", "systempaths=unconfined")
PING = "redis-cli -h {} ping 2>&1"
READ_ENVIRONMENTS = "cat /proc/[0-9]*/environ 2>/dev/null; true"


def start_sandbox_worker(stack):
    stack.compose("up", "--detach", "--no-deps", "sandbox-worker")
    [worker] = stack.containers("sandbox-worker")
    until(lambda: stack.worker_states().get(worker.name), "the sandboxing worker to join")
    return worker


def remove_sandbox_worker(stack):
    for worker in stack.containers("sandbox-worker"):
        docker("stop", worker.name)
        print(docker("logs", worker.name))
        docker("rm", worker.name)


@pytest.fixture(scope="class")
def worker(session_stack):
    session_stack.repair()
    try:
        yield start_sandbox_worker(session_stack)
    finally:
        remove_sandbox_worker(session_stack)


@pytest.fixture(params=["job", "workspace"])
def run_inside(request, session_stack, worker):
    """Neither asks for a sandbox: the worker requires it."""
    fleet, on = session_stack.fleet, {"worker": worker.name}
    if request.param == "job":
        yield lambda command: fleet.run(command, on=on, text=True)
    else:
        space = fleet.workspace("boxed", on=on)
        yield lambda command: space.run(command, text=True)
        space.remove(force=True)


class TestSandboxWorker:
    def test_it_has_eight_capabilities_and_its_jobs_have_none(self, worker, run_inside):
        def count(status, name):
            return int(re.search(rf"{name}:\s+(\w+)", status)[1], 16).bit_count()

        assert count(worker.shell("cat /proc/1/status"), "CapBnd") == 8
        assert count(run_inside("cat /proc/self/status").stdout, "CapBnd") == 0
        assert worker.inspect()["Config"]["StopTimeout"] == DRAIN_TIMEOUT + 30

    def test_it_offers_real_root_builds_and_the_public_network(self, session_stack, worker):
        [status] = (each for each in session_stack.fleet.workers() if each.sandbox)
        assert status.sandbox_lacks.keys() <= {"cgroup"}

    def test_root_in_a_built_image_has_other_users(self, session_stack, worker, tmp_path):
        (tmp_path / "root.tar.gz").write_bytes(base_layer(MORE_PROGRAMS)[1])
        dockerfile = tmp_path / "Dockerfile"
        dockerfile.write_text("FROM scratch\nADD root.tar.gz /\nRUN >/f; chown 7 /f\n")
        result = session_stack.fleet.run("stat -c %u /f; id -u", dockerfile=dockerfile, run_as="8")
        assert result.stdout == b"7\n8\n", result.status.message

    def test_it_has_the_other_workers_options_and_a_volume_of_its_own(self, session_stack, worker):
        own, other = worker.inspect(), session_stack.workers[0].inspect()
        differences = set(own["Config"]["Cmd"]) ^ set(other["Config"]["Cmd"])
        assert differences == {"--require-sandbox"}
        assert own["Mounts"][0]["Name"] != other["Mounts"][0]["Name"]

    def test_it_alone_offers_sandboxes_and_images(self, session_stack, worker):
        workers = session_stack.fleet.workers()
        assert [(each.name, each.images) for each in workers if each.sandbox] == [
            (worker.name, True)
        ]

    def test_a_job_that_asks_for_a_sandbox_finds_it(self, session_stack, worker):
        assert session_stack.producer("run", "--sandbox", "--", "hostname").stdout == "sandbox\n"

    def test_a_workspace_keeps_its_files(self, session_stack, worker, tmp_path):
        (tmp_path / "note").write_text("old\n")
        space = session_stack.fleet.workspace("edited", sync=tmp_path, sandbox=True)
        assert space.run("hostname > note", check=True).status.worker == worker.name
        space.stop()
        space.apply()
        assert (tmp_path / "note").read_text() == "sandbox\n"
        space.remove(force=True)

    def test_redis_is_out_of_reach(self, session_stack, worker, run_inside):
        networks = session_stack.redis.inspect()["NetworkSettings"]["Networks"]
        ping = PING.format(networks[session_stack.network]["IPAddress"])
        assert "NOAUTH" in worker.shell(ping)
        assert "Network is unreachable" in run_inside(ping).stdout

    def test_the_password_is_out_of_reach(self, session_stack, worker, run_inside):
        assert session_stack.password in worker.shell(READ_ENVIRONMENTS)
        seen = run_inside(READ_ENVIRONMENTS).stdout
        assert ("FARHAND_JOB_ID" in seen, session_stack.password in seen) == (True, False)

    def test_the_workers_network_is_refused(self, session_stack, worker):
        result = session_stack.fleet.run("true", network="host")
        assert (result.state, result.reason) == ("failed", "no_sandbox")


def test_on_the_default_workers_a_sandboxed_job_waits_and_is_told_the_cure(stack):
    job = stack.fleet.submit("hostname", sandbox=True)
    why, doctor = stack.producer("why", job.id).stdout, stack.producer("doctor", check=False).stdout
    print(why, doctor)
    assert why.count("offers no sandbox: it may not make a user namespace: ") == 1
    assert "0 of 3 workers offer them" in doctor
    compose_file = (CHECKOUT / "docker-compose.yml").read_text()
    assert all(option in text for option in CURE for text in (why, doctor, compose_file))
    assert job.status().state == "queued"
    try:
        start_sandbox_worker(stack)
        assert job.wait(text=True, check=True).stdout == "sandbox\n"
    finally:
        remove_sandbox_worker(stack)
