"""Promise 2: when a job ends, none of its processes is alive."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.support.cluster import also_sandboxed, child, gate
from tests.support.waiting import (
    is_alive,
    named,
    processes_of,
    read_each,
    until,
    wait_for_output,
    wait_for_processes,
)

ESCAPIST = "(setsid sleep 300 &); trap '' TERM; sleep 300; :"
PORTABLE = {"FARHAND_PORTABLE_PROCESSES": "1"}


@also_sandboxed
def test_nothing_left_behind(fleet):
    job = fleet.submit(ESCAPIST)
    wait_for_processes(job, "sleep", 2)
    status = job.kill(grace=0.2)
    assert (status.state, status.signal) == ("killed", "SIGKILL")
    assert processes_of(job.id) == []


@also_sandboxed
def test_kill_starts_with_term(fleet):
    job = fleet.submit(child("reports_signals"), grace=300)
    wait_for_output(job, b"armed")
    job.kill()
    result = job.wait()
    assert (result.state, result.returncode, result.stdout) == ("killed", 42, b"armed\nSIGTERM\n")


def test_a_second_kill_shortens_the_grace(cli, fleet):
    job = fleet.submit("trap 'echo got' TERM; echo armed; while :; do sleep 0.05; done")
    wait_for_output(job, b"armed")
    patient = cli.start("kill", "--grace", "1h", job.id)
    wait_for_output(job, b"got")
    assert job.kill(grace=0).signal == "SIGKILL"
    assert patient.wait() == 0


@also_sandboxed
def test_stopped_job_gets_its_term(fleet):
    job = fleet.submit(["sleep", "300"], grace=300)
    [sleep] = wait_for_processes(job, "sleep", 1)
    job.send_signal("STOP")
    until(lambda: sleep.status() == psutil.STATUS_STOPPED)
    assert job.kill().signal == "SIGTERM"


@also_sandboxed
def test_timeout_ends_a_pipeline_and_keeps_output(fleet):
    result = fleet.run("echo before; sleep 300 | cat", timeout=3)
    assert (result.state, result.reason, result.stdout) == ("timed_out", "timeout", b"before\n")
    assert processes_of(result.id) == []


@pytest.mark.parametrize(
    "background",
    ["sleep 300", "setsid sleep 300", "while :; do echo more >&2; sleep 0.01; done"],
)
def test_job_ends_with_its_first_process(fleet, background):
    result = fleet.run(f"{background} & echo started")
    assert (result.state, result.returncode, result.stdout) == ("succeeded", 0, b"started\n")
    assert result.status.leftovers >= 1
    assert processes_of(result.id) == []


def test_leftover_that_finishes_by_itself_is_heard(fleet):
    result = fleet.run("(while kill -0 $$ 2>/dev/null; do :; done; echo late) & echo early")
    assert (result.stdout, result.status.leftovers) == (b"early\nlate\n", 0)


def test_timeout_does_not_rewrite_a_command_that_has_exited(fleet):
    result = fleet.run("trap '' TERM; sleep 300 & exit 0", timeout=2, grace=2)
    assert result.state == "succeeded"


def test_process_that_keeps_changing_its_pid(fleet):
    job = fleet.submit(child("respawns"))
    wait_for_output(job, b"armed")
    assert job.kill(grace=0.1).message is None
    assert processes_of(job.id) == []


@pytest.mark.parametrize(
    ("env", "sandboxed"),
    [({}, False), ({}, True), (PORTABLE, False)],
    ids=["linux", "sandboxed", "portable"],
    indirect=["sandboxed"],
)
def test_killed_worker_leaves_nothing(cluster, env):
    worker = cluster.worker(env=env)
    job = cluster.fleet.submit("trap '' TERM; sleep 300 | sleep 300" if env else ESCAPIST)
    wait_for_processes(job, "sleep", 2)
    family = psutil.Process(worker.process.pid).children(recursive=True)
    cluster.lose(worker)
    until(lambda: not any(map(is_alive, family)), "the keepers and the job to go")
    assert (job.wait().state, job.status().reason) == ("lost", "worker_lost")


@also_sandboxed
def test_job_that_kills_its_keeper_leaves_nothing_and_harms_no_other(cluster, tmp_path):
    # The shell's own child becomes the worker's, and is a stranger to every job.
    worker = cluster.worker(prefix=["sh", "-c", 'sleep 300 & exec "$@"', "sh"])
    children = psutil.Process(worker.process.pid).children()
    [stranger] = named("sleep", children)
    cluster.callback(stranger.kill)
    bystander = cluster.fleet.submit(gate(tmp_path / "go"))
    result = cluster.fleet.run("(setsid sleep 300 &); sleep 300 & kill -KILL $PPID; wait")
    assert (result.state, result.reason) == ("lost", "keeper_died")
    assert processes_of(result.id) == []
    assert is_alive(stranger)
    (tmp_path / "go").touch()
    assert bystander.wait().state == "succeeded"


@also_sandboxed
def test_keeper_survives_other_signals_from_its_job(fleet):
    result = fleet.run("for s in TERM INT HUP USR1 TSTP STOP; do kill -$s $PPID; done; echo ok")
    assert (result.state, result.stdout) == ("succeeded", b"ok\n")


def test_keepers_are_reused_and_replaced(cluster):
    cluster.worker("--slots", "1")
    first, second = (int(cluster.fleet.run("echo $PPID").stdout) for _ in range(2))
    assert first == second
    keeper = psutil.Process(first)
    fork_server = keeper.parent()
    fork_server.kill()
    keeper.kill()
    until(lambda: not keeper.is_running() and not fork_server.is_running())
    assert int(cluster.fleet.run("echo $PPID").stdout) != first


def test_worker_as_pid_1_leaves_no_zombies(cluster):
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a pid namespace")
    worker = cluster.worker(prefix=unshare)
    assert cluster.fleet.run("for i in {1..200}; do (sleep 0.1 &); done").state == "succeeded"
    assert cluster.fleet.run("(sleep 300 &); kill -KILL $PPID").state == "lost"
    family = psutil.Process(worker.process.pid).children(recursive=True)
    assert psutil.STATUS_ZOMBIE not in read_each(family, "status").values()
    assert named("sleep", family) == []


def test_late_request_never_reaches_the_keepers_next_job(cluster, tmp_path):
    cluster.worker("--slots", "1")
    first = cluster.fleet.submit(["true"])
    first.wait()
    second = cluster.fleet.submit(f"echo armed; {gate(tmp_path / 'go')}")
    wait_for_output(second, b"armed")
    assert first.kill(grace=0).state == "succeeded"
    (tmp_path / "go").touch()
    assert second.wait().state == "succeeded"


class TestWithoutSubreapers:
    @pytest.mark.slow
    def test_kill_reaches_a_child_in_another_session(self, cluster):
        cluster.worker(env=PORTABLE)
        job = cluster.fleet.submit("setsid sleep 300 & trap '' TERM; sleep 300; :")
        escaped = min(wait_for_processes(job, "sleep", 2), key=lambda each: each.pid)
        assert os.getsid(escaped.pid) == escaped.pid
        assert job.kill(grace=0.1).returncode == -signal.SIGKILL
        until(lambda: processes_of(job.id) == [])

    @pytest.mark.slow
    def test_leftovers_in_the_group_are_ended(self, cluster):
        cluster.worker(env=PORTABLE)
        result = cluster.fleet.run("sleep 300 & echo started")
        assert (result.state, result.status.leftovers) == ("succeeded", 1)
        assert processes_of(result.id) == []
