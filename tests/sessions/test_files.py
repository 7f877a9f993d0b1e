"""A session's files outlast its process, and go when the session does."""

import pytest

from farhand import Notice, RequestRefused
from tests.support.agents import FAKE, failure
from tests.support.cluster import child, sandboxing
from tests.support.images import build_layout
from tests.support.waiting import until

WRITE, READ = "echo a > a; echo b > ~/b; echo c > /tmp/c", "cat a ~/b /tmp/c"


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def until_stopped(handle):
    until(lambda: handle.status().state == "stopped", "its idle expiry")


def folders(data):
    return list(data.glob("*/.sandboxes/session.*"))


def notices(job):
    return " ".join(each.message for each in job.events() if isinstance(each, Notice))


@pytest.mark.slow
def test_sandboxed_shell_keeps_its_files_until_it_is_closed(cluster, data):
    worker = cluster.worker("--data", data)
    shell = cluster.fleet.shell("any/key", sandbox=True, idle_expiry=0.1)
    shell.run(WRITE, check=True)
    until_stopped(shell)
    assert shell.run(READ).stdout == b"a\nb\nc\n"
    changed = cluster.fleet.shell(shell.key, allow_hosts="127.0.0.1:9", env={"A": "1"})
    assert changed.run(READ).stdout == b"a\nb\nc\n"
    cluster.lose(worker)
    cluster.worker("--data", data)
    until(lambda: changed.run(READ).stdout == b"a\nb\nc\n")
    assert cluster.fleet.shell("other", sandbox=True).run("ls").stdout == b""
    cluster.fleet.shell("other").close()
    shell.close()
    assert shell.run("ls").stdout == b""
    shell.close()
    until(lambda: not folders(data))


def test_fresh_gives_an_empty_sandbox_and_an_expired_session_leaves_none(cluster, data):
    cluster.worker("--data", data, "--keep", "1")
    shell = cluster.fleet.shell("s", sandbox=True)
    shell.run(WRITE, check=True)
    assert shell.run("ls", fresh=True).stdout == b""
    cluster.fleet.job(shell.status().job).kill()
    until(lambda: not folders(data))


def test_shell_returns_to_the_worker_that_has_its_files(cluster):
    cluster.worker("--sessions", "2")
    shell = cluster.fleet.shell("s", sandbox=True, idle_expiry=0.1)
    shell.run(WRITE, check=True)
    cluster.worker("--sessions", "16")
    until_stopped(shell)
    assert shell.run(READ).stdout == b"a\nb\nc\n"
    cluster.cli("drain", "w1")
    until(lambda: len(cluster.fleet.workers()) == 1)
    (job := shell.submit("ls")).wait()
    assert "its sandbox starts empty" in notices(job)


@pytest.mark.slow
def test_writes_over_an_image_outlast_a_mistyped_one(cluster, tmp_path):
    cluster.worker()
    image = build_layout(tmp_path / "layout")
    cluster.fleet.shell("s", image=image).run("echo a > /a", check=True)
    assert cluster.fleet.shell("s", image=f"{image}-typo").run(":").status.reason == "no_sandbox"
    assert cluster.fleet.shell("s", sandbox=True).run("cat /a").returncode == 1
    assert cluster.fleet.shell("s", image=image).run("cat /a").stdout == b"a\n"


def test_agent_keeps_its_conversation_in_a_sandbox_that_its_worker_requires(
    cluster, data, tmp_path
):
    (shared := tmp_path / "shared").mkdir()
    cluster.worker("--data", data, *sandboxing(shared), program=child("sandboxing_farhand"))
    agent = cluster.fleet.session("s", FAKE, idle_expiry=0.1)
    agent.ask("one")
    until_stopped(agent)
    assert failure(cluster.fleet.session("s", ["clade"]), "two").reason == "not_found"
    turn = agent.ask("history")
    assert (turn.text, turn.context_lost) == ("one", False)
    assert folders(data)
    agent.close()
    until(lambda: not folders(data))


def test_conversation_is_not_left_behind_in_a_sandbox(cluster, tmp_path):
    mounts = [each.removeprefix("--mount=") for each in sandboxing(tmp_path)[1:-1]]
    cluster.worker()
    (agent := cluster.fleet.session("s", FAKE, mounts=mounts)).ask("one")
    with pytest.raises(RequestRefused, match="give --fresh"):
        cluster.fleet.session("s", FAKE, mounts=mounts, workspace="w").ask("two")
    assert failure(cluster.fleet.session("s", ["clade"], mounts=mounts), "2").reason == "not_found"
    assert (agent.ask("history").text, cluster.fleet.workspaces()) == ("one", [])
