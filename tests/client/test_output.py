"""Promises 6 and 8: no silent loss of output, and no amount of it does harm."""

import hashlib
import signal
import subprocess

import psutil
import pytest

from farhand import Finished, Gap, Heartbeat, Output
from tests.support.cluster import also_sandboxed, gate
from tests.support.waiting import until, wait_for_output, wait_for_processes, wait_for_state

MIB = 1 << 20


def numbers(last):
    return subprocess.check_output(["seq", "1", str(last)])


@also_sandboxed
def test_no_silent_loss_of_output(cli):
    run = cli.shell("farhand run --max-output 64k -- seq 1 8000000 | sha256sum")
    assert run.stdout.split()[0].decode() == hashlib.sha256(numbers(8_000_000)).hexdigest()


def test_python_run_gets_every_byte_and_then_the_limit_applies(fleet):
    result = fleet.run(["seq", "1", "1000000"], max_output="64k")
    assert (result.stdout == numbers(1_000_000), result.truncated) == (True, False)
    job = fleet.job(result.id)
    until(lambda: len(job.wait().stdout) <= 65536, "the released output to be trimmed")
    assert job.status().truncated


@pytest.mark.parametrize("limit", [0, 100, 1024, 300_000])
def test_head_and_tail_are_kept_and_the_gap_is_measured(fleet, limit):
    whole = numbers(300_000)
    job = fleet.submit(["seq", "1", "300000"], max_output=limit)
    assert job.wait().truncated
    events = list(job.events())
    [gap] = [event for event in events if isinstance(event, Gap)]
    kept = [event for event in events if isinstance(event, Output)]
    assert all(whole[e.offset : e.offset + len(e.data)] == e.data for e in kept)
    size = sum(len(event.data) for event in kept)
    assert size + gap.bytes == len(whole)
    assert 0.95 * limit <= size <= limit
    if limit:
        assert kept[0].offset == 0
        assert kept[-1].offset + len(kept[-1].data) == len(whole)


def test_output_that_just_fits_is_whole(fleet):
    result = fleet.submit(["head", "-c", "100000", "/dev/zero"], max_output=100_000).wait()
    assert (len(result.stdout), result.truncated, result.status.truncated) == (100000, False, False)


def test_logs_report_the_gap(cli):
    run = cli.shell(
        "id=$(farhand submit --max-output 1k seq 9999); farhand wait $id; farhand logs $id"
    )
    dropped = len(numbers(9999)) - len(run.stdout)
    assert run.stderr == b"farhand: %d bytes of stdout were not kept (--max-output)\n" % dropped


def test_slow_reader_holds_the_job_back_and_that_is_not_silence(fleet):
    command = ["head", "-c", "30M", "/dev/zero"]
    with fleet.stream(command, max_output=0, idle_timeout=2) as held:
        watched = fleet.job(held.id)
        wait_for_state(watched, "running")
        beats = (event for event in watched.events(follow=True) if isinstance(event, Heartbeat))
        first = next(beats)
        next(beat for beat in beats if (beat.time - first.time).total_seconds() > 2.5)
        assert 8 * MIB <= watched.status().output_bytes < 9 * MIB
        result = held.wait()
    assert (result.state, len(result.stdout)) == ("succeeded", 30 * MIB)


def test_vanished_reader_releases_the_job_and_is_told_of_the_loss(cli, fleet):
    run = cli.start(
        *("run", "--name", "vanish", "--max-output", "1k", "head", "-c", "50M", "/dev/zero"),
        env={"FARHAND_HOLD_TIMEOUT": "1s"},
    )
    run.stdout.read(1)
    run.send_signal(signal.SIGSTOP)
    assert fleet.job("vanish").wait().state == "succeeded"
    run.send_signal(signal.SIGCONT)
    _, stderr = run.communicate()
    assert run.returncode == 125
    assert b"bytes of stdout were dropped" in stderr


def test_hold_is_renewed_while_the_reader_is_blocked(cli, fleet):
    run = cli.start(
        *("run", "--name", "blocked", "--max-output", "1k", "head", "-c", "30M", "/dev/zero"),
        env={"FARHAND_HOLD_TIMEOUT": "2s"},
    )
    assert run.stdout.read(1) == b"\0"
    beats = (e for e in fleet.job("blocked").events(follow=True) if isinstance(e, Heartbeat))
    first = next(beats)
    next(beat for beat in beats if (beat.time - first.time).total_seconds() > 4)
    assert len(run.stdout.read()) == 30 * MIB - 1
    assert run.wait() == 0


@pytest.mark.slow
@also_sandboxed
def test_bounded(cluster):
    worker = cluster.worker("--heartbeat", "0.2")
    flood = cluster.fleet.submit(["yes"])
    until(lambda: flood.status().output_bytes > 300 * MIB, timeout=90)
    assert cluster.fleet.run(["echo", "hi"]).stdout == b"hi\n"
    assert cluster.redis.info("memory")["used_memory"] < 40 * MIB
    assert psutil.Process(worker.process.pid).memory_info().rss < 120 * MIB
    kinds = {type(event) for event in flood.events()}
    assert {Gap, Heartbeat} <= kinds
    assert flood.kill().truncated


def test_heartbeats_are_bounded(cluster):
    cluster.worker("--heartbeat", "0.05")
    job = cluster.fleet.submit(["sleep", "300"])
    wait_for_state(job, "running")
    # Backdate: pretend that an hour of heartbeats came before the ones that we will see.
    first = next(e for e in job.events(follow=True) if isinstance(e, Heartbeat))
    cluster.redis.rpush(f"farhand:beats:{job.id}", *[10**9] * 360)
    until(lambda: first.cursor not in [event.cursor for event in job.events()])
    job.kill()


def test_heartbeat_measures_the_whole_tree(fleet):
    job = fleet.submit("(setsid sleep 300 &); while :; do :; done")
    wait_for_processes(job, "sleep", 1)
    beats = (event for event in job.events(follow=True) if isinstance(event, Heartbeat))
    beat = next(b for b in beats if b.processes == 2 and b.cpu_percent > 5 and b.silent_for > 0.3)
    job.kill()
    assert beat.rss > MIB
    assert beat.activity == "busy"


def test_idle_timeout_counts_from_the_last_output(fleet):
    result = fleet.run("for i in {1..30}; do echo $i; sleep 0.1; done; sleep 300", idle_timeout=2)
    assert (result.state, result.reason) == ("timed_out", "idle_timeout")
    assert result.stdout == numbers(30)


def test_follower_misses_nothing_between_reads_or_after_the_end(fleet, tmp_path):
    job = fleet.submit(rf"printf 'one \303'; {gate(tmp_path / 'go')}; printf '\251 two'")
    wait_for_output(job, b"one")
    before = [event for event in job.events() if isinstance(event, Output)]
    (tmp_path / "go").touch()
    job.wait()
    after = list(job.events(since=before[-1].cursor, follow=True))
    assert "".join(e.text for e in before + after if isinstance(e, Output)) == "one é two"
    assert isinstance(after[-1], Finished)
    assert list(job.events(since=after[-1].cursor, follow=True)) == []


@pytest.mark.slow
def test_follower_outlasts_the_socket_timeout(cli):
    run = cli("run", "-c", "sleep 8; echo done")
    assert (run.returncode, run.stdout, run.stderr) == (0, b"done\n", b"")
