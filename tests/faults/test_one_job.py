"""What goes wrong in the worker with one job ends that job, and leaves nothing behind."""

import asyncio
import io
import resource
import shutil
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from farhand import FarhandError
from farhand_protocol.model.requests import Pause
from farhand_worker.files.cache import Cache
from farhand_worker.job.attempt import Attempt
from tests.support.cluster import Cluster, gate
from tests.support.waiting import processes_of, read_each, until, wait_for_output, wait_for_state

# Breaks the method that a job names in its variable BREAK, for that job alone.
BREAKER = """
import sys
from farhand_worker.job import attempt
from farhand_worker.job import execution
from farhand_worker.streams import output
from farhand_worker.job import timeouts

def breakable(kind, name, spec_of):
    real = getattr(kind, name)
    def method(self, *arguments, **keywords):
        env = getattr(spec_of(self), "env", {})
        if env.get("BREAK") == name:
            raise ValueError(env["SECRET"])
        return real(self, *arguments, **keywords)
    setattr(kind, name, method)

def keep_spec(kind, place):
    real = kind.__init__
    def init(self, *arguments):
        self.spec = arguments[place]
        real(self, *arguments)
    kind.__init__ = init

keep_spec(output.OutputStream, 2)
keep_spec(timeouts.Timeouts, 0)
for name in ("beat", "on_start", "apply", "_probe"):
    breakable(execution.Execution, name, lambda self: self.spec)
for name in ("add_output", "finish"):
    breakable(output.OutputStream, name, lambda self: self.spec)
breakable(timeouts.Timeouts, "_check", lambda self: self.spec)
sys.argv.pop(0)
exec(open(sys.argv[0]).read())
"""


@pytest.fixture(scope="module")
def breakable(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("breakable")) as cluster:
        cluster.worker("--heartbeat", "0.1", prefix=[sys.executable, "-c", BREAKER])
        yield cluster.fleet


@pytest.mark.parametrize(
    "method", ["beat", "on_start", "apply", "_probe", "add_output", "_check", "finish"]
)
def test_exception_in_a_callback_task_or_timer(breakable, method):
    bystander = breakable.submit(["cat"], stdin=True)
    env = {"BREAK": method, "SECRET": "hunter2"}
    command = "echo hi" if method == "finish" else "echo hi; sleep 300"
    timeout = 0.1 if method in ("_check", "_probe") else None
    job = breakable.submit(command, env=env, stdin=True, timeout=timeout)
    if method == "apply":
        wait_for_output(job, b"hi")
        with suppress(FarhandError):
            job.send_signal("SIGWINCH")
    result = job.wait(timeout=30)
    assert (result.state, result.reason) == ("failed", "worker_error")
    assert "ValueError in breakable.<locals>.method" in result.status.message
    assert "hunter2" not in result.status.message
    assert processes_of(job.id) == []
    bystander.close_stdin()
    assert bystander.wait().state == "succeeded"


def test_requests_to_one_job_take_bounded_memory():
    answers = []
    store = SimpleNamespace(acknowledge=lambda *arguments: answers.append(arguments[1:]))
    job = SimpleNamespace(job="j")
    claim = SimpleNamespace(attempt=job, seat=None, has_retries=False, held=False, data=b"")

    async def send():
        attempt = Attempt(store, claim, 0, 0)
        for number in range(5000):
            attempt.obey(f"early{number}", Pause())
        assert len(attempt._early_requests) == 1000
        attempt.begin(SimpleNamespace(is_over=True))
        for number in [*range(5000), 4999]:
            attempt.obey(f"late{number}", Pause())
        assert len(attempt._seen_requests) == 1000

    asyncio.run(send())
    # A request that comes again gets the same answer again, since Redis may have forgotten it.
    assert answers.pop() == answers[-1] == ("late4999", "ended")
    assert len(answers) == len(dict(answers)) == 10_000


def test_cache_stays_locked_until_its_thread_ends(tmp_path):
    writing, go_on, order = threading.Event(), threading.Event(), []

    class SlowDisk(io.BytesIO):
        def writelines(self, lines):
            writing.set()
            go_on.wait(30)
            order.append("closed" if self.closed else "first")

    class Archives:
        async def digests(self, tree):
            return ["digest"]

        async def chunks(self, digests):
            return [b"chunk" for _ in digests]

    async def fill(cache, target):
        with target:
            await cache.copy("tree", target)
        order.append("second")

    async def kill_one():
        cache = Cache(Archives(), tmp_path / "cache", 1 << 20)
        killed = asyncio.create_task(fill(cache, SlowDisk()))
        await asyncio.to_thread(writing.wait)
        other = asyncio.create_task(fill(cache, io.BytesIO()))
        for _ in range(2):
            killed.cancel()
            await asyncio.wait([killed, other], timeout=0.1)
        go_on.set()
        await other
        assert killed.cancelled()

    asyncio.run(kill_one())
    assert order == ["first", "second"]


