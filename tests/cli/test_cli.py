"""The verbs."""

import base64
import getpass
import json
import re
import signal
import subprocess
import sys

import pytest

import farhand
from farhand.cli.root import cli as root
from tests.support.cluster import also_sandboxed, child, gate
from tests.support.servers import allow_interrupts
from tests.support.waiting import until, wait_for_output, wait_for_state


def test_submit_show_and_ps(cluster):
    cli = cluster.cli
    submitted = cli("submit", "--name", "n", "--tag", "a=b", "-q", "q1", "echo", "a b")
    job_id = submitted.stdout.decode().removesuffix("\n")
    assert re.fullmatch("[a-z0-9]{12}", job_id)
    shown = json.loads(cli("show", "n", "--json").stdout)
    assert json.loads(cli("ps", "--json").stdout) == [shown]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z", shown.pop("submitted_at"))
    assert shown == {
        "id": job_id,
        "name": "n",
        "state": "queued",
        "attempt": 1,
        "queue": "q1",
        "command": ["echo", "a b"],
        "tags": {"a": "b"},
        "truncated": False,
        "output_bytes": 0,
        "leftovers": 0,
        "on": {},
        "stdin": False,
        "tty": False,
        "retries_left": 0,
        "due_at": None,
        "session": None,
        "context_lost": False,
        "image_digest": None,
        "after": [],
        "after_any": [],
        "shard": None,
        "item": None,
        "collected": 0,
        "notices": 0,
        "activity": None,
        **dict.fromkeys(["reason", "message", "exit_code", "signal", "worker"]),
        **dict.fromkeys(["started_at", "finished_at", "host", "cwd"]),
        **dict.fromkeys(["elapsed", "cpu_seconds", "max_rss", "workspace", "gone"]),
        "kept": 0,
        "user": getpass.getuser(),
        "priority": 0,
        "restored": False,
        "resources": {},
        "limits": [],
    }
    assert cli("kill", job_id[:5]).returncode == 0
    assert cli("ps", "--json").stdout == b"[]\n"
    assert re.search(rb"n +killed .* echo 'a b'", cli("ps", "-a").stdout)
    assert cli("rm", "n").returncode == 0
    assert cli("ps", "-a", "--json").stdout == b"[]\n"


def test_text_from_jobs_is_shown_as_text(cluster):
    job = cluster.fleet.submit([b"echo", b"\x1b[2Jx\ny\xff", "\u202e"])
    for listing in (cluster.cli("ps"), cluster.cli("show", job.id)):
        assert rb"\x1b[2Jx\ny\xff" in listing.stdout
        assert rb"\u202e" in listing.stdout


def test_wait_gives_the_highest_status(cli, fleet):
    jobs = [*fleet.map(["exit 3", "exit 7", "true"])]
    waited = cli("wait", "--json", *(job.id for job in jobs))
    assert waited.returncode == 7
    assert sorted(job["exit_code"] for job in json.loads(waited.stdout)) == [0, 3, 7]


def test_wait_any_and_timeout_never_kill(cli, fleet):
    slow, quick = fleet.map(["sleep 300", "exit 3"])
    first = cli("wait", "--any", slow.id, quick.id)
    assert (first.returncode, first.stdout) == (3, f"{quick.id}\n".encode())
    expired = cli("wait", "--json", "--timeout", "0.1", slow.id, quick.id)
    assert expired.returncode == 124
    assert [job["id"] for job in json.loads(expired.stdout)] == [quick.id]
    assert slow.status().state == "running"
    slow.kill()


@pytest.mark.parametrize(("options", "status"), [({"timeout": 2}, 124), ({}, 143)])
def test_job_that_did_not_succeed_never_gives_zero(cli, fleet, options, status):
    job = fleet.submit("trap 'exit 0' TERM; echo armed; sleep 300 & wait", **options)
    if not options:
        wait_for_output(job, b"armed")
        job.kill()
    assert cli("wait", job.id).returncode == status


