"""The Python clients."""

import asyncio
import inspect
import os
import pickle
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import farhand
from farhand import (
    AsyncClient,
    Client,
    FarhandError,
    InvalidInput,
    JobFailed,
    JobNotFound,
    RequestRefused,
    WaitTimeout,
)
from tests.support.cluster import child, gate
from tests.support.servers import allow_interrupts
from tests.support.waiting import processes_of, until, wait_for_output, wait_for_state


def test_run_returns_bytes_or_text(fleet):
    result = fleet.run(r"printf 'é\377'; echo err >&2; exit 3")
    assert (result.stdout, result.stderr) == ("é".encode() + b"\xff", b"err\n")
    assert (result.returncode, result.state, result.reason) == (3, "failed", "exit_code")
    assert fleet.job(result.id).wait(text=True).stdout == "é\ufffd"


def test_check_raises_with_the_result(fleet):
    with pytest.raises(JobFailed, match="failed: exit code 3") as caught:
        fleet.run("echo x; exit 3", check=True)
    assert pickle.loads(pickle.dumps(caught.value)).result.stdout == b"x\n"


def test_expired_wait_leaves_the_job_running(fleet):
    job = fleet.submit(["sleep", "300"])
    wait_for_state(job, "running")
    with pytest.raises(WaitTimeout):
        job.wait(timeout=timedelta(milliseconds=50))
    assert job.status().state == "running"
    job.kill()
    assert job.wait(timeout=0).state == "killed"


def test_as_completed_yields_in_the_order_of_ending(fleet, tmp_path):
    slow, quick = fleet.map([gate(tmp_path / "go"), "true"])
    results = fleet.as_completed([slow, quick])
    assert next(results).id == quick.id
    (tmp_path / "go").touch()
    assert [result.id for result in results] == [slow.id]


@pytest.mark.slow
def test_many_jobs_need_few_connections_and_each_runs_once(cluster):
    for _ in range(2):
        cluster.worker()
    before = cluster.redis.info("stats")["total_connections_received"]
    jobs = cluster.fleet.map(["echo", str(number)] for number in range(600))
    results = {result.id: result for result in cluster.fleet.as_completed(jobs, text=True)}
    assert [results[job.id].stdout for job in jobs] == [f"{n}\n" for n in range(600)]
    assert {result.status.worker for result in results.values()} == {"w1", "w2"}
    assert cluster.redis.info("stats")["total_connections_received"] - before < 12


def test_a_burst_spreads_over_idle_workers(cluster):
    for _ in range(2):
        cluster.worker()
    until(lambda: cluster.redis.zcard("farhand:idle:default") == 2)
    jobs = cluster.fleet.map([["sleep", "300"]] * 4)
    for job in jobs:
        wait_for_state(job, "running")
    assert all(worker.running for worker in cluster.fleet.workers())


def test_slots_queues_and_front_decide_the_order(cluster, tmp_path):
    def submit(word, **options):
        return cluster.fleet.submit(f"echo {word} >> {tmp_path}/order", **options)

    jobs = [submit("low", queue="low"), submit("second"), submit("third")]
    jobs.append(submit("first", front=True))
    unserved = submit("never", queue="other")
    cluster.worker("--slots", "1", "-q", "default", "-q", "low")
    list(cluster.fleet.as_completed(jobs))
    assert (tmp_path / "order").read_text().split() == ["first", "second", "third", "low"]
    assert unserved.status().state == "queued"


def test_job_is_found_by_id_then_name_then_prefix(cluster):
    fleet = cluster.fleet
    old, new = fleet.submit("true", name="build"), fleet.submit("true", name="build")
    assert fleet.job("build").id == new.id
    assert fleet.job(old.id[:6]).id == old.id
    fleet.submit("true", name=old.id)
    named = fleet.submit("true", name=old.id[:6])
    assert (fleet.job(old.id).id, fleet.job(old.id[:6]).id) == (old.id, named.id)
    new.kill()
    new.remove()
    assert fleet.job("build").id == old.id
    with pytest.raises(JobNotFound, match="needs 4 characters"):
        fleet.job(old.id[:3])


