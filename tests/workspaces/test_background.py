"""What a job leaves running in a workspace, and each way in which that ends."""

import asyncio
import signal
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from farhand.aio.backend import Backend
from farhand.aio.workspaces.stop import stop
from tests.support.cluster import also_sandboxed, gate
from tests.support.waiting import is_alive, processes_of, processes_printed, until, wait_for_output


@pytest.fixture
def name(shared):
    yield (name := uuid.uuid4().hex)
    with_backend(shared, remove, name)


def with_backend(cluster, function, *arguments):
    async def call():
        backend = Backend(cluster.url)
        try:
            return await function(backend, *arguments)
        finally:
            await backend.close()

    return asyncio.run(call())


async def remove(backend, name):
    for space in await backend.store.workspaces.read(name):
        await backend.store.workspaces.remove(space)


def leave(fleet, name, text="setsid sleep 600 &", **options):
    """Return the processes that the job has left."""
    result = fleet.workspace(name).run(text, check=True, **options)
    # In the middle of an exec, a process shows no variables.
    return until(lambda: processes_of(result.status.id), "what the job has left")


@pytest.mark.parametrize("tty", [False, True])
def test_leftover_may_write_after_its_job_and_its_keeper_goes_with_it(fleet, name, tmp_path, tty):
    flood = "head -c 3000000 /dev/zero"
    floods = f"{flood} && {flood} >&2" + (f" && {flood} >/dev/tty" if tty else "")
    text = f"echo $PPID; ({gate(tmp_path / 'go')}; {floods} && touch {tmp_path}/done) &"
    keeper = psutil.Process(int(fleet.workspace(name).run(text, tty=tty, check=True).stdout))
    (tmp_path / "go").touch()
    until((tmp_path / "done").exists)
    until(lambda: not is_alive(keeper))


def test_job_that_does_not_exit_by_itself_takes_its_own_only(fleet, name):
    earlier = leave(fleet, name)
    killed = fleet.submit("trap 'exit 0' TERM; setsid sleep 600 & echo armed; wait", workspace=name)
    timed_out = fleet.submit("setsid sleep 600 & wait", workspace=name, timeout=0.1)
    signalled = fleet.submit("setsid sleep 600 & kill -9 $$", workspace=name)
    wait_for_output(killed, b"armed")
    killed.kill()
    for job in (killed, timed_out, signalled):
        job.wait()
        assert not processes_of(job.id)
    assert all(map(is_alive, earlier))


@also_sandboxed
def test_stop_ends_everything_and_keeps_the_files(shared, fleet, name, key):
    left = leave(fleet, name, "echo kept > note; trap '' TERM; setsid sleep 600 &", grace=0.1)
    shell = fleet.shell(key, workspace=name)
    left += processes_printed(shell, "sleep 600 & echo $!")
    job = fleet.submit("echo armed; sleep 600", workspace=name, retries=2)
    wait_for_output(job, b"armed")
    with_backend(shared, stop, name)
    assert not any(map(is_alive, left))
    assert not processes_of(job.id)
    assert (job.status().state, job.status().message) == ("killed", "its workspace was stopped")
    assert shell.run("cat note").stdout == b"kept\n"


def test_stop_ends_a_shell_in_the_middle_of_a_command(shared, fleet, name, key):
    turn = fleet.workspace(name).shell(key).submit("echo armed; sleep 600")
    wait_for_output(turn, b"armed")
    with_backend(shared, stop, name)
    assert turn.status().state == "killed"


def test_removal_ends_them_before_the_folder_goes(shared, fleet, name, tmp_path):
    fleet.workspace(name).run("touch note")
    folder = Path(fleet.workspace(name).status().path)
    watch = f"trap 'ls > {tmp_path}/saw; exit' TERM; touch armed; sleep 600 & wait"
    left = leave(fleet, name, f"({watch}) & {gate('armed')}")
    with_backend(shared, remove, name)
    until(lambda: not folder.exists())
    assert not any(map(is_alive, left))
    assert "note" in (tmp_path / "saw").read_text()


def test_rm_returns_when_they_have_gone(cli, fleet, name):
    left = leave(fleet, name)
    assert cli("workspace", "rm", name).returncode == 0
    assert not any(map(is_alive, left))


def test_what_a_setup_leaves_lives_on(cli, name):
    done = cli("workspace", "create", name, "--setup", "sleep 600 & echo $!")
    left = psutil.Process(int(done.stdout.split()[0]))
    assert is_alive(left)
    assert cli("workspace", "stop", name).returncode == 0
    assert not is_alive(left)


def test_they_end_when_the_workspace_is_idle(cli, fleet, name, tmp_path):
    assert b"idle expiry" in cli("workspace", "create", name, "--idle-expiry", "soon").stderr
    cli("workspace", "create", name, "--idle-expiry", "0.1", check=True)
    wait_for_output(fleet.submit(f"echo armed; {gate(tmp_path / 'go')}", workspace=name), b"armed")
    [left] = leave(fleet, name)
    fleet.run("sleep 0.3", workspace=name)
    assert is_alive(left)
    (tmp_path / "go").touch()
    until(lambda: not is_alive(left))


@pytest.mark.slow
@also_sandboxed
def test_they_are_not_idle_while_they_compute(fleet, name):
    fleet.workspace(name, idle_expiry=2)
    compute = "import time\nwhile time.process_time() < 3: pass\nopen('finished', 'w')"
    left = leave(fleet, name, f'({sys.executable} -c "{compute}"; sleep 600) &')
    until(lambda: not any(map(is_alive, left)), timeout=90)
    assert fleet.run("ls", workspace=name).stdout == b"finished\n"


@also_sandboxed
def test_they_end_if_their_keeper_is_killed(fleet, name):
    [left] = leave(fleet, name)
    left.parent().kill()
    until(lambda: not is_alive(left))


@pytest.mark.slow
@pytest.mark.parametrize("portable", ["", "1"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_they_hold_no_slot_and_end_with_their_worker(cluster, tmp_path, number, portable):
    options = ("--data", str(tmp_path / "data"), "--slots", "1", "--cpus", "1")
    worker = cluster.worker(*options, env={"FARHAND_PORTABLE_PROCESSES": portable})
    left = [each for _ in "12" for each in leave(cluster.fleet, "w", "sleep 600 &", cpus=1)]
    assert all(map(is_alive, left))
    worker.signal(number)
    worker.process.wait()
    until(lambda: not any(map(is_alive, left)), timeout=0 if number == signal.SIGTERM else 30)
