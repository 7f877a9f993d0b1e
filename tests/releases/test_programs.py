"""What the documented commands and programs did with a release, they do today."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.releases.comparing import key_paths
from tests.releases.installs import AGENT, TODAY
from tests.support.cluster import Cluster
from tests.support.waiting import until


def test_a_python_program_still_runs(cluster):
    cluster.worker()
    outcomes = TODAY.run("use_client", cwd=cluster.folder, FARHAND_URL=cluster.url)
    assert set(outcomes.values()) == {"ok"}, "\n".join(outcomes.values())


@pytest.mark.slow
def test_commands_still_run_and_no_json_key_has_gone(release, tmp_path):
    with ThreadPoolExecutor() as pool:
        old = pool.submit(use_every_verb, release, tmp_path / "released")
        new = pool.submit(use_every_verb, TODAY, tmp_path / "today")
    assert {"why.processes[].waits_on", "events heartbeat.rss"} <= old.result()
    assert sorted(old.result() - new.result()) == []


class User:
    def __init__(self, cli, folder):
        self._cli, self.folder = cli, folder
        self.keys = set()

    def __call__(self, *arguments, status=0, input=b""):
        done = self._cli(*arguments, cwd=self.folder, stdin=None, input=input)
        assert done.returncode == status, (arguments, done.stderr)
        return done.stdout

    def json(self, verb, *arguments, case="", **keywords):
        printed = json.loads(self(*verb.split(), "--json", *arguments, **keywords))
        self.keys |= key_paths(printed, verb + case)
        return printed


def use_every_verb(install, folder):
    """Return the keys of the JSON that was printed."""
    folder.mkdir()
    with Cluster(folder) as cluster:
        process = install.worker(cluster, "--heartbeat", "0.2").process
        user = User(install.cli(cluster, FARHAND_URL=cluster.url, FARHAND_HOME=str(folder)), folder)
        control_a_job(user)
        run_batches(user)
        take_turns(user)
        assert [each["name"] for each in user.json("workers")] == ["w1"]
        assert "error" not in {check["level"] for check in user.json("doctor")}
        assert user.json("local status")["state"] == "stopped"
        assert [each["name"] for each in user.json("drain", "w1")] == ["w1"]
        assert process.wait(30) == 0
    return user.keys


def control_a_job(user):
    assert user("run", "-i", "-c", "cat; exit 3", input=b"a\xff", status=3) == b"a\xff"
    script = "trap 'echo signalled' USR1; read line; echo got $line; while :; do sleep 9; done"
    user.json("submit", "-i", "--name", "talker", "-c", script)
    child = user("submit", "--after-any", "talker", "--retries", "1", "false").decode().strip()
    assert user.json("send", "talker", "word", "--until", "got word")["reason"] == "match"
    user("signal", "talker", "USR1")
    until(lambda: b"signalled" in user("logs", "talker"), "the signal")
    user("pause", "talker")
    assert user.json("why", "talker")["activity"] == "paused"
    user("resume", "talker")
    until(lambda: b'"heartbeat"' in user("events", "talker"), "a heartbeat")
    assert [each["state"] for each in user.json("ps")] == ["waiting", "running"]
    assert [each["state"] for each in user.json("kill", "talker")] == ["killed"]
    assert user.json("show", "talker")["signal"] == "SIGTERM"
    assert [each["attempt"] for each in user.json("wait", child, status=1)] == [2]
    assert user("logs", "talker") == b"got word\nsignalled\n"
    for event in map(json.loads, user("events", "talker").splitlines()):
        user.keys |= key_paths(event, f"events {event['type']}")


def run_batches(user):
    (user.folder / "tree").mkdir()
    (user.folder / "tree/data").write_text("synced")
    options = "-k", "--sync", "tree", "--collect", "copy", "--out", "out"
    results = user.json("map", *options, "-c", "cp data copy; echo {}", input=b"a\nb c\n")
    assert [each["stdout"] for each in results] == ["a\n", "b c\n"]
    assert user.json("get", results[0]["id"], "--out", "again")
    for copy in ("out/2/copy", "again/copy"):
        assert (user.folder / copy).read_text() == "synced"
    assert user.json("map", "--detach", "--shards", "2", "true", case=" --detach")["total"] == 2


def take_turns(user):
    user("shell", "shell", "word=kept")
    assert user("shell", "shell", "echo $word") == b"kept\n"
    assert user.json("session ask", "agent", "hello", "--", *AGENT)["text"] == "you said hello"
    turn = user.json("session ask", "--detach", "agent", "history", case=" --detach")
    assert user.json("session result", turn["id"])["text"] == "hello"
    failure = user.json("session ask", "agent", "fail 401 no", case=" failing", status=1)
    assert failure["reason"] == "auth"
    assert sorted(each["key"] for each in user.json("session ls")) == ["agent", "shell"]
    user("session", "close", "agent")
