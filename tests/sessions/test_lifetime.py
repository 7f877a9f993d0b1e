"""Where sessions live, and for how long."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from farhand import TurnError
from tests.support.agents import FAKE, failure
from tests.support.waiting import processes_of, until, wait_for_output, wait_for_state


def states(fleet):
    return {each.key: each.state for each in fleet.sessions()}


def test_expired_session_resumes_on_the_worker_that_has_it(cluster):
    cluster.worker("--sessions", "2")
    agent = cluster.fleet.session("a", FAKE, idle_expiry=0.1)
    first = agent.ask("one")
    cluster.worker()
    until(lambda: agent.status().state == "stopped")
    assert not psutil.pid_exists(first.pid)
    second = agent.ask("history")
    assert (second.text, second.worker, second.context_lost) == ("one", "w1", False)


def test_room_elsewhere_comes_before_evicting_the_longest_idle(cluster):
    fleet = cluster.fleet
    for _ in range(2):
        cluster.worker("--sessions", "1", "--slots", "1")
    for job in fleet.map(["sleep 300"] * 2):
        wait_for_state(job, "running")
    assert {fleet.session(key, FAKE).ask("x").worker for key in "ab"} == {"w1", "w2"}
    fleet.session("a").ask("again")
    fleet.session("c", FAKE).ask("x")
    assert states(fleet) == {"a": "idle", "b": "stopped", "c": "idle"}
    assert [(each.running, each.sessions) for each in fleet.workers()] == [(1, 1)] * 2


def test_with_every_session_busy_a_turn_waits_and_then_is_rate_limited(cluster, tmp_path):
    cluster.worker("--sessions", "1")
    busy = cluster.fleet.session("a", FAKE).submit(f"gate {tmp_path}/go")
    wait_for_output(busy, b"thinking")
    patient = cluster.fleet.session("b", FAKE).submit("x")
    assert "no worker has room" in patient.why().summary
    with pytest.raises(TurnError) as caught:
        cluster.fleet.session("c", FAKE).ask("x", queue_timeout=0.2)
    assert (caught.value.reason, caught.value.status) == ("rate_limit", 429)
    (tmp_path / "go").touch()
    assert (busy.turn().text, patient.turn().text) == ("through", "you said x")


def test_turn_waits_for_a_worker_with_its_labels(cluster):
    cluster.worker()
    job = cluster.fleet.shell("a", on={"gpu": "1"}).submit("echo $FARHAND_WORKER")
    assert "no worker has the label gpu=1" in job.why().summary
    cluster.worker("--label", "gpu=1")
    assert job.wait().stdout == b"w2\n"


@pytest.mark.slow
def test_draining_worker_finishes_its_turn_and_hands_its_sessions_on(cluster, tmp_path):
    fleet, worker = cluster.fleet, cluster.worker()
    fleet.shell("idle").run("true")
    running = fleet.session("a", FAKE).submit(f"gate {tmp_path}/go")
    behind = fleet.session("a").submit("history")
    wait_for_output(running, b"thinking")
    cluster.worker()
    worker.signal(signal.SIGTERM)
    until(lambda: states(fleet)["idle"] == "stopped")
    (tmp_path / "go").touch()
    assert worker.process.wait() == 0
    assert running.turn().text == "through"
    assert (behind.turn().worker, behind.turn().context_lost) == ("w2", True)


@pytest.mark.slow
def test_dead_worker_leaves_nothing_and_its_session_moves(cluster):
    worker, shell = cluster.worker(), cluster.fleet.shell("a")
    scratch = os.path.dirname(shell.run("sleep 300 & echo $BASH_SOURCE", text=True).stdout)
    running, behind = shell.submit("echo on; sleep 300"), shell.submit("echo next")
    wait_for_output(running, b"on")
    host = shell.status().job
    cluster.lose(worker)
    cluster.worker()
    assert running.wait().state == "lost"
    assert (behind.wait().stdout, behind.wait().context_lost) == (b"next\n", True)
    until(lambda: not (processes_of(host) or os.path.exists(scratch)), "its keeper to clean up")


@pytest.mark.parametrize("script", ["submit", "claim", "finish"])
def test_dropped_reply_runs_a_turn_once(cluster, script):
    proxy = cluster.proxy()
    cluster.worker(url=proxy.url)
    shell = cluster.client(proxy.url).shell("a")
    proxy.drop_reply_to(script, containing=b'"host"' if script == "claim" else b"")
    assert [shell.run("echo $((++n))").stdout for _ in range(2)] == [b"1\n", b"2\n"]
    assert proxy.dropped.is_set()


def test_session_outlives_a_restart_of_redis(durable_cluster):
    durable_cluster.worker()
    shell = durable_cluster.fleet.shell("a")
    shell.run("x=1")
    durable_cluster.server.kill()
    durable_cluster.server.start_again()
    assert shell.run("echo $x").stdout == b"1\n"


def test_no_key_outlives_its_session(cluster):
    worker = cluster.worker("--keep", "2s")
    cluster.fleet.session("expires", FAKE, idle_expiry=0.1).ask("a")
    cluster.fleet.session("never", FAKE, queue="nobody").submit("a").kill()
    cluster.fleet.shell("closed").run("true")
    cluster.fleet.shell("closed").close()
    until(lambda: not cluster.redis.exists("farhand:ids", "farhand:sessions"))
    worker.signal(signal.SIGTERM)
    worker.process.wait()
    assert [key for key in cluster.stored_keys() if key.count(":") > 1] == []
    assert cluster.redis.get("farhand:usage") == b"0"


def test_burst_worker_does_not_wait_for_idle_sessions(cluster):
    job = cluster.fleet.shell("a").submit("echo hi")
    assert cluster.worker("--burst", ready=False).process.wait() == 0
    assert job.wait().stdout == b"hi\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_shell_as_another_user(cluster):
    cluster.worker("--run-as", "nobody", "--workdir", "/")
    shell = cluster.fleet.shell("a")
    assert shell.run("x=1; set -eu; echo $nothing").returncode == 1
    assert shell.run("echo $x $(id -un) > /dev/stdout").stdout == b"1 nobody\n"


@pytest.mark.slow
def test_example_fans_fifty_sessions_out(cluster):
    for _ in range(2):
        cluster.worker("--sessions", "10")
    script = Path(__file__).parents[2] / "examples/fan_out.py"
    done = subprocess.run([sys.executable, script, *FAKE], env=cluster.cli.env, capture_output=True)
    assert (done.stderr, done.stdout.count(b"you said")) == (b"", 50)


def test_sessions_that_no_worker_can_take_hold_up_no_others(cluster):
    cluster.worker("--sessions", "1")
    cluster.fleet.shell("idle").run("true")
    for number in range(60):
        cluster.fleet.shell(f"gpu{number}", on={"gpu": "yes"}).submit("true")
    assert cluster.fleet.shell("late").run("echo hi").stdout == b"hi\n"


def test_dead_worker_leaves_no_shells_folders(cluster, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    worker = cluster.worker(env={"TMPDIR": str(scratch)})
    for number in range(8):
        cluster.fleet.shell(str(number)).run("true")
    assert len(os.listdir(scratch)) == 8
    worker.kill()
    until(lambda: not os.listdir(scratch), "the folders to go")


def test_a_closed_session_leaves_nothing_and_hides_no_other(cluster):
    cluster.worker("--sessions", "1")
    cluster.fleet.shell("s").run("true")
    cluster.fleet.job(cluster.fleet.session("s").status().job).kill()
    for number in range(300):
        cluster.redis.copy("farhand:session:s", f"farhand:session:s{number}")
        cluster.redis.zadd("farhand:sessions", {f"s{number}": 10**13 + number})
    cluster.redis.hdel("farhand:session:s299", "dialect")  # As if it were closing.
    assert cluster.fleet.session("s298").close()
    assert len(cluster.fleet.sessions()) == 299
    assert not cluster.redis.exists("farhand:session:s298")


@pytest.mark.slow
def test_a_turn_without_a_worker_says_so(cluster, tmp_path):
    agent = cluster.fleet.session("a", FAKE, cwd=tmp_path)
    assert failure(agent, "hi", queue_timeout=0.1).reason == "no_worker"
    worker = cluster.worker()
    agent.ask("hi")
    worker.kill()
    until(lambda: cluster.fleet.workers()[0].state == "unreachable")
    error = failure(agent, "hi", queue_timeout=0.1)
    assert (error.reason, "worker did not answer" in str(error)) == ("worker_lost", True)
