"""A persistent shell keeps its state, and frames each command exactly."""

import os
import shlex
import shutil
import signal

import psutil
import pytest

from farhand import InvalidInput, SessionBusy
from tests.support.cluster import also_sandboxed, child, gate
from tests.support.shell import CTRL_C, CTRL_Z, Shell
from tests.support.waiting import (
    is_alive,
    processes_printed,
    until,
    wait_for_output,
    wait_for_state,
)


@pytest.fixture
def shell(fleet, key):
    return fleet.shell(key)


def outcome(shell, command, **options):
    result = shell.run(command, **options)
    return result.returncode, result.stdout


@also_sandboxed
def test_state_is_kept(shell, fleet):
    shell.run("cd /usr; x=1; export y=2; declare -a z=(3); f() { echo $x$y$z $PWD; }; (exit 7)")
    assert outcome(fleet.shell(shell.key), "echo $?; f") == (0, b"7\n123 /usr\n")


@pytest.mark.parametrize(
    ("command", "status", "output"),
    [
        ("cat <<END\n$((1+1))\nEND", 0, b"2\n"),
        ("echo hi # note", 0, b"hi\n"),
        ("cat | wc -c", 0, b"0\n"),
        ("printf abc", 0, b"abc"),
        (r"printf 'a\377\000\r\n'; echo e >&2; false", 1, b"a\xff\0\r\ne\n"),
        ("", 0, b""),
        ("PS1=x PS2=y PROMPT_COMMAND='echo p'", 0, b""),
        ("""echo '{"turn":1,"status":9}'; echo !!""", 0, b'{"turn":1,"status":9}\n!!\n'),
        ("exec >/dev/null 2>&1 <&-; echo gone", 0, b""),
        ("sleep 0.01 & wait", 0, b""),
        ("return 3", 3, b""),
        ("IFS=0 PATH=; echo() { :; }; printf() { :; }; unset -f echo", 0, b""),
        ("set -C", 0, b""),
        pytest.param(f"x={'a' * 300_000}; echo ${{#x}}", 0, b"300000\n", id="long"),
    ],
)
def test_command_is_framed_exactly(shell, command, status, output):
    assert outcome(shell, command) == (status, output)
    assert outcome(shell, "echo ok") == (0, b"ok\n")


def test_handle_keeps_the_set_up_that_it_was_made_with(fleet, key):
    shell = fleet.shell(key, env=(env := {"A": "1"}))
    env["A"] = "2"
    assert shell.run("echo $A").stdout == b"1\n"


def test_set_x_shows_only_the_command(shell):
    shell.run("set -x")
    assert outcome(shell, "false") == (1, b"++ false\n")


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("false", 1),
        ("false | cat; echo no", 1),
        ("g() { (exit 4); echo no; }; g; echo no", 4),
        ("trap 'echo failed' ERR; false; echo no", 1),
        ("echo $unset; echo no", 1),
        ("echo 'open", 2),
    ],
)
@also_sandboxed
def test_strict_mode_ends_the_command_and_not_the_session(shell, command, status):
    shell.run("set -euo pipefail; cd /usr; x='a b'; f() { echo $x $PWD; }")
    for _ in range(2):
        result = shell.run(command)
        assert (result.returncode, b"no\n" in result.stdout) == (status, False)
    assert outcome(shell, "f; false; echo no")[1].startswith(b"a b /usr\n")
    assert outcome(shell, "echo next") == (0, b"next\n")


def test_syntax_error_is_the_shells_own(shell):
    pid = shell.run("echo $$").stdout
    status, output = outcome(shell, "echo 'open")
    assert (status, b"unexpected EOF" in output) == (2, True)
    assert shell.run("echo $$").stdout == pid


@pytest.mark.parametrize(
    "command",
    [
        "sleep 300",
        "while :; do :; done",
        "(setsid sleep 300 &); sleep 300 & wait",
        "trap '' INT TERM; for i in 1 2; do x=$(sleep 300 | cat); done",
        "set -e; " + shlex.join(child("ignores_term")),
    ],
)
@also_sandboxed
def test_timeout_ends_the_command_and_only_that(shell, command):
    bash, earlier = processes_printed(shell, "sleep 300 & echo $$ $!")
    result = shell.run(f"{command}; echo rest", timeout=0.4, grace=0.1)
    assert (result.state, b"rest" in result.stdout) == ("timed_out", False)
    assert set(filter(is_alive, bash.parent().children(recursive=True))) == {bash, earlier}
    assert processes_printed(shell, "echo $$") == [bash]


