"""One attempt of one job, from its claim until its outcome is stored."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from math import inf

from farhand_protocol.entries import HeartbeatEntry, Outcome
from farhand_protocol.errors import InvalidInput
from farhand_protocol.payload import decode_spec
from farhand_protocol.requests import BreakPipe, Kill, Request, Signal
from farhand_protocol.signals import signal_number
from farhand_protocol.spec import Spec
from farhand_protocol.store.worker import Claim, WorkerStore
from farhand_worker import outcomes
from farhand_worker.launch import Launcher
from farhand_worker.logs import log_end, log_start
from farhand_worker.process.handle import Ended, Keeper, KeeperDied
from farhand_worker.process.pool import KeeperPool
from farhand_worker.process.probe import Usage
from farhand_worker.process.strays import Strays
from farhand_worker.publisher import Publisher
from farhand_worker.timeouts import Timeouts

_BUSY_ABOVE = 5.0  # Percent of one core.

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
        limit = self._spec.max_output if self._spec else 0
        self.publisher = Publisher(store, claim, limit, outage_buffer)
        self.keeper: Keeper | None = None
        self._strays: Strays | None = None
        self._early_requests: list[tuple[str, Request]] | None = []
        self._seen_requests: set[str] = set()
        self._news = asyncio.Event()
        self._last_sample = (time.monotonic(), 0.0)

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
        if self.keeper and self._has_retries:
            self.keeper.move_fence(safe_until)
        self._news.set()
        self.publisher.regulate()

    def disown(self) -> None:
        self.publisher.disown()
        self.stop(outcomes.DISOWNED, grace=0)

    def stop(self, reason: Outcome, grace: float | None = None) -> None:
        """End the job. The first reason counts, and the shortest grace."""
        self._stop_reason = self._stop_reason or reason
        self._news.set()
        if self.keeper and self._spec and self._strays:
            self._strays.note()
            self.keeper.stop(self._spec.grace if grace is None else grace)

    def obey(self, request_id: str, request: Request) -> None:
        if isinstance(request, Kill):
            self.stop(outcomes.KILLED, request.grace)
        elif self._early_requests is not None:
            self._early_requests.append((request_id, request))
        elif request_id not in self._seen_requests:
            self._seen_requests.add(request_id)
            self._apply(request_id, request)

    def beat(self, usage: Usage) -> None:
        if not (self.keeper and self._strays):
            return
        self.keeper.wake()
        self._strays.note()
        (then, cpu_before), now = self._last_sample, time.monotonic()
        self._last_sample = now, usage.cpu_seconds
        cpu_percent = round(100 * max(usage.cpu_seconds - cpu_before, 0) / max(now - then, 0.01), 1)
        activity = "busy" if cpu_percent > _BUSY_ABOVE else "unknown"
        silent_for = round(self.publisher.silent_for, 3)
        self.publisher.add_heartbeat(
            HeartbeatEntry(cpu_percent, usage.rss, usage.processes, silent_for, activity)
        )

    async def _execute(self, launcher: Launcher, pool: KeeperPool) -> Outcome:
        spec, pipes = self._spec, self.publisher.pipes
        assert spec is not None  # A bad spec is a reason to stop.
        launch = launcher.prepare(spec, self.id)
        pipes.open("stdout") if spec.merge_stderr else pipes.open("stdout", "stderr")
        keeper, reusable = pool.take(), False
        self.keeper, self._strays = keeper, pool.strays_of(keeper)
        timeouts = Timeouts(spec, self.publisher, self.stop)
        try:
            # Once the lease may have run out, the next attempt may start somewhere else.
            fence = self._safe_until if self._has_retries else inf
            running = keeper.run(launch, pipes.writers, fence, on_exit=timeouts.cancel)
            pipes.close_writers()
            self._replay_early_requests()
            ending = await running
            reusable = not (isinstance(ending, Ended) and ending.survivors)
        finally:
            timeouts.cancel()
            self.keeper = None
            pool.give_back(keeper, reusable=reusable)
        await self._strays.clear(keeper_died=isinstance(ending, KeeperDied))
        return outcomes.conclude(ending, launch, self._stop_reason)

    def _replay_early_requests(self) -> None:
        requests, self._early_requests = self._early_requests, None
        for request_id, request in requests or ():
            self.obey(request_id, request)

    def _apply(self, request_id: str, request: Signal | BreakPipe) -> None:
        def answer(delivered: bool) -> None:
            self._store.acknowledge(self.id.job, request_id, "applied" if delivered else "ended")

        if not (self.keeper and self.keeper.alive):
            return answer(False)
        match request:
            case BreakPipe(stream=stream):
                # Both, as a shell's pipeline would: a program that ignores the signal gets EPIPE.
                self.publisher.pipes.close_stream(stream)
                return self.keeper.signal(signal.SIGPIPE, answer)
            case Signal(signal=name) if (number := signal_number(name)) in signal.valid_signals():
                return self.keeper.signal(number or 0, answer)
        return self._store.acknowledge(self.id.job, request_id, "unsupported")
