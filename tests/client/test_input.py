"""Stdin, terminals and pauses, without a terminal on the caller's side."""

import hashlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from farhand import Heartbeat, InvalidInput, Notice, Output, Paused, RequestRefused, Resumed
from tests.support.cluster import also_sandboxed, child, gate
from tests.support.waiting import (
    processes_of,
    read_each,
    until,
    wait_for_output,
    wait_for_processes,
    wait_for_state,
)

MIB = 1 << 20


def let_time_pass(job, seconds):
    """By the job's own heartbeats."""
    cursor = [event.cursor for event in job.events()][-1]
    beats = (e for e in job.events(since=cursor, follow=True) if isinstance(e, Heartbeat))
    first = next(beats)
    return next(beat for beat in beats if (beat.time - first.time).total_seconds() >= seconds)


class TestStdin:
    @also_sandboxed
    def test_end_of_input_comes_after_the_data(self, cli):
        assert cli.shell(r"printf 'c\nb\na\n' | farhand run -i sort").stdout == b"a\nb\nc\n"
        assert cli("run", "-i", "cat").returncode == 0

    def test_a_file_of_any_bytes_goes_through_and_back(self, cli, tmp_path):
        data = os.urandom(30 * MIB)
        (tmp_path / "in").write_bytes(data)
        run = cli.shell(f"farhand run -i cat < {tmp_path}/in | sha256sum")
        assert run.stdout.split()[0].decode() == hashlib.sha256(data).hexdigest()

    def test_python_input(self, fleet):
        data = bytes(range(256)) * 100_000
        assert fleet.run(["cat"], input=data).stdout == data
        assert fleet.run(["cat"], input="é", text=True).stdout == "é"
        assert fleet.run(["cat"], stdin=True).stdout == b""
        assert fleet.run(["head", "-c", "1"], input=data).stdout == b"\0"
        assert fleet.run("cat /dev/stdin", input="x").stdout == b"x"

    def test_input_can_be_written_before_the_job_starts(self, cluster):
        job = cluster.fleet.submit(["cat"], stdin=True)
        job.write("one ")
        cluster.fleet.job(job.id).write(b"two")
        job.close_stdin()
        job.close_stdin()
        with pytest.raises(RequestRefused, match="stdin is closed"):
            job.write("three")
        cluster.worker()
        assert job.wait().stdout == b"one two"
        assert not cluster.redis.keys("farhand:input:*")

    def test_refusals(self, fleet):
        with pytest.raises(RequestRefused, match="without stdin"):
            fleet.submit("true").write("x")
        with pytest.raises(InvalidInput, match="cannot have retries"):
            fleet.submit("cat", stdin=True, retries=1)
        with pytest.raises(InvalidInput, match="twice"):
            fleet.run("cat", input="x", idempotency_key="k")
        with pytest.raises(InvalidInput, match="True or False"):
            fleet.run("cat", stdin=subprocess.DEVNULL)
        ended = fleet.submit("true", stdin=True)
        ended.wait()
        with pytest.raises(RequestRefused, match="has ended"):
            ended.write("x")

    def test_job_that_stops_reading_breaks_the_callers_pipe(self, cli, tmp_path):
        job = f"head -n 1; exec <&-; {gate(tmp_path / 'go')}"
        run = cli.shell(f"(yes; touch {tmp_path}/go) | farhand run -i -c '{job}'")
        assert (run.returncode, run.stdout) == (0, b"y\n")

    def test_unread_input_holds_the_writer_back_but_not_a_kill(self, cluster):
        cluster.worker("--heartbeat", "0.1")
        job = cluster.fleet.submit(["sleep", "300"], stdin=True)
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(job.write, bytes(64 * MIB))
            until(lambda: int(cluster.redis.get("farhand:usage")) > 8 * MIB)
            let_time_pass(job, 1)
            assert int(cluster.redis.get("farhand:usage")) < 9 * MIB
            assert job.kill().state == "killed"
            with pytest.raises(RequestRefused, match=r"has ended|stdin is closed"):
                writing.result()
        assert int(cluster.redis.get("farhand:usage")) < MIB

    def test_input_is_applied_once_and_in_order_across_reconnects(self, cluster):
        proxy = cluster.proxy()
        cluster.worker(url=proxy.url)
        job = cluster.client(proxy.url).submit(["cat"], stdin=True)
        pieces = [os.urandom(100_000) for _ in range(6)]
        for piece, script in zip(pieces, ["write", "consume"] * 3, strict=True):
            proxy.drop_reply_to(script)
            job.write(piece)
            assert proxy.dropped.wait(30)
            proxy.cut()
            proxy.heal()
        job.close_stdin()
        assert job.wait().stdout == b"".join(pieces)

    @pytest.mark.slow
    def test_input_flows_through_a_full_redis(self, cluster):
        cluster.worker()
        job = cluster.fleet.submit("test $(wc -c) = 2000000", stdin=True)
        cluster.redis.config_set("maxmemory", 1)
        job.write(bytes(2_000_000))
        job.close_stdin()
        assert job.wait().state == "succeeded"


