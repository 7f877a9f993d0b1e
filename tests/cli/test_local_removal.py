"""What is removed from the local cluster is erased from its files, and nothing else is."""

import json
import re
import secrets
import zlib
from contextlib import ExitStack, suppress

import psutil
import pytest
import redis

from farhand.local.home import Home
from tests.releases.installs import COMMITS, released
from tests.support.cluster import Cli
from tests.support.waiting import is_alive, until

pytestmark = pytest.mark.slow

TOKEN = secrets.token_hex(16)


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


@pytest.fixture
def cli(home):
    with ExitStack() as stack:
        cli = Cli(stack, FARHAND_HOME=str(home.root))
        cli("run", "--name", "other", "echo", "kept", check=True)
        yield cli
        assert cli("logs", "other").stdout == b"kept\n"
        cli("local", "stop")


def holds_token(data):
    """A job's variables are stored compressed, and a workspace's in hexadecimal."""
    for header in re.finditer(rb"x[\x01\x5e\x9c\xda]", data):
        with suppress(zlib.error):
            if TOKEN.encode() in zlib.decompressobj().decompress(data[header.start() :]):
                return True
    return TOKEN.encode() in data or TOKEN.encode().hex().encode() in data


def is_on_disk(home):
    for path in home.root.rglob("*"):
        with suppress(FileNotFoundError):
            if path.is_file() and holds_token(path.read_bytes()):
                return True
    return False


def run_with_token(cli, home, *options):
    cli("run", "--name", "secret", *options, "true", env={"MY_TOKEN": TOKEN}, check=True)
    assert is_on_disk(home)


def crash_after_rm(cli, home):
    run_with_token(cli, home)
    facts = home.read_facts()
    processes = [psutil.Process(facts[name]) for name in ("pid", "server_pid", "worker_pid")]
    processes[0].suspend()  # Or it could erase the job first.
    cli("rm", "secret", check=True)
    for process in reversed(processes):
        process.kill()
    until(lambda: not home.is_locked())
    assert is_on_disk(home)


def test_rm_and_stop(cli, home):
    run_with_token(cli, home)
    cli("rm", "secret", check=True)
    stopped = cli("local", "stop")
    assert (stopped.returncode, stopped.stderr, is_on_disk(home)) == (0, b"", False)


def test_rm_of_a_batch_and_of_a_job_with_input(cli, home):
    text = "seq 2 | farhand map --tag a=b -e MY_TOKEN -c 'echo $MY_TOKEN {}'"
    text += " && echo $MY_TOKEN | farhand run -i --tag a=b cat"
    cli.shell(text, env={"MY_TOKEN": TOKEN}, check=True)
    cli("rm", "--tag", "a=b", check=True)
    cli("local", "stop")
    assert not is_on_disk(home)


def test_rm_while_it_goes_on_running(cli, home):
    run_with_token(cli, home)
    pid = home.read_facts()["pid"]
    cli("rm", "secret", check=True)
    until(lambda: not is_on_disk(home))
    assert (home.is_open(), home.read_facts()["pid"]) == (True, pid)


def test_expiry(cli, home):
    run_with_token(cli, home)
    with redis.Redis(unix_socket_path=str(home.server_socket), protocol=2) as server:
        job_id = json.loads(cli("show", "secret", "--json").stdout)["id"]
        assert server.zadd("farhand:ended", {job_id: 1}, xx=True, ch=True)
    until(lambda: not is_on_disk(home), timeout=90)


def test_idle_stop_erases_what_no_job_held(cli, home):
    cli("local", "stop")
    cli("workspace", "create", "w", "-e", f"A={TOKEN}", env={"FARHAND_LOCAL_IDLE": "1"}, check=True)
    assert is_on_disk(home)
    for verb in (["workspace", "rm", "w"], ["ps", "--all", "--json"]):
        listed = cli(*verb, env={"FARHAND_LOCAL_IDLE": "1"}, check=True)
    assert [job["name"] for job in json.loads(listed.stdout)] == ["other"]
    until(lambda: not home.is_locked(), "the cluster to exit")
    assert not is_on_disk(home)


def test_stop_after_a_crash_erases_it_and_runs_no_job(cli, home, tmp_path):
    cli("submit", "--name", "queued", "--delay", "1h", "true", check=True)
    crash_after_rm(cli, home)
    (home.folder / "temp-rewriteaof-1.aof").write_text(TOKEN)
    starts = home.log.read_text().count("is ready")
    assert cli("local", "stop").stderr == b"farhand: the local cluster is not running\n"
    assert (is_on_disk(home), home.is_locked()) == (False, False)
    assert home.log.read_text().count("is ready") == starts
    assert json.loads(cli("show", "queued", "--json").stdout)["state"] == "waiting"


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("is_running", [True, False])
def test_stop_erases_what_a_release_left(home, commit, is_running):
    with ExitStack() as stack:
        old = released(commit).cli(stack, FARHAND_HOME=str(home.root))
        new = Cli(stack, FARHAND_HOME=str(home.root))
        stack.callback(new, "local", "stop")
        old("run", "--name", "other", "echo", "kept", check=True)
        run_with_token(old, home)
        old("rm", "secret", check=True)
        if not is_running:
            old("local", "stop", check=True)
        new("local", "stop", check=True)
        assert not is_on_disk(home)
        assert new("logs", "other").stdout == b"kept\n"


def test_next_command_after_a_crash_erases_it(cli, home):
    crash_after_rm(cli, home)
    cli("ps", check=True)
    until(lambda: not is_on_disk(home))


def test_stop_says_when_it_cannot_erase(cli, home, tmp_path):
    crash_after_rm(cli, home)
    stopped = cli("local", "stop", env={"PATH": str(tmp_path)})
    assert b"removed jobs may still be in its files: the local cluster needs" in stopped.stderr
    cli("local", "stop", check=True)
    assert not is_on_disk(home)


def test_server_that_is_killed_in_a_rewrite_loses_nothing(cli, home):
    run_with_token(cli, home)
    with redis.Redis(unix_socket_path=str(home.server_socket), protocol=2) as server:
        server.config_set("rdb-key-save-delay", 1_000_000)
    cli("rm", "secret", check=True)
    server = psutil.Process(home.read_facts()["server_pid"])
    [rewriter] = until(server.children, "the rewrite to begin")
    stopping = cli.start("local", "stop")
    until(lambda: not home.is_open())
    for process in (server, rewriter):
        process.kill()
    assert (stopping.communicate()[1], is_alive(server), is_on_disk(home)) == (b"", False, False)
