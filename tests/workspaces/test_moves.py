"""Checkpoints, and a workspace's move to another worker."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from farhand import Notice, RequestRefused, TurnError
from farhand_worker.workspaces.checkpoints.conversations import copy_newer
from tests.support.cluster import also_sandboxed, child
from tests.support.waiting import is_alive, named, until
from tests.workspaces.copies_support import drain

SETUP = "echo $FARHAND_WORKER > built"


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    script = """git init -q; git config user.name Ann; git config user.email ann@example.com
        echo built > .gitignore; echo old > kept; echo x > doomed
        git add .; git commit -qm first"""
    subprocess.run(script, shell=True, cwd=folder, check=True)
    return folder


@pytest.mark.slow
@also_sandboxed
def test_promise_14_a_drain_moves_everything_and_runs_no_set_up(cluster, start, repository):
    first = start("a")
    space = cluster.fleet.workspace("w", sync=repository, setup=SETUP)
    space.run(
        "git rm -q doomed; git commit -qm second; echo new > kept; ln -s kept link", check=True
    )
    patch, time = space.diff(), space.run("stat -c %y kept").stdout
    start("b")
    drain(first)
    job = space.submit("cat link built; git log --format=%s; stat -c %y kept")
    result = job.wait()
    assert result.stdout == b"new\nw1\nsecond\nfirst\n" + time
    assert (result.status.restored, space.run("true").status.restored) == (True, False)
    assert [
        "its checkpoint of" in each.message for each in job.events() if isinstance(each, Notice)
    ] == [True]
    assert space.diff() == patch
    assert space.checkpoint().message is None


@pytest.mark.slow
def test_copy_that_comes_back_takes_no_job_and_its_changes_are_set_aside(cluster, start, disks):
    first = start("a")
    space = cluster.fleet.workspace("w", move_after=0.1)
    space.write("saved", "yes")
    old = Path(space.checkpoint().path)
    cluster.lose(first)
    (old / "unsaved").write_text("mine")
    start("b")
    until(lambda: [each.name for each in cluster.fleet.workers()] == ["w2"])
    assert space.read("saved") == b"yes"
    result = space.run("ls")
    assert (result.stdout, result.status.restored) == (b"saved\n", True)
    start("a")
    assert str(old) in until(lambda: space.status().message)
    assert any(str(old) in check.message for check in cluster.fleet.doctor())
    assert ((old / "unsaved").read_text(), space.run("ls").status.worker) == ("mine", "w2")
    space.remove(force=True)
    until(lambda: not list(disks.glob("[ab]/*/w-*")))
    assert not [key for key in cluster.stored_keys() if "chunk" in key or "archive" in key]


@pytest.mark.slow
def test_background_processes_of_a_copy_end_when_its_worker_comes_back(cluster, start):
    first = start("a")
    space = cluster.fleet.workspace("w", move_after=0.1)
    space.run("sleep 600 &", check=True)
    family = psutil.Process(first.process.pid).children
    [left] = until(lambda: named("sleep", family(recursive=True)))
    space.checkpoint()
    first.signal(signal.SIGSTOP)
    cluster.end_lease(first)
    start("b")
    until(lambda: [each.name for each in cluster.fleet.workers()] == ["w2"])
    assert (space.run("true").status.worker, is_alive(left)) == ("w2", True)
    first.signal(signal.SIGCONT)
    until(lambda: not is_alive(left), "the copy's process to end")


@pytest.mark.slow
def test_it_waits_for_a_worker_that_has_not_been_gone_for_long(cluster, start):
    first = start("a")
    (space := cluster.fleet.workspace("w")).checkpoint()
    cluster.lose(first)
    start("b")
    until(lambda: len(cluster.fleet.workers()) == 1)
    job = space.submit("true")
    assert (cluster.fleet.run("true").state, job.status().state) == ("succeeded", "queued")
    start("a")
    assert (job.wait().status.worker, job.status().restored) == ("w3", False)


@pytest.mark.slow
def test_checkpoint_that_does_not_fit_is_reported_and_the_work_goes_on(cluster, start):
    start("a", "--max-data", "4M")
    space = cluster.fleet.workspace("w")
    Path(space.checkpoint().path, "big").write_bytes(os.urandom(2 << 20))
    with pytest.raises(RequestRefused, match="'big'"):
        space.checkpoint()
    assert "not saved" in space.status().message
    space.run("rm big", check=True)
    assert space.checkpoint().message is None


def test_checkpoint_is_not_stored_before_its_upload_ends(cluster):
    """A worker that died between the two would leave the upload behind."""
    proxy = cluster.proxy()
    cluster.worker(url=proxy.url)
    space = cluster.fleet.workspace("w")
    proxy.lag_at("end_upload")
    space.submit("touch file")
    until(lambda: proxy.held)
    assert not cluster.redis.hget("farhand:workspace:w", "checkpoint")
    proxy.heal()
    until(lambda: cluster.redis.hget("farhand:workspace:w", "checkpoint"))
    until(lambda: not cluster.redis.exists("farhand:uploads"))


@pytest.mark.slow
def test_session_ask_says_that_its_workspace_was_restored(cluster, start):
    first = start("a")
    cluster.fleet.workspace("w").write("file", "")
    drain(first)
    start("b")
    asked = cluster.cli("session", "ask", "s", "-w", "w", "hi", "--", *child("fake_claude"))
    assert b"workspace w was restored here from its checkpoint of 2" in asked.stderr
    assert asked.stderr.count(b"restored") == 1


@pytest.mark.slow
@also_sandboxed
@pytest.mark.parametrize("next_disk", ["b", "a"], ids=["another machine", "a replaced container"])
def test_claudes_conversation_moves_too(cluster, tmp_path, disks, next_disk):
    def start(disk, home):
        return cluster.worker("--data", disks / disk, env={"HOME": f"{tmp_path}/{home}"})

    # The stand-in keeps its transcript in its directory, so that becomes the one that Claude uses.
    text = 'mkdir -p "${to:=$HOME/.claude/projects/${PWD//[^A-Za-z0-9]/-}}"; cd "$to"; exec "$@"'
    command = ["bash", "-c", text, "bash", *child("fake_claude")]
    first = start("a", "old-home")
    agent = cluster.fleet.workspace("w").session("s", command)
    agent.ask("hello")
    drain(first)
    start(next_disk, "new-home")
    assert agent.ask("history").text == "hello"


def test_interrupted_copy_of_a_conversation_never_replaces_the_whole(tmp_path, monkeypatch):
    def copy_a_part(source, target, **_):
        Path(target).write_text("one")
        raise KeyboardInterrupt

    (live := tmp_path / "live").mkdir()
    (live / "talk").write_text("one two")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_a_part)
        with pytest.raises(KeyboardInterrupt):
            copy_newer(live, tmp_path / "saved")
    copy_newer(tmp_path / "saved", live)
    assert {path.name: path.read_text() for path in live.iterdir()} == {"talk": "one two"}


def test_home_that_cannot_take_the_conversations_is_named(cluster, tmp_path):
    (tmp_path / ".claude").touch()
    cluster.worker(env={"HOME": str(tmp_path)})
    space = cluster.fleet.workspace("w")
    (Path(space.checkpoint().path).parent / "conversations/files").mkdir(parents=True)
    with pytest.raises(TurnError, match=r"conversations cannot be copied: .*/\.claude"):
        space.session("s", child("fake_claude")).ask("hello")


def test_checkpoint_of_a_folder_that_has_gone_is_refused(cluster, start):
    start("a")
    shutil.rmtree((space := cluster.fleet.workspace("w")).checkpoint().path)
    with pytest.raises(RequestRefused, match=r"could not be saved: .* has no folder"):
        space.checkpoint()


@pytest.mark.slow
def test_synced_file_that_git_ignores_moves_too(cluster, start, repository):
    first = start("a")
    (repository / "built").write_text("my only copy")
    space = cluster.fleet.workspace("w", sync=repository, include="built")
    drain(first)
    start("b")
    assert (space.apply(), (repository / "built").exists()) == ([], True)


@pytest.mark.slow
def test_edit_that_keeps_size_and_time_moves_too(cluster, start):
    first = start("a")
    space = cluster.fleet.workspace("w")
    space.run("echo old > file; touch -d 2020-01-01 file", check=True)
    space.checkpoint()
    space.run("echo new > file; touch -d 2020-01-01 file", check=True)
    drain(first)
    start("b")
    assert space.read("file") == b"new\n"


@pytest.mark.slow
def test_drain_moves_what_a_background_process_wrote_last(cluster, start):
    first = start("a")
    space = cluster.fleet.workspace("w")
    space.run("(trap 'echo flushed > db; exit' TERM; touch armed; sleep 300 & wait) &", check=True)
    until(lambda: os.path.exists(Path(space.status().path, "armed")))
    space.checkpoint()
    until(lambda: not [key for key in cluster.stored_keys() if ":unsaved:" in key])
    drain(first)
    start("b")
    assert space.read("db") == b"flushed\n"


@pytest.mark.slow
def test_fork_of_a_workspace_that_has_just_moved(cluster, start, repository):
    first = start("a")
    space = cluster.fleet.workspace("w", sync=repository, setup=SETUP)
    drain(first)
    start("b")
    assert space.fork("f").run("cat kept built").stdout == b"old\nw1\n"


@pytest.mark.slow
def test_apply_says_that_it_brings_a_checkpoint(cluster, start, repository):
    first = start("a")
    cluster.fleet.workspace("w", sync=repository, move_after=0.1).checkpoint()
    cluster.lose(first)
    start("b")
    until(lambda: [each.name for each in cluster.fleet.workers()] == ["w2"])
    assert b"its checkpoint of" in cluster.cli("apply", "w", cwd=repository).stderr