class TestKillDuringCollect:
    def packers(self, worker):
        family = psutil.Process(worker.process.pid).children(recursive=True)
        return [it for it in read_each(family, "cmdline").values() if "files.helper" in str(it)]

    def assert_cut_short(self, status):
        assert (status.state, status.reason) == ("killed", "killed")
        assert "cut short the collection" in status.message

    @pytest.fixture
    def endless(self, monkeypatch):
        """Shell text that makes a file which takes minutes to pack, and no room."""
        monkeypatch.setenv("FARHAND_MAX_COLLECT", "100G")
        return "truncate -s 1T big"

    def test_while_packing(self, cluster, endless):
        worker = cluster.worker()
        job = cluster.client().submit(endless, collect=["big"])
        until(lambda: self.packers(worker))
        self.assert_cut_short(job.kill())
        assert self.packers(worker) == []

    @pytest.mark.slow
    def test_only_a_further_kill_stops_the_collection_of_a_killed_job(self, cluster, endless):
        worker = cluster.worker()
        job = cluster.client().submit(f"{endless}; echo made; sleep 300", collect=["big"])
        wait_for_output(job, b"made")
        first = cluster.cli.start("kill", job.id)
        until(lambda: self.packers(worker))
        renewals = set()  # Each brings a reminder of the kill.
        until(lambda: renewals.add(cluster.fleet.workers()[0].seen_at) or len(renewals) > 2)
        assert self.packers(worker)
        self.assert_cut_short(job.kill(grace=0))
        assert first.wait() == 0

    def test_while_uploading(self, cluster):
        slow = "import sys, asyncio, farhand_protocol.store.archives as a\n"
        slow += (
            "async def upload(*_): print('uploading', file=sys.stderr); await asyncio.Future()\n"
        )
        slow += "a.ArchiveStore.upload = upload; sys.argv.pop(0); exec(open(sys.argv[0]).read())"
        worker = cluster.worker(prefix=[sys.executable, "-c", slow])
        job = cluster.fleet.submit("echo x > out", collect=["out"])
        worker.wait_for_log("uploading")
        self.assert_cut_short(job.kill())


@pytest.mark.slow
@pytest.mark.parametrize("victims", ["tmp", "tmp/*", "tmp/*/cache"])
def test_folders_that_were_removed_are_made_again(cluster, tmp_path, victims):
    (tmp_path / "tmp").mkdir()
    (tree := tmp_path / "tree").mkdir()
    (tree / "in").write_text("x")
    worker = cluster.worker(env={"TMPDIR": str(tmp_path / "tmp")})
    shell, descriptors = cluster.fleet.shell("key"), []
    shell.run("x=kept")
    for _ in range(3):
        assert shell.run("echo $x").stdout == b"kept\n"
        assert cluster.fleet.run("cp in out", sync=tree, collect=["out"]).state == "succeeded"
        assert list(tmp_path.glob("tmp/*/cache/*"))
        descriptors.append(psutil.Process(worker.process.pid).num_fds())
        for path in tmp_path.glob(victims):
            shutil.rmtree(path)
    until(lambda: psutil.Process(worker.process.pid).num_fds() <= descriptors[0] + 1)
    assert cluster.fleet.shell("new").run("echo hi").stdout == b"hi\n"


@pytest.mark.slow
def test_no_free_descriptor(cluster, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    (tree := tmp_path / "tree").mkdir()
    (tree / "in").write_text("x")
    worker = cluster.worker("--heartbeat", "0.1", env={"TMPDIR": str(scratch)})
    fleet, process = cluster.fleet, psutil.Process(worker.process.pid)
    kept = fleet.submit(gate(tmp_path / "go"), max_memory="1G")
    wait_for_state(kept, "running")
    kept.why()
    limits, before = process.rlimit(resource.RLIMIT_NOFILE), process.num_fds()

    def start_with(limit, **options):
        process.rlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
        job = fleet.submit("true", **options)
        until(lambda: job.status().state.final or fleet.workers()[0].problem)
        if limit == 3:
            assert "Too many open files" in fleet.workers()[0].problem
            assert "Too many open files" in kept.why().summary
            assert list(scratch.iterdir()) == []
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        assert (job.wait().state, job.status().attempt) == ("succeeded", 1)

    for options in ({}, {"tty": True}, {"stdin": True}):
        start_with(3, **options)
    # Now each start fails a little later than the one before.
    for limit in range(before - 2, before + 8):
        for options in ({"tty": True}, {"stdin": True}):
            start_with(limit, **options)
    until(lambda: process.num_fds() <= before + 2, "an idle keeper and a connection for input")
    start_with(3, sync=tree)
    (tmp_path / "go").touch()
    assert kept.wait().state == "succeeded"
    assert fleet.run("cat in", sync=tree).stdout == b"x"
