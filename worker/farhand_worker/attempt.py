"""One attempt of one job, from its claim until its outcome is stored."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from math import inf

from farhand_protocol.entries import Outcome
from farhand_protocol.errors import InvalidInput
from farhand_protocol.payload import decode_spec
from farhand_protocol.requests import Kill, Order, Request
from farhand_protocol.spec import Spec
from farhand_protocol.store.worker import Claim, WorkerStore
from farhand_worker import outcomes
from farhand_worker.execution import Execution
from farhand_worker.launch import Launcher
from farhand_worker.logs import log_end, log_start
from farhand_worker.process.pool import KeeperPool
from farhand_worker.publisher import Publisher

log = logging.getLogger("farhand")


class Attempt:
    """`safe_until` is the monotonic time until which nobody can have reaped this attempt."""

    def __init__(
        self, store: WorkerStore, claim: Claim, safe_until: float, outage_buffer: int
    ) -> None:
        self.id = claim.attempt
        self._store = store
        self._safe_until = safe_until
        self._has_retries = claim.has_retries
        self._stop_reason: Outcome | None = None
        self._spec: Spec | None = None
        try:
            self._spec = decode_spec(claim.data)
        except InvalidInput as error:
            self._stop_reason = outcomes.bad_spec(str(error))
        self.publisher = Publisher(store, claim, self._spec, outage_buffer)
        self._execution: Execution | None = None
        self._early_requests: list[tuple[str, Order]] | None = []
        self._seen_requests: set[str] = set()
        self._news = asyncio.Event()

    @property
    def execution(self) -> Execution | None:
        """While its processes exist."""
        execution = self._execution
        return execution if execution and not execution.is_over and execution.keeper.alive else None

    async def run(
        self, launcher: Launcher, pool: KeeperPool, free_slot: Callable[[], None]
    ) -> tuple[Outcome, float]:
        """Return the outcome, once it is stored, and the seconds that it took to come to it."""
        started = time.monotonic()
        log_start(self.id, self._spec)
        # A claim whose reply was held up may have been reaped since.
        while time.monotonic() >= self._safe_until and not self._stop_reason:
            self._news.clear()
            await self._news.wait()
        try:
            outcome = self._stop_reason or await self._execute(launcher, pool)
        except Exception as error:
            log.exception("job %s could not be run", self.id.job)
            outcome = outcomes.worker_error(error)
        self._replay_early_requests()
        seconds = time.monotonic() - started
        log_end(self.id, outcome, seconds)
        await self.publisher.finish(outcome, free_slot)
        return outcome, seconds

    def confirm(self, safe_until: float) -> None:
        """Redis has said that the attempt is still this worker's."""
        self._safe_until = safe_until
        if self.execution and self._has_retries:
            self.execution.keeper.move_fence(safe_until)
        self._news.set()
        self.publisher.regulate()

    def disown(self) -> None:
        self.publisher.disown()
        self.stop(outcomes.DISOWNED, grace=0)

    def stop(self, reason: Outcome, grace: float | None = None) -> None:
        """End the job. The first reason counts, and the shortest grace."""
        self._stop_reason = self._stop_reason or reason
        self._news.set()
        if self.execution:
            self.execution.stop(grace)

    def obey(self, request_id: str, request: Request) -> None:
        if isinstance(request, Kill):
            self.stop(outcomes.KILLED, request.grace)
        elif self._early_requests is not None:
            self._early_requests.append((request_id, request))
        elif request_id not in self._seen_requests:
            self._seen_requests.add(request_id)
            answer = partial(self._store.acknowledge, self.id.job, request_id)
            self.execution.apply(request, answer) if self.execution else answer("ended")

    def note_input(self) -> None:
        if self.execution and self.execution.feeder:
            self.execution.feeder.note_input()

    async def _execute(self, launcher: Launcher, pool: KeeperPool) -> Outcome:
        assert self._spec is not None  # A bad spec is a reason to stop.
        launch = launcher.prepare(self._spec, self.id)
        self._execution = Execution(
            self._store, self.id, self._spec, self.publisher, pool, self.stop
        )
        # Once the lease may have run out, the next attempt may start somewhere else.
        fence = self._safe_until if self._has_retries else inf
        ending = await self._execution.run(launch, fence, self._replay_early_requests)
        return outcomes.conclude(ending, launch, self._stop_reason)

    def _replay_early_requests(self) -> None:
        requests, self._early_requests = self._early_requests, None
        for request_id, request in requests or ():
            self.obey(request_id, request)