@pytest.mark.parametrize(
    ("count", "stdout"),
    [("0", b""), ("1", b"c"), ("2", b"\nc"), ("3", b"b\n\nc"), ("9", b"a\nb\n\nc")],
)
def test_logs_tail(cli, fleet, count, stdout):
    job = fleet.submit(r"printf 'a\nb'; sleep 0.05; printf '\n\nc'")
    job.wait()
    assert cli("logs", "--tail", count, job.id).stdout == stdout


def test_logs_follow_and_interrupt(cli, fleet, tmp_path):
    job = fleet.submit(f"seq 3; {gate(tmp_path / 'go')}; echo out; echo err >&2; exit 5")
    wait_for_output(job, b"3")
    stays = cli.start("logs", "-f", "--tail", "1", job.id)
    leaves = cli.start("logs", "-f", job.id, preexec_fn=allow_interrupts)
    assert (stays.stdout.readline(), leaves.stdout.readline()) == (b"3\n", b"1\n")
    leaves.send_signal(signal.SIGINT)
    assert leaves.wait() == 130
    (tmp_path / "go").touch()
    assert stays.communicate() == (b"out\n", b"err\n")
    assert (stays.returncode, job.wait().returncode) == (0, 5)


def test_events_are_json_lines(cli, fleet):
    job = fleet.submit(r"printf 'a\377'")
    lines = cli("events", "-f", job.id).stdout.splitlines()
    started, output, finished = [e for e in map(json.loads, lines) if e["type"] != "heartbeat"]
    assert (started["type"], started["attempt"]) == ("started", 1)
    assert base64.b64decode(output["base64"]) == b"a\xff"
    assert (output["stream"], output["offset"], output["text"]) == ("stdout", 0, "a\ufffd")
    assert (finished["state"], finished["exit_code"], finished["final"]) == ("succeeded", 0, True)
    rest = cli("events", "--since", output["cursor"], job.id).stdout.splitlines()
    assert json.loads(rest[-1]) == finished
    assert b'"output"' not in b"".join(rest)


def test_kill_by_tag(cluster):
    cluster.worker("--slots", "1")
    batch = cluster.fleet.map([["sleep", "300"]] * 3, tags={"batch": "1"})
    other = cluster.fleet.submit("true", tags={"batch": "2"})
    wait_for_state(batch[0], "running")
    killed = json.loads(cluster.cli("kill", "--tag", "batch=1", "--json").stdout)
    assert [job["state"] for job in killed] == ["killed"] * 3
    assert other.wait().state == "succeeded"


def test_unknown_job_does_not_spare_the_others(cli, fleet):
    job = fleet.submit(["sleep", "300"])
    assert cli("kill", "nothing", job.id).returncode == 125
    assert job.status().state == "killed"


def test_signal(cli, fleet):
    job = fleet.submit(child("reports_signals"))
    wait_for_output(job, b"armed")
    assert cli("signal", job.id, "15").returncode == 0
    assert job.wait().returncode == 42


def test_workers(cluster):
    cluster.worker("-q", "a", "-q", "b")
    wait_for_state(cluster.fleet.submit(["sleep", "300"], queue="b"), "running")
    [worker] = json.loads(cluster.cli("workers", "--json").stdout)
    expected = {"name": "w1", "state": "busy", "slots": 4, "running": 1, "queues": ["a", "b"]}
    assert worker.items() >= expected.items()
    assert worker["labels"] == {"worker": "w1"}
    assert re.search(rb"w1 .* busy +1/4 +0/16 +a,b", cluster.cli("workers").stdout)


@pytest.mark.slow
def test_run_says_once_why_it_waits(cluster):
    cluster.worker()
    run = cluster.cli.start("run", "-q", "gpu", "echo", "hi")
    assert b"no worker serves the queue gpu (1 worker online" in run.stderr.readline()
    cluster.worker("-q", "gpu")
    assert run.communicate() == (b"hi\n", b"")


