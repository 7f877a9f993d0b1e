"""Today's code opens what a release stored, and carries on with it."""

import json
import subprocess
from contextlib import ExitStack

import pytest

from farhand import Client, RequestRefused
from tests.releases.installs import TODAY
from tests.support.images import build_layout
from tests.support.waiting import until

pytestmark = pytest.mark.slow

_ENDED = ("succeeded", "failed", "collected", "turn")
_QUEUES = ("-q", "default", "-q", "later", "-q", "gone")


def test_redis_and_data_folder_whose_workers_died(release, durable_cluster, disks):
    cluster, folder = durable_cluster, durable_cluster.folder
    data = ("--data", disks / "kept") if release.has_workspaces else ()
    workers = [release.worker(cluster, "--lease", "3", *data)]
    stored = release.run("fill_store", cwd=folder, FARHAND_URL=cluster.url)
    if release.has_workspaces:
        workers += [release.worker(cluster, "--lease", "3", "-q", "gone", "--data", disks / "gone")]
        image = build_layout(disks / "layout")
        patches = release.run("fill_workspaces", image, cwd=folder, FARHAND_URL=cluster.url)
    for worker in workers:
        worker.kill()
    cluster.server.kill()
    cluster.server.start_again()

    (folder / "gate").touch()
    TODAY.worker(cluster, *_QUEUES, "--data", disks / "kept")
    fleet = cluster.fleet
    lost = fleet.job("running").wait(30)
    assert (lost.state, lost.stdout) == ("lost", b"before\n")
    same = {"name": "succeeded", "tags": {"a": "b"}, "idempotency_key": "once"}
    assert fleet.submit("echo out; echo err >&2", **same).id == stored["succeeded"]["id"]
    if release.has_workspaces:
        carry_on_in_workspaces(fleet, patches, folder)
    carry_on(fleet, stored, folder)
    assert not cluster.redis.exists("farhand:contained")


def test_local_cluster(release, tmp_path, disks, monkeypatch):
    monkeypatch.setenv("FARHAND_HOME", home := str(tmp_path / "home"))
    with ExitStack() as stack:
        old, new = (install.cli(stack, FARHAND_HOME=home) for install in (release, TODAY))
        stack.callback(new, "local", "stop")
        stack.callback(old, "local", "stop")
        stored = release.run("fill_store", cwd=tmp_path, FARHAND_HOME=home)
        if release.has_workspaces:
            other = old.start("worker", "-q", "gone", "--data", disks / "gone", cwd=tmp_path)
            image = build_layout(disks / "layout")
            patches = release.run("fill_workspaces", image, cwd=tmp_path, FARHAND_HOME=home)
            other.terminate()
            assert other.wait(30) == 0
        refused = new("run", "true")
        assert (refused.returncode, b"`farhand local stop`" in refused.stderr) == (125, True)
        assert json.loads(old("show", "running", "--json").stdout)["state"] == "running"
        assert new("local", "stop").returncode == 0

        (tmp_path / "gate").touch()
        fleet = stack.enter_context(Client())
        stopped = fleet.job("running").wait(30)
        assert (stopped.reason, stopped.stdout) == ("worker_shutdown", b"before\n")
        new.start("worker", *_QUEUES[2:], "--data", disks / "new", cwd=tmp_path)
        if release.has_workspaces:
            carry_on_in_workspaces(fleet, patches, tmp_path)
        carry_on(fleet, stored, tmp_path)


def test_idle_local_cluster_is_replaced_by_itself(release, tmp_path):
    with ExitStack() as stack:
        home = str(tmp_path / "home")
        old, new = (install.cli(stack, FARHAND_HOME=home) for install in (release, TODAY))
        stack.callback(new, "local", "stop")
        assert old("run", "--name", "first", "echo", "old").stdout == b"old\n"
        assert new("run", "echo", "new").stdout == b"new\n"
        assert new("logs", "first").stdout == b"old\n"


