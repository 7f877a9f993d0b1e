"""The attempts that a worker has, and its free slots: all that its duties share."""

import asyncio
import logging
from collections.abc import Callable

from farhand_protocol.entries import Outcome
from farhand_protocol.store.worker import AttemptId, Claim, WorkerStore
from farhand_protocol.units import MIB
from farhand_worker import outcomes
from farhand_worker.attempt import Attempt
from farhand_worker.execution import Execution
from farhand_worker.launch import Launcher
from farhand_worker.process.pool import KeeperPool
from farhand_worker.settings import Settings

# Shared out among the slots, for output that is written while Redis is away.
_OUTAGE_BUFFER = 512 * MIB

log = logging.getLogger("farhand")


class Roster:
    def __init__(
        self, store: WorkerStore, settings: Settings, launcher: Launcher, pool: KeeperPool
    ) -> None:
        self._store = store
        self._launcher = launcher
        self._pool = pool
        self._outage_buffer = _OUTAGE_BUFFER // settings.slots
        self._tasks: dict[AttemptId, asyncio.Task[None]] = {}
        self.attempts: dict[AttemptId, Attempt] = {}
        self.free_slots = settings.slots
        self.last_claim = 0
        self.renewed_at = 0.0
        self.on_outcome: Callable[[Outcome, float], None] | None = None
        self.draining = asyncio.Event()
        self.aborting = asyncio.Event()
        self.claim_wanted = asyncio.Event()
        self.claim_answered = asyncio.Event()
        self.claim_answered.set()

    @property
    def executions(self) -> list[Execution]:
        """Those that have processes to look at."""
        running = (attempt.execution for attempt in self.attempts.values())
        return [execution for execution in running if execution and execution.keeper.pid]

    def start(self, claim: Claim, safe_until: float) -> None:
        if claim.attempt in self.attempts:
            return  # Redis forgot the claim, and has handed out the same attempt again.
        attempt = Attempt(self._store, claim, safe_until, self._outage_buffer)
        if self.aborting.is_set():
            attempt.stop(outcomes.SHUT_DOWN)
        self.attempts[attempt.id] = attempt
        self.free_slots -= 1
        self._tasks[attempt.id] = asyncio.create_task(self._see_through(attempt))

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

    async def _see_through(self, attempt: Attempt) -> None:
        try:
            outcome, seconds = await attempt.run(self._launcher, self._pool, self._free_slot)
            if self.on_outcome:
                self.on_outcome(outcome, seconds)
        finally:
            del self.attempts[attempt.id], self._tasks[attempt.id]

    def _free_slot(self) -> None:
        # Called just before the outcome is sent, so that the next claim shares its round trip.
        self.free_slots += 1
        self.claim_wanted.set()
