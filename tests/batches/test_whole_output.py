"""A batch's reader gets all that its jobs print, and other readers own up to a gap."""

import json
import signal

import pytest

from tests.support.cluster import gate
from tests.support.waiting import until


def test_map_gets_more_than_redis_keeps_and_logs_says_so(cli, fleet, key, tmp_path):
    text = "head -c 20M /dev/zero | tr '\\0' {}; echo end >&2"
    options = "-k", "--shards", "2", "--tag", f"batch={key}", "-c", text
    done = cli("map", *options, env={"TMPDIR": str(tmp_path)})
    assert (done.returncode, done.stderr) == (0, b"end\nend\n")
    assert done.stdout == b"1" * (20 << 20) + b"2" * (20 << 20)
    assert list(tmp_path.iterdir()) == []
    logs = cli("logs", fleet.jobs(tags={"batch": key})[0].id)
    assert (logs.returncode, b"bytes of stdout were not kept" in logs.stderr) == (125, True)
    assert cli("rm", "--tag", f"batch={key}").returncode == 0


@pytest.mark.parametrize("count", [1, 700, 5000, 100_000])
def test_last_attempt_is_whole_whatever_the_limit(cli, key, count):
    text = f"seq {count}; test $FARHAND_ATTEMPT = 2"
    options = "--shards", "1", "--retries", "1", "--max-output", "1k", "--tag", f"batch={key}"
    done = cli("map", *options, "--json", "-c", text, env={"FARHAND_MAX_UNREAD": "64k"})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[0]["stdout"].split() == [str(n + 1) for n in range(count)]
    assert cli("rm", "--tag", f"batch={key}").returncode == 0


def test_jobs_end_although_nobody_reads_the_results_yet(fleet):
    with fleet.batch("head -c 9M /dev/zero", shards=1, max_output="1k") as batch:
        assert [job.state for job in fleet.wait(tags=batch.tags)] == ["succeeded"]
        [result] = batch.results()
    assert (len(result.stdout), result.truncated) == (9 << 20, False)


def test_detached_batch_is_not_held_back(cli, fleet):
    options = "--detach", "--shards", "1", "-c", "head -c 9M /dev/zero"
    tag = cli("map", *options, env={"FARHAND_HOLD_TIMEOUT": "1h"}).stdout.decode().strip()
    assert cli("wait", "--tag", tag).returncode == 0


def test_map_that_was_stopped_for_too_long_reports_the_gap(cli, fleet, key, tmp_path):
    tags, text = {"batch": key}, f"{gate(tmp_path / 'go')}; head -c 9M /dev/zero"
    options = "--shards", "1", "--max-output", "1k", "--tag", f"batch={key}", "-c", text
    limits = {"FARHAND_HOLD_TIMEOUT": "0.5s", "FARHAND_MAX_UNREAD": "64k"}
    process = cli.start("map", *options, env=limits)
    until(lambda: fleet.jobs(tags=tags, states=["running"]))
    process.send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    fleet.wait(tags=tags)
    process.send_signal(signal.SIGCONT)
    _, said = process.communicate()
    assert (process.returncode, b"were not kept" in said) == (125, True)


def test_every_reader_of_stored_output_exits_with_125_on_a_gap(cli, fleet, key):
    job = fleet.submit("seq 100000", max_output="128k", tags={"batch": key})
    job.wait()
    for which in ([job.id], ["--tag", f"batch={key}"]):
        for options in ([], ["-f"], ["--tail", "90000"]):
            done = cli("logs", *options, *which)
            assert (done.returncode, b"were not kept" in done.stderr) == (125, True), options
        done = cli("logs", "--tail", "2", *which)
        assert (done.returncode, done.stderr) == (0, b"")
        assert done.stdout.replace(f"[{job.id}] ".encode(), b"") == b"99999\n100000\n"
    assert cli("attach", "--tag", f"batch={key}").returncode == 125
