"""A creation outlives its client, and a second one ignores none of its options."""

import os
import signal

import pytest

from farhand import RequestRefused
from farhand_protocol.keys import KEY
from tests.support.cluster import gate
from tests.support.waiting import until, wait_for_output
from tests.workspaces.changes_support import repository, write


def status_of(fleet, name):
    return next((each for each in fleet.workspaces() if each.name == name), None)


def begin(cli, name, setup, *options, **keywords):
    setup = f"echo begun; {setup}"
    creator = cli.start("workspace", "create", name, "--setup", setup, *options, **keywords)
    assert creator.stdout.readline() == b"begun\n"
    return creator


def end_lease(cluster, name):
    cluster.redis.hset(KEY["workspace"] + name, "creating_until", 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_set_up_finishes_without_its_client(shared, fleet, cli, key, tmp_path, number):
    # It prints more than a reader may leave unread, so the dead client's hold has to lapse.
    setup = f"{gate(tmp_path / 'go')}; head -c 20000000 /dev/zero; echo done > made"
    creator = begin(cli, key, setup, env={"FARHAND_HOLD_TIMEOUT": "1"})
    creator.send_signal(number)
    assert creator.wait() == -number
    job = fleet.submit("cat made", workspace=key)
    turn = fleet.shell(key, workspace=key).submit("cat made")
    end_lease(shared, key)
    assert status_of(fleet, key).state == "creating"
    (tmp_path / "go").touch()
    assert [job.wait().stdout, turn.wait().stdout] == [b"done\n"] * 2
    assert (status_of(fleet, key).state, status_of(fleet, key).message) == ("ready", None)


def test_set_up_that_fails_without_its_client_says_so(fleet, cli, key, tmp_path):
    creator = begin(cli, key, f"{gate(tmp_path / 'go')}; echo broken; exit 3")
    creator.kill(), creator.wait()
    (tmp_path / "go").touch()
    assert fleet.run("true", workspace=key).status.reason == "bad_workspace"
    assert status_of(fleet, key).message == "its set-up failed (exit code 3)"
    [setup] = [each for each in fleet.jobs(workspace=key) if each.exit_code == 3]
    assert fleet.job(setup.id).wait().stdout == b"begun\nbroken\n"
    again = cli("workspace", "create", key)
    assert (again.returncode, b"its set-up failed" in again.stderr) == (125, True)


def test_set_up_finishes_while_its_client_is_cut_off(cluster, tmp_path):
    cluster.worker()
    proxy = cluster.proxy()
    creator = begin(cluster.cli, "w", gate(tmp_path / "go"), env={"FARHAND_URL": proxy.url})
    proxy.cut()
    end_lease(cluster, "w")
    (tmp_path / "go").touch()
    assert cluster.fleet.run("true", workspace="w").state == "succeeded"
    proxy.heal()
    assert creator.wait() == 0


@pytest.mark.slow
def test_set_up_fails_when_its_worker_dies_too(cluster):
    worker = cluster.worker()
    begin(cluster.cli, "w", "sleep 300").kill()
    cluster.lose(worker)
    until(lambda: status_of(cluster.fleet, "w").state == "failed")


def die_during_a_sync(cluster, tmp_path, *words):
    """Its git never answers, so the worker's side has begun and waits."""
    folder = repository(tmp_path / "repository", {"file": "synced"})
    write(tmp_path, {"bin/git": f"#!/bin/sh\n{gate(tmp_path / 'go')}"})
    (tmp_path / "bin/git").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "FARHAND_HOLD_TIMEOUT": "1"}
    client = cluster.cli.start("workspace", *words, cwd=folder, env=env)
    until(lambda: cluster.fleet.jobs(workspace="w", states=["running"]))
    client.kill(), client.wait()
    (tmp_path / "go").touch()
    return folder


def test_job_of_a_removed_workspace_leaves_its_namesake_alone(cluster, tmp_path):
    cluster.worker()
    space = cluster.fleet.workspace("w")
    late = space.submit(f"trap '' TERM; echo armed; {gate(tmp_path / 'go')}", grace=60)
    wait_for_output(late, b"armed")

    async def forget(client):
        store = client._backend.store.workspaces
        await store.remove(await store.find("w"))

    cluster.fleet._call(forget)
    space = cluster.fleet.workspace("w")
    (tmp_path / "go").touch()
    late.wait()
    assert space.run("true").state == "succeeded"


