"""The state of one attempt of a job, and the requests that reach it."""

import asyncio
import time
from collections.abc import Coroutine
from functools import partial
from math import inf

from msgspec.json import encode
from msgspec.structs import replace

from farhand_protocol.model.entries import NoticeEntry, Outcome
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.probes import Probe
from farhand_protocol.model.requests import Examine, Kill, Order, Request, Signal
from farhand_protocol.model.spec import Spec
from farhand_protocol.store.payload import decode_spec
from farhand_protocol.store.worker import AttemptId, Claim, WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.faults.owner import Owner
from farhand_worker.job import outcomes
from farhand_worker.job.inventory import NOTHING
from farhand_worker.job.running import Running
from farhand_worker.keeper.views import View
from farhand_worker.sandbox.access import Access
from farhand_worker.streams.output import OutputStream

# A request arrives twice only just after a lost reply, so remembering the latest is enough.
_MOST_REQUESTS = 1000
# These end a job that has not started, as while its image is built.
_ENDING_SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGKILL"


class Attempt:
    """Until the monotonic time `safe_until`, nobody can have declared this attempt lost."""

    spec: Spec | None = None
    booking = NOTHING
    cwd: bytes | None = None  # Once its folder is ready.
    # A folder that goes when the job ends, by the worker's path, and when it had been filled.
    own_folder: str | None = None
    filled_at = 0
    sandbox: Access | None = None
    view: View | None = None  # Without a sandbox, for a workspace that has its source's path.
    stop_reason: Outcome | None = None
    restored = False  # Whether its workspace is restored for it.
    _cpu_seconds: float | None = None
    _max_rss = 0
    _failure: Outcome | None = None
    _preparing: asyncio.Task[None] | None = None
    _doing: str | None = None  # The last notice of the step that prepares it, such as a pull.
    _collecting: asyncio.Task[Outcome] | None = None
    _kill_grace: float | None = None  # The shortest so far; None until it is killed.
    _kill_orders = 0
    _execution: Running | None = None
    _changed: asyncio.Event | None = None  # While it waits for a renewal.

    def __init__(
        self, store: WorkerStore, claim: Claim, safe_until: float, outage_buffer: int
    ) -> None:
        self.id = claim.attempt
        self.claim = claim
        self.hosts_session = claim.seat is not None and claim.seat.host == self.id.job
        self.store = store
        self.claimed_at = time.time_ns()
        self.variables: dict[str, str] = {}  # Its spec's by then, expanded if that says so.
        self.secrets: dict[bytes, bytes] = {}  # Its variables that come from the worker.
        self.survivors: list[int] = []  # The pids of its processes that could not be killed.
        self._safe_until = safe_until
        self.owner = Owner(self._fail)
        try:
            self.spec = decode_spec(claim.data)
        except InvalidInput as error:
            self.stop_reason = outcomes.bad_spec(str(error))
        self.output = OutputStream(store, claim, self.spec, outage_buffer)
        self.output.pipes.owner = self.owner
        self._early_requests: dict[str, Order] | None = {}
        self._seen_requests: dict[str, str | None] = {}  # With its answer. The oldest is first.

    @property
    def execution(self) -> Running | None:
        """While its processes exist."""
        execution = self._execution
        return execution if execution and not execution.is_over and execution.keeper.alive else None

    @property
    def takes_slot(self) -> bool:
        spec = self.spec
        is_slotless = self.claim.workspace and self.claim.workspace.slotless
        return not (self.claim.seat or is_slotless or (spec and (spec.beside or spec.operation)))

    @property
    def has_begun(self) -> bool:
        """Whether its command or turn may have run."""
        return self._execution is not None

    @property
    def fence(self) -> float:
        """When its keeper must kill it, since by then a retry may start on another worker."""
        return self._safe_until if self.claim.has_retries else inf

    async def wait_until_safe(self) -> Spec:
        """Wait for a renewal if the lease may have run out. Raises NotRun if it is stopped."""
        while time.monotonic() >= self._safe_until and not self.stop_reason:
            self._changed = asyncio.Event()
            await self._changed.wait()
        if self.stop_reason:
            raise outcomes.NotRun(self.stop_reason)
        assert self.spec  # A bad spec is a reason to stop.
        return self.spec

    def end(self, outcome: Outcome) -> Outcome:
        """Answer the waiting requests and read the last output. Return the outcome to store."""
        self._replay_early_requests()
        self.output.close()
        if self.restored:
            outcome = replace(outcome, restored=1)
        if self._failure and self.stop_reason is self._failure:
            outcome = outcomes.overrule(outcome, self._failure)
        outcome = self.output.without_secrets(outcome, "message")
        return replace(outcome, cpu_seconds=self._cpu_seconds, max_rss=self._max_rss or None)

    def add_usage(self, cpu_seconds: float | None, max_rss: int) -> None:
        """Once for each command, since a session's process can be started again."""
        if cpu_seconds is not None:
            self._cpu_seconds = round(1000 * ((self._cpu_seconds or 0) + cpu_seconds)) / 1000
        self._max_rss = max(self._max_rss, max_rss)

    def warn(self, message: str) -> None:
        self._doing = message if self._preparing else None
        self.owner.call(self.output.add_mark, NoticeEntry(message))

    def _fail(self, error: Exception) -> None:
        """One of the job's callbacks, tasks or timers has raised."""
        if self._failure:
            return
        log.error("job %s has met a fault in its worker", self.id.job, exc_info=error)
        self._failure = outcomes.worker_error(error)
        self.stop(self._failure, grace=0)

    async def collect(self, work: Coroutine[None, None, Outcome]) -> Outcome | None:
        """Do what comes after the command. None if a kill that arrived meanwhile cut it short."""
        self._collecting = asyncio.create_task(work)
        try:
            return await self._collecting
        except asyncio.CancelledError:
            if self._collecting:
                raise
            return None
        finally:
            self._collecting = None

    def _stop_collecting(self) -> None:
        if self._collecting:
            self._collecting.cancel()
            self._collecting = None

    async def prepare(self, work: Coroutine[None, None, None]) -> None:
        """Do what must come before the command, and wait until it is safe. Raises NotRun."""
        self._preparing = asyncio.create_task(work)
        if self._early_requests:  # A signal may have come between two steps.
            asyncio.get_running_loop().call_soon(self._review_early_requests)
        try:
            await self._preparing
        except asyncio.CancelledError:
            if not self.stop_reason:
                raise
        finally:
            self._preparing = self._doing = None
        await self.wait_until_safe()

    def confirm(self, safe_until: float) -> None:
        """Redis has said that the attempt is still this worker's."""
        self._safe_until = safe_until
        if self.execution and self.claim.has_retries:
            self.execution.keeper.move_fence(safe_until)
        if self._changed:
            self._changed.set()
        self.owner.call(self.output.regulate)

    def disown(self) -> None:
        """Redis has said that the attempt is no longer this worker's."""
        self.owner.call(self.output.disown)
        self._stop_collecting()
        self.stop(outcomes.DISOWNED, grace=0)

    def stop(self, reason: Outcome, grace: float | None = None) -> None:
        """End the job. The first reason counts, and the shortest grace."""
        if self._preparing and not self.stop_reason:
            self._preparing.cancel()
        self.stop_reason = self.stop_reason or reason
        if self._changed:
            self._changed.set()
        if self.execution:
            self.owner.call(self._stop_execution, self.execution, grace)

    def stop_for_limit(self, reason: Outcome) -> None:
        """A limit on memory allows a last look at its processes. A filling disk does not."""
        if self.execution and reason.reason == "max_memory":
            self.owner.call(self.execution.expire, reason, 0)
        elif self.execution:
            self.stop(reason, grace=0)

    def _stop_execution(self, execution: Running, grace: float | None) -> None:
        try:
            execution.stop(grace)
        except Exception:
            execution.keeper.stop(0)  # Whatever is broken, its processes must go.
            raise

    def obey(self, request_id: str, request: Request) -> None:
        """A kill without an id comes from a lease renewal, which repeats any earlier kill."""
        if isinstance(request, Kill):
            self._kill(request.grace, is_order=bool(request_id))
            return
        answer = partial(self._answer, request_id, request)
        if isinstance(request, Examine) and self._doing:
            answer(self._describe_wait(self._doing))
        elif self._preparing and isinstance(request, Signal) and request.signal in _ENDING_SIGNALS:
            self.stop(replace(outcomes.KILLED, signal=request.signal))
            answer("applied")
        elif (early := self._early_requests) is not None:
            if len(early) < _MOST_REQUESTS or request_id in early:
                early[request_id] = request
            else:
                answer("not_started")
        elif request_id not in self._seen_requests:
            self._seen_requests[request_id] = None
            if len(self._seen_requests) > _MOST_REQUESTS:
                del self._seen_requests[next(iter(self._seen_requests))]
            if self.execution:
                self.owner.call(self.execution.apply, request, answer)
            else:
                answer("ended")
        elif known := self._seen_requests[request_id]:
            answer(known)  # Redis has forgotten it, and its sender is waiting.

    def _describe_wait(self, doing: str) -> str:
        seconds = (time.time_ns() - self.claimed_at) / 1e9
        probe = Probe(
            activity="sleeping",
            finding=f"it has not started: {doing}",
            processes=[],
            process_count=0,
            cpu_percent=0,
            rss=0,
            elapsed=seconds,
            silent_for=seconds,
            output_bytes=0,
            has_all_input=False,
        )
        return encode(self.output.without_secrets(probe, "finding")).decode()

    def _answer(self, request_id: str, request: Request, answer: str) -> None:
        if isinstance(request, Examine):  # A probe is large, and taking another does no harm.
            self._seen_requests.pop(request_id, None)
        elif request_id in self._seen_requests:
            self._seen_requests[request_id] = answer
        self.store.acknowledge(self.id.job, request_id, answer)

    def _kill(self, grace: float | None, *, is_order: bool) -> None:
        # A killed job still sends back its files, so only a further kill may cut that short.
        seconds = inf if grace is None else grace
        self._kill_orders += is_order
        if self._kill_grace is None or seconds < self._kill_grace:
            self._kill_grace = seconds
            self._stop_collecting()
        elif is_order and self._kill_orders > 1:
            self._stop_collecting()
        self.stop(outcomes.KILLED, grace)

    def note_input(self) -> None:
        if self.execution:
            self.execution.note_input()

    def begin(self, running: Running) -> None:
        """Its command or turn has started, so requests go to `running` from now on."""
        self._execution = running
        self._replay_early_requests()

    def undo_start(self) -> None:
        """Its command could not be started, so requests wait for another try."""
        self.output.pipes.drain_and_close()
        self._execution = None
        self._early_requests = self._early_requests or {}

    def _review_early_requests(self) -> None:
        if requests := self._early_requests:
            self._early_requests = {}
            for request_id, request in requests.items():
                self.obey(request_id, request)

    def _replay_early_requests(self) -> None:
        requests, self._early_requests = self._early_requests, None
        for request_id, request in requests.items() if requests else ():
            self.obey(request_id, request)


Attempts = dict[AttemptId, Attempt]