def carry_on_in_workspaces(fleet, patches, folder):
    def output(name, command):
        return fleet.workspace(name).run(command, text=True, check=True).stdout

    assert fleet.job("in-workspace").wait(30).stdout == b"synced\nedit\n"
    assert "in-workspace" in {job.name for job in fleet.jobs(workspace="edited")}
    assert output("edited", "cat a.log; echo $A") == "set up\nb\n"
    assert output("fork", "cat a.log forked") == "set up\nonly here\n"
    assert output("boxed", "cat /written file ~/file") == "over\nin\nhome\n"
    assert output("saved", "git log --format=%s") == "work\nfirst\n"  # From its checkpoint.
    assert {name: fleet.workspace(name).diff().decode() for name in patches} == patches
    assert fleet.session("resident").ask("history").text == "hello"
    assert fleet.session("resident").close()

    for name in ("edited", "saved", "plain"):
        space = fleet.workspace(name)
        with pytest.raises(RequestRefused, match=r"never applied: changes to .*'data'"):
            space.remove()
        (folder / name / "later").write_text("from the caller\n")
        space.sync(folder / name)
        assert output(name, "cat data later") == "synced\nedit\nfrom the caller\n"
        if name != "plain":
            space.apply(folder / name, branch="result")
            log = ["git", "-C", folder / name, "log", "--format=%s", "result"]
            assert {"work", "first"} <= set(subprocess.check_output(log, text=True).split())
        space.apply(folder / name)
        assert (folder / name / "data").read_text() == "synced\nedit\n"
    for each in fleet.workspaces():
        fleet.workspace(each.name).remove(force=True)


def carry_on(fleet, stored, folder):
    def output(name):
        return fleet.job(name).wait(30, text=True, check=True).stdout

    for name in _ENDED:
        assert fleet.job(name).status().to_dict().items() >= stored[name].items()
    assert (output("succeeded"), fleet.job("succeeded").wait().stderr) == ("out\n", b"err\n")
    assert [job.name for job in fleet.jobs(tags={"a": "b"})] == ["succeeded"]
    assert fleet.job("turn").turn().text == "you said hello"
    assert [path.read_text() for path in fleet.job("collected").get(folder / "a")] == ["synced\n"]

    fleet.job("failed").retry()
    fleet.job("collected").retry()
    fleet.job("fed").write("late\n")
    fleet.job("fed").close_stdin()
    expected = {
        "failed": "2\n",
        "collected": "synced\n",
        "fed": "early\nlate\n",
        "retried": "before\nafter\n",
        "queued": "é\n",
        "dependent": "child\n",
        "synced": "synced\n",
    }
    if "held" in stored:
        assert fleet.job("held").status().reason == "held"
        fleet.job("held").update(hold=False)
        expected |= {"sized": "core\n", "needing": "synced\n", "held": "held\n"}
    assert {name: output(name) for name in expected} == expected
    assert [each.name for each in fleet.limits() if each.running] == []
    assert [path.read_text() for path in fleet.job("synced").get(folder / "b")] == ["synced\n"]
    assert sorted(output(job.id) for job in fleet.jobs(tags={"batch": "b"})) == [
        "a\n",
        "b\n",
        "c\n",
    ]
    assert fleet.job("delayed").status().to_dict()["due_at"] == stored["delayed"]["due_at"]
    assert fleet.job("delayed").kill().state == "killed"

    until(lambda: {each.state for each in fleet.sessions()} == {"stopped"}, "sessions to stop")
    assert fleet.session("agent").ask("history").text == "hello"
    renewed = fleet.shell("shell").run("echo new $word")
    assert (renewed.stdout, renewed.context_lost) == (b"new\n", True)
    assert "error" not in {check.level for check in fleet.doctor()}

    assert (fleet.session("agent").close(), fleet.shell("shell").close()) == (True, True)
    for job in fleet.jobs():
        fleet.job(job.id).remove()
    assert fleet.jobs() == []
