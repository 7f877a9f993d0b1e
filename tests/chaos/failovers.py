"""A primary, a replica and a Sentinel, and the two ways to fail over."""

import itertools
import time
from collections import Counter

from tests.chaos.checks import Stored, compare_stores
from tests.chaos.plan import Task
from tests.support.cluster import DURABLE
from tests.support.servers import Sentinel, Server
from tests.support.waiting import until

SERVER_OPTIONS = (*DURABLE, "--repl-diskless-sync-delay", "0")
_SERVICE = "fleet"


class WatchedPair:
    def __init__(self, cluster):
        self._cluster, self._numbers = cluster, itertools.count(1)
        self.primary = cluster.server
        self.sentinel = Sentinel(
            cluster.folder / "sentinel",
            f"sentinel monitor {_SERVICE} 127.0.0.1 {self.primary.port} 1",
            f"sentinel down-after-milliseconds {_SERVICE} 3000",
        )
        cluster.callback(self.sentinel.kill)
        self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/{_SERVICE}"
        self._add_replica()

    def _add_replica(self):
        folder = self._cluster.folder / f"replica{next(self._numbers)}"
        follow = "--replicaof", "127.0.0.1", str(self.primary.port)
        self.replica = Server(folder, *SERVER_OPTIONS, *follow)
        self._cluster.callback(self.replica.kill)
        self.wait_for_replica()
        # Or the Sentinel would take ten seconds to notice the new replica.
        self.sentinel.redis.execute_command("SENTINEL", "RESET", _SERVICE)
        until(self._can_fail_over, "the Sentinel to know the replica")

    def _can_fail_over(self):
        known = self.sentinel.redis.sentinel_slaves(_SERVICE)
        return [(each["flags"], each["master-link-status"]) for each in known] == [("slave", "ok")]

    def wait_for_replica(self):
        written = self.primary.redis.info("replication")["master_repl_offset"]

        def has_it():
            info = self.replica.redis.info("replication")
            return info["master_link_status"] == "up" and info["slave_repl_offset"] >= written

        until(has_it, "the replica to catch up")

    def stop_replication(self):
        self.replica.redis.config_set("masterauth", "wrong")  # So that it cannot reconnect.
        self.replica.redis.client_kill_filter(_type="master")

    def stop_writes(self):
        self.primary.redis.execute_command("CLIENT", "PAUSE", 20000, "WRITE")

    def order_failover(self):
        self.sentinel.redis.execute_command("SENTINEL", "FAILOVER", _SERVICE)

    def wait_for_failover(self):
        until(
            lambda: self.sentinel.redis.sentinel_master(_SERVICE)["port"] == self.replica.port,
            "the replica to become the primary",
        )

    def replace_old_primary(self):
        self.primary.kill()
        self.primary = self.replica
        self._add_replica()


class Failovers:
    def __init__(self, rig, users, pair):
        self._rig, self._users, self._pair = rig, users, pair
        self.faults = Counter()
        self.hits = Counter()
        self.late_commits = Counter()
        self.violations = []

    def inflict(self, fault):
        rig = self._rig
        baits = [Task(f"{fault.name}-bait{n}", retries=n, lines=4, gated=True) for n in (0, 1)]
        for bait in baits:
            self._await_start(bait, rig.submit(bait, queue="bait"))
        with self._users.at_work(fault):
            time.sleep(fault.lead)
            self.faults[fault.kind] += 1
            self.hits[fault.kind] += len(rig.traces.running())
            if fault.kind == "planned_failover":
                self._pair.stop_writes()
                self._pair.order_failover()
            else:
                baits += self._crash_with_unreplicated_writes(fault)
            self._pair.wait_for_failover()
            self._wait_for_workers()
            time.sleep(fault.rest)
        for bait in baits:
            rig.traces.open_gate(bait.name)
        self._pair.replace_old_primary()

    def _await_start(self, task, job):
        until(lambda: self._rig.traces.latest_worker(task.name), f"{task.name} to start")
        return job

    def _crash_with_unreplicated_writes(self, fault):
        """The replica misses a submit, a start, an end, and whatever else happens meanwhile."""
        rig, pair = self._rig, self._pair
        accepted, started, ended = (
            Task(f"{fault.name}-{what}", lines=4, gated=True)
            for what in ("accepted", "started", "ended")
        )
        ending = self._await_start(ended, rig.submit(ended, queue="bait"))
        starting = rig.submit(started, queue="bait", delay=0.5)
        pair.wait_for_replica()
        pair.stop_replication()
        self._await_start(accepted, rig.submit(accepted, queue="bait"))
        self._await_start(started, starting)
        rig.traces.open_gate(ended.name)
        ending.wait(30)
        time.sleep(fault.seconds)

        pair.stop_writes()  # Only to see exactly what will be forgotten.
        known, kept = _read_jobs(pair.primary.redis), _read_jobs(pair.replica.redis)
        pair.primary.kill()
        for job_id, stored in known.items():
            rig.forgotten[job_id] += compare_stores(stored, kept.get(job_id))
        return [started]  # The other is gone, and its worker must kill it.

    def _wait_for_workers(self):
        redis = self._pair.replica.redis
        now = redis.time()[0] * 1000 + 1000

        def have_renewed():
            workers = redis.zrange("farhand:leases", 0, -1)
            times = [redis.hget(b"farhand:worker:" + each, "renewed_at") for each in workers]
            return sum(int(each or 0) >= now for each in times) == len(self._rig.machines)

        until(have_renewed, "the workers to reach the new primary")


def _read_jobs(redis):
    ids = [each.decode() for each in redis.zrange("farhand:ids", 0, -1)]
    with redis.pipeline(transaction=False) as reads:
        for job_id in ids:
            fields = "attempt", "stdout", "stderr", "input_written", "kill"
            reads.hmget(f"farhand:job:{job_id}", "state", *fields)
        return {job_id: _stored(*row) for job_id, row in zip(ids, reads.execute(), strict=True)}


def _stored(state, attempt, stdout, stderr, input_written, kill):
    output = int(stdout or 0), int(stderr or 0)
    return Stored(state.decode(), int(attempt), output, input_written, kill)
