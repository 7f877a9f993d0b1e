"""Reads the events of many jobs as they come, a few jobs at a time."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import ExitStack, aclosing, suppress
from itertools import islice

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.operations.hold import Holder
from farhand.aio.operations.read_events import read_pages
from farhand_protocol.connection.pipeline import FOREVER
from farhand_protocol.model.cursor import Cursor
from farhand_protocol.model.errors import JobNotFound
from farhand_protocol.model.events import Event, Output
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.submission import Hold
from farhand_protocol.model.units import MIB

_JOBS_AT_ONCE = 16
# After this much of one job, the others have their turn.
_BYTES_A_TURN, _EVENTS_A_TURN = MIB, 1000
_MOST_WATCHED = 2000

# Events, each with its job's id.
News = list[tuple[str, Event]]


def batch_hold(backend: Backend) -> Hold:
    """Its id is always the same, so that a resumed batch takes over from a client that died."""
    return replace(Holder(backend, None).hold, id="batch")


class Follower:
    """A job is followed until its end has been read, or it is gone."""

    def __init__(self, backend: Backend) -> None:
        self.cursors: dict[str, Cursor] = {}
        self._backend = backend
        self._holders: dict[str, Holder] = {}
        self._due: dict[str, None] = {}
        self._stack = ExitStack()
        self._watch = self._stack.enter_context(backend.watcher.watch("news", []))

    def add(self, job_id: str, cursor: Cursor, hold: Hold | None = None) -> None:
        """`hold` is stored already. It moves on as the job is read."""
        self.cursors[job_id] = cursor
        self._watch.add([job_id])
        if hold:
            holder = self._holders[job_id] = Holder(self._backend, None)
            holder.hold = hold
            holder.begin(job_id)

    def drop(self, job_id: str) -> None:
        if self.cursors.pop(job_id, None):
            self._watch.drop(job_id)
            self._due.pop(job_id, None)
        if holder := self._holders.pop(job_id, None):
            holder.release()

    def close(self) -> None:
        for job_id in list(self.cursors):
            self.drop(job_id)
        self._stack.close()

    async def wait(self) -> None:
        """Until `read_due` may have something. Cancelling this loses nothing."""
        if not self._due:
            self._due = dict.fromkeys(await self._watch.changed_jobs())

    async def read_due(self) -> AsyncGenerator[News]:
        if len(job_ids := list(self._due)) > _JOBS_AT_ONCE:  # Most of a long batch is queued.
            statuses = await self._backend.store.statuses(job_ids, FOREVER)
            job_ids = [i for i, s in zip(job_ids, statuses, strict=True) if not _is_unstarted(s)]
        self._due.clear()
        for group in _in_groups(job_ids):
            if news := await self._read(group):
                yield news

    async def read_rest(self, job_ids: list[str]) -> AsyncGenerator[News]:
        """For jobs that have ended."""
        for group in _in_groups(job_ids):
            unread = group
            while unread:
                if news := await self._read(unread):
                    yield news
                unread = [job_id for job_id in unread if job_id in self._due]
            for job_id in group:
                self.drop(job_id)

    async def _read(self, job_ids: list[str]) -> News:
        turns = await asyncio.gather(*map(self._take_turn, job_ids))
        return [each for news in turns for each in news]

    async def _take_turn(self, job_id: str) -> News:
        news: News = []
        if (cursor := self.cursors.get(job_id)) is None:
            return news
        self._due.pop(job_id, None)
        pages = read_pages(self._backend, job_id, cursor, follow=False, waits_out_outages=True)
        size = 0
        with suppress(JobNotFound):
            async with aclosing(pages):
                async for page in pages:
                    news += [(job_id, event) for event in page.events]
                    size += sum(len(e.data) for e in page.events if isinstance(e, Output))
                    if holder := self._holders.get(job_id):
                        holder.advance(cursor, page)
                    if size >= _BYTES_A_TURN or len(news) >= _EVENTS_A_TURN:
                        break
            if page.has_more and job_id in self.cursors:
                self._due[job_id] = None
            if not page.ends_the_job:
                return news
        self.drop(job_id)
        return news


async def follow_jobs(backend: Backend, places: Mapping[str, str | int]) -> AsyncGenerator[News]:
    """Each job from its cursor, or from the start of an attempt, until all have ended."""
    follower, rest = Follower(backend), iter(places.items())
    try:
        while True:
            for job_id, at in islice(rest, _MOST_WATCHED - len(follower.cursors)):
                follower.add(job_id, Cursor.parse(at) if isinstance(at, str) else Cursor(at))
            if not follower.cursors:
                return
            await follower.wait()
            async with aclosing(follower.read_due()) as groups:
                async for news in groups:
                    yield news
    finally:
        follower.close()


def _is_unstarted(status: JobStatus | None) -> bool:
    return bool(status and status.attempt <= 1 and not (status.started_at or status.state.final))


def _in_groups(job_ids: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(job_ids)
    while group := list(islice(rest, _JOBS_AT_ONCE)):
        yield group
