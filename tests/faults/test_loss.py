"""Paths on which a job, its output or its files could go missing while all reported success."""

import os
import signal
import subprocess
import threading

import pytest

from farhand import RequestRefused
from tests.support.cluster import gate
from tests.support.puppet import Puppet
from tests.support.scripts import call
from tests.support.waiting import until, wait_for_state

MIB = 1 << 20


def test_removing_a_parent_at_once_skips_no_dependant(cluster):
    fleet, redis = cluster.fleet, cluster.redis
    parent = fleet.submit("true")
    fleet.map(["true"] * 2000, after=parent, queue="later")
    worker = Puppet(redis)
    worker.finish(*worker.claim())  # No scheduler has told the dependants yet.
    parent.remove()
    assert redis.llen("rq:queue:farhand.later") == 2000
    assert fleet.jobs(states=["skipped", "waiting"]) == []


@pytest.mark.parametrize("lines", [3, 500_000])
def test_rm_refuses_while_a_slow_reader_has_the_job(shared, lines):
    with shared.client().stream(["seq", str(lines)]) as reading:
        job = shared.fleet.job(reading.id)
        wait_for_state(job, "succeeded")
        with pytest.raises(RequestRefused, match="still reading its output"):
            job.remove()
        assert reading.wait().stdout == subprocess.check_output(["seq", str(lines)])
        reading.remove()


@pytest.mark.slow
def test_reader_that_has_vanished_keeps_no_job_from_rm(cluster):
    worker = cluster.worker()
    run = cluster.cli.start("run", "seq", "500000", env={"FARHAND_HOLD_TIMEOUT": "1"})
    [status] = until(lambda: cluster.fleet.jobs(states=["succeeded"]))
    assert cluster.cli("rm", status.id).returncode == 125
    run.kill()
    worker.signal(signal.SIGTERM)
    until(lambda: cluster.cli("rm", status.id).returncode == 0)


def start_long_map(cluster):
    batch = cluster.cli.start(
        *("map", "--shards", "2300", "-q", "nobody", "true"), env={"FARHAND_HOLD_TIMEOUT": "1"}
    )
    until(lambda: cluster.redis.llen("rq:queue:farhand.nobody") == 2000)
    [reserved] = cluster.fleet.jobs(states=["waiting"])
    return batch, cluster.fleet.job(reserved.id)


@pytest.mark.slow
def test_reserved_job_of_a_map_that_was_killed_expires(cluster):
    cluster.worker()
    batch, reserved = start_long_map(cluster)
    batch.kill()
    status = reserved.wait().status
    assert (status.state, status.shard) == ("killed", 2300)
    assert status.message == "its `map` vanished before it had queued the whole batch"


@pytest.mark.slow
def test_map_that_was_only_stopped_goes_on(cluster):
    cluster.worker()
    batch, reserved = start_long_map(cluster)
    batch.send_signal(signal.SIGSTOP)
    wait_for_state(reserved, "killed")
    batch.send_signal(signal.SIGCONT)
    cluster.worker("-q", "nobody")
    assert batch.wait() == 0
    assert cluster.redis.zcard("farhand:state:succeeded") == 2300
    assert not cluster.redis.exists("farhand:scopes")


@pytest.mark.parametrize("step", ["farhand:chunks", "store_chunk"], ids=["open", "store"])
def test_collected_files_outlast_a_long_outage(cluster, tmp_path, step):
    proxy, redis = cluster.proxy(), cluster.redis
    cluster.worker(url=proxy.url)
    cluster.worker("-q", "upkeep")
    job = cluster.fleet.submit(f"{gate(tmp_path / 'go')}; echo made > file", collect="file")
    wait_for_state(job, "running")
    is_away = threading.Event()
    proxy.drop_reply_to(step)
    proxy.dropped.set = lambda: (proxy.cut(), is_away.set())
    (tmp_path / "go").touch()
    [upload] = until(lambda: redis.zrange("farhand:uploads", 0, -1))
    until(is_away.is_set)
    redis.zadd("farhand:uploads", {upload: 1})  # As if its minute had passed.
    until(lambda: not redis.exists("farhand:uploads"))
    proxy.heal()
    assert job.wait().state == "succeeded"
    assert [path.read_text() for path in job.get(tmp_path / "out")] == ["made\n"]
    job.remove()
    assert int(redis.get("farhand:usage")) == 0


def flood_heads(fleet, stack):
    jobs = fleet.map(["head -c 1M /dev/zero; sleep 300"] * 16)
    until(lambda: all(job.status().output_bytes == MIB for job in jobs))


def flood_holds(fleet, stack):
    jobs = [stack.enter_context(fleet.stream(["yes"])) for _ in range(16)]
    until(lambda: all(stack.redis.hexists(f"farhand:job:{job.id}", "starved") for job in jobs))


def flood_input(fleet, stack):
    jobs = fleet.map(["sleep 300"] * 16, stdin=True)
    for job in jobs:
        wait_for_state(job, "running")
        number, arguments = 1, (8 * MIB, 0, os.urandom(200_000))
        while call(stack.redis, "write", job.id, "w", number, *arguments) == b"applied":
            number += 1


@pytest.mark.parametrize("flood", [flood_heads, flood_holds, flood_input])
def test_running_jobs_stay_near_the_budget_and_shut_out_no_submit(cluster, flood):
    cluster.worker("--max-data", "4M", "--slots", "17")
    until(lambda: cluster.redis.exists("farhand:upkeep"))
    flood(cluster.fleet, cluster)
    assert 4 * MIB < int(cluster.redis.get("farhand:usage")) < 4 * MIB + 16 * 600_000
    assert cluster.fleet.run("echo hi").stdout == b"hi\n"
    [memory] = [each for each in cluster.fleet.doctor() if each.name == "memory"]
    assert memory.level == "ok"


def test_doctor_gives_no_part_that_is_larger_than_its_whole(cluster):
    cluster.fleet.map(["true"] * 2000)
    assert int(cluster.redis.get("farhand:usage")) > cluster.redis.info()["used_memory"]
    [memory] = [each for each in cluster.fleet.doctor() if each.name == "memory"]
    assert memory.message.endswith("with no maxmemory; jobs fill 1% of --max-data 1 GiB")


@pytest.mark.slow
def test_writer_is_not_taken_for_lost_among_many_others(cluster):
    cluster.worker()
    job = cluster.fleet.submit("wc -l", stdin=True)
    job.write(b"first\n")
    for _ in range(1001):
        cluster.fleet.job(job.id).write(b"x\n")
    cluster.redis.client_kill_filter(_type="normal")  # Each writer then repeats its last write.
    job.write(b"last\n")
    job.close_stdin()
    assert job.wait().stdout == b"1003\n"


def test_parent_of_a_batch_that_is_still_being_queued_stays(cluster):
    (parent := cluster.fleet.submit("true")).kill()
    batch = cluster.fleet.batch("true", shards=3000, after_any=parent)
    with batch, pytest.raises(RequestRefused, match="still queueing"):
        parent.remove()
    parent.remove()


def test_named_map_is_killed_as_any_job_is(cluster):
    cluster.fleet.map(["true", "true"], name="n", tags={"a": "b"})
    assert {job.reason for job in cluster.fleet.kill(tags={"a": "b"})} == {"killed"}


def test_upkeep_that_fails_shows_in_doctor(cluster):
    cluster.redis.set("farhand:uploads", "of the wrong type")
    cluster.worker()
    until(lambda: any("sweep" in check.message for check in cluster.fleet.doctor()))
