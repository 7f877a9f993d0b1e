"""A sync replaces nobody else's files, changes no waiting job's tree, and survives a kill."""

import os
import shutil
import signal
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from farhand import RequestRefused
from tests.support.cluster import gate
from tests.support.waiting import until
from tests.workspaces.changes_support import snapshot, write
from tests.workspaces.test_checkout import STATE, commit, init, sh


@pytest.fixture
def here(tmp_path):
    commit(folder := init(tmp_path / "here"), "a", "b")
    return folder


@pytest.fixture
def space(fleet, here):
    yield (space := fleet.workspace(uuid.uuid4().hex, sync=here))
    space.remove(force=True)


def test_another_user_needs_force(cli, space, here):
    write(here, {"a": "theirs"})
    other = {"env": {"FARHAND_USER": "somebody-else"}, "cwd": here}
    refused = cli("run", "-w", space.name, "--sync", ".", "true", **other)
    assert (refused.returncode, space.read("a")) == (125, b"x\n")
    assert f"`farhand workspace sync {space.name} --force`".encode() in refused.stderr
    assert cli("workspace", "sync", space.name, "--force", **other).returncode == 0
    assert space.read("a") == b"theirs"


@pytest.mark.slow
def test_another_repository_or_folder_needs_force(space, here, tmp_path):
    commit(unrelated := init(tmp_path / "unrelated"), "z")
    one, two = (write(tmp_path / name, {name: ""}) for name in ("one", "two"))
    for folder, kind in [(unrelated, "repository"), (one, "repository"), (two, "folder")]:
        before = snapshot(there := Path(space.status().path))
        with pytest.raises(RequestRefused, match=f"was synced from another {kind}"):
            space.sync(folder)
        assert snapshot(there) == before
        space.sync(folder, force=True)
        assert snapshot(there) == snapshot(folder)
    commit(init(two / "inner"), "y")
    sh(two, "git init -q; git -c user.name=A -c user.email=a@b commit -q --allow-empty -m first")
    space.sync(two)


@pytest.mark.slow
def test_another_clone_of_the_repository_is_welcome(space, here, tmp_path):
    sh(tmp_path, "git clone -q here behind")
    commit(here, "unpushed")
    space.sync()
    space.sync(tmp_path / "behind")
    for name in ("c", "d"):
        head = commit(here, name)
        sh(tmp_path, f"git clone -q --depth 1 file://{here} shallow-{name}")
        space.sync(tmp_path / f"shallow-{name}")
    assert space.run("git rev-parse HEAD", text=True).stdout.strip() == head


def test_waiting_job_keeps_the_tree_that_it_was_submitted_with(fleet, space, here, tmp_path):
    blocker = fleet.submit(gate(tmp_path / "go"))
    options = {"workspace": space.name, "sync": here}
    first = fleet.submit("cat a", after=[blocker.id], **options)
    (here / "a").touch()
    second = fleet.submit("cat a", after=[blocker.id], **options)
    write(here, {"a": "edited"})
    with pytest.raises(RequestRefused, match=f"job {second.id} still waits.* would change 'a'"):
        fleet.submit("cat a", **options)
    (tmp_path / "go").touch()
    assert first.wait().stdout == second.wait().stdout == b"x\n"
    assert fleet.run("cat a", **options).stdout == b"edited"


def test_running_job_keeps_its_tree_for_its_retries(fleet, space, here, tmp_path):
    options = {"workspace": space.name, "sync": here}
    job = fleet.submit(f"{gate(tmp_path / 'go')}; cat a; false", retries=1, **options)
    until(lambda: job.status().state == "running")
    write(here, {"a": "edited"})
    with pytest.raises(RequestRefused, match=f"job {job.id} still waits"):
        fleet.submit("cat a", **options)
    (tmp_path / "go").touch()
    last = job.wait()
    assert (last.status.attempt, last.stdout) == (2, b"x\n")


@pytest.mark.slow
@pytest.mark.parametrize("step", ["read-tree", "update-ref"])
@pytest.mark.parametrize("victim", ["worker", "sync"])
def test_killed_sync_is_rolled_back(cluster, here, tmp_path, victim, step):
    # This git halts the sync that has called it, once the files are written and the step is taken.
    halt = f'case "$*" in *{step}*) rm {tmp_path}/armed && kill -STOP $PPID && echo $PPID > $0.pid'
    write(tmp_path, {"bin/git": f'#!/bin/sh\n{shutil.which("git")} "$@" || exit\n{halt}; esac; :'})
    (tmp_path / "bin/git").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    worker = cluster.worker(env=env)
    space = cluster.fleet.workspace("w", sync=here)
    there = write(Path(space.status().path), {"own": "work"})
    before = snapshot(there), sh(there, f"{STATE}; git branch")
    sh(here, "git checkout -qb topic; git rm -q b; mkdir new; git tag v1")
    commit(here, "a", "new/c")
    (tmp_path / "armed").touch()
    client = cluster.cli.start("workspace", "sync", "w", cwd=here)
    note = tmp_path / "bin/git.pid"
    until(lambda: note.exists() and note.read_text())
    assert (there / "new/c").exists()
    if victim == "worker":
        worker.kill()
    with suppress(ProcessLookupError):
        os.kill(int(note.read_text()), signal.SIGKILL)
    if victim == "worker":
        client.kill()
        cluster.worker(env=env)
    else:
        assert client.wait() == 125
        space.run("true")
    assert (snapshot(there), sh(there, f"{STATE}; git branch")) == before
    assert space.diff().count(b"diff --git") == 1
    space.sync()
    assert sh(there, f"rm own; {STATE}") == sh(here, STATE)
