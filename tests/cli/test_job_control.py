"""Ctrl-Z, bg, fg and detaching, through a real interactive bash."""

import shlex
import signal
import sys
import termios

import psutil
import pytest

from farhand import Paused, Resumed
from farhand.cli.foreground.escapes import ScreenModes, without_queries
from tests.support.cluster import also_sandboxed, child
from tests.support.shell import CTRL_C, CTRL_D, CTRL_Z, DETACH, Shell
from tests.support.waiting import is_alive, processes_of, until, wait_for_output, wait_for_state

READS = shlex.join(child("reads_lines"))
ANNOUNCE = "echo job=$FARHAND_JOB_ID."
IDLES = "while :; do read -t 1 <> <(:); done"
both_ways = pytest.mark.parametrize("flags", ["-i", "-it"])


@pytest.fixture
def open_shell(shared, tmp_path):
    shells = []

    def open_one():
        shells.append(Shell(shared.cli.env, tmp_path))
        return shells[-1]

    yield open_one
    for shell in shells:
        shell.close()
    for status in shared.fleet.jobs(states=["running", "paused"]):
        shared.fleet.job(status.id).kill(grace=0)


@pytest.fixture
def shell(open_shell):
    return open_shell()


def start(shell, fleet, line):
    shell.start(line)
    job = fleet.job(shell.expect(r"job=(\w{12})\.")[1])
    if job.status().tty:
        shell.wait_until_raw()
    return job


def converse(shell, word):
    shell.type(word + "\r")
    shell.expect(word.upper())


def suspend(shell, job):
    shell.type(CTRL_Z)
    assert "Stopped" in shell.prompt()
    assert shell.client.status() == psutil.STATUS_STOPPED
    assert job.status().state == "paused"
    assert {process.status() for process in processes_of(job.id)} == {psutil.STATUS_STOPPED}


def bring_back(shell, job):
    shell.start("fg")
    wait_for_state(job, "running")
    until(lambda: shell.foreground != shell.bash.pid)
    if job.status().tty:
        shell.wait_until_raw()


def marks(job):
    return [type(event) for event in job.events() if isinstance(event, Paused | Resumed)]


@both_ways
@also_sandboxed
def test_ctrl_z_and_fg_again_and_again(shell, fleet, flags):
    job = start(shell, fleet, f"farhand run {flags} {READS}")
    for word in ("one", "two", "three"):
        suspend(shell, job)
        shell.assert_usable()
        bring_back(shell, job)
        converse(shell, word)
    shell.type(CTRL_D)
    assert shell.status() == 0
    assert marks(job) == [Paused, Resumed] * 3


@both_ways
def test_ctrl_z_bg_a_read_from_the_terminal_and_fg(shell, fleet, flags):
    job = start(shell, fleet, f"farhand run {flags} {READS}")
    suspend(shell, job)
    shell.command("bg")
    wait_for_state(job, "running")
    client = shell.client
    before = sum(client.cpu_times()[:2])
    assert "got mine" in shell.command("echo got mine")
    shell.start("sleep 1; read line; echo shell read $line")
    shell.type("typed ahead\n")
    assert "shell read typed ahead" in shell.prompt()
    shell.assert_usable()
    assert client.status() != psutil.STATUS_STOPPED
    assert sum(client.cpu_times()[:2]) - before < 0.5
    bring_back(shell, job)
    converse(shell, "back")
    shell.type(CTRL_C)
    assert shell.status() == 130
    assert b"TYPED" not in job.wait().stdout


def test_client_that_ends_in_the_background_leaves_the_terminal_alone(shell, fleet):
    job = start(shell, fleet, f"farhand run -it {READS}")
    suspend(shell, job)
    shell.command("stty -ixon; bg")
    shell.stty = shell.command("stty -g")
    wait_for_state(job, "running")
    job.kill()
    shell.start("wait %1")
    assert shell.status() == 143


def test_client_started_in_the_background(shell, fleet):
    shell.start(f"farhand run -it {READS} &")
    job = fleet.job(shell.expect(r"job=(\w{12})\.")[1])
    shell.start("echo seen")
    shell.expect("seen\r\n")
    shell.prompt()
    shell.assert_usable()
    bring_back(shell, job)
    converse(shell, "hello")


def test_size_and_term_follow_the_terminal(shell, fleet):
    assert "30 100\r\nxterm-256color" in shell.command(
        "farhand run -t -c 'stty size; echo $TERM'"
    ).replace("\r\r", "\r")
    job = start(shell, fleet, f"farhand run -t {READS}")
    shell.terminal.setwinsize(40, 120)
    shell.expect("size=120x40")
    suspend(shell, job)
    shell.terminal.setwinsize(20, 60)
    shell.start("fg")
    shell.expect("size=60x20")


