"""A handle on one job."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal, overload

from farhand.aio.backend import Backend
from farhand.aio.hold import Holder
from farhand.aio.reading import Page, read_pages
from farhand.aio.waiting import parse_timeout, wait_for_ends, wait_timeout
from farhand.result import Collector, Result
from farhand_protocol.cursor import Cursor
from farhand_protocol.errors import InvalidInput, RequestRefused
from farhand_protocol.events import Event
from farhand_protocol.link import FOREVER
from farhand_protocol.names import new_id
from farhand_protocol.requests import BreakPipe, Kill, Request, Signal, Stream
from farhand_protocol.signals import parse_signal
from farhand_protocol.status import JobStatus
from farhand_protocol.units import Duration, parse_count, parse_duration

_REFUSALS = {
    "ended": "it has ended",
    "not_started": "it has not started, and until then only INT, TERM, HUP, QUIT and KILL apply",
    "unsupported": "its worker's system has no such signal",
    "unfinished": "it has not ended",
    "unconfirmed": "nobody saw its last attempt end, and it may still run (--force overrides this)",
}


class AsyncJob:
    """Get one from an `AsyncClient`. It holds no state of the job but its id."""

    def __init__(self, backend: Backend, job_id: str, holder: Holder | None = None) -> None:
        self.id = job_id
        self._backend = backend
        self._holder = holder
        self._seen_to_end = False

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id}>"

    async def status(self) -> JobStatus:
        return await self._backend.store.status(self.id)

    @overload
    async def wait(
        self,
        timeout: Duration | None = None,
        *,
        text: Literal[False] = False,
        check: bool = False,
        output: bool = True,
    ) -> Result[bytes]: ...
    @overload
    async def wait(
        self,
        timeout: Duration | None = None,
        *,
        text: Literal[True],
        check: bool = False,
        output: bool = True,
    ) -> Result[str]: ...
    async def wait(
        self,
        timeout: Duration | None = None,
        *,
        text: bool = False,
        check: bool = False,
        output: bool = True,
    ) -> Result[Any]:
        """Wait for any final state. Never kills. With `output=False` no output is fetched."""
        status, collector = await self._wait(timeout, output=output)
        return collector.result(status, text=text, check=check)

    def events(
        self, *, since: str | None = None, follow: bool = False, attempt: int | None = None
    ) -> AsyncGenerator[Event]:
        """The events after the cursor `since`, or from the start of `attempt`, or all of them."""
        return _flatten(self._pages(starting_point(since, attempt), follow=follow))

    async def kill(self, grace: Duration | None = None) -> JobStatus:
        """TERM, `grace`, then KILL. Returns when no process is left; an ended job is left as is."""
        seconds = None if grace is None else parse_duration(grace, "grace", zero=True)
        await self._backend.store.request(self.id, new_id(), Kill(seconds))
        return (await self._await_end(None, output=False))[0]

    async def send_signal(self, signal: int | str) -> None:
        """Signal the command's process group. Returns once the worker has done so."""
        name = parse_signal(signal)
        await self._request(Signal(name), f"send {name} to")

    async def break_pipe(self, stream: Stream = "stdout") -> None:
        """Do what `| head` does when it has seen enough: close the stream and send SIGPIPE."""
        if stream not in ("stdout", "stderr"):
            raise InvalidInput(f"{stream!r:.60} is not 'stdout' or 'stderr'")
        await self._request(BreakPipe(stream), f"close the {stream} of")

    async def retry(self, *, force: bool = False) -> None:
        """Queue another attempt of an ended job. A lost job may still run, so it needs `force`."""
        answer = await self._backend.store.retry(self.id, force=force)
        if answer != "applied":
            raise RequestRefused(f"cannot retry job {self.id}: {_REFUSALS[answer]}")

    async def remove(self) -> None:
        """Delete an ended job and its output."""
        if state := await self._backend.store.remove(self.id):
            raise RequestRefused(f"cannot remove job {self.id}: it is {state}; kill it first")

    async def _request(self, request: Request, verb: str) -> None:
        store, request_id = self._backend.store, new_id()
        answer = await store.request(self.id, request_id, request)
        if answer == "pending":
            with self._backend.watcher.watch("settled", [self.id]) as watch:
                while answer == "pending":
                    await watch.stirred()
                    answer = await store.request(self.id, request_id, request, FOREVER)
        if answer != "applied":
            raise RequestRefused(f"cannot {verb} job {self.id}: {_REFUSALS.get(answer, answer)}")

    async def _wait(self, timeout: Duration | None, *, output: bool) -> tuple[JobStatus, Collector]:
        if self._holder:
            return await self._read_to_end(parse_timeout(timeout), output=output)
        return await self._await_end(timeout, output=output)

    async def _await_end(
        self, timeout: Duration | None, *, output: bool
    ) -> tuple[JobStatus, Collector]:
        async with aclosing(
            wait_for_ends(self._backend, [self.id], timeout, output=output)
        ) as ends:
            [ended] = await anext(ends)
        self._seen_to_end = True
        return ended

    async def _read_to_end(
        self, seconds: float | None, *, output: bool
    ) -> tuple[JobStatus, Collector]:
        """A job that is held back for us would never end if we only waited."""
        collector = Collector()
        try:
            async with asyncio.timeout(seconds), aclosing(self._pages(Cursor(), True)) as pages:
                async for page in pages:
                    collector.add(page.events if output else [])
        except TimeoutError:
            raise wait_timeout([self.id], seconds) from None
        return page.status, collector

    async def _pages(self, cursor: Cursor, follow: bool) -> AsyncGenerator[Page]:
        async with aclosing(read_pages(self._backend, self.id, cursor, follow=follow)) as pages:
            async for page in pages:
                self._seen_to_end |= page.ends_the_job
                if self._holder:
                    self._holder.advance(cursor)
                yield page


def starting_point(since: str | None, attempt: int | None) -> Cursor:
    if since is not None and attempt is not None:
        raise InvalidInput("give a cursor or an attempt, not both")
    if since is not None:
        return Cursor.parse(since)
    return Cursor(1 if attempt is None else parse_count(attempt, "attempt", 1, 10**9))


async def _flatten(pages: AsyncGenerator[Page]) -> AsyncGenerator[Event]:
    async with aclosing(pages):
        async for page in pages:
            for event in page.events:
                yield event
