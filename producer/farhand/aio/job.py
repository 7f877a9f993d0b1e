"""A handle on one job."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from farhand.aio.backend import Backend
from farhand.aio.operations import diagnose as explaining
from farhand.aio.operations.download import check_folder, get_files
from farhand.aio.operations.end_report import hear_or_read, listen_for_end
from farhand.aio.operations.hold import Holder
from farhand.aio.operations.interact import Interaction
from farhand.aio.operations.questions import answering, for_passwords
from farhand.aio.operations.read_events import Page, read_pages
from farhand.aio.operations.requests import ask
from farhand.aio.operations.retry import Retrial
from farhand.aio.operations.update import check_change, update_job
from farhand.aio.operations.wait import parse_timeout, wait_for_ends, wait_timeout
from farhand.aio.operations.write_input import Writer
from farhand.results.diagnosis import Diagnosis, Progress
from farhand.results.excerpt import DEFAULT_SIZE, Excerpt
from farhand.results.patterns import Pattern
from farhand.results.result import Collector, Reply, Result
from farhand.results.turn import Turn, conclude_turn
from farhand.submission.keywords import OnAskpass
from farhand.submission.options import check_terminal_size
from farhand_protocol.connection.pipeline import FOREVER
from farhand_protocol.model.cursor import Cursor
from farhand_protocol.model.errors import FarhandError, InvalidInput, RequestRefused
from farhand_protocol.model.events import Event
from farhand_protocol.model.names import new_id
from farhand_protocol.model.requests import (
    BreakPipe,
    CheckLongLine,
    Kill,
    Pause,
    Request,
    Resize,
    Resume,
    Signal,
    Stream,
)
from farhand_protocol.model.signals import parse_signal
from farhand_protocol.model.spec import LONGEST_LINE, Word, to_bytes
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.units import Duration, Size, parse_count, parse_duration, parse_size
from farhand_protocol.store.records import EndReport

_REFUSALS = {
    "ended": "it has ended",
    "not_started": "it has not started, and until then only INT, TERM, HUP, QUIT and KILL apply",
    "unsupported": "its worker's system has no such signal",
    "forbidden": "its worker may not signal all of its processes",
    "no_stdin": "it was started without stdin (-i)",
    "no_terminal": "it has no terminal",
    "closed": "its stdin is closed",
    "session": "it belongs to a session; take a new turn instead",
    "invalid": "its worker cannot read the request",
    "reading": "a `run` or an `attach` is still reading its output, or died under 30s ago",
    "files_needed": "a job that needs its files (--needs) has not ended",
    "no_tree": "the synced files are gone from Redis; try again",
    "needed": "a `map` that waits for it is still queueing its jobs",
    "set_aside": "its record cannot be used; submit it again",
    "gone": "only its outcome is still stored; submit it again, or use `map --resume`",
    "unfinished": "it has not ended",
    "unconfirmed": "nobody saw its last attempt end, and it may still run (--force overrides this)",
}


class AsyncJob:
    """Get one from an `AsyncClient`."""

    def __init__(
        self, backend: Backend, job_id: str, holder: Holder | None = None, *, is_new: bool = False
    ) -> None:
        self.id = job_id
        self._backend = backend
        self._holder = holder
        self._writer: Writer | None = None
        # How far `interact` has read. Whoever started the job has seen none of it.
        self._place = str(Cursor()) if is_new else None
        self._local_folder: str | None = None
        self._has_stdin = self._has_terminal = False  # As far as is known.
        self._end_report: asyncio.Future[EndReport] | None = None  # Listened for since the submit.
        self._kill_on_leaving = True

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id}>"

    async def status(self) -> JobStatus:
        """Read from Redis at each call."""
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

    async def turn(self, timeout: Duration | None = None) -> Turn:
        """For an agent's turn: wait for it, and return its result or raise `TurnError`."""
        status, _ = await self._wait(timeout, output=False)
        if status.session is None or status.command[0] != "ask":
            raise InvalidInput(f"job {self.id} is not a turn of an agent")
        return conclude_turn(status, await self._backend.store.sessions.answer(self.id))

    def events(
        self,
        *,
        since: str | None = None,
        follow: bool = False,
        attempt: int | None = None,
        tail: Size | None = None,
    ) -> AsyncGenerator[Event]:
        """All events, or those after a cursor, from an attempt's start, or of the last bytes."""
        return _flatten(self._pages(starting_point(since, attempt, tail), follow=follow))

    async def why(self) -> Diagnosis:
        """What the job is doing now, what it waits for, or why it ended."""
        return await explaining.why(self._backend, self.id)

    def watch(
        self, every: Duration = 10, *, max_output: Size = DEFAULT_SIZE
    ) -> AsyncGenerator[Progress]:
        """A diagnosis and the new output, after each interval and when the job ends."""
        seconds = parse_duration(every, "every")
        return explaining.watch(self._backend, self.id, self._follow, seconds, max_output)

    async def interact(
        self,
        input: bytes | str | None = None,
        *,
        until: str | re.Pattern[str] | None = None,
        wait: Duration = 30,
        eof: bool = False,
        since: str | None = None,
        max_output: Size = DEFAULT_SIZE,
    ) -> Reply:
        """Type, then wait for the job's end, a match of `until`, its wish for input, or `wait`."""
        raw, seconds = input_bytes(input or b""), parse_duration(wait, "wait", zero=True)
        interaction = Interaction(
            self._backend, self.id, Excerpt(max_output), None if until is None else Pattern(until)
        )
        place = self._place if since is None else since
        cursor = None if place is None else Cursor.parse(place)

        async def send() -> None:
            await self.write(raw)
            if eof:
                await self.close_stdin()

        has_typed, typing = self._writer is not None, send if raw or eof else None
        if typing:
            await self._open_input()
        reply = await interaction.run(cursor, self._follow, typing, seconds, has_typed=has_typed)
        self._place = reply.cursor
        return reply

    @asynccontextmanager
    async def attach(
        self, *, max_unread: Size | None = None, on_askpass: OnAskpass | None = None
    ) -> AsyncIterator["AsyncJob"]:
        """Give a handle whose `events` lose no output from now on, as in `stream`. Never kills."""
        holder = Holder(self._backend, max_unread)
        try:
            async with answering(self._backend, [self.id], for_passwords(on_askpass)):
                await holder.take(self.id)
                yield AsyncJob(self._backend, self.id, holder)
        finally:
            holder.release()

    async def detach(self) -> None:
        """Inside `stream` or `attach`: stop holding the job back, and let it outlive the block."""
        self._kill_on_leaving = False
        if self._holder:
            self._holder.release()

    async def write(self, data: bytes | str) -> None:
        """Add to the job's stdin; text is sent as UTF-8. Waits while too much is unread."""
        await self._write(input_bytes(data), then_close=False)

    async def close_stdin(self) -> None:
        """Give the job end of file after what has been written. Harmless if it has had it."""
        writer = await self._open_input()
        async with writer.turn:
            await writer.write(b"", then_close=True)

    async def resize(self, rows: int, columns: int) -> None:
        """Set the size of the job's terminal. The job gets SIGWINCH even if it is the same."""
        await self._request(Resize(*check_terminal_size(rows, columns)), "resize")

    async def pause(self) -> None:
        """Stop every process of the job. Returns once they all have."""
        await self._request(Pause(), "pause")

    async def resume(self) -> None:
        """Continue a paused job. Returns once it runs."""
        await self._request(Resume(), "resume")

    async def kill(self, grace: Duration | None = None) -> JobStatus:
        """TERM, `grace`, then KILL. Returns when no process is left; an ended job is left as is."""
        seconds = None if grace is None else parse_duration(grace, "grace", zero=True)
        send = partial(self._backend.store.request, self.id, new_id(), Kill(seconds))
        # A failover may forget the kill, and the wait would never end. Its id makes it count once.
        self._backend.after_reconnect[send] = _send_again
        try:
            await send()
            return (await self._await_end(None, output=False))[0]
        finally:
            del self._backend.after_reconnect[send]

    async def send_signal(self, signal: int | str) -> None:
        """Signal the command's process group. Returns once the worker has done so."""
        name = parse_signal(signal)
        await self._request(Signal(name), f"send {name} to")

    async def break_pipe(self, stream: Stream = "stdout") -> None:
        """Do what `| head` does when it has seen enough: close the stream and send SIGPIPE."""
        if stream not in ("stdout", "stderr"):
            raise InvalidInput(f"{stream!r:.60} is not 'stdout' or 'stderr'")
        await self._request(BreakPipe(stream), f"close the {stream} of")

    async def update(self, *, priority: int | None = None, hold: bool | None = None) -> JobStatus:
        """Change its priority, or keep it from starting (`hold=True`) until `hold=False`."""
        return await update_job(self._backend, self.id, check_change(priority, hold, None))

    async def retry(
        self, *, force: bool = False, sync: Word | None = None, dependants: bool = False
    ) -> None:
        """Queue another attempt of an ended job. A lost job may still run, so it needs `force`."""
        retrial = Retrial(self._backend, force=force, sync=sync, dependants=dependants)
        await self._retry_in(retrial)
        if dependants:
            await retrial.revive()

    async def get(self, out: Word = ".", subfolder: str = "") -> list[Path]:
        """Write the ended job's collected or kept files into `out/subfolder`, and list them."""
        root, source = check_folder(out), self._local_folder
        return await get_files(self._backend, self.id, root, subfolder, source, kept_too=True)

    async def remove(self) -> None:
        """Delete an ended job and its output."""
        if self._holder and (await self.status()).state.final:
            self._holder.release()
        if obstacle := await self._backend.store.remove(self.id):
            cause = _REFUSALS.get(obstacle, f"it is {obstacle}; kill it first")
            raise RequestRefused(f"cannot remove job {self.id}: {cause}")

    async def _get_collected(self, out: Word, below: str = "", is_fetch: bool = True) -> list[Path]:
        """As `get`, but what passed the limit stays on the worker."""
        root, source = check_folder(out), self._local_folder
        return await get_files(self._backend, self.id, root, below, source, is_fetch=is_fetch)

    async def _retry_in(self, retrial: Retrial) -> None:
        self._require_applied(await retrial.retry(self.id), "retry")

    async def _write(self, data: bytes, *, then_close: bool) -> None:
        writer = await self._open_input()
        async with writer.turn:
            if self._has_terminal and max(map(len, data.splitlines()), default=0) > LONGEST_LINE:
                await self._refuse_line_that_would_be_cut()
            self._require_applied(await writer.write(data, then_close=then_close), "write to")

    async def _open_input(self) -> Writer:
        if not self._has_stdin:
            status = await self._backend.store.status(self.id, FOREVER)
            self._require_applied("applied" if status.stdin else "no_stdin", "write to")
            self._has_stdin, self._has_terminal = True, status.tty
        self._writer = self._writer or Writer(self._backend, self.id)
        return self._writer

    async def _refuse_line_that_would_be_cut(self) -> None:
        # A terminal starts in line mode.
        if await ask(self._backend, self.id, CheckLongLine()) in ("line_mode", "not_started"):
            raise InvalidInput(
                f"the terminal of job {self.id} is in line mode, where the kernel cuts a line at "
                f"{LONGEST_LINE} bytes; nothing was written. Send long lines without a terminal"
            )

    async def _request(self, request: Request, verb: str) -> None:
        self._require_applied(await ask(self._backend, self.id, request), verb)

    def _require_applied(self, answer: str, verb: str) -> None:
        if answer != "applied":
            raise RequestRefused(f"cannot {verb} job {self.id}: {_REFUSALS.get(answer, answer)}")

    async def _wait(self, timeout: Duration | None, *, output: bool) -> tuple[JobStatus, Collector]:
        if not (self._holder and self._holder.is_active):
            return await self._await_end(timeout, output=output)
        read = partial(self._read_to_end, parse_timeout(timeout), output=output)
        if timeout is not None:
            return await read()
        early = self._end_report
        with nullcontext(early) if early else listen_for_end(self._backend, self.id) as heard:
            ended = await hear_or_read(self._backend, heard, read, output=output)
        self._kill_on_leaving = False
        return ended

    async def _await_end(
        self, timeout: Duration | None, *, output: bool
    ) -> tuple[JobStatus, Collector]:
        async with aclosing(
            wait_for_ends(self._backend, [self.id], timeout, output=output)
        ) as ends:
            [ended] = await anext(ends)
        self._kill_on_leaving = False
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

    def _follow(self, cursor: Cursor) -> AsyncGenerator[Page]:
        return self._pages(cursor, follow=True)

    async def _pages(self, start: Cursor | int, follow: bool) -> AsyncGenerator[Page]:
        streams = self._backend.store.streams
        cursor = start if isinstance(start, Cursor) else await streams.find_tail(self.id, start)
        async with aclosing(read_pages(self._backend, self.id, cursor, follow=follow)) as pages:
            async for page in pages:
                self._kill_on_leaving &= not page.ends_the_job
                if self._holder:
                    self._holder.advance(cursor, page)
                yield page


async def _send_again(send: Callable[[], Awaitable[str]]) -> None:
    with suppress(FarhandError):  # The wait reports what is wrong, or reconnects once more.
        await send()


def input_bytes(data: bytes | str) -> bytes:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str):
        raise InvalidInput(f"input must be bytes or a string, not {type(data).__name__}")
    try:
        return to_bytes(data)
    except UnicodeError:
        raise InvalidInput("the input holds a character that has no bytes") from None


def starting_point(since: str | None, attempt: int | None, tail: Size | None) -> Cursor | int:
    """A cursor, or a size if the place has yet to be found."""
    if sum(given is not None for given in (since, attempt, tail)) > 1:
        raise InvalidInput("give only one of a cursor, an attempt and a tail")
    if tail is not None:
        return parse_size(tail, "tail")
    if since is not None:
        return Cursor.parse(since)
    return Cursor(1 if attempt is None else parse_count(attempt, "attempt", 1, 10**9))


async def _flatten(pages: AsyncGenerator[Page]) -> AsyncGenerator[Event]:
    async with aclosing(pages):
        async for page in pages:
            for event in page.events:
                yield event
