"""Reads a job's events, a page at a time."""

from collections.abc import AsyncGenerator
from contextlib import nullcontext
from typing import NamedTuple

from farhand.aio.backend import Backend
from farhand_protocol.connection.pipeline import FOREVER, RETRY_FOR
from farhand_protocol.model.cursor import Cursor, Stored
from farhand_protocol.model.errors import JobNotFound
from farhand_protocol.model.events import Event
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.units import MIB

_PAGE_BYTES = 2 * MIB
_FEWEST_ENTRIES, _MOST_ENTRIES = 32, 256
_CAUSES = {
    "evicted": "was evicted to make room (worker --max-data)",
    "expired": "has expired (worker --keep)",
    "deleted": "was deleted through RQ, or lost by Redis",
}


class Page(NamedTuple):
    status: JobStatus
    events: list[Event]
    ends_the_job: bool
    has_more: bool


async def read_pages(
    backend: Backend, job_id: str, cursor: Cursor, *, follow: bool, waits_out_outages: bool = False
) -> AsyncGenerator[Page]:
    """Until the job has ended if `follow`, else as far as it had come at the start."""
    retry_for = FOREVER if follow or waits_out_outages else RETRY_FOR
    count, has_more = _FEWEST_ENTRIES, False
    end: tuple[int, int] | None = None
    with backend.watcher.watch("news", [job_id]) if follow else nullcontext() as watch:
        while True:
            status, stored = await backend.store.streams.read(
                job_id, cursor.next_id, count, retry_for
            )
            if status.gone:
                raise what_went(status, "its output")
            events = [event for entry in stored for event in cursor.advance(entry)]
            has_more = len(stored) == count
            count = _next_count(stored)
            complete = status.state.final and not has_more
            if complete and not cursor.is_past(status.attempt):
                raise JobNotFound(f"the events of job {job_id} are gone: Redis lost its data")
            yield Page(status, events, complete, has_more)
            end = end or (status.attempt, status.output_bytes)
            # A job can write faster than this reads, so a plain read must set itself an end.
            caught_up = not has_more or (cursor.attempt, cursor.position) > end
            if complete or (caught_up and not follow):
                return
            # The first read does not wait for the subscription, whose confirmation brings another.
            if watch and not has_more:
                await watch.changed_jobs()


def what_went(job: JobStatus, what: str) -> JobNotFound:
    """For a job of which only the outcome is remembered."""
    cause = _CAUSES.get(job.gone or "", "was retried or removed")
    return JobNotFound(f"job {job.id} ({job.state}) {cause}, with {what}; run it again")


def _next_count(stored: list[Stored]) -> int:
    largest = max((len(entry.data) for entry in stored), default=_PAGE_BYTES)
    return min(max(_PAGE_BYTES // (largest + 1), _FEWEST_ENTRIES), _MOST_ENTRIES)
