"""What a distant client does in one round trip: all that reaches Redis while no reply comes."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from farhand import Client, JobNotFound
from tests.support.cluster import gate
from tests.support.proxy import Proxy
from tests.support.waiting import TIMEOUT, until, wait_for_state

DATA = os.urandom(2_000_000)


@pytest.fixture
def link(shared):
    proxy = Proxy(shared.server)
    yield proxy
    proxy.close()


@pytest.fixture
def far(link):
    with Client(link.url) as client:
        yield client


@pytest.fixture
def in_thread(link, far):
    with ThreadPoolExecutor() as pool:
        yield pool.submit
        link.heal()


def job_named(cluster, name):
    def find():
        with suppress(JobNotFound):
            return cluster.fleet.job(name)

    return until(find)


def has_listener(cluster, job):
    return cluster.redis.pubsub_numsub(f"farhand:settled:{job.id}")[0][1]


def input_written(cluster, job):
    return int(cluster.redis.hget(f"farhand:job:{job.id}", "input_written") or 0)


def test_warm_run_takes_one(shared, link, far, in_thread, key, tmp_path):
    warming = in_thread(far.run, gate(tmp_path / "warm"), name=f"{key}-warm")
    until(partial(has_listener, shared, job_named(shared, f"{key}-warm")))
    (tmp_path / "warm").touch()
    warming.result()
    link.lag(requests=False)
    running = in_thread(far.run, f"{gate(tmp_path / 'go')}; exit 3", name=key)
    job = job_named(shared, key)
    until(lambda: has_listener(shared, job))
    (tmp_path / "go").touch()
    wait_for_state(job, "failed")
    link.lag(replies=False)
    assert running.result(TIMEOUT).returncode == 3


def test_call_does_not_wait_for_the_reply_to_an_earlier_one(shared, link, far, in_thread, key):
    far.workers()
    link.lag(requests=False)
    submits = []
    for name in (f"{key}-1", f"{key}-2"):
        submits.append(in_thread(far.submit, "true", name=name))
        job_named(shared, name)
    link.heal()
    assert len({each.result().id for each in submits}) == 2


def test_two_megabytes_of_input_share_one(shared, link, far, in_thread):
    with far.stream("cat", stdin=True) as job:
        job.write(b"x")
        link.lag(requests=False)
        writing = in_thread(job.write, DATA)
        until(lambda: input_written(shared, job) == 1 + len(DATA))
        link.heal()
        writing.result()
        job.close_stdin()
        assert job.wait().stdout == b"x" + DATA


def test_piped_input_gathers_while_a_write_is_under_way(shared, link):
    run = shared.cli.start("--url", link.url, "run", "-i", "cat", stdin=subprocess.PIPE)
    run.stdin.write(b"first\n")
    run.stdin.flush()
    assert run.stdout.readline() == b"first\n"
    link.lag()
    run.stdin.write(DATA)  # Far more than the pipe holds.
    link.heal()
    assert run.communicate()[0] == DATA


def test_input_behind_a_refused_write_keeps_its_order(shared, monkeypatch):
    monkeypatch.setenv("FARHAND_MAX_UNREAD", "300k")
    with Client(shared.url) as client:
        assert client.run("cat", input=DATA).stdout == DATA


def test_input_whose_replies_were_lost_is_applied_once(link, far):
    link.drop_reply_to("write")
    assert far.run("cat", input=DATA).stdout == DATA
    assert link.dropped.is_set()


@pytest.mark.parametrize("command", ["true", "seq 3000", "echo early; sleep 0.1"])
def test_run_leaves_no_hold(shared, far, command):
    far.run("true")
    result = far.run(command)
    assert result.stdout == subprocess.check_output(command, shell=True)
    far.job(result.id).remove()


@pytest.mark.parametrize("is_renewed", [False, True])
def test_quiet_run_releases_its_hold_only_if_it_has_renewed_it(
    shared, in_thread, key, tmp_path, monkeypatch, is_renewed
):
    monkeypatch.setenv("FARHAND_HOLD_TIMEOUT", "2s" if is_renewed else "1h")
    with Client(shared.url) as client:
        running = in_thread(client.run, gate(tmp_path / "go"), name=key)
        job = job_named(shared, key)
        until(lambda: has_listener(shared, job))
        holds = partial(shared.redis.hvals, f"farhand:holds:{job.id}")
        first = holds()
        until(lambda: not is_renewed or holds() != first)
        with shared.redis.monitor() as monitor:
            (tmp_path / "go").touch()
            running.result(TIMEOUT)
            client.workers()  # Redis gets this after any release.
            shared.redis.echo(key)
            seen = list(iter(lambda: monitor.next_command()["command"], f"ECHO {key}"))
    release = re.compile(rf'(?s)FCALL.* hold 3 {job.id} {{"id":.*}} 1')
    assert any(map(release.fullmatch, seen)) == is_renewed
    assert holds() == []
