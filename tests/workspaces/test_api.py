"""Creating, forking and removing workspaces, their sessions, and what is said about them."""

import asyncio
import json
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from farhand import AsyncClient, FarhandError, InvalidInput, RequestRefused
from tests.support.cluster import also_sandboxed, child, gate
from tests.support.filling import fill
from tests.support.waiting import until


@pytest.fixture
def name(fleet, key):
    yield key
    for each in fleet.workspaces():
        if each.name.startswith(key):
            fleet._workspace(each.name).remove(force=True)


@pytest.fixture
def tree(tmp_path):
    (folder := tmp_path / "tree").mkdir()
    (folder / "note").write_text("one")
    return folder


def state_of(fleet, name):
    return next((each.state for each in fleet.workspaces() if each.name == name), None)


def test_set_up_runs_once_and_a_second_call_only_syncs(fleet, name, tree):
    recipe = {"sync": tree, "setup": "cat note >> log; echo $WORD >> log", "env": {"WORD": "!"}}
    fleet.workspace(name, **recipe)
    (tree / "note").write_text("two")
    space = fleet.workspace(name, **recipe)
    assert space.run("cat log note").stdout == b"one!\ntwo"
    (tree / "note").write_text("three")
    space.sync()
    assert (Path(space.status().path) / "note").read_text() == "three"


def test_jobs_turns_and_other_clients_wait_for_the_creation(fleet, name, tmp_path):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(fleet.workspace, name, setup=f"{gate(tmp_path / 'go')}; echo 1 > made")
        try:
            until(lambda: state_of(fleet, name) == "creating")
            second = pool.submit(lambda: fleet.workspace(name).read("made"))
            jobs = [
                fleet.submit("cat made", workspace=name),
                fleet.shell(name, workspace=name).submit("cat made"),
            ]
            for job in jobs:
                assert f"its workspace {name} is being created" in job.why().summary
        finally:
            (tmp_path / "go").touch()
        assert first.result().status().state == "ready"
        assert [second.result(), *(job.wait().stdout for job in jobs)] == [b"1\n"] * 3


def test_failed_set_up_fails_the_jobs_and_says_so(fleet, name):
    with pytest.raises(RequestRefused, match=r"set-up failed \(exit code 3\).*no compiler"):
        fleet.workspace(name, setup="echo no compiler | tee log >&2; exit 3")
    status = fleet.run("true", workspace=name).status
    assert (status.reason, "its set-up failed" in status.message) == ("bad_workspace", True)
    with pytest.raises(RequestRefused, match="workspace rm"):
        fleet.workspace(name, setup="true")
    assert fleet.workspace(name).read("log") == b"no compiler\n"
    [check] = [each for each in fleet.doctor() if each.name == "workspaces"]
    assert (check.level, f"{name} has failed" in check.message) == ("warning", True)


def test_interrupted_set_up_is_a_failure(fleet, cli, name):
    creator = cli.start("workspace", "create", name, "--setup", "echo begun; sleep 300")
    assert creator.stdout.readline() == b"begun\n"
    creator.send_signal(signal.SIGINT)
    creator.wait()
    assert fleet.workspace(name).status().message == "its set-up was interrupted"
    assert fleet.jobs(workspace=name, states=["running"]) == []


@pytest.mark.parametrize(
    "recipe",
    [
        {"sync": "/no/such/folder"},
        {"setup": ["make"]},
        {"setup": "a\0"},
        {"exclude": "*.o"},
        {"env": {"A=": ""}},
        {"on": {"gpu": "none"}},
    ],
    ids=str,
)
def test_refused_creation_leaves_nothing(fleet, name, recipe):
    with pytest.raises(FarhandError):
        fleet.workspace(name, **recipe)
    assert state_of(fleet, name) is None


@also_sandboxed
def test_fork_is_a_copy_of_its_own(shared, name):
    async def fork():
        async with AsyncClient(shared.url) as fleet:
            base = await fleet.workspace(name, setup="echo base > note", env={"WORD": "kept"})
            other = await base.fork(f"{name}-2")
            await other.run("echo $WORD >> note", check=True)
            with pytest.raises(RequestRefused, match="exists already"):
                await base.fork(other.name)
            return await base.read("note"), await other.read("note")

    assert asyncio.run(fork()) == (b"base\n", b"base\nkept\n")


def test_remove_ends_all_that_runs_there(fleet, name):
    space = fleet.workspace(name)
    shell = int(space.shell(name).run("echo $$").stdout)
    server = int(space.run("sleep 300 >/dev/null 2>&1 & echo $!").stdout)
    jobs = [space.submit("sleep 300"), space.submit("true", delay="1h")]
    until(lambda: jobs[0].status().state == "running")
    status = space.status()
    assert status.running == 1
    space.remove()
    assert [job.status().state for job in jobs] == ["killed", "killed"]
    assert not any(Path(f"/proc/{pid}").exists() for pid in (shell, server))
    until(lambda: not Path(status.path).exists())
    with pytest.raises(InvalidInput, match="no such workspace"):
        space.status()


