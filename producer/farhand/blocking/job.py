"""`AsyncJob`, for callers that block."""

import re
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload

from farhand.aio.client import AsyncClient
from farhand.aio.job import AsyncJob, starting_point
from farhand.blocking.portal import Portal, T
from farhand.results.diagnosis import Diagnosis, Progress
from farhand.results.excerpt import DEFAULT_SIZE
from farhand.results.result import Reply, Result
from farhand.results.turn import Turn
from farhand.submission.keywords import OnAskpass
from farhand_protocol.model.events import Event
from farhand_protocol.model.requests import Stream
from farhand_protocol.model.spec import Word
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.units import Duration, Size


class Job:
    """Get one from a `Client`."""

    def __init__(self, portal: Portal, job: AsyncJob) -> None:
        self.id = job.id
        self._portal = portal
        self._job = job

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def status(self) -> JobStatus:
        return self._call(AsyncJob.status)

    @overload
    def wait(
        self,
        timeout: Duration | None = None,
        *,
        text: Literal[False] = False,
        check: bool = False,
        output: bool = True,
    ) -> Result[bytes]: ...
    @overload
    def wait(
        self,
        timeout: Duration | None = None,
        *,
        text: Literal[True],
        check: bool = False,
        output: bool = True,
    ) -> Result[str]: ...
    def wait(
        self,
        timeout: Duration | None = None,
        *,
        text: bool = False,
        check: bool = False,
        output: bool = True,
    ) -> Result[Any]:
        """Wait for any final state. Never kills. With `output=False` no output is fetched."""
        status, collector = self._call(lambda job: job._wait(timeout, output=output))
        return collector.result(status, text=text, check=check)

    def turn(self, timeout: Duration | None = None) -> Turn:
        """For an agent's turn: wait for it, and return its result or raise `TurnError`."""
        return self._call(lambda job: job.turn(timeout))

    def events(
        self,
        *,
        since: str | None = None,
        follow: bool = False,
        attempt: int | None = None,
        tail: Size | None = None,
    ) -> Generator[Event]:
        """All events, or those after a cursor, from an attempt's start, or of the last bytes."""
        start = starting_point(since, attempt, tail)
        pages = self._portal.iterate(lambda client: self._on(client)._pages(start, follow))
        return (event for page in pages for event in page.events)

    def why(self) -> Diagnosis:
        """What the job is doing now, what it waits for, or why it ended."""
        return self._call(AsyncJob.why)

    def watch(
        self, every: Duration = 10, *, max_output: Size = DEFAULT_SIZE
    ) -> Generator[Progress]:
        """A diagnosis and the new output, after each interval and when the job ends."""
        return self._portal.iterate(lambda aio: self._on(aio).watch(every, max_output=max_output))

    def interact(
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
        return self._call(
            lambda job: job.interact(
                input, until=until, wait=wait, eof=eof, since=since, max_output=max_output
            )
        )

    @contextmanager
    def attach(
        self, *, max_unread: Size | None = None, on_askpass: OnAskpass | None = None
    ) -> Iterator["Job"]:
        """Give a handle whose `events` lose no output from now on, as in `stream`. Never kills."""
        with self._portal.enter(
            lambda aio: self._on(aio).attach(max_unread=max_unread, on_askpass=on_askpass)
        ) as held:
            yield Job(self._portal, held)

    def detach(self) -> None:
        """Inside `stream` or `attach`: stop holding the job back, and let it outlive the block."""
        self._call(AsyncJob.detach)

    def write(self, data: bytes | str) -> None:
        """Add to the job's stdin; text is sent as UTF-8. Waits while too much is unread."""
        self._call(lambda job: job.write(data))

    def close_stdin(self) -> None:
        """Give the job end of file after what has been written. Harmless if it has had it."""
        self._call(AsyncJob.close_stdin)

    def resize(self, rows: int, columns: int) -> None:
        """Set the size of the job's terminal. The job gets SIGWINCH even if it is the same."""
        self._call(lambda job: job.resize(rows, columns))

    def pause(self) -> None:
        """Stop every process of the job. Returns once they all have."""
        self._call(AsyncJob.pause)

    def resume(self) -> None:
        """Continue a paused job. Returns once it runs."""
        self._call(AsyncJob.resume)

    def kill(self, grace: Duration | None = None) -> JobStatus:
        """TERM, `grace`, then KILL. Returns when no process is left; an ended job is left as is."""
        return self._call(lambda job: job.kill(grace))

    def send_signal(self, signal: int | str) -> None:
        """Signal the command's process group. Returns once the worker has done so."""
        self._call(lambda job: job.send_signal(signal))

    def break_pipe(self, stream: Stream = "stdout") -> None:
        """Do what `| head` does when it has seen enough: close the stream and send SIGPIPE."""
        self._call(lambda job: job.break_pipe(stream))

    def update(self, *, priority: int | None = None, hold: bool | None = None) -> JobStatus:
        """Change its priority, or keep it from starting (`hold=True`) until `hold=False`."""
        return self._call(lambda job: job.update(priority=priority, hold=hold))

    def retry(
        self, *, force: bool = False, sync: Word | None = None, dependants: bool = False
    ) -> None:
        """Queue another attempt of an ended job. A lost job may still run, so it needs `force`."""
        self._call(lambda job: job.retry(force=force, sync=sync, dependants=dependants))

    def get(self, out: Word = ".", subfolder: str = "") -> list[Path]:
        """Write the ended job's collected or kept files into `out/subfolder`, and list them."""
        return self._call(lambda job: job.get(out, subfolder))

    def remove(self) -> None:
        """Delete an ended job and its output."""
        self._call(AsyncJob.remove)

    def _get_collected(self, out: Word, below: str, is_fetch: bool) -> list[Path]:
        return self._call(lambda job: job._get_collected(out, below, is_fetch))

    def _call(self, work: Callable[[AsyncJob], Awaitable[T]]) -> T:
        return self._portal.call(lambda client: work(self._on(client)))

    def _on(self, client: AsyncClient) -> AsyncJob:
        if self._job._backend is not client._backend:  # This process is a fork.
            self._job = AsyncJob(client._backend, self.id)
        return self._job