def test_background_output_never_reaches_a_later_command(shell, fleet, tmp_path):
    shell.run(f"({gate(tmp_path / 'go')}; echo late; touch {tmp_path}/done) &")
    assert outcome(shell, f"touch {tmp_path}/go; {gate(tmp_path / 'done')}; wait") == (0, b"")
    wait_for_output(fleet.job(shell.status().job), b"late")


@pytest.mark.parametrize(
    ("command", "status"),
    [("exit 0", 0), ("exec true", 0), ("kill -9 $$", -9), ("set -e; exit 3", 3)],
)
def test_caller_is_told_when_the_shell_dies(shell, command, status):
    scratch = os.path.dirname(shell.run("x=1; echo $BASH_SOURCE", text=True).stdout)
    died = shell.run(f"echo bye; {command}")
    assert (died.state, died.reason, died.returncode, died.stdout) == (
        "failed" if status else "succeeded",
        "shell_ended" if status else None,
        status,
        b"bye\n",
    )
    assert not os.path.exists(scratch)
    after = shell.run("echo ${x-new}")
    assert (after.stdout, after.context_lost) == (b"new\n", True)
    assert not shell.run("true").context_lost


def test_command_is_a_job_like_any_other(shell):
    shell.run("flock /dev/null flock /dev/null true &")
    job, behind = shell.submit("echo a; sleep 300"), shell.submit("echo b")
    until(lambda: job.why().activity == "sleeping")
    assert job.id in behind.why().summary
    with pytest.raises(SessionBusy, match=job.id):
        shell.run("true", wait=False)
    job.pause()
    assert job.status().state == "paused"
    assert shell.interrupt()
    assert (job.wait().state, job.wait().stdout[:2], behind.wait().stdout) == (
        "killed",
        b"a\n",
        b"b\n",
    )
    assert not shell.interrupt()


def test_large_output_arrives_whole(shell):
    assert len(shell.run("head -c 30M /dev/zero").stdout) == 30 << 20


def test_set_up_restarts_it_only_when_given_and_changed(fleet, key):
    fleet.shell(key, cwd="/usr").run("x=1")
    assert fleet.shell(key).run("echo $x $PWD").stdout == b"1 /usr\n"
    assert fleet.shell(key, cwd="/usr").run("echo $x").stdout == b"1\n"
    assert fleet.shell(key, env={"y": "2"}).run("echo $x$y").stdout == b"2\n"
    with pytest.raises(InvalidInput, match="is a shell"):
        fleet.session(key).ask("hi")
    with pytest.raises(InvalidInput, match="NUL"):
        fleet.shell(key).run("a\0")


@pytest.mark.slow
def test_command_line(shared, key, tmp_path):
    assert shared.cli("shell", key, "cd /usr; false").returncode == 1
    assert shared.cli("shell", key, "-", input=b"pwd", stdin=None).stdout == b"/usr\n"
    assert shared.cli.shell(f"farhand shell {key} yes | head -1").stdout == b"y\n"
    terminal = Shell(shared.cli.env, tmp_path)
    terminal.start(f"farhand shell {key} 'echo $((6*7)); sleep 300; echo rest'")
    terminal.expect("42")
    job = shared.fleet.job(shared.fleet.shell(key).status().turn)
    terminal.type(CTRL_Z)
    assert "Stopped" in terminal.prompt()
    terminal.start("fg")
    wait_for_state(job, "running")
    terminal.type(CTRL_C)
    assert terminal.status() == 130
    terminal.close()
    assert shared.cli("shell", key, "pwd; exit").returncode == 0
    assert b"context is lost: the last shell exited" in shared.cli("shell", key, "true").stderr


def test_options_that_need_no_new_process_keep_the_shell(fleet, key):
    fleet.shell(key, cwd="/usr").run("x=1")
    assert (
        outcome(fleet.shell(key, idle_expiry="1h", queue="default"), "echo $PWD $x")[1]
        == b"/usr 1\n"
    )


def test_shell_whose_folder_was_removed_keeps_its_state(shell):
    shutil.rmtree(shell.run("x=hi; set -eu; dirname $BASH_SOURCE", text=True).stdout.strip())
    result = shell.run("echo $x")
    assert (result.stdout, result.context_lost) == (b"hi\n", False)
    shell.run("echo $unset")  # Its successor gets the state through that folder.
    assert shell.run("echo $x").stdout == b"hi\n"