def test_background_process_ends_after_the_idle_expiry(fleet, name):
    space = fleet.workspace(name, idle_expiry=0.1)
    server = int(space.run("sleep 300 >/dev/null 2>&1 & echo $!").stdout)
    until(lambda: not Path(f"/proc/{server}").exists())


def test_changes_go_back_to_the_folder_that_was_synced(fleet, name, tree, monkeypatch):
    monkeypatch.chdir(tree)
    fork = fleet.workspace(name, sync=".").fork(f"{name}-2")
    monkeypatch.chdir(tree.parent)
    fork.write("note", "two")
    assert b"\n+two" in fork.diff()
    assert (fork.apply(), (tree / "note").read_text()) == (["note"], "two")


def test_agent_that_is_given_a_folder_gets_a_workspace(fleet, name, tree):
    agent = fleet.session(name, child("fake_claude"), sync=tree)
    agent.ask("hello")
    (tree / "note").write_text("two")
    assert agent.ask("history").text == "hello"
    space = fleet.workspace(name)
    assert space.read(f"{agent.status().session_id}.transcript") == b"hello\nhistory\n"
    assert space.read("note") == b"two"
    with pytest.raises(InvalidInput, match="the key names a workspace"):
        fleet.shell("no name", sync=tree)


@pytest.mark.slow
def test_verbs(cli, name, tree):
    def output(*arguments):
        done = cli(*arguments, cwd=tree)
        assert done.returncode == 0, done.stderr
        return done.stdout

    fork = f"{name}-2"
    assert output("workspace", "create", name, "--sync", ".", "--setup", "cat note") == b"one"
    for file in ("sent", "kept"):
        (tree / file).touch()
    output("workspace", "sync", name, "--exclude", "kept")
    assert output("run", "-w", name, "ls") == b"note\nsent\n"
    made = output("workspace", "create", fork, "--from", name, "--setup", "ls", "--json")
    assert json.loads(made)["state"] == "ready"
    said = output("session", "ask", name, "-w", fork, "hi", "--", *child("fake_claude"))
    assert said == b"you said hi\n"
    jobs = json.loads(output("ps", "-a", "--workspace", fork, "--json"))
    assert {job["workspace"] for job in jobs} == {fork}
    assert json.loads(output("workspace", "stop", fork, "--json"))["running"] == 0
    assert fork.encode() in output("workspace", "ls")
    done = cli("workspace", "rm", "--force", "unknown", fork, "--json")
    assert (done.returncode, [each["name"] for each in json.loads(done.stdout)]) == (125, [fork])
    assert b"no such workspace" in cli("workspace", "show", fork).stderr


@pytest.mark.slow
def test_agents_work_comes_back_as_a_branch(cli, name, tree):
    script = f"""set -e
        git init -q; git config user.name Ann; git config user.email ann@example.com
        echo built > .gitignore; git add .; git commit -qm first
        farhand workspace create {name} --sync . --setup 'git log --format=%s > built'
        farhand workspace create {name}-2 --from {name}
        farhand session ask {name} -w {name}-2 fix -- {shlex.join(child("fake_claude"))}
        farhand run -w {name}-2 -- cat built
        farhand apply {name}-2 --branch fix > /dev/null
        git status --short; git diff HEAD fix | tail -n 1
    """
    done = cli.shell(script, cwd=tree)
    assert (done.returncode, done.stdout) == (0, b"you said fix\nfirst\n+fix\n"), done.stderr


@pytest.mark.slow
def test_why_and_doctor_name_the_workspaces_worker(cluster, tmp_path, monkeypatch):
    def why(**options):
        job = fleet.submit("true", workspace="w", **options)
        try:
            return job.why().summary
        finally:
            job.kill()

    fleet = cluster.fleet
    (tmp_path / "file").touch()
    cluster.worker("--data", str(tmp_path / "file"), "--cpus", "8")
    cluster.fleet.job(*fill(cluster.redis, [{"workspace": "w"}])).kill()
    assert "none that could take it keeps workspaces" in why()
    worker = cluster.worker("--data", str(tmp_path / "data"), "--slots", "1", "--cpus", "1")
    fleet.run("true", workspace="w", check=True)
    assert "is on worker w2, which is too small" in why(cpus=2)
    assert "is on worker w2, which is not labelled worker=w1" in why(on={"worker": "w1"})
    with fleet.stream("sleep 300", workspace="w") as busy:
        until(lambda: busy.status().state == "running")
        assert "is on worker w2; it waits for a slot" in why()
    worker.signal(signal.SIGTERM)
    worker.process.wait()
    assert "is on worker w2, which is not online" in why()
    monkeypatch.setenv("PATH", str(tmp_path))
    checks = {each.name: each.message for each in fleet.doctor() if each.level == "warning"}
    assert "w is on worker w2, which is not online" in checks["workspaces"]
    assert "git is not on" in checks["git"]
    fleet.workspace("w").remove(force=True)
    assert fleet.workspaces() == []
