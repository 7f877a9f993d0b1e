"""Carries one attempt's output and heartbeats from its pipes to Redis, at a pace it can bear."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

from farhand_protocol.model.entries import Batch, HeartbeatEntry, Mark, NoticeEntry, Outcome
from farhand_protocol.model.errors import FarhandError, RedisFull
from farhand_protocol.model.requests import Stream
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.units import KIB, MIB
from farhand_protocol.store.worker import SMALL_BATCH, Claim, WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.process.pipes import Pipes
from farhand_worker.streams.backlog import LARGEST_ENTRY, Backlog
from farhand_worker.streams.masking import Masker

T = TypeVar("T")

_BATCH = 8 * LARGEST_ENTRY
_FIRST_ROOM = 64 * KIB  # No reader's window is smaller.
_BUFFER = 1 * MIB
_TERMINAL_BUFFER = 64 * KIB  # What waits here delays the effect of Ctrl-C.
# Long enough to gather a burst, and for a short job's output to leave with its outcome.
_GATHER = 0.002
_GATHER_BELOW = 64 * KIB
_RECHECK_ROOM = 1.0
# After this an unanswered batch counts as an outage.
_STALLED_AFTER = 2.0
_FULL_TIMEOUT = 5.0
_RETRY_EVERY = 0.25


class OutputStream:
    """While Redis is away, a job that no reader holds back keeps up to `outage_buffer` bytes."""

    on_output: Callable[[Stream, bytes], None] | None = None
    may_be_silent = False
    masker: Masker | None = None  # For a job that has secrets.
    _after_marks: list[Callable[[], None]] | None = None  # A list while any is unstored.
    _has_no_room = _ended = _disowned = False
    _full_since: float | None = None
    _sending_since: float | None = None
    _task: asyncio.Task[None] | None = None

    def __init__(
        self, store: WorkerStore, claim: Claim, spec: Spec | None, outage_buffer: int
    ) -> None:
        limit = spec.max_output if spec else 0
        self._is_interactive = bool(spec and (spec.tty or (spec.stdin and not spec.inherits_stdin)))
        self._store = store
        self._attempt = claim.attempt
        self._backlog = Backlog(limit)
        self._outage_buffer = max(_BUFFER, min(limit + _BUFFER, outage_buffer))
        self._buffer = _TERMINAL_BUFFER if spec and spec.tty else _BUFFER
        self._held = claim.held
        self._room = _FIRST_ROOM if claim.held else _BATCH
        self._last_output = time.monotonic()
        self.pipes = Pipes(self.add_output)

    @cached_property
    def _wake(self) -> asyncio.Event:
        return asyncio.Event()

    @property
    def silent_for(self) -> float:
        """Time under backpressure is not silence."""
        is_excused = self.may_be_silent or not self.pipes.flowing
        return 0.0 if is_excused else time.monotonic() - self._last_output

    @property
    def output_bytes(self) -> int:
        return self._backlog.written

    def add_heartbeat(self, heartbeat: HeartbeatEntry) -> None:
        self._backlog.add_heartbeat(heartbeat)
        self._start_publishing()

    def add_mark(self, mark: Mark) -> None:
        self.pipes.read_now()  # What a program prints as it stops belongs before the mark.
        if isinstance(mark, NoticeEntry):
            mark = self.without_secrets(mark, "message")
        self._backlog.add_mark(mark)
        self._after_marks = self._after_marks or []
        self._wake.set()
        self._start_publishing()

    def without_secrets(self, struct: T, *fields: str) -> T:
        return self.masker.hide_fields(struct, *fields) if self.masker else struct

    def after_marks(self, callback: Callable[[], None]) -> None:
        """Call back once Redis has every pause, resume and notice so far."""
        callback() if self._after_marks is None else self._after_marks.append(callback)

    def excuse_silence(self, seconds: float) -> None:
        self._last_output = min(self._last_output + seconds, time.monotonic())

    def note_room(self) -> None:
        self._wake.set()

    def disown(self) -> None:
        self._disowned = True
        self.regulate()

    def regulate(self) -> None:
        """Choose between reading on, blocking the job, and dropping output."""
        since = self._sending_since
        stalled = since is not None and time.monotonic() - since > _STALLED_AFTER
        droppable = self._disowned or (stalled and not self._held)
        if droppable:
            self._backlog.shed(0 if self._disowned else self._outage_buffer)
        flowing = droppable or self._backlog.memory < self._buffer
        if flowing and not self.pipes.flowing:
            self._last_output = time.monotonic()
        self.pipes.set_flowing(flowing)

    def close(self) -> bool:
        """Read the last output, and leave it to `finish`. Return whether every pipe had ended."""
        self._ended = True
        return self.pipes.drain_and_close()

    async def finish(self, outcome: Outcome, before_last_call: Callable[[], None]) -> None:
        """Store the rest of the output, then the outcome."""
        self.close()
        if masker := self.masker:
            self._keep("stdout", masker.flush("stdout"))
            self._keep("stderr", masker.flush("stderr"))
        if self._task is not None:
            self._wake.set()
            await self._task
        # The job has gone and what it left is bounded, so a reader holds nothing back now.
        while self._backlog.size > SMALL_BATCH and not self._disowned:
            await self._send(self._backlog.take(_BATCH))
        batch = self._backlog.take(SMALL_BATCH)
        while self._backlog and not self._disowned:
            await self._send(batch)
            batch = self._backlog.take(SMALL_BATCH)
        self._run_after_marks()
        before_last_call()
        while True:
            try:
                return await self._store.finish(self._attempt, outcome, batch)
            except RedisFull:
                await self._send(batch)
                batch = self._backlog.take(0)
            except FarhandError as error:
                await self._pause_after(error)

    def add_output(self, stream: Stream, data: bytes) -> None:
        self._last_output = time.monotonic()
        self._keep(stream, self.masker.feed(stream, data) if self.masker else data)

    def _keep(self, stream: Stream, data: bytes) -> None:
        if not data:
            return
        self._backlog.add(stream, data)
        if self.on_output:
            self.on_output(stream, data)
        if not self._ended:
            self.regulate()
            if not self._has_no_room:
                self._start_publishing()

    def _start_publishing(self) -> None:
        if self._task is None and not self._ended:
            self._task = self.pipes.owner.start_task(self._publish())

    async def _publish(self) -> None:
        try:
            while (self._backlog or self._has_no_room) and not self._ended and not self._disowned:
                if self._backlog.marks:
                    pass
                elif self._has_no_room:
                    await self._wait(_RECHECK_ROOM)
                elif self._backlog.size < _GATHER_BELOW and not self._is_interactive:
                    await self._wait(_GATHER)
                if not self._ended:
                    # Before sending: the message that there is room can overtake the reply.
                    self._wake.clear()
                    await self._send(self._backlog.take(self._room))
        finally:
            self._task = None

    async def _wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()

    async def _send(self, batch: Batch) -> None:
        self._sending_since = time.monotonic()
        self.regulate()
        room = await self._append(batch)
        self._sending_since = None
        if room is None:
            self._disowned = True
        else:
            self._held, self._has_no_room = room >= 0, room == 0
            self._room = min(room, _BATCH) if self._held else _BATCH
        if not self._backlog.marks:
            self._run_after_marks()
        self.regulate()

    def _run_after_marks(self) -> None:
        callbacks, self._after_marks = self._after_marks, None
        for callback in callbacks or ():
            callback()

    async def _append(self, batch: Batch) -> int | None:
        squeeze = False
        while True:
            try:
                room = await self._store.append(self._attempt, batch, squeeze=squeeze)
            except RedisFull:
                self._full_since = self._full_since or time.monotonic()
                squeeze = time.monotonic() - self._full_since > _FULL_TIMEOUT
                if not squeeze:
                    await asyncio.sleep(_RETRY_EVERY)
                elif not self._held:
                    batch = self._backlog.without_entries(batch)
            except FarhandError as error:
                await self._pause_after(error)
            else:
                self._full_since = self._full_since if squeeze else None
                return room

    async def _pause_after(self, error: FarhandError) -> None:
        log.warning("job %s: %s; still trying", self._attempt.job, error)
        await asyncio.sleep(1)
