"""One attempt of one job, from its claim until its outcome is stored."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from math import inf
from typing import cast

from farhand_protocol.entries import Outcome
from farhand_protocol.errors import InvalidInput
from farhand_protocol.payload import decode_spec
from farhand_protocol.requests import Kill, Order, Request
from farhand_protocol.spec import Spec
from farhand_protocol.store.worker import Claim, WorkerStore
from farhand_worker import outcomes
from farhand_worker.execution import Execution
from farhand_worker.logs import log_end, log_start
from farhand_worker.process.handle import Launch
from farhand_worker.publisher import Publisher
from farhand_worker.running import Running

log = logging.getLogger("farhand")


class Attempt:
    """`safe_until` is the monotonic time until which nobody can have reaped this attempt."""

    def __init__(
        self, store: WorkerStore, claim: Claim, safe_until: float, outage_buffer: int
    ) -> None:
        self.id = claim.attempt
        self.seat = claim.seat
        self.store = store
        self._safe_until = safe_until
        self._has_retries = claim.has_retries
        self.stop_reason: Outcome | None = None
        self.spec: Spec | None = None
        try:
            self.spec = decode_spec(claim.data)
        except InvalidInput as error:
            self.stop_reason = outcomes.bad_spec(str(error))
        self.publisher = Publisher(store, claim, self.spec, outage_buffer)
        self._preparing: asyncio.Task[None] | None = None
        self._execution: Running | None = None
        self._early_requests: list[tuple[str, Order]] | None = []
        self._seen_requests: set[str] = set()
        self._news = asyncio.Event()

    @property
    def execution(self) -> Running | None:
        """While its processes exist."""
        execution = self._execution
        return execution if execution and not execution.is_over and execution.keeper.alive else None

    async def run(
        self,
        perform: Callable[["Attempt", Spec], Awaitable[Outcome]],
        free_slot: Callable[[], None],
    ) -> tuple[Outcome, float]:
        """Return the outcome, once it is stored, and the seconds that it took to come to it."""
        started = time.monotonic()
        log_start(self.id, self.spec)
        await self._wait_until_safe()
        try:
            assert self.stop_reason or self.spec  # A bad spec is a reason to stop.
            outcome = self.stop_reason or await perform(self, cast(Spec, self.spec))
        except Exception as error:
            log.exception("job %s could not be run", self.id.job)
            outcome = outcomes.worker_error(error)
        self._replay_early_requests()
        seconds = time.monotonic() - started
        log_end(self.id, outcome, seconds)
        await self.publisher.finish(outcome, free_slot)
        return outcome, seconds

    async def prepare(self, work: Coroutine[None, None, None]) -> None:
        """Do what must come before the command, unless the job is stopped first."""
        self._preparing = asyncio.create_task(work)
        try:
            await self._preparing
        except asyncio.CancelledError:
            if not self.stop_reason:
                raise
        finally:
            self._preparing = None
        await self._wait_until_safe()

    async def _wait_until_safe(self) -> None:
        """A claim whose reply or preparation was held up may have been reaped since."""
        while time.monotonic() >= self._safe_until and not self.stop_reason:
            self._news.clear()
            await self._news.wait()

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
        if self._preparing and not self.stop_reason:
            self._preparing.cancel()
        self.stop_reason = self.stop_reason or reason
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
            answer = partial(self.store.acknowledge, self.id.job, request_id)
            self.execution.apply(request, answer) if self.execution else answer("ended")

    def note_input(self) -> None:
        if self.execution:
            self.execution.note_input()

    async def execute(self, execution: Execution, launch: Launch) -> Outcome:
        # Once the lease may have run out, the next attempt may start somewhere else.
        fence = self._safe_until if self._has_retries else inf
        ending = await execution.run(launch, fence, partial(self.begin, execution))
        return outcomes.conclude(ending, launch, self.stop_reason)

    def begin(self, running: Running) -> None:
        """From now on, requests go to it."""
        self._execution = running
        self._replay_early_requests()

    def _replay_early_requests(self) -> None:
        requests, self._early_requests = self._early_requests, None
        for request_id, request in requests or ():
            self.obey(request_id, request)
