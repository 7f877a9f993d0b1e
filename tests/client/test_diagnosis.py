"""Activities come from evidence, and `why` and `watch` put them into words."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from farhand import Heartbeat
from tests.support.cluster import Cluster, also_sandboxed, child, gate
from tests.support.waiting import processes_of, until, wait_for_output, wait_for_state

NODE = shutil.which("node")
needs_node = pytest.mark.skipif(not NODE, reason="Node is not installed")
# Root without capabilities, so that it can still read a Python that lies in root's home.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
PAIR = (
    "import socket; s = socket.create_server(('127.0.0.1', 0));"
    "c = socket.create_connection(s.getsockname());"
)


def python(text):
    return [sys.executable, "-c", text]


def case(name, command, activity, finding="", *, tty=False, marks=()):
    return pytest.param(command, tty, activity, finding, id=name, marks=marks)


CASES = [
    case("cat", ["cat"], "waiting_for_input", "the job's stdin"),
    case("read", "read line", "waiting_for_input"),
    case("timed read", "read -t 300 line", "waiting_for_input"),
    case("input", python("input()"), "waiting_for_input"),
    case("getpass", python("import getpass; getpass.getpass()"), "waiting_for_input", tty=True),
    case("repl", [sys.executable], "waiting_for_input", "terminal", tty=True),
    case("timeout", ["timeout", "300", "cat"], "waiting_for_input", "cat (pid"),
    case(
        "event loop on stdin",
        python("import select; e = select.epoll(); e.register(0, select.EPOLLIN); e.poll()"),
        "waiting_for_input",
    ),
    case("node", [NODE, "-e", "process.stdin.resume()"], "waiting_for_input", marks=needs_node),
    case("node timer", [NODE, "-e", "setTimeout(() => 0, 3e5)"], "sleeping", marks=needs_node),
    case("pipeline", "sleep 300 | cat", "sleeping", "sleep (pid"),
    case("pipeline on a terminal", "sleep 300 | cat", "sleeping", tty=True),
    case("asyncio", python("import asyncio; asyncio.run(asyncio.sleep(300))"), "sleeping"),
    case("timed event", python("import threading; threading.Event().wait(300)"), "sleeping"),
    case("loop", "while :; do :; done", "busy"),
    case("socket", python(PAIR + "c.recv(1)"), "waiting_on_network", "connection to 127.0.0.1:"),
    case(
        "socket with timeout", python(PAIR + "c.settimeout(300); c.recv(1)"), "waiting_on_network"
    ),
    case("server", python(PAIR + "s.accept(); s.accept()"), "waiting_on_network", "a client at"),
    case(
        "stdin or socket",
        python(PAIR + "import select; select.select([0, c], [], [])"),
        "unknown",
        "either",
    ),
    case("flock", "flock lock.$$ flock lock.$$ true", "waiting_on_lock", "which pid"),
    case("deadlock", child("deadlocks"), "waiting_on_lock", "all of its 2 threads"),
    case("own pipe", python("import os; os.read(os.pipe()[0], 1)"), "unknown", "a pipe"),
]


@pytest.fixture(scope="module")
def unprivileged(tmp_path_factory):
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("the other worker has no privileges either")
    with Cluster(tmp_path_factory.mktemp("unprivileged")) as cluster:
        cluster.worker("--heartbeat", "0.2", prefix=UNPRIVILEGED)
        yield cluster


def diagnosis_of(job, activity, finding=""):
    def look():
        found = job.why()
        print(found.summary)
        return found.activity == activity and finding in found.summary and found

    return until(look, activity)


@pytest.mark.parametrize("who", ["shared", "unprivileged"])
@pytest.mark.parametrize(("command", "tty", "activity", "finding"), CASES)
def test_activity(request, who, command, tty, activity, finding):
    with request.getfixturevalue(who).fleet.scope() as fleet:
        job = fleet.submit(command, stdin=True, tty=tty, grace=0)
        diagnosis_of(job, activity, finding)
        beats = (event for event in job.events(follow=True) if isinstance(event, Heartbeat))
        assert activity in (beat.activity for beat in beats)


def test_job_that_outruns_its_reader_is_blocked_on_output(fleet):
    with fleet.stream(["yes"], max_unread="64k") as job:
        assert diagnosis_of(job, "blocked_on_output").silent_for == 0


def test_sleep_is_still_known_after_a_pause(fleet):
    with fleet.scope() as scope:
        job = scope.submit(["sleep", "300"])
        diagnosis_of(job, "sleeping")
        job.pause()
        assert job.why().activity == "paused"
        job.resume()
        diagnosis_of(job, "sleeping")


def test_process_that_the_worker_may_not_inspect_is_unknown(unprivileged):
    hide = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); print('armed', flush=True)"
    with unprivileged.fleet.scope() as fleet:
        job = fleet.submit(python(f"{hide}; input()"), stdin=True)
        wait_for_output(job, b"armed")
        diagnosis_of(job, "unknown", "cannot see")


@pytest.mark.slow
def test_without_proc_a_job_is_busy_or_unknown(cluster):
    cluster.worker(env={"FARHAND_PORTABLE_PROCESSES": "1"})
    diagnosis_of(cluster.fleet.submit("cat | cat", stdin=True), "unknown", "3 processes")
    diagnosis_of(cluster.fleet.submit("while :; do :; done"), "busy")


@also_sandboxed
def test_why_shows_the_tree_and_hides_variables(shared, cli):
    with shared.fleet.scope() as fleet:
        text = r"printf 'one\n\033[31mtwo\033[0m\n'; sh -c 'sleep 300; :' $TOKEN | cat"
        job = fleet.submit(text, env={"TOKEN": "hunter2"})
        diagnosis_of(job, "sleeping", "4 processes")
        found = json.loads(cli("why", "--json", job.id).stdout)
        shell, inner, sleep, cat = found["processes"]
        assert [each["parent"] for each in (shell, sleep)] == [None, inner["pid"]]
        assert (sleep["command"], cat["waits_on"]) == ("sleep 300", "a pipe")
        assert (found["last_lines"], found["silent_for"] > 0) == (["one", "two"], True)
        shown = cli("why", job.id).stdout.decode()
        assert "    sleep 300" in shown
        assert "hunter2" not in shown + json.dumps(found)
        assert shared.redis.hlen(f"farhand:requests:{job.id}") == 0


def test_why_a_job_has_not_started(fleet):
    with fleet.scope() as scope:
        assert "no worker has the label a=b" in scope.submit("true", on={"a": "b"}).why().summary
        delayed = scope.submit("true", delay="1h").why()
        assert delayed.activity is None
        assert delayed.summary.startswith("waiting: its delay ends in ")
        retried = scope.submit("false", retries=9)
        until(lambda: "is due in" in retried.why().summary)


def test_why_a_job_ended(fleet):
    failed = fleet.submit("echo oops >&2; exit 3")
    failed.wait()
    assert failed.why().summary.endswith(': exit code 3; last line: "oops"')
    job = fleet.submit("echo name?; cat", stdin=True, idle_timeout=2)
    job.wait()
    found = job.why()
    assert (found.reason, found.activity) == ("idle_timeout", "waiting_for_input")
    assert "printed nothing for 2s" in found.summary
    assert found.processes[-1].command == "cat"
    job.retry()
    job.kill()
    assert job.why().processes == []


@pytest.mark.slow
def test_why_does_not_wait_for_a_frozen_worker(cluster):
    worker = cluster.worker()
    job = cluster.fleet.submit(["sleep", "300"])
    wait_for_state(job, "running")
    worker.signal(19)
    found = job.why()
    assert (found.activity, "does not say" in found.summary) == ("unknown", True)


def test_watch_gives_all_output_once_and_ends_with_the_job(fleet):
    job, reports = fleet.submit("echo a; read x; echo b; cat", stdin=True), []
    for report in job.watch(every=0.05):
        reports.append(report)
        if report.activity == "waiting_for_input":
            job.kill() if "b" in report.last_lines else job.write("\n")
    assert "".join(report.output for report in reports).split() == ["a", "b"]
    assert reports[-1].state == "killed"
    assert all(report.summary.isprintable() for report in reports)


def test_run_watch_reports_on_stderr(cli, tmp_path):
    run = cli.start("run", "--watch=0.1", "-c", f"{gate(tmp_path / 'go')}; echo done")
    assert any(b"running for" in line for line in run.stderr)  # It may be queued at first.
    (tmp_path / "go").touch()
    assert (run.stdout.read(), run.wait()) == (b"done\n", 0)


@pytest.mark.parametrize(
    "options", [["--watch"], ["--watch", "1m"], ["-e", "A=b", "--watch", "--"]]
)
def test_watch_option_leaves_the_command_alone(cli, options):
    assert cli("run", *options, "echo", "--watch", "x").stdout == b"--watch x\n"


@also_sandboxed
def test_max_memory_ends_the_whole_tree(fleet, sandboxed):
    hog = shlex.join(python("import time; x = b'1' * (40 << 20); time.sleep(300)"))
    job = fleet.submit(f"trap '' TERM; {hog} & {hog} & {hog}", max_memory="100M")
    result = job.wait()
    assert (result.state, result.reason) == ("failed", "max_memory")
    if sandboxed:  # The kernel kills the largest process first, and its shell may report that.
        assert result.returncode in (-9, 137)
    else:
        assert (result.returncode, job.why().rss > 100 << 20) == (-9, True)
    assert processes_of(job.id) == []


def test_max_memory_counts_shared_pages_once(fleet):
    forks = "import os, time; x = b'1' * (40 << 20); os.fork(); os.fork(); time.sleep(0.7)"
    assert fleet.run(python(forks), max_memory="100M").state == "succeeded"


@pytest.mark.parametrize(("command", "status"), [(["cat"], 1), (["sleep", "1"], 0)])
def test_example_watchdog(shared, command, status):
    script = Path(__file__).parents[2] / "examples/watchdog.py"
    done = subprocess.run(
        [sys.executable, script, "0.05", *command], env=shared.cli.env, capture_output=True
    )
    assert (done.returncode, b"it is stuck" in done.stderr) == (status, bool(status))


def test_max_memory_holds_during_the_grace_of_a_timeout(fleet):
    grow = "signal.signal(15, lambda *_: x.append(b'1' * (200 << 20)))"
    hog = python(f"import signal, time; x = []; {grow}; time.sleep(300)")
    assert fleet.run(hog, timeout=2, grace="1h", max_memory="100M").state == "timed_out"
