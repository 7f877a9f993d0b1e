"""Inflicts the faults, and counts those that took effect.

Each is aimed with two baits, which run until they are killed or let go: one with retries, whose
worker becomes the victim, and one without, sent to that worker. So no fault depends on luck to hit.
A fault that is meant for the scheduler has that worker as its victim.
"""

import signal
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tests.chaos.plan import Task
from tests.support.election import is_refusal
from tests.support.waiting import until

# Eight elements, which only the reply of a claim that got a job has.
_A_CLAIMED_JOB = b"*8\r\n"


class Saboteur:
    def __init__(self, rig, users):
        self._rig, self._users = rig, users
        self.faults = Counter()
        self.hits = Counter()  # Attempts that had a live process when the fault struck.
        self.late_commits = Counter()  # Of schedulers that another had replaced.
        self.violations = []

    def inflict(self, fault):
        rig = self._rig
        bait = partial(Task, lines=4, stray="polite", gated=True, sandbox=fault.sandbox)
        retried, single = bait(f"{fault.name}-retried", retries=3), bait(f"{fault.name}-single")
        victim = self._lay(retried)
        if fault.is_for_scheduler:
            victim = rig.scheduler()
        self._lay(single, on={"worker": victim.name})
        with self._users.at_work(fault, victim):
            for number, flaw in enumerate(fault.flaws):
                rig.submit_malformed(f"{fault.name}-malformed{number}", flaw)
            time.sleep(fault.lead)
            self._strike(fault, victim, retried, single)
            # If the gate of `single` stays shut, Farhand must kill it, or it is found at the end.
            time.sleep(fault.rest)
        rig.traces.open_gate(retried.name)

    def _strike(self, fault, victim, retried, single):
        rig = self._rig
        match fault.kind:
            case "worker_kill":
                self._kill_worker(victim)
            case _ if fault.is_for_scheduler:
                self._depose(fault, victim, retried, single)
            case "redis_kill":
                self._kill_redis(fault.seconds)
                rig.traces.open_gate(single.name)
            case "dropped_reply":
                self._drop_replies(fault, victim)
                rig.traces.open_gate(single.name)
            case "brief_freeze" | "brief_lag":
                with self._silenced(fault.kind, victim):
                    time.sleep(fault.seconds)
                rig.traces.open_gate(single.name)
            case _:
                self._outlast_lease(fault, victim, retried, single)

    def _lay(self, bait, **options):
        """Return the machine that runs it."""
        rig = self._rig
        job = rig.submit(bait, queue="bait", **options)
        # A worker that is still recovering from the last fault can lose it before it starts.
        until(
            lambda: rig.traces.latest_worker(bait.name) or job.status().state.final,
            f"{bait.name} to start",
        )
        return rig.machines[rig.traces.latest_worker(bait.name) or job.status().worker]

    def _running_on(self, victim):
        return {each for each in self._rig.traces.running() if each.worker == victim.name}

    def _count(self, kind, attempts):
        self.faults[kind] += 1
        self.hits[kind] += len(attempts)

    def _kill_worker(self, victim, kind="worker_kill"):
        self._count(kind, self._running_on(victim))
        self._rig.killed.add(victim.name)
        victim.worker.kill()
        # A worker that finds no Redis at its start exits, so the next fault must wait for this.
        self._rig.add_machine().worker.wait_for_log("is ready")

    def _kill_redis(self, seconds):
        self._count("redis_kill", self._rig.traces.running())
        self._rig.crash_redis(seconds)

    def _drop_replies(self, fault, victim):
        for script in fault.scripts:
            proxy = self._rig.client_proxy if script == "submit" else victim.proxy
            if script in ("offer", "changes"):
                proxy = self._rig.scheduler().proxy
            running = self._running_on(victim)
            proxy.drop_reply_to(script, _A_CLAIMED_JOB if script == "claim" else b"")
            # This job makes the traffic, should the others have run out.
            probe = Task(f"{fault.name}-{script}", seconds=0.1, lines=4)
            self._rig.submit(probe, queue="bait", on={"worker": victim.name})
            if proxy.dropped.wait(5):
                self._count("dropped_reply", running)

    def _depose(self, fault, victim, retried, single):
        rig = self._rig
        # Under load the lease can pass to another worker by itself, after the baits were laid.
        if (scheduler := rig.scheduler()) != victim:
            rig.traces.open_gate(single.name)
            victim, single = scheduler, replace(single, name=f"{single.name}-again")
            self._lay(single, on={"worker": victim.name})
            return self._depose(fault, victim, retried, single)
        if fault.kind == "scheduler_kill":
            self._kill_worker(victim, fault.kind)
            return self._await_heir(fault, victim)
        has_rival = fault.kind.startswith("two_schedulers")
        if has_rival:
            self._hold_back_a_commit(fault, victim)
        self._outlast_lease(fault, victim, retried, single)
        if has_rival:
            replies = until(lambda: victim.proxy.late_replies, "a reply to the late commit")
            self.late_commits["refused" if all(map(is_refusal, replies)) else "accepted"] += 1
        return None

    def _hold_back_a_commit(self, fault, victim):
        victim.proxy.lag_at("offer")
        # Only an offer starts a job with a priority, so the scheduler has something to commit.
        self._rig.submit(Task(f"{fault.name}-offered", priority=1), queue="bait")
        until(lambda: victim.proxy.held, f"{victim.name} to send a commit")

    def _await_heir(self, fault, victim):
        """Another worker takes over, and starts a job that only a scheduler can start."""
        self._rig.scheduler(other_than=victim)
        probe = Task(f"{fault.name}-heir", priority=1)
        job = self._rig.submit(probe, queue="bait")
        until(lambda: job.status().state != "queued", "the new scheduler to start a job")

    def _outlast_lease(self, fault, victim, retried, single):
        rig, ends_at = self._rig, time.monotonic() + fault.seconds
        retried_job, single_job = (rig.submitted[bait.name][1] for bait in (retried, single))

        def has_moved():
            elsewhere = rig.traces.latest_worker(retried.name) != victim.name
            return elsewhere or retried_job.status().state.final

        with self._silenced(fault.kind, victim):
            was_running = single_job.status().state == "running"
            if fault.with_redis_kill:
                time.sleep(fault.seconds / 2)
                self._kill_redis(0)
            until(lambda: not rig.has_lease(victim), f"{victim.name} to be reaped")
            # This is when an attempt that was not fenced would overlap with the next.
            until(has_moved, f"{retried.name} to start on another worker")
            if fault.is_for_scheduler:
                self._await_heir(fault, victim)
            time.sleep(max(ends_at - time.monotonic(), 0))
            survived = any(each.job_id == single_job.id for each in self._running_on(victim))
            if was_running and not survived:
                self.violations.append(("killed though it had no retries", single.name))
        if not was_running:
            rig.traces.open_gate(single.name)

    @contextmanager
    def _silenced(self, kind, victim):
        running = self._running_on(victim)
        match kind.rpartition("_")[2]:
            case "freeze":
                victim.worker.signal(signal.SIGSTOP)
            case "stall":
                victim.proxy.stall(new_ones_too=True)
            case "lag":
                victim.proxy.lag()
            case "cut":
                victim.proxy.cut()
        try:
            yield
        finally:
            victim.worker.signal(signal.SIGCONT)
            victim.proxy.heal()
        self._count(kind, running)
