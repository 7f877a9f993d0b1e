"""Gives a job this process's stdin, and takes from that only what the job reads.

The start of the input is offered: the job gets a copy, its worker reports how much of that it has
read, and only so much is taken here. A job that reads all of the offer gets the rest as a stream.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import IO, Protocol

from farhand.aio.backend import Backend
from farhand.aio.operations.requests import probe
from farhand.submission import own_stdin
from farhand_protocol.model.errors import FarhandError, InvalidInput, JobNotFound, RequestRefused
from farhand_protocol.model.spec import OFFERED_INPUT
from farhand_protocol.model.units import MIB

_PROBE_PAUSES = 0.01, 0.5


class Write(Protocol):
    def __call__(self, data: bytes, *, then_close: bool) -> Awaitable[None]: ...


@asynccontextmanager
async def inherit_stdin(
    backend: Backend,
    job_id: str,
    write_to: Callable[[int], Write],
    kill: Callable[[], Awaitable[object]],
    *,
    has_terminal: bool,
    has_retries: bool,
) -> AsyncIterator[None]:
    """`write_to` takes an attempt's number. If the input fails, it kills the job and raises."""
    failure: FarhandError | None = None

    async def serve() -> None:
        nonlocal failure
        try:
            await source.serve(write_to)
        except JobNotFound:
            pass  # The reader of its output says so.
        except FarhandError as error:
            failure = error
            with suppress(FarhandError):
                await kill()  # An end of file would pass a part of the input off as all of it.

    with tempfile.TemporaryFile(buffering=0) if has_retries else nullcontext() as spool:
        source = _Source(backend, job_id, spool, can_offer=not has_terminal)
        task = asyncio.create_task(serve())
        try:
            yield
            if failure:
                raise failure
            if source.has_open_offer:
                await source.look()
        finally:
            task.cancel()
            await asyncio.wait([task])
            source.close()


class _Source:
    """`spool` keeps what has been taken, so that each retry gets the same input."""

    def __init__(
        self, backend: Backend, job_id: str, spool: IO[bytes] | None, *, can_offer: bool
    ) -> None:
        self._backend = backend
        self._job_id = job_id
        self._spool = spool
        self._can_offer = can_offer  # A terminal would echo an offer.
        self._attempt = 1
        self._taken = 0
        self._offer = b""  # What the job has been sent and stdin still holds.
        self._offer_is_read = asyncio.Event()
        self._stream: own_stdin.ReadAhead | None = None

    @property
    def has_open_offer(self) -> bool:
        return bool(self._offer)

    async def serve(self, write_to: Callable[[int], Write]) -> None:
        """Until the job has ended."""
        attempt: int | None = self._attempt
        while attempt and (self._spool or not self._taken):
            self._attempt = attempt
            feeding = asyncio.create_task(self._feed(write_to(attempt)))
            ending = asyncio.create_task(self._next_attempt())
            try:
                for each in asyncio.as_completed([feeding, ending]):
                    await each
                    if ending.done():
                        break
            finally:
                feeding.cancel()
                ending.cancel()
                await asyncio.gather(feeding, ending, return_exceptions=True)
            attempt, self._offer = ending.result(), b""

    async def look(self) -> int | None:
        """Take what the job has read. Return its attempt, or None once it has ended."""
        attempt, read = await self._backend.store.streams.input_taken(self._job_id, self._attempt)
        if data := self._offer[: max(read - self._taken, 0)]:
            own_stdin.skip(len(data))
            self._offer = self._offer[len(data) :]
            self._keep(data)
            if not self._offer:
                self._offer_is_read.set()
        return attempt

    def close(self) -> None:
        if self._stream:
            self._stream.stop()

    async def _next_attempt(self) -> int | None:
        with self._backend.watcher.watch("settled", [self._job_id]) as watch:
            while True:
                await watch.changed_jobs()
                if (attempt := await self.look()) != self._attempt:
                    return attempt

    async def _feed(self, write: Write) -> None:
        with suppress(RequestRefused):  # The attempt has ended, or has closed its stdin.
            if self._spool:
                self._spool.seek(0)
                while data := self._spool.read(2 * MIB):
                    await write(data, then_close=False)
            if self._stream or await self._make_offers(write):
                self._stream = self._stream or own_stdin.ReadAhead()
                while data := await self._stream.take():
                    self._keep(data)
                    await write(data, then_close=False)
                await write(b"", then_close=True)

    async def _make_offers(self, write: Write) -> bool:
        """Return whether there is more to stream."""
        while self._taken < OFFERED_INPUT:
            found = await own_stdin.peek(OFFERED_INPUT - self._taken)
            if found and not found.data:
                await write(b"", then_close=True)
                return False
            if not (found and self._can_offer):
                await self._until_it_waits_for_input()
                break
            self._offer = found.data
            self._offer_is_read.clear()
            await write(found.data, then_close=found.is_last)
            if found.is_last:
                return False
            await self._offer_is_read.wait()
        return True

    async def _until_it_waits_for_input(self) -> None:
        """Twice in a row, since a process that is just starting or ending cannot be inspected."""
        (pause, longest), seen = _PROBE_PAUSES, 0
        while seen < 2:
            await asyncio.sleep(_PROBE_PAUSES[0] if seen else pause)
            found = await probe(self._backend, self._job_id, 0)
            seen = seen + 1 if found and found.may_want_input else 0
            pause = min(pause * 1.2, longest)

    def _keep(self, data: bytes) -> None:
        self._taken += len(data)
        try:
            while self._spool and data:
                data = data[self._spool.write(data) :]
        except OSError as error:
            raise InvalidInput(
                f"cannot keep the input for --retries: {error.strerror}; set TMPDIR to another disk"
            ) from None
