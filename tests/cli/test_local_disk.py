"""The local cluster on a disk that fills up, loses power, or belongs to someone else."""

import json
import os
import re
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from farhand.local.home import Home
from tests.support.cluster import Cli, gate
from tests.support.servers import FARHAND
from tests.support.waiting import is_alive, until

FULL = b"farhand: the local cluster's disk is full (No space left on device)"
MULTI, EXEC = b"*1\r\n$5\r\nMULTI\r\n", b"*1\r\n$4\r\nEXEC\r\n"
SET = b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$5\r\nvalue\r\n"


class SmallDisk:
    """A tmpfs of 16 MiB, in a mount namespace that only this test's commands enter."""

    def __init__(self, stack, folder):
        folder.mkdir()
        script = 'mount -t tmpfs -o size=16m none "$0" && echo mounted && read _'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(holder)
        assert holder.stdout.readline() == b"mounted\n"
        self._enter = ["nsenter", f"--target={holder.pid}", "-U", "-m", "--preserve-credentials"]
        self._env = Cli(stack, FARHAND_HOME=str(folder / "home")).env
        self._stack = stack
        seen_from_here = Path(f"/proc/{holder.pid}/root{folder}")
        self.home = Home(seen_from_here / "home")
        self.filler = seen_from_here / "filler"
        stack.callback(self.cli, "local", "stop")

    def start(self, *arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen([*self._enter, *FARHAND, *arguments], env=self._env, **pipes)
        self._stack.callback(process.kill)
        return process

    def cli(self, *arguments):
        process = self.start(*arguments)
        stdout, stderr = process.communicate(timeout=60)
        return process.returncode, stdout, stderr

    def fill(self):
        with suppress(OSError):
            self.filler.write_bytes(bytes(17 << 20))


@pytest.fixture
def disk(tmp_path):
    with ExitStack() as stack:
        yield SmallDisk(stack, tmp_path / "disk")


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


@pytest.fixture
def cli(home):
    with ExitStack() as stack:
        cli = Cli(stack, FARHAND_HOME=str(home.root))
        yield cli
        cli("local", "stop")


@pytest.mark.slow
def test_full_disk_is_named_and_a_running_job_outlasts_it(disk, tmp_path):
    run = disk.start("run", "-c", f"echo first; {gate(tmp_path / 'go')}; seq 20000")
    assert run.stdout.readline() == b"first\n"
    server = psutil.Process(disk.home.read_facts()["server_pid"])
    disk.fill()
    (tmp_path / "go").touch()
    until(lambda: not is_alive(server), "the server to meet the full disk")
    for verb in (["ps"], ["submit", "true"], ["local", "status"]):
        status, _, stderr = disk.cli(*verb)
        [line] = stderr.splitlines()
        assert (status, line[: len(FULL)]) == (0 if "local" in verb else 125, FULL)
    assert run.stderr.readline().startswith(FULL)
    disk.filler.unlink()
    stdout, _ = run.communicate(timeout=60)
    assert (run.returncode, stdout.split()) == (0, [b"%d" % n for n in range(1, 20001)])
    assert disk.cli("run", "echo", "again")[:2] == (0, b"again\n")


@pytest.mark.slow
def test_stop_on_a_full_disk_loses_nothing(disk):
    assert disk.cli("run", "--name", "old", "echo", "kept")[0] == 0
    disk.fill()
    status, _, stderr = disk.cli("local", "stop")
    assert (status, b"removed jobs may still be in its files" in stderr) == (0, True)
    disk.filler.unlink()
    assert disk.cli("logs", "old")[:2] == (0, b"kept\n")


@pytest.mark.slow
def test_it_starts_on_a_full_disk_once_there_is_room(disk):
    disk.fill()
    status, _, stderr = disk.cli("run", "true")
    assert (status, stderr[: len(FULL)], stderr.count(b"\n")) == (125, FULL, 1)
    disk.filler.unlink()
    assert disk.cli("run", "echo", "room") == (0, b"room\n", b"")


def stopped_with_a_job(cli, home):
    """Return the file that the server appends to, whichever its version."""
    assert cli("run", "--name", "old", "echo", "kept").returncode == 0
    cli("local", "stop")
    with (newest := max(home.folder.rglob("appendonly*.aof"))).open("ab") as data:
        data.write((MULTI + SET + EXEC) * 100)  # A stop leaves it empty.
    return newest


@pytest.mark.slow
@pytest.mark.parametrize(
    "end",
    [bytes(5000), MULTI + SET + SET[:9], MULTI + SET[:20] + bytes(300), SET[:-4] + bytes(4)],
    ids=["zeros", "torn", "torn then zeros", "zeros in place of data"],
)
def test_unfinished_write_is_cut_kept_and_reported(cli, home, end):
    with stopped_with_a_job(cli, home).open("ab") as data:
        data.write(end)
    logs = cli("logs", "old")
    assert (logs.returncode, logs.stdout) == (0, b"kept\n")
    told = re.fullmatch(r"farhand: repaired .* cut (\d+) bytes .* in (.*)\n", logs.stderr.decode())
    assert (int(told[1]), Path(told[2]).read_bytes()) == (len(end), end)
    assert cli("logs", "old").stderr == b""


@pytest.mark.slow
def test_single_file_of_an_older_server_is_repaired(cli, home):
    data = stopped_with_a_job(cli, home)
    stored = b"".join(path.read_bytes() for path in sorted(data.parent.glob("appendonly*.aof")))
    if data.parent != home.folder:
        data.parent.rename(home.root / "aside")
    (home.folder / "appendonly.aof").write_bytes(stored + bytes(100))
    logs = cli("logs", "old")
    assert (logs.stdout, b"cut 100 bytes" in logs.stderr) == (b"kept\n", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2] + bytes(600) + data[len(data) // 2 + 600 :],
        lambda data: data + bytes(50) + SET,
        lambda data: data + MULTI + SET.replace(b"$5", b"$9999") + EXEC + MULTI + SET + EXEC,
    ],
    ids=["hole", "before a command", "length that reaches past the end"],
)
def test_damage_in_the_middle_is_left_alone(cli, home, damage):
    data = stopped_with_a_job(cli, home)
    data.write_bytes(damaged := damage(data.read_bytes()))
    run = cli("ps")
    [line] = run.stderr.decode().splitlines()
    assert (run.returncode, f"{data} is damaged in the middle" in line) == (125, True)
    assert data.read_bytes() == damaged


@pytest.mark.slow
def test_home_that_is_closed_to_this_user(cli, home):
    assert cli("run", "true").returncode == 0
    # Root is stripped of the right to ignore a folder's mode.
    plain = "setpriv --bounding-set -dac_override,-dac_read_search" if os.getuid() == 0 else ""
    home.root.chmod(0)
    try:
        for verb in ("local stop", "local status", "ps"):
            run = cli.shell(f"{plain} farhand {verb}")
            [line] = run.stderr.decode().splitlines()
            assert (run.returncode, f"{home.root}: Permission denied" in line) == (125, True)
    finally:
        home.root.chmod(0o700)
    assert json.loads(cli("local", "status", "--json").stdout)["running"]


def test_home_of_an_unknown_user(cli):
    run = cli("local", "status", env={"FARHAND_HOME": "~no-such-user/x"})
    assert run.stderr == b"farhand: FARHAND_HOME: cannot find '~no-such-user/x'\n"