class TestTerminal:
    def test_job_gets_one_though_the_caller_has_none(self, cli):
        script = "test -t 0 -a -t 1 -a -t 2 && stty size < /dev/tty; printf $TERM >&2; cat; cat"
        run = cli("run", "-t", "-c", script, env={"TERM": "vt220"})
        assert (run.returncode, run.stdout, run.stderr) == (0, b"24 80\r\nvt220", b"")

    def test_all_output_arrives(self, fleet):
        jobs = fleet.map([["printf", "done"]] * 40, tty=True)
        assert {result.stdout for result in fleet.as_completed(jobs)} == {b"done"}
        output = fleet.run(["seq", "200000"], tty=True).stdout
        assert output.split() == [b"%d" % number for number in range(1, 200001)]

    def test_command_is_in_the_foreground_from_its_first_instruction(self, fleet):
        for result in fleet.as_completed(fleet.map([["cat", "/proc/self/stat"]] * 150, tty=True)):
            fields = result.stdout.split()
            assert fields[0] == fields[4] == fields[7]  # Its pid, its group, the terminal's group.
        status = fleet.run(["grep", "SigBlk", "/proc/self/status"], tty=True).stdout
        assert int(status.split()[1], 16) == 0

    def test_terminal_does_not_reach_the_keepers_next_job(self, cluster):
        cluster.worker("--slots", "1")
        cluster.fleet.run("true", tty=True)
        assert cluster.fleet.run(": < /dev/tty").returncode == 1

    def test_piped_input_without_a_final_newline_still_ends(self, cli):
        assert cli.shell("printf abc | farhand run -it wc -c").stdout == b"abc3\r\n"

    def test_repl_without_input_ends(self, fleet):
        assert fleet.run([sys.executable], tty=True).state == "succeeded"

    @also_sandboxed
    def test_resize_and_keys(self, fleet):
        job = fleet.submit(child("reads_lines"), tty=True, stdin=True, tty_size=(10, 20))
        wait_for_output(job, b"job=")
        job.resize(10, 20)
        wait_for_output(job, b"size=20x10")
        job.resize(50, 132)
        wait_for_output(job, b"size=132x50")
        job.write("aé\x7fb\r")
        wait_for_output(job, b"AB\r\n")
        job.write("\x03")
        assert job.wait().returncode == -signal.SIGINT

    @also_sandboxed
    def test_death_by_signal_is_the_same_with_a_terminal(self, cli):
        assert cli("run", "-t", "-c", "kill -SEGV $$").returncode == 139

    def test_line_that_the_kernel_would_cut_is_refused(self, fleet, cli):
        job = fleet.submit(child("reads_lines"), tty=True, stdin=True)
        wait_for_output(job, b"job=")
        with pytest.raises(InvalidInput, match="cuts a line at 4095 bytes"):
            job.write("x" * 6000 + "\n")
        job.write("y" * 4095 + "\n")
        wait_for_output(job, b"Y{4095}\r\n")
        for piece in ("z" * 3000, "z" * 3000, "\n"):
            job.write(piece)
        job.close_stdin()
        assert b"x" * 20 not in job.wait().stdout
        [notice] = [event for event in job.events() if isinstance(event, Notice)]
        assert "cut a line at 4095 bytes" in notice.message
        piped = cli.shell("printf %06000d 0 | farhand run -it cat")
        assert (piped.returncode, b"line mode" in piped.stderr) == (125, True)

    def test_long_line_is_fine_in_raw_mode(self, fleet):
        job = fleet.submit("stty raw -echo; echo armed; head -c 6000", tty=True, stdin=True)
        wait_for_output(job, b"armed")
        job.write("x" * 6000)
        assert job.wait().stdout == b"armed\n" + b"x" * 6000

    def test_kill_leaves_nothing_of_an_interactive_shell(self, fleet):
        job = fleet.submit(["bash", "--norc", "-i"], tty=True, stdin=True)
        job.write("sleep 300 &\nsleep 300\n")
        wait_for_processes(job, "sleep", 2)
        job.kill(grace=0.2)
        assert processes_of(job.id) == []