@pytest.mark.slow
def test_idempotency_key(cluster):
    fleet = cluster.fleet
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: fleet.submit("echo once", idempotency_key="k").id, range(8)))
    assert len(ids) == len(fleet.jobs()) == 1
    with pytest.raises(InvalidInput, match="different spec"):
        fleet.submit("echo once", idempotency_key="k", env={"A": "1"})
    cluster.worker()
    for _ in range(2):
        result = fleet.run("echo once", idempotency_key="k")
        assert ({result.id}, result.stdout) == (ids, b"once\n")
    fleet.job(result.id).remove()
    assert fleet.submit("echo other", idempotency_key="k").id not in ids


def test_listing_filters_and_pages(cluster):
    fleet = cluster.fleet
    tagged = fleet.map(["true"] * 600, tags={"a": "1", "b": "x=y"})
    other = fleet.submit("true", tags={"a": "1"})
    tagged[0].kill()
    newest_first = [job.id for job in reversed(tagged)]
    assert [job.id for job in fleet.jobs()] == [other.id, *newest_first]
    assert [job.id for job in fleet.jobs(tags={"a": "1", "b": "x=y"})] == newest_first
    assert [job.id for job in fleet.jobs(states=["killed"], tags={"a": "1"})] == [tagged[0].id]
    assert len(fleet.jobs(states=["queued"], limit=300)) == 300


def test_remove_deletes_every_key_of_an_ended_job(cluster):
    cluster.worker()
    options = {"name": "n", "tags": {"a": "b"}, "idempotency_key": "k", "max_output": 100}
    job = cluster.fleet.submit("seq 1000; sleep 300", **options)
    wait_for_output(job, b"1000")
    with pytest.raises(RequestRefused, match="it is running"):
        job.remove()
    job.kill()
    job.remove()
    lasting = (
        "worker",
        "format",
        "sequence",
        "usage",
        "contact",
        "upkeep",
        "lease",
        "idle",
        "inbox",
        "queues",
        *("scheduler", "changed", "wakeup"),
        "disks",
    )
    assert [key for key in cluster.stored_keys() if not any(word in key for word in lasting)] == []
    assert cluster.redis.get("farhand:usage") == b"0"
    with pytest.raises(JobNotFound):
        job.status()


def test_signals_keep_their_order_and_are_acknowledged(fleet):
    job = fleet.submit(child("reports_signals"))
    wait_for_output(job, b"armed")
    for spelling, name in [("usr1", b"USR1"), ("sigint", b"INT"), (1, b"HUP")]:
        job.send_signal(spelling)
        wait_for_output(job, name)
    job.send_signal(signal.SIGTERM)
    assert job.wait().stdout == b"armed\nSIGUSR1\nSIGINT\nSIGHUP\nSIGTERM\n"
    with pytest.raises(RequestRefused, match="has ended"):
        job.send_signal("INT")


def test_only_ending_signals_apply_before_the_start(cluster):
    job = cluster.fleet.submit("true")
    with pytest.raises(RequestRefused, match="has not started"):
        job.send_signal("USR1")
    job.send_signal("HUP")
    assert (job.wait().state, job.wait().returncode) == ("killed", -signal.SIGHUP)


def test_leaving_a_stream_kills_the_job(fleet):
    with fleet.stream("echo armed; sleep 300") as job:
        wait_for_output(job, b"armed")
    assert job.status().state == "killed"


def test_waiting_for_a_streamed_job_cannot_deadlock(fleet):
    with fleet.stream(["head", "-c", "20M", "/dev/zero"]) as job:
        with pytest.raises(InvalidInput, match="held back"):
            next(fleet.as_completed([job]))
        assert job.wait(output=False).state == "succeeded"