def test_ctrl_z_without_any_input(shell, fleet):
    job = start(shell, fleet, f"farhand run -c '{ANNOUNCE}; sleep 300 | cat'")
    until(lambda: len(processes_of(job.id)) == 3)
    shell.type(CTRL_Z)
    assert "Stopped" in shell.prompt()
    assert job.status().state == "paused"
    shell.command("kill %1")
    assert job.wait().returncode == -signal.SIGTERM


def test_ctrl_z_while_a_stopped_reader_blocks_the_output(shell, fleet):
    shell.start("farhand run --name flood yes | sleep 300")
    until(lambda: fleet.jobs(name="flood", states=["running"]))
    job = fleet.job("flood")
    until(lambda: job.status().output_bytes > 8 << 20)
    suspend(shell, job)


@both_ways
def test_job_that_stops_itself_stops_its_client(shell, fleet, flags):
    script = f"{ANNOUNCE}; read line; kill -STOP $$; echo continued; exit 4"
    job = start(shell, fleet, f"farhand run {flags} -c '{script}'")
    shell.type("\r")
    assert "Stopped" in shell.prompt()
    shell.assert_usable()
    assert job.status().state == "paused"
    shell.start("fg")
    shell.expect("continued\r")
    assert shell.status() == 4


@both_ways
def test_program_that_handles_ctrl_z_stops_nothing(shell, fleet, flags):
    script = (
        f'trap "echo handled" TSTP; {ANNOUNCE}; until read -t 0.1 line; do :; done; echo got $line'
    )
    job = start(shell, fleet, f"farhand run {flags} -c '{script}'")
    shell.type(CTRL_Z)
    shell.expect("handled\r")
    shell.type("this\r")
    assert shell.status() == 0
    assert marks(job) == []


def test_remote_shell_does_its_own_job_control(shell, fleet):
    job = start(shell, fleet, f"farhand run -t -c '{ANNOUNCE}; PS1=far: exec bash --norc'")
    shell.type(f"{READS}\r")
    shell.expect(r"job=\w{12}\.")
    shell.type(CTRL_Z)
    shell.expect("(?s)Stopped.*far:")
    shell.type("kill -9 %1; exec sh -c 'exit 6'\r")
    assert shell.status() == 6
    assert marks(job) == []


@both_ways
def test_resume_from_elsewhere_and_a_bare_sigcont(shell, fleet, flags):
    job = start(shell, fleet, f"farhand run {flags} {READS}")
    suspend(shell, job)
    job.resume()
    bring_back(shell, job)
    converse(shell, "first")
    suspend(shell, job)
    shell.client.resume()
    wait_for_state(job, "running")
    shell.assert_usable()
    bring_back(shell, job)
    shell.client.resume()
    converse(shell, "second")
    assert marks(job) == [Paused, Resumed] * 2


def test_client_stopped_by_sigstop_recovers(shell, fleet):
    job = start(shell, fleet, f"farhand run -it {READS}")
    shell.client.suspend()
    assert "Stopped" in shell.prompt()
    bring_back(shell, job)
    converse(shell, "again")
    shell.type(CTRL_D)
    assert shell.status() == 0


@both_ways
@pytest.mark.parametrize("how", ["pause", "STOP"])
def test_script_is_not_stopped_because_someone_paused_the_job(shell, fleet, flags, how):
    job = start(shell, fleet, f'sh -c "farhand run {flags} {READS}; exit 5"')
    converse(shell, "typed")
    job.pause() if how == "pause" else job.send_signal(how)
    shell.expect("is paused")
    job.resume()
    converse(shell, "still")
    shell.type(CTRL_D)
    assert shell.status() == 5


@both_ways
def test_ctrl_z_stops_a_script_and_its_job(shell, fleet, flags):
    job = start(shell, fleet, f'sh -c "farhand run {flags} {READS}; exit 5"')
    shell.type(CTRL_Z)
    assert "Stopped" in shell.prompt()
    until(lambda: shell.client.status() == psutil.STATUS_STOPPED)
    assert job.status().state == "paused"
    bring_back(shell, job)
    converse(shell, "again")
    shell.type(CTRL_D)
    assert shell.status() == 5


@both_ways
def test_ctrl_z_works_on_a_job_that_someone_has_paused(shell, fleet, flags):
    job = start(shell, fleet, f"farhand run {flags} {READS}")
    job.pause()
    shell.expect("is paused")
    suspend(shell, job)
    bring_back(shell, job)
    converse(shell, "again")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_terminal_is_put_back_when_the_client_is_signalled(shell, fleet, number):
    start(shell, fleet, f"farhand run -it {READS}")
    shell.client.send_signal(number)
    assert shell.status() == 128 + number


def test_terminal_is_put_back_when_the_job_vanishes(shell, fleet, shared):
    job = start(shell, fleet, f"farhand run -it {READS}")
    shared.redis.delete(f"rq:job:{job.id}")
    assert shell.status() == 125


