"""The fleet under test: a durable Redis, and a client and workers behind a proxy each."""

import signal
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from farhand import RedisUnavailable
from tests.chaos.plan import LEASE
from tests.chaos.traces import Traces
from tests.support.proxy import Proxy
from tests.support.servers import Worker
from tests.support.waiting import until

_WORKERS = 3
# Jobs that a fault waits for go on the first queue, ahead of any backlog.
_OPTIONS = (
    "--slots",
    "8",
    "--lease",
    str(LEASE),
    "--heartbeat",
    "0.5",
    "-q",
    "bait",
    "-q",
    "default",
)


class Machine(NamedTuple):
    name: str
    worker: Worker
    proxy: Proxy


class Rig:
    def __init__(self, cluster):
        self.cluster = cluster
        self.traces = Traces(cluster.folder)
        cluster.callback(self._kill_survivors)  # Runs after the workers have been killed.
        self.client_proxy = cluster.proxy()
        self._client = cluster.client(self.client_proxy.url)
        self._client.workers()  # A client that has never had an answer does not try again.
        self.submitted = {}  # The task and its job, by name.
        self.machines = {}  # By name, the dead ones too.
        for machine in [self.add_machine() for _ in range(_WORKERS)]:
            machine.worker.wait_for_log("is ready")
        self.killed = set()

    @property
    def spared(self):
        return [each for name, each in self.machines.items() if name not in self.killed]

    def add_machine(self):
        proxy = self.cluster.proxy()
        worker = self.cluster.worker(
            *_OPTIONS, url=proxy.url, ready=False, env=self.traces.environment
        )
        machine = self.machines[worker.folder.name] = Machine(worker.folder.name, worker, proxy)
        return machine

    def submit(self, task, **options):
        def once():
            with suppress(RedisUnavailable):
                return self._client.submit(
                    task.command,
                    idempotency_key=task.name,
                    retries=task.retries,
                    timeout=task.timeout,
                    grace=0.3,
                    **options,
                )

        job = until(once, f"{task.name} to be accepted")
        self.submitted[task.name] = task, job
        return job

    def has_lease(self, machine):
        return any(each.name == machine.name for each in self.cluster.fleet.workers())

    def crash_redis(self, seconds):
        self.cluster.server.kill()
        time.sleep(seconds)
        self.cluster.server.start_again()

    def unfinished(self):
        return self.cluster.fleet.jobs(states=["waiting", "queued", "running", "paused"])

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