@pytest.mark.slow
def test_creation_that_died_before_its_set_up_begins_again(cluster, tmp_path):
    cluster.worker()
    folder = die_during_a_sync(cluster, tmp_path, "create", "w", "--sync", ".", "--setup", "false")
    end_lease(cluster, "w")
    space = cluster.fleet.workspace("w", sync=folder, setup="cp file made")
    assert space.read("made") == b"synced"


@pytest.mark.slow
def test_sync_whose_client_died_lets_go_of_the_workspace(cluster, tmp_path):
    cluster.worker()
    space = cluster.fleet.workspace("w")
    folder = die_during_a_sync(cluster, tmp_path, "sync", "w")
    until(lambda: not space.status().running)
    space.sync(folder)
    space.remove()


def test_set_up_without_its_sandbox_leaves_nothing(fleet, key):
    for lacking in ({"mounts": "/no/such/folder"}, {"image": "oci:/no/such/layout"}):
        with pytest.raises(RequestRefused, match="/no/such/"):
            fleet.workspace(key, setup="true", **lacking)
        assert status_of(fleet, key) is None


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"setup": "make other"}, "--setup"),
        ({"env": {"A": "secret-value"}}, "-e 'A'"),
        ({"env": {"B": "1"}}, "-e 'B'"),
        ({"queue": "other"}, "-q other"),
        ({"on": {"gpu": "a100"}}, "--on gpu=a100"),
        ({"idle_expiry": "2h"}, "--idle-expiry"),
        ({"move_after": "2m"}, "--move-after"),
        ({"secrets": "KEY"}, "--secret KEY"),
    ],
    ids=str,
)
def test_other_options_for_one_that_exists_are_refused(fleet, key, tmp_path, other, named):
    recipe = {"setup": "true", "env": {"A": "1"}, "move_after": "1h"}
    space = fleet.workspace(key, **recipe)
    (tmp_path / "new").touch()
    with pytest.raises(RequestRefused) as caught:
        fleet.workspace(key, sync=tmp_path, **recipe | other)
    assert named in str(caught.value)
    assert "secret-value" not in str(caught.value)
    assert space.list() == []


def test_options_that_it_has_are_accepted(fleet, key):
    recipe = {"setup": "echo ran >> log", "env": {"A": b"\xff", "B": "2"}, "queue": "default"}
    space = fleet.workspace(key, **recipe)
    fork = space.fork(f"{key}-2")
    for name in (key, fork.name):
        for same in (recipe, {}, {"env": {"B": "2"}}, {"idle_expiry": 3600}):
            assert fleet.workspace(name, **same).read("log") == b"ran\n"
    fleet.workspace(key, on={"worker": space.status().worker})
    with pytest.raises(RequestRefused, match="--setup"):
        fleet.workspace(fork.name, setup="other")


def test_set_up_for_one_that_a_job_made_is_refused(fleet, key):
    fleet.run("true", workspace=key, sandbox=True, check=True)
    with pytest.raises(RequestRefused, match="--setup"):
        fleet.workspace(key, setup="true")


@pytest.mark.parametrize(
    ("has", "asked", "named"),
    [
        ({"network": "host"}, {"allow_hosts": "a.test"}, "--network host"),
        ({"allow_hosts": ["a.test", "b.test"]}, {"allow_hosts": "a.test"}, "--allow-host b.test"),
        ({"mounts": "/var/tmp:rw"}, {"mounts": "/var/tmp"}, "--mount /var/tmp:rw"),
    ],
    ids=str,
)
def test_a_tighter_sandbox_than_it_has_is_refused(fleet, key, has, asked, named):
    space = fleet.workspace(key, **has)
    with pytest.raises(RequestRefused, match=f"also has {named}"):
        fleet.workspace(key, **asked)
    assert f"also has {named}" in fleet.run("true", workspace=key, **asked).status.message
    assert [space.run("true", **same).returncode for same in (has, {})] == [0, 0]