def states(job):
    return set(read_each(processes_of(job.id), "status").values())


class TestPause:
    @pytest.mark.slow
    @also_sandboxed
    def test_whole_tree_is_stopped_by_the_time_that_it_is_reported(self, cli, fleet):
        job = fleet.submit("(setsid sleep 300 &); while :; do /bin/true; done")
        wait_for_processes(job, "sleep", 1)
        for _ in range(10):
            job.pause()
            # A shell that waits in vfork for its stopped child shows as asleep on disk.
            assert states(job) <= {psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP}
            assert job.status().state == "paused"
            job.resume()
            assert psutil.STATUS_STOPPED not in states(job)
            assert job.status().state == "running"
        marks = [type(event) for event in job.events() if isinstance(event, Paused | Resumed)]
        assert marks == [Paused, Resumed] * 10
        for verb in ("resume", "pause", "pause"):
            assert cli(verb, job.id).returncode == 0
        assert job.kill().signal == "SIGTERM"
        assert cli("pause", job.id).returncode == 125

    def test_paused_time_counts_toward_no_timeout(self, fleet):
        job = fleet.submit("echo armed; read line", stdin=True, timeout=3, idle_timeout=3)
        wait_for_output(job, b"armed")
        job.pause()
        assert let_time_pass(job, 3.5).activity == "paused"
        job.resume()
        job.write("\n")
        assert job.wait().state == "succeeded"
        late = fleet.submit("kill -STOP $$; sleep 300", timeout=2)
        wait_for_state(late, "paused")
        late.resume()
        assert late.wait().state == "timed_out"

    def test_job_that_stops_itself_and_is_continued_behind_our_back(self, fleet):
        job = fleet.submit("echo before; kill -TSTP $$; echo after; sleep 300; :")
        wait_for_state(job, "paused")
        output, paused = [e for e in job.events() if isinstance(e, Output | Paused)]
        assert (output.data, paused.signal, paused.requested) == (b"before\n", "SIGTSTP", False)
        processes_of(job.id)[0].resume()
        wait_for_state(job, "running")
        wait_for_processes(job, "sleep", 1)
        job.pause()
        job.send_signal("CONT")
        assert psutil.STATUS_STOPPED not in states(job)
        job.kill()

    def test_shell_with_job_control_does_not_notice(self, fleet):
        job = fleet.submit(["bash", "--norc", "-i"], tty=True, stdin=True)
        job.write("sleep 300\n")
        [earlier] = wait_for_processes(job, "sleep", 1)
        job.write("\x1a")
        wait_for_output(job, b"Stopped")
        job.write("tr a-z A-Z\n")
        wait_for_processes(job, "tr", 1)
        for _ in range(10):
            job.pause()
            job.resume()
        job.write("still here\n")
        wait_for_output(job, b"STILL HERE")
        assert earlier.status() == psutil.STATUS_STOPPED
        job.kill(grace=0)
        assert job.wait().stdout.count(b"Stopped") == 1

    @pytest.mark.slow
    def test_pause_does_not_wait_behind_output_and_keeps_a_stopped_readers_hold(self, cli, fleet):
        run = cli.start(
            *("run", "--name", "held", "--max-output", "1k", "head", "-c", "30M", "/dev/zero"),
            env={"FARHAND_HOLD_TIMEOUT": "3s"},
        )
        assert run.stdout.read(1) == b"\0"
        job = fleet.job("held")
        until(lambda: job.status().output_bytes > 8 * MIB)
        job.pause()
        run.send_signal(signal.SIGSTOP)
        let_time_pass(job, 4)
        run.send_signal(signal.SIGCONT)
        job.resume()
        assert (len(run.stdout.read()), run.wait()) == (30 * MIB - 1, 0)

    def test_paused_job_of_a_dead_worker_is_lost(self, cluster):
        worker = cluster.worker()
        job = cluster.fleet.submit(["sleep", "300"])
        wait_for_state(job, "running")
        job.pause()
        cluster.lose(worker)
        assert job.wait().state == "lost"
        until(lambda: not processes_of(job.id), "its keeper to kill it")

    def test_without_subreapers_the_group_is_paused(self, cluster):
        cluster.worker(env={"FARHAND_PORTABLE_PROCESSES": "1"})
        job = cluster.fleet.submit("sleep 300 | sleep 300")
        wait_for_processes(job, "sleep", 2)
        job.pause()
        until(lambda: states(job) == {psutil.STATUS_STOPPED})
        job.resume()
        assert psutil.STATUS_STOPPED not in states(job)