def test_interrupting_run_kills_the_job(shared):
    program = "import farhand; farhand.Client().run('sleep 300', name='interrupted')"
    with subprocess.Popen(
        [sys.executable, "-c", program],
        env=shared.cli.env,
        stderr=subprocess.PIPE,
        preexec_fn=allow_interrupts,
    ) as caller:
        running = shared.fleet.jobs
        until(lambda: any(job.name == "interrupted" for job in running(states=["running"])))
        caller.send_signal(signal.SIGINT)
        assert caller.stderr.read().endswith(b"KeyboardInterrupt\n")
    assert shared.fleet.job("interrupted").status().state == "killed"


def test_cancelling_run_kills_and_cancelling_wait_does_not(shared):
    async def scenario():
        async with AsyncClient(shared.url) as fleet:
            waited = await fleet.submit(["sleep", "300"])
            tasks = [
                asyncio.create_task(waited.wait()),
                asyncio.create_task(fleet.run("sleep 300", tags={"test": "cancel"})),
            ]
            while not (ran := await fleet.jobs(states=["running"], tags={"test": "cancel"})):
                await asyncio.sleep(0.02)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert processes_of(ran[0].id) == []
            assert not (await waited.status()).state.final
            await waited.kill()

    asyncio.run(scenario())


def test_cancelling_run_at_any_early_moment_leaves_no_job(cluster):
    async def scenario():
        async with AsyncClient(cluster.url) as fleet:
            for steps in range(25):
                task = asyncio.create_task(fleet.run("true"))
                for _ in range(steps):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
            return {job.state for job in await fleet.jobs()}

    assert asyncio.run(scenario()) == {"killed"}


def test_many_concurrent_runs(shared):
    async def scenario():
        async with AsyncClient(shared.url) as fleet:
            return await asyncio.gather(*(fleet.run(["echo", str(n)]) for n in range(300)))

    assert [int(result.stdout) for result in asyncio.run(scenario())] == list(range(300))


def test_client_works_in_threads_and_in_a_running_loop(fleet):
    async def inside_a_loop():
        return fleet.run("echo 0").stdout

    assert asyncio.run(inside_a_loop()) == b"0\n"
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: int(fleet.run(f"echo {n}").stdout), range(32))) == [
            *range(32)
        ]


FORKING = """
import farhand, os, sys
fleet = farhand.Client()
job = fleet.submit("echo before")
job.wait()
if (pid := os.fork()) == 0:
    print(job.wait(text=True).stdout, fleet.run("echo child", text=True).stdout, sep="", end="")
    sys.exit()
os.waitpid(pid, 0)
print(fleet.run("echo parent", text=True).stdout, end="")
"""


def test_client_works_after_a_fork_and_needs_no_closing(shared):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING]
    done = subprocess.run(command, env=shared.cli.env, capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"before\nchild\nparent\n", b"")


def test_closing_releases_everything_and_wakes_waiters(cluster):
    cluster.fleet.workers()
    descriptors = len(os.listdir("/proc/self/fd"))
    fleet = Client(cluster.url)
    job = fleet.submit("true")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(job.wait)
        until(lambda: cluster.redis.pubsub_channels())
        fleet.close()
        with pytest.raises(FarhandError, match="closed"):
            waiting.result()
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    with pytest.raises(FarhandError, match="closed"):
        job.status()


def test_every_public_name_can_be_imported():
    assert all(getattr(farhand, name) for name in farhand.__all__)


def test_type_checkers_see_the_same_public_names():
    imported = re.findall(r"import (\w+) as \1$", inspect.getsource(farhand), re.MULTILINE)
    assert sorted(imported) == farhand.__all__


def test_host_survives_a_fork_and_closed_descriptors(shared):
    program = """
import os, sys
from farhand import Client
with Client() as fleet:
    fleet.run("true", check=True)
sys.exit(os.waitpid(child, 0)[1] != 0 if (child := os.fork()) else 0)
"""
    env = {"FARHAND_URL": shared.url.replace("127.0.0.1", "localhost"), "PROGRAM": program}
    assert shared.cli.shell('python -c "$PROGRAM" <&- >&-', env=env).returncode == 0