def test_worker_logs_each_start_and_end(cluster):
    worker = cluster.worker()
    result = cluster.fleet.run(["sh", "-c", "exit 3\n"])
    start, end = [line for line in worker.log.splitlines() if result.id in line]
    assert "started: ['sh', '-c', 'exit 3\\n']" in start
    assert re.search("failed after .*: exit code 3", end)


@pytest.mark.slow
@also_sandboxed
def test_secrets_stay_out_of_sight(shared):
    cli = shared.cli
    job_id = cli("submit", "-e", "TOKEN=s3cret-value", "env", "-u", "TOKEN").stdout.strip()
    runs = [
        *(cli(verb, job_id) for verb in ("wait", "show", "events", "logs")),
        *(cli(*words, "--json") for words in (["show", job_id], ["ps", "-a"], ["workers"])),
        cli("run", "-e", "=s3cret-value", "true"),
        cli("run", "-e", "s3cret-value", "true"),
        cli("worker", shared.url),
        cli(shared.url),
        cli("run", "-e", "TOKEN=s3cret-value", "no-such-program"),
        cli("run", "-c", "cat /proc/$PPID/environ /proc/$PPID/cmdline"),
    ]
    shown = b"".join(run.stdout + run.stderr for run in runs).decode()
    shown += "".join(worker.log for worker in shared.workers)
    shown += shared.redis.hget(b"rq:job:" + job_id, "description").decode()
    assert "s3cret" not in shown


@pytest.mark.parametrize("verb", [["run"], []])
def test_help_imports_neither_redis_nor_rq(verb):
    command = [sys.executable, "-X", "importtime", "-m", "farhand", *verb, "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(redis|rq|asyncio)$", imports, re.MULTILINE)
    assert re.search(r"\| +click$", imports, re.MULTILINE)


def test_every_help_has_an_example():
    verbs = {name: root.get_command(None, name) for name in root.list_commands(None)}
    commands = [root, *verbs.values(), *verbs["local"].commands.values()]
    assert all(re.search(r"Examples?:\s+.*farhand", command.epilog) for command in commands)


def test_a_mistyped_verb_gets_the_nearest_of_all_verbs(cli):
    ended = cli("wroker")
    assert (ended.returncode, b"'worker'" in ended.stderr) == (125, True)


def test_version(cli):
    assert cli("--version").stdout == f"farhand {farhand.__version__}\n".encode()


def test_url_may_stand_before_or_after_the_verb(cluster):
    job = cluster.fleet.submit("true")
    for words in (["--url", cluster.url, "ps"], ["ps", "--url", cluster.url]):
        assert job.id.encode() in cluster.cli(*words, env={"FARHAND_URL": "wrong"}).stdout


def test_completion_of_verbs_and_jobs(cluster):
    job = cluster.fleet.submit("true")

    def complete(line):
        return cluster.cli.shell(
            f'eval "$(farhand completion bash)"; COMP_WORDS=({line});'
            'COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _farhand_completion farhand; echo "$COMPREPLY"'
        ).stdout.decode()

    assert complete("farhand sub") == "submit\n"
    assert complete(f"farhand kill {job.id[:2]}") == f"{job.id}\n"


def test_first_term_drains_and_second_ends_the_jobs(cluster, tmp_path):
    worker = cluster.worker()
    short, long = cluster.fleet.map([gate(tmp_path / "go"), "sleep 300"])
    wait_for_state(long, "running")
    worker.signal(signal.SIGTERM)
    until(lambda: cluster.fleet.workers()[0].state == "draining")
    late = cluster.fleet.submit("true")
    (tmp_path / "go").touch()
    assert short.wait().state == "succeeded"
    worker.signal(signal.SIGTERM)
    assert worker.process.wait() == 0
    assert (long.status().state, long.status().reason) == ("failed", "worker_shutdown")
    assert (late.status().state, cluster.fleet.workers()) == ("queued", [])
