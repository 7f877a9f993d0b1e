"""Snapshots, and the workspaces, jobs and batches that start from one."""

import json

import pytest

from farhand import InvalidInput, RequestRefused
from tests.support.cluster import also_sandboxed, gate
from tests.support.waiting import until, wait_for_state
from tests.workspaces.copies_support import EDITABLE, said, saved_keys


@also_sandboxed
def test_promise_14_a_snapshot_is_fixed_and_outlives_its_source(cluster, start, project, disks):
    start("a")
    fleet = cluster.fleet
    space = fleet.workspace("base", sync=project, setup=EDITABLE, env={"A": "b"})
    assert (taken := space.snapshot("ready")).workspace == "base"
    space.write("code", "later\n")
    space.remove(force=True)
    fork = fleet.workspace("fork", source="ready", setup="echo own > mark")
    assert said(fork, ".venv/test; cat mark; echo $A") == "good\nown\nb\n"
    assert fleet.snapshots() == [taken]
    assert fleet.remove_snapshot("ready") == taken
    assert said(fork.fork("second"), ".venv/test; cat mark") == "good\nown\n"
    for name in ("fork", "second"):
        fleet.workspace(name).remove(force=True)
    until(lambda: not saved_keys(cluster))
    until(lambda: not [*disks.glob("a/*/[!.i]*"), *disks.glob("a/*/.[cs]*/*")])


@also_sandboxed
def test_each_job_gets_a_copy_that_is_thrown_away(cluster, start, project, disks, tmp_path):
    start("a")
    fleet = cluster.fleet
    fleet.workspace("base", sync=project, setup=EDITABLE).snapshot("ready")
    command = "echo {shard} >> code; .venv/test > out; sleep 300 >/dev/null 2>&1 &"
    arguments = "--from", "ready", "--shards", "6", "--collect", "out", "--out", tmp_path / "got"
    assert cluster.cli("map", *arguments, "-c", command).returncode == 0
    outputs = sorted(each.read_text() for each in (tmp_path / "got").glob("*/out"))
    assert outputs == [f"good\n{shard}\n" for shard in range(1, 7)]
    assert fleet.run(".venv/test", source="base").stdout == b"good\n"
    assert [each.name for each in fleet.workspaces()] == ["base"]
    until(lambda: not list(disks.glob("a/*/+job-*")))


def test_queued_job_keeps_its_source_as_it_was(cluster, start, tmp_path):
    start("a", "--slots", "1")
    fleet = cluster.fleet
    (space := fleet.workspace("base")).write("file", "first")
    space.snapshot("ready")
    wait_for_state(fleet.submit(gate(tmp_path / "open")), "running")
    jobs = [fleet.submit("cat file", source=source) for source in ("base", "ready")]
    space.write("file", "second")
    space.remove(force=True)
    fleet.remove_snapshot("ready")
    (tmp_path / "open").touch()
    assert [job.wait().stdout for job in jobs] == [b"first", b"first"]


def test_exec_beside_a_job_sees_its_copy(cluster, start, tmp_path):
    start("a")
    (space := cluster.fleet.workspace("base")).write("file", "source")
    job = cluster.fleet.submit(f"printf copy > file; echo; {gate(tmp_path / 'no')}", source="base")
    until(lambda: job.status().output_bytes)
    assert cluster.cli("exec", job.id, "--", "cat", "file").stdout == b"copy"
    assert (job.kill().state, space.read("file")) == ("killed", b"source")


def test_command_line(cluster, start):
    start("a")
    cli = cluster.cli
    assert cli("workspace", "create", "base", "--setup", "echo x > file").returncode == 0
    taken = json.loads(cli("snapshot", "create", "ready", "-w", "base", "--json").stdout)
    assert (taken["state"], json.loads(cli("snapshot", "ls", "--json").stdout)) == (
        "ready",
        [taken],
    )
    made = cli(
        "workspace", "create", "try", "--from", "ready", "--count", "3", "--tag", "a=b", "--json"
    )
    assert [each["name"] for each in json.loads(made.stdout)] == ["try-1", "try-2", "try-3"]
    assert cli("run", "-w", "try-3", "cat", "file").stdout == b"x\n"
    assert cli("workspace", "rm", "--tag", "a=b", "--force").returncode == 0
    assert [each.name for each in cluster.fleet.workspaces()] == ["base"]
    refused = cli("snapshot", "rm", "ready", env={"FARHAND_USER": "another"})
    assert (refused.returncode, b"belongs to" in refused.stderr) == (125, True)
    assert (cli("snapshot", "rm", "ready").returncode, cluster.fleet.snapshots()) == (0, [])


def test_detached_creation_goes_on_by_itself(cluster, start, tmp_path):
    start("a")
    cluster.fleet.workspace("base").write("file", "x")
    for name, more in (("lazy", ()), ("slow", ("--setup", gate(tmp_path / "open")))):
        made = cluster.cli("workspace", "create", name, "--from", "base", "--detach", *more)
        assert made.returncode == 0
    assert {it.name: it.state for it in cluster.fleet.workspaces()}["slow"] == "creating"
    job = cluster.fleet.submit("cat file", workspace="slow")
    (tmp_path / "open").touch()
    assert (job.wait().stdout, cluster.fleet.run("cat file", workspace="lazy").stdout) == (
        b"x",
        b"x",
    )


def test_refusals_name_their_cause(cluster, start, project):
    start("a", "--label", "os=x")
    fleet = cluster.fleet
    (space := fleet.workspace("base", on={"os": "x"})).snapshot("ready")
    for error, message, call in (
        (RequestRefused, "snapshot ready exists already", lambda: space.snapshot("ready")),
        (RequestRefused, "workspace base exists already", lambda: space.snapshot("base")),
        (RequestRefused, "share one set of names", lambda: fleet.workspace("ready")),
        (RequestRefused, "cannot be a new fork", lambda: fleet.workspace("base", source="ready")),
        (InvalidInput, "is a snapshot", lambda: fleet.run("true", workspace="ready", sandbox=True)),
        (InvalidInput, "Did you mean 'ready'", lambda: fleet.run("true", source="redy")),
        (InvalidInput, "no --sync or -w", lambda: fleet.run("true", source="ready", sync=project)),
        (InvalidInput, "and no other", lambda: fleet.run("true", source="ready", image="x")),
        (InvalidInput, "with os=x", lambda: fleet.run("true", source="ready", on={"os": "y"})),
        (InvalidInput, "no such snapshot", lambda: fleet.remove_snapshot("base")),
    ):
        with pytest.raises(error, match=message):
            call()
    assert ([it.name for it in fleet.workspaces()], fleet.jobs()) == (["base"], [])
