"""The fleet under test: a durable Redis, and clients and workers behind a proxy each.

With a Sentinel's URL there are no proxies, since the Sentinel names the server to connect to.
"""

import os
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple
from unittest import mock

import psutil

from farhand import Client, RedisUnavailable
from tests.chaos import malformed
from tests.chaos.plan import GPU_IDS, OFFERS, PROGRAM_FOLDERS, WORKSPACES
from tests.chaos.traces import Traces
from tests.support.election import wait_for_scheduler
from tests.support.proxy import Proxy
from tests.support.servers import Worker
from tests.support.waiting import until

_WORKERS = 3
# Jobs that a fault waits for go on the first queue, ahead of any backlog.
_OPTIONS = ("--slots", "10", "--heartbeat", "0.5", "-q", "bait", "-q", "default")
_OFFERS = (
    *("--cpus", str(OFFERS["cpus"]), "--gpus", ",".join(GPU_IDS)),
    *("--resource", f"licence={OFFERS['licence']}"),
)


class Machine(NamedTuple):
    name: str
    worker: Worker
    proxy: Proxy | None


class Connection(NamedTuple):
    client: Client
    proxy: Proxy | None


class Rig:
    def __init__(self, cluster, lease, sentinel_url=None):
        self.cluster = cluster
        self._lease, self._sentinel_url = lease, sentinel_url
        cluster.enter_context(mock.patch.dict(os.environ, FARHAND_USER="ann"))
        self.fleet = cluster.client(sentinel_url)  # Behind no proxy.
        self.traces = Traces(cluster.folder)
        cluster.callback(self._kill_survivors)  # Runs after the workers have been killed.
        self._client, self.client_proxy = self.connect()
        self.submitted = {}  # The task and its job, by name.
        self.malformed = {}  # The flaw and the reply to its submit, by the job's id.
        self.forgotten = defaultdict(Counter)  # What failovers forgot, by the job's id.
        self.machines = {}  # By name, the dead ones too.
        for machine in [self.add_machine() for _ in range(_WORKERS)]:
            machine.worker.wait_for_log("is ready")
        self.killed = set()
        for each in self.fleet.workers():
            assert each.sandbox, f"{each.name} offers no sandbox: {each.sandbox_problem}"
        self.workspaces = [self._make_workspace(*each) for each in WORKSPACES.items()]

    def _make_workspace(self, name, has_sandbox):
        options = self._sandbox_options if has_sandbox else {}
        space = self.fleet.workspace(name, move_after=self._lease / 4, **options)
        space.write("note", name)
        space.checkpoint()  # Without one it could not move.
        return space

    @property
    def _sandbox_options(self):
        mounts = [f"{self.traces.folder}:rw", *PROGRAM_FOLDERS]
        return {"sandbox": True, "mounts": mounts, "env": self.traces.environment}

    def placing_options(self, task):
        return self._sandbox_options if task.sandbox else {"workspace": task.workspace}

    @property
    def spared(self):
        return [each for name, each in self.machines.items() if name not in self.killed]

    def _route(self):
        if self._sentinel_url:
            return self._sentinel_url, None
        proxy = self.cluster.proxy()
        return proxy.url, proxy

    def connect(self):
        url, proxy = self._route()
        client = self.cluster.client(url)
        client.workers()  # A client that has never had an answer does not try again.
        return Connection(client, proxy)

    def add_machine(self):
        url, proxy = self._route()
        worker = self.cluster.worker(
            *_OPTIONS,
            *_OFFERS,
            "--lease",
            str(self._lease),
            "--data",
            str(self.traces.data),
            url=url,
            ready=False,
            env=self.traces.environment,
        )
        machine = self.machines[worker.folder.name] = Machine(worker.folder.name, worker, proxy)
        return machine

    def submit(self, task, client=None, **options):
        def once():
            # Submits that race may swap their users. No check depends on whose a job is.
            os.environ["FARHAND_USER"] = task.user
            with suppress(RedisUnavailable):
                return (client or self._client).submit(
                    task.command,
                    idempotency_key=task.name,
                    retries=task.retries,
                    timeout=task.timeout,
                    grace=0.3,
                    stdin=task.step == "read",
                    **task.scheduling_options,
                    **self.placing_options(task),
                    **options,
                )

        job = until(once, f"{task.name} to be accepted")
        self.submitted[task.name] = task, job
        return job

    def submit_malformed(self, job_id, flaw):
        self.malformed[job_id] = flaw, malformed.store(self.cluster.redis, job_id, flaw)

    def has_lease(self, machine):
        return any(each.name == machine.name for each in self.fleet.workers())

    def scheduler(self, other_than=None):
        """The live machine that holds the scheduler's lease, once there is one."""

        def elected():
            name = wait_for_scheduler(self.cluster.redis, other_than and other_than.name)
            return name not in self.killed and self.machines[name]

        return until(elected, "a live worker to become the scheduler")

    def crash_redis(self, seconds):
        self.cluster.server.kill()
        time.sleep(seconds)
        self.cluster.server.start_again()

    def unfinished(self):
        return self.fleet.jobs(states=["waiting", "queued", "running", "paused"])

    def drain(self):
        for machine in self.spared:
            machine.worker.signal(signal.SIGTERM)

    def _kill_survivors(self):
        def all_gone():
            survivors = self.traces.processes()
            for process in survivors:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return not survivors

        until(all_gone, "this run's processes to die")
