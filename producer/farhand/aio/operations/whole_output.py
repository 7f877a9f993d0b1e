"""Keeps all the output of a batch's jobs until they are reported, however much they print.

Each job is stored with a hold, so Redis drops nothing that has not been read. Most jobs print
little and are read once, at their end. The others are copied to temporary files as they run.
"""

import asyncio
import tempfile
from contextlib import aclosing, suppress
from itertools import islice
from pathlib import Path
from shutil import rmtree

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.operations.follow_many import Follower, News, batch_hold
from farhand_protocol.model.cursor import Cursor
from farhand_protocol.model.errors import FarhandError, RedisUnavailable
from farhand_protocol.model.events import Finished, Output
from farhand_protocol.model.states import State
from farhand_protocol.model.status import JobStatus
from farhand_protocol.scheduling.rules import SMALLEST_WINDOW
from farhand_protocol.store.client import PAGE
from farhand_protocol.store.records import EndReport

# Listening to every job would slow a batch of short ones, so the running ones are looked at.
_LOOK_EVERY = 0.5
_RENEWALS_PER_TIMEOUT = 4
_MOST_RENEWALS_A_SECOND = 1000


class WholeOutput:
    def __init__(self, backend: Backend, tags: dict[str, str]) -> None:
        self.hold = replace(batch_hold(backend), until_released=False)
        self._backend = backend
        self._tags = tags
        self._follower = Follower(backend)
        self._held: dict[str, bool] = {}  # Whether each job's hold has been renewed.
        self._copies: dict[str, asyncio.Event] = {}  # Each is set when its copy is complete.
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._tasks = list(map(asyncio.create_task, (self._renew(), self._look(), self._copy())))

    def add(self, job_id: str, *, is_held: bool) -> None:
        self._held[job_id] = not is_held
        if not is_held:
            self._backend.store.hold(job_id, self.hold)

    def note_ends(self, reports: list[EndReport]) -> None:
        """A result may wait long for its turn, and its output must not fill Redis meanwhile."""
        self._raise_failure()
        for status, output in reports:
            self._copy_if_long(status)
            # Redis has dropped the hold of a job whose output came with the report of its end.
            if output and status.attempt == 1 and not self._held.get(status.id):
                self._held.pop(status.id, None)

    async def complete(self, report: EndReport) -> EndReport:
        """With the job's output, if that has been copied."""
        status = report.status
        if not (is_whole := self._copies.get(status.id)):
            return report
        waiting = asyncio.create_task(is_whole.wait())
        try:
            await asyncio.wait([waiting, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        self._raise_failure()
        paths = [self._path(status.id, status.attempt, each) for each in ("stdout", "stderr")]
        stdout, stderr = (path.read_bytes() if path.exists() else b"" for path in paths)
        return EndReport(status, (stdout, stderr))

    def _raise_failure(self) -> None:
        for task in filter(asyncio.Task.done, self._tasks):
            task.result()

    def release(self, job_id: str) -> None:
        if self._held.pop(job_id, None) is not None:
            self._backend.store.hold(job_id, self.hold, release=True)
        if self._copies.pop(job_id, None) and self._folder:
            self._follower.drop(job_id)
            rmtree(Path(self._folder.name, job_id), ignore_errors=True)

    def close(self) -> None:
        for task in self._tasks:
            if not task.cancel():
                task.exception()  # Either it has been raised, or the batch ends for another cause.
        self._follower.close()
        with suppress(FarhandError):  # The client is closed, and the holds lapse by themselves.
            for job_id in list(self._held):
                self.release(job_id)
        if self._folder:
            self._folder.cleanup()

    async def _renew(self) -> None:
        while True:
            every = self._backend.limits.hold_timeout / _RENEWALS_PER_TIMEOUT
            await asyncio.sleep(max(every, len(self._held) / _MOST_RENEWALS_A_SECOND))
            # A page at a time, so that renewals never pile up in front of the batch's other calls.
            job_ids = iter(list(self._held))
            while page := list(islice(job_ids, PAGE)):
                held = dict.fromkeys(filter(self._held.__contains__, page), True)
                self._held |= held
                with suppress(RedisUnavailable):
                    await asyncio.gather(*(self._backend.store.hold(i, self.hold) for i in held))

    async def _look(self) -> None:
        store = self._backend.store
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if not self._held:
                continue
            with suppress(RedisUnavailable):
                async for ids in store.list_ids([State.RUNNING], self._tags):
                    for status in await store.statuses([i for i in ids if i in self._held]):
                        if status:
                            self._copy_if_long(status)

    def _copy_if_long(self, status: JobStatus) -> None:
        # A job that has printed less is never held back, not even by a Redis that is nearly full.
        if status.output_bytes >= SMALLEST_WINDOW and status.id in self._held:
            del self._held[status.id]  # The follower renews the hold from now on.
            self._copies[status.id] = asyncio.Event()
            self._follower.add(status.id, Cursor(status.attempt), self.hold)
            self._backend.held_jobs.discard(status.id)  # It is read whatever the caller waits for.

    async def _copy(self) -> None:
        while True:
            await self._follower.wait()
            async with aclosing(self._follower.read_due()) as groups:
                async for news in groups:
                    self._write(news)
            for job_id in self._copies.keys() - self._follower.cursors.keys():
                self._copies[job_id].set()

    def _write(self, news: News) -> None:
        try:
            for job_id, event in news:
                if isinstance(event, Output):
                    path = self._path(job_id, event.attempt, event.stream)
                    path.parent.mkdir(exist_ok=True)
                    with path.open("ab") as file:
                        file.write(event.data)
                elif isinstance(event, Finished) and event.final:
                    self._follower.drop(job_id)  # A `retry` may have begun another attempt.
        except OSError as error:
            raise FarhandError(
                f"cannot keep a job's output in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with more room, or use --live"
            ) from None

    def _path(self, job_id: str, attempt: int, stream: str) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="farhand-output-")
        return Path(self._folder.name, job_id, f"{attempt}.{stream}")
