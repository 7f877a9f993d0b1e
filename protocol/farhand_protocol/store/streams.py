"""A client's side of a job's streams: it reads the events, and writes the input."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.cursor import Cursor, Stored
from farhand_protocol.model.errors import RedisFull
from farhand_protocol.model.status import JobStatus
from farhand_protocol.store.archives import ArchiveStore
from farhand_protocol.store.dependencies import Dependencies
from farhand_protocol.store.job_entries import JobEntries
from farhand_protocol.store.records import job_status
from farhand_protocol.store.replies import answer_about, job_is_gone


class Write(NamedTuple):
    """A piece of a job's input. Empty data is the end of file."""

    number: int
    after: int  # The number of its writer's write before it.
    position: int  # How much its writer had written before it.
    data: bytes


class StreamStore:
    def __init__(self, reads: Pipeline, writes: Pipeline, archives: ArchiveStore) -> None:
        self._entries = JobEntries(reads, archives)
        self._reads = reads
        self._writes = writes

    def prepare_to_read(self) -> None:
        self._reads.connect_soon()

    def prepare_to_write(self) -> None:
        self._writes.connect_soon()

    async def read(
        self, job_id: str, first: str, count: int, retry_for: float
    ) -> tuple[JobStatus, list[Stored]]:
        """The status is read first, so if it is final the stream was complete when it was read."""
        records = self._reads.run("status", job_id, retry_for=retry_for)
        try:
            stored = await self._entries.read(job_id, first, count, retry_for)
            [record] = await records
        finally:
            records.cancel()
        if record is None:
            raise job_is_gone(job_id)
        await Dependencies(self._reads, retry_for).catch_up([(job_id, record[0])])
        return job_status(job_id, *record), stored

    async def find_tail(self, job_id: str, size: int) -> Cursor:
        """The place from which the latest attempt with any entries has `size` bytes or more."""
        attempt = None
        async with aclosing(self._entries.newest_first(job_id)) as entries:
            async for stored in entries:
                attempt = attempt or stored.attempt
                size -= len(stored.data)
                if stored.attempt != attempt:
                    return Cursor(attempt)
                if stored.data and size <= 0:
                    return Cursor.before(stored)
        return Cursor(attempt or 1)

    async def input_taken(self, job_id: str, attempt: int) -> tuple[int | None, int]:
        """The job's attempt, or None once it has ended; and how much input `attempt` has read."""
        fields = "attempt", "finished_at", "input_taken"
        current, ended, taken = await self._reads.call(
            "HMGET", KEY["job"] + job_id, *fields, retry_for=FOREVER
        )
        by, _, size = (taken or b"").partition(b" ")
        is_running = current and current.isdigit() and not ended
        is_its = by == b"%d" % attempt and size.isdigit()
        return int(current) if is_running else None, int(size) if is_its else 0

    async def write(
        self,
        job_id: str,
        writer: str,
        writes: Sequence[Write],
        window: int,
        last_applied: int,
        attempt: int = 0,
    ) -> tuple[int, str]:
        """Send consecutive writes in one round trip.

        Return how many were applied, and the last answer: one that lua/client/write.lua lists.
        """

        def send(write: Write, window: int, *, adds: bool) -> asyncio.Future[Any]:
            facts = (job_id, writer, write.number, window, +(not write.data), write.data)
            history = (write.after, +(write.number <= last_applied), +(write is not writes[0]))
            return self._writes.run(
                "write", *facts, *history, attempt, retry_for=FOREVER, adds=adds
            )

        replies = [send(write, window, adds=True) for write in writes]
        applied = 0
        try:
            for reply in replies:
                if (answer := answer_about(job_id, await reply)) != "applied":
                    break
                applied += 1
        except RedisFull:  # Input then still flows, one write at a time.
            answer = answer_about(job_id, await send(writes[applied], 1, adds=False))
            applied += answer == "applied"
        finally:
            for reply in replies:
                reply.cancel()
        return applied, answer
