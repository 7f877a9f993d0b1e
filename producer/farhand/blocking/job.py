"""`AsyncJob`, for callers that block."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

from farhand.aio.client import AsyncClient
from farhand.aio.job import AsyncJob, starting_point
from farhand.blocking.facade import Facade, awaited, iterated, signed_as
from farhand.blocking.portal import Portal
from farhand.results.result import Result
from farhand.submission.keywords import OnAskpass
from farhand_protocol.model.events import Event
from farhand_protocol.model.units import Duration, Size


class Job(Facade[AsyncJob]):
    """Get one from a `Client`."""

    def __init__(self, portal: Portal, job: AsyncJob) -> None:
        super().__init__(portal, job)
        self.id = job.id

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    status = awaited(AsyncJob.status)
    turn = awaited(AsyncJob.turn)
    why = awaited(AsyncJob.why)
    watch = iterated(AsyncJob.watch)
    interact = awaited(AsyncJob.interact)
    detach = awaited(AsyncJob.detach)
    write = awaited(AsyncJob.write)
    close_stdin = awaited(AsyncJob.close_stdin)
    resize = awaited(AsyncJob.resize)
    pause = awaited(AsyncJob.pause)
    resume = awaited(AsyncJob.resume)
    kill = awaited(AsyncJob.kill)
    send_signal = awaited(AsyncJob.send_signal)
    break_pipe = awaited(AsyncJob.break_pipe)
    update = awaited(AsyncJob.update)
    retry = awaited(AsyncJob.retry)
    get = awaited(AsyncJob.get)
    remove = awaited(AsyncJob.remove)
    _get_collected = awaited(AsyncJob._get_collected)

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
    @signed_as(AsyncJob.wait)
    def wait(self, *arguments: Any, **keywords: Any) -> Any:
        """Wait for any final state. Never kills. With `output=False` no output is fetched."""
        return self._call(lambda job: job.wait(*arguments, **keywords))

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
        # Events change threads a page at a time.
        pages = self._portal.iterate(lambda: self._twin._pages(start, follow))
        return (event for page in pages for event in page.events)

    @contextmanager
    def attach(
        self, *, max_unread: Size | None = None, on_askpass: OnAskpass | None = None
    ) -> Iterator["Job"]:
        """Give a handle whose `events` lose no output from now on, as in `stream`. Never kills."""
        block = self._twin.attach(max_unread=max_unread, on_askpass=on_askpass)
        with self._portal.enter(block) as held:
            yield Job(self._portal, held)

    def _after_fork(self, inherited: AsyncJob, client: AsyncClient) -> AsyncJob:
        return AsyncJob(client._backend, self.id)