def test_ctrl_c_ends_a_terminal_job_that_is_still_queued(shell, fleet):
    shell.start("farhand run -it -q nobody --name unserved cat")
    shell.expect("still queued")
    shell.type(CTRL_C)
    assert shell.status() == 130
    assert fleet.job("unserved").status().state == "killed"


def test_detach_attach_and_watch(open_shell, fleet):
    first, second, watcher = (open_shell() for _ in range(3))
    job = start(first, fleet, f"farhand run -it {READS}")
    converse(first, "early")
    first.type("\x10")
    first.type("\x11")
    assert first.status() == 0
    assert job.status().state == "running"

    for shell, flag in ((second, ""), (watcher, "--read-only")):
        shell.start(f"farhand attach {flag} {job.id}")
        shell.expect("EARLY")
        shell.wait_until_raw()
    watcher.type("unheard\r")
    converse(second, "late\x10x")
    watcher.expect("LATE")
    suspend(second, job)
    watcher.expect("is paused")
    watcher.type(DETACH)
    assert watcher.status() == 0
    bring_back(second, job)
    second.type(CTRL_D)
    assert second.status() == 0
    assert b"unheard" not in job.wait().stdout


def test_attach_to_a_job_without_a_terminal_can_detach(shell, fleet):
    job = fleet.submit(child("reads_lines"), stdin=True)
    start(shell, fleet, f"farhand attach {job.id}")
    until(lambda: not shell.mode[0] & termios.IXON)
    converse(shell, "line")
    shell.type(DETACH)
    assert (shell.status(), job.status().state) == (0, "running")


def test_repl_started_detached_survives_a_closed_terminal(open_shell, fleet):
    first, second = open_shell(), open_shell()
    first.command(f"farhand submit -it --name repl {sys.executable}")
    job = fleet.job("repl")
    wait_for_output(job, b">>> ")
    first.start("farhand attach repl")
    first.wait_until_raw()
    first.type("x = 6 * 7; print('set', x)\r")
    first.expect("set 42")
    client = first.client
    first.terminal.close()
    until(lambda: not client.is_running() or client.status() == psutil.STATUS_ZOMBIE)
    second.start("farhand attach repl")
    second.wait_until_raw()
    second.type("exit(x)\r")
    assert second.status() == 42


def test_piped_input_that_no_job_will_get_is_mentioned(shell):
    assert "does not get this input" in shell.command("echo data | farhand submit -i true")


def test_leaving_undoes_a_programs_screen_modes():
    screen = ScreenModes()
    for piece in (b"\x1b[?10", b"49h\x1b[?25l\x1b[?1000;2004h", b"\x1b[?1000l\x1b[?7h"):
        screen.note(piece)
    assert screen.undo() == b"\x1b[?1049l\x1b[?2004l\x1b[?25h"
    assert screen.undo() == b""


def test_a_replay_asks_the_terminal_nothing():
    output = b"a\x1b[6n\x1b[>c\x1b]11;?\x07\x1b[?12$p\x1b[1;31mb"
    assert without_queries(output) == b"a\x1b[1;31mb"


def test_terminal_job_in_a_pipeline_leaves_the_keyboard_to_the_pager(shell, fleet):
    shell.start(f"farhand run -t -c '{ANNOUNCE}; sleep 300' | cat")
    assert not fleet.job(shell.expect(r"job=(\w{12})\.")[1]).status().stdin
    assert shell.mode[3] & termios.ICANON


def test_pause_just_after_an_ignored_ctrl_z_is_left_alone(shell, fleet):
    job = start(shell, fleet, f"farhand run -c 'trap \"echo no\" TSTP; {ANNOUNCE}; {IDLES}'")
    shell.type(CTRL_Z)
    shell.expect("no")
    job.pause()
    shell.expect("is paused")
    assert shell.client.status() != psutil.STATUS_STOPPED
    job.kill()
    assert marks(job)[0] == Paused


def test_killing_a_stopped_guest_leaves_a_pause_from_elsewhere(shell, fleet):
    job = fleet.submit(child("reads_lines"), stdin=True, tty=True)
    wait_for_output(job, b"job=")
    job.pause()
    shell.start(f"farhand attach {job.id}")
    shell.expect("is paused")
    shell.wait_until_raw()
    suspend(shell, job)
    client = shell.client
    shell.command("kill %1")
    until(lambda: not is_alive(client))
    assert marks(job) == [Paused]


def test_ctrl_c_of_a_guest_leaves_a_queued_job_queued(shell, fleet):
    job = fleet.submit("cat", stdin=True, queue="nobody")
    shell.start(f"farhand attach {job.id}")
    shell.expect("still queued")
    shell.type(CTRL_C)
    assert shell.status() == 130
    assert job.status().state == "queued"
    job.kill()


def test_terminal_job_that_ignores_sigpipe_ends_with_its_reader(cli):
    flood = shlex.join([sys.executable, "-c", "while True: print(1)"])
    assert cli.shell(f"farhand run -t {flood} | head -1").stdout == b"1\r\n"