class TestAttach:
    def test_it_replays_the_tail_and_gives_the_status(self, cli, fleet):
        job = fleet.submit("seq 500000; exit 3")
        job.wait()
        attached = cli("attach", job.id)
        assert (attached.returncode, attached.stderr) == (3, b"")
        assert attached.stdout.endswith(b"\n500000\n")
        assert 65536 <= len(attached.stdout) <= 2 * 65536

    def test_several_watch_and_only_a_pipe_ends_the_input(self, cli, fleet):
        job = fleet.submit("echo armed; cat", stdin=True)
        watchers = [cli.start("attach", job.id), cli.start("attach", "--read-only", job.id)]
        assert [watcher.stdout.readline() for watcher in watchers] == [b"armed\n"] * 2
        ignored = cli.start("attach", "--read-only", job.id, stdin=subprocess.PIPE)
        ignored.stdin.write(b"unheard\n")
        ignored.stdin.close()
        assert ignored.stdout.readline() == b"armed\n"
        assert cli.shell(f"echo heard | farhand attach {job.id}").stdout == b"armed\nheard\n"
        assert [watcher.communicate()[0] for watcher in watchers] == [b"heard\n"] * 2

    def test_a_guests_end_leaves_the_job_running(self, cli, fleet):
        job = fleet.submit("echo armed; sleep 300")
        for options, number in [([], signal.SIGHUP), (["--read-only"], signal.SIGINT)]:
            guest = cli.start("attach", *options, job.id)
            guest.stdout.readline()
            guest.send_signal(number)
            assert (guest.wait(), job.status().state) == (128 + number, "running")
        job.kill()

    def test_python_attach_loses_nothing_and_detach_lets_a_stream_go(self, fleet):
        with fleet.stream("read go; head -c 20M /dev/zero", stdin=True, max_output=0) as job:
            job.detach()
        with job.attach() as held:
            held.write("\n")
            assert len(held.wait().stdout) == 20 * MIB