def test_shell_whose_folder_has_become_a_link_is_replaced(shell, tmp_path):
    folder = shell.run("dirname $BASH_SOURCE", text=True).stdout.strip()
    shutil.rmtree(folder)
    os.symlink(tmp_path, folder)
    result = shell.run("echo hi")
    os.unlink(folder)
    assert (result.stdout, result.context_lost, os.listdir(tmp_path)) == (b"hi\n", True, [])


def test_kill_spares_a_daemon_that_an_earlier_command_starts_late(shell, tmp_path):
    shell.run(f"({gate(tmp_path / 'go')}; (sh -c 'echo $$; exec sleep 300' >{tmp_path}/pid &)) &")
    job = shell.submit(f"touch {tmp_path}/go; sleep 300")
    pid = until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    job.kill()
    assert is_alive(psutil.Process(int(pid)))


def test_successor_under_strict_mode_has_ifs_and_none_follows_an_exit(shell):
    shell.run("set -eu; IFS=,")
    shell.run("echo $unset")
    assert outcome(shell, 'echo "$IFS"') == (0, b",\n")
    assert shell.run("exit 0").returncode == 0
    assert shell.run("true").context_lost


@pytest.mark.parametrize(
    "command",
    [
        "exec > >(tee /dev/null); echo last",
        "exec > >(tee -i /dev/null | cat) 2>&1; echo last",
        "echo last > >(sleep 0.1; cat)",
        "echo last | tee >(sort >&2) >/dev/null",
        "exec > >(tee /dev/null); sleep 300 & echo last",
        "exec > >(sleep 0.1; cat); echo last; exit 3",
        "set -e; exec > >(sleep 0.1; cat); echo last; false",
    ],
)
@also_sandboxed
def test_output_arrives_through_a_filter(shell, command):
    assert [shell.run(command).stdout for _ in range(3)] == [b"last\n"] * 3


@pytest.mark.parametrize(
    "command", ["sleep 300 &", "echo | sleep 300 &", "(setsid sleep 300 &)", "setsid -f sleep 300"]
)
def test_command_does_not_wait_for_its_background(shell, command):
    shell.run(":")  # Or the timeout would count the shell's start too.
    assert shell.run(command, timeout=1.5).state == "succeeded"


def test_filter_that_never_ends_is_left_in_the_background(shell):
    assert shell.run("echo > >(sleep 300)", timeout=0.3).state == "timed_out"
    assert outcome(shell, "echo > >(sleep 300); echo on") == (0, b"on\n")


def test_stopped_shell_says_why(cluster):
    cluster.worker("--sessions", "1")
    fleet = cluster.fleet

    def start(key, **options):
        return fleet.job(
            fleet.shell(key, **options).run("printf $FARHAND_JOB_ID", text=True).stdout
        )

    def ending(job):
        return job.wait().state, job.wait().reason

    evicted, expired = start("a"), start("b", idle_expiry=0.01)
    assert ending(evicted) == ("killed", "session_evicted")
    assert ending(expired) == ("killed", "session_idle")
    assert b"after its idle expiry" in cluster.cli("shell", "b", "true").stderr
    assert b"to make room for another session" in cluster.cli("shell", "a", "true").stderr
    closed = start("a")
    fleet.shell("a").close()
    assert ending(closed) == ("killed", "session_closed")


@pytest.mark.parametrize("start", ["sleep 300 & echo $!", "(setsid sleep 300 & echo $!)"])
def test_shell_is_kept_while_it_has_a_background_process(cluster, start):
    cluster.worker("--sessions", "2")
    fleet = cluster.fleet
    busy = fleet.shell("busy", idle_expiry=0.01)
    [sleeper] = processes_printed(busy, start)
    host = fleet.job(busy.status().job)
    fleet.shell("evicted").run("true")
    (later := fleet.shell("expires", idle_expiry=0.01)).run("true")
    until(lambda: later.status().state == "stopped")
    assert (fleet.shell("evicted").status().state, is_alive(sleeper)) == ("stopped", True)
    sleeper.kill()
    assert host.wait().reason == "session_idle"


@also_sandboxed
def test_shell_falls_idle_when_a_command_ends_its_background(fleet, key):
    (shell := fleet.shell(key, idle_expiry=0.01)).run("sleep 300 &")
    host = fleet.job(shell.status().job)
    assert not shell.run("kill $!; wait").context_lost
    assert host.wait().reason == "session_idle"


def test_drain_does_not_wait_for_a_shells_background(cluster):
    worker = cluster.worker()
    [sleeper] = processes_printed(cluster.fleet.shell("a"), "sleep 300 & echo $!")
    worker.signal(signal.SIGTERM)
    assert (worker.process.wait(), is_alive(sleeper)) == (0, False)
