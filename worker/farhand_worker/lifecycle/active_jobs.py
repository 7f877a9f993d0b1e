"""The attempts that a worker has, its free slots, and whether it is draining."""

import asyncio
from contextlib import nullcontext

from farhand_protocol.model.units import MIB
from farhand_protocol.store.worker import AttemptId, Claim, WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.inventory import NOTHING
from farhand_worker.job.running import Running
from farhand_worker.lifecycle.dispatch import Dispatcher
from farhand_worker.workspaces.workspaces import throwaway_copy

# Shared out among the slots, for output that is written while Redis is away.
_OUTAGE_BUFFER = 512 * MIB


class ActiveJobs:
    def __init__(self, store: WorkerStore, dispatcher: Dispatcher, slots: int) -> None:
        self._store = store
        self._dispatcher, self._background = dispatcher, dispatcher.background
        self.slots = slots
        self.inventory, self.attempts = dispatcher.inventory, dispatcher.attempts
        self._in_slots: set[AttemptId] = set()  # A session's host and its turns take no slot.
        self._tasks: dict[AttemptId, asyncio.Task[None]] = {}
        self.started = 0  # How many attempts in all.
        self.last_claim = 0
        self.renewed_at = 0.0
        self.safe_until = 0.0  # Until this monotonic time, nobody can have reaped the worker.
        self.draining = asyncio.Event()
        self.aborting = asyncio.Event()
        self.claim_wanted = store.claim_wanted
        self.claim_answered = asyncio.Event()
        self.claim_answered.set()
        self.inventory.on_release = self._note_release
        dispatcher.reservations.on_slot = self._set_slot

    @property
    def free_slots(self) -> int:
        return max(self.slots - len(self._in_slots), 0)

    @property
    def executions(self) -> list[Running]:
        """Those that have processes to look at."""
        running = (attempt.execution for attempt in self.attempts.values())
        return [execution for execution in running if execution and execution.keeper.pid]

    def start(self, claim: Claim) -> None:
        if claim.attempt in self.attempts:
            return  # Redis forgot the claim, and has handed out the same attempt again.
        attempt = Attempt(self._store, claim, self.safe_until, _OUTAGE_BUFFER // self.slots)
        if attempt.spec and attempt.spec.source and not claim.workspace:
            attempt.claim = claim._replace(workspace=throwaway_copy(attempt.spec.source))
        if self.aborting.is_set():
            attempt.stop(outcomes.SHUT_DOWN)
        if booking := self.inventory.book(claim.needs) if claim.needs else NOTHING:
            attempt.booking = booking
        else:
            attempt.stop(outcomes.OVERBOOKED)
        self.attempts[attempt.id] = attempt
        self.started += 1
        if attempt.takes_slot:
            self._in_slots.add(attempt.id)
        elif attempt.hosts_session:
            self._dispatcher.add_session(attempt)
        self._tasks[attempt.id] = asyncio.create_task(self._run(attempt))

    def drain(self) -> None:
        """Take no more jobs."""
        if not self.draining.is_set():
            log.info("draining: waiting for %d running jobs", len(self.attempts))
            self.draining.set()
            self.claim_wanted.set()

    def abort(self) -> None:
        """Take no more jobs, and end the running ones."""
        self.drain()
        self.aborting.set()
        for attempt in self.attempts.values():
            attempt.stop(outcomes.SHUT_DOWN)

    async def wait_until_empty(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks.values())

    async def abandon(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    @property
    def has_work(self) -> bool:
        """Whether it has any job that does not merely host a session."""
        return not all(attempt.hosts_session for attempt in self.attempts.values())

    def _note_release(self) -> None:
        self._dispatcher.reservations.review()
        self.claim_wanted.set()

    def _set_slot(self, attempt: Attempt, takes_it: bool) -> None:
        (self._in_slots.add if takes_it else self._in_slots.discard)(attempt.id)
        self.claim_wanted.set()

    async def _run(self, attempt: Attempt) -> None:
        def release() -> None:
            # Before the outcome is sent, so that the next claim shares its round trip.
            self._in_slots.discard(attempt.id)
            booking, attempt.booking = attempt.booking, NOTHING
            if booking is not NOTHING:
                let_go = self.inventory.end_job if attempt.claim.needs else self.inventory.leave
                let_go(booking, attempt.survivors)
                self._dispatcher.reservations.review()
            self.claim_wanted.set()

        try:
            with self._background.tracking(attempt) if attempt.claim.workspace else nullcontext():
                await self._dispatcher.dispatch(attempt, release)
        finally:
            del self.attempts[attempt.id], self._tasks[attempt.id]
