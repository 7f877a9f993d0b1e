"""Waits for any number of jobs to end."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import nullcontext, suppress

from farhand.aio.backend import Backend
from farhand.aio.news import Watch, ends_among
from farhand.aio.operations.read_events import read_pages
from farhand.results.result import Collector
from farhand_protocol.connection.pipeline import FOREVER
from farhand_protocol.model.cursor import Cursor
from farhand_protocol.model.errors import FarhandError, InvalidInput, JobNotFound, WaitTimeout
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.units import MIB, Duration, parse_duration
from farhand_protocol.store.client import PAGE
from farhand_protocol.store.records import EndReport
from farhand_protocol.store.replies import job_is_gone

# How much output is fetched ahead of the caller.
_FETCH_AHEAD = 16 * MIB
_FINAL_CHECK_TIMEOUT = 1.0
_WHILE_QUEUEING = 0.1

Ended = tuple[JobStatus, Collector]


def parse_timeout(timeout: Duration | None) -> float | None:
    return None if timeout is None else parse_duration(timeout, "timeout", zero=True)


def wait_timeout(job_ids: list[str], seconds: float | None) -> WaitTimeout:
    jobs = f"job {job_ids[0]} has" if len(job_ids) == 1 else f"{len(job_ids)} jobs have"
    return WaitTimeout(f"{jobs} not ended after {seconds:g}s")


def refuse_held(backend: Backend, job_ids: list[str]) -> list[str]:
    if held := backend.held_jobs.intersection(job_ids):
        raise InvalidInput(
            f"job {min(held)} is held back until its stream is read: use its `wait` or `events`"
        )
    return job_ids


async def wait_for_ends(
    backend: Backend, job_ids: Iterable[str], timeout: Duration | None, *, output: bool
) -> AsyncGenerator[list[Ended]]:
    """Yield the jobs as they end, a few at a time."""
    seconds = parse_timeout(timeout)
    deadline = None if seconds is None else asyncio.get_running_loop().time() + seconds
    with backend.watcher.watch("settled", job_ids) as watch:
        expired = False
        while watch.jobs:
            if expired:
                raise wait_timeout(list(watch.jobs), seconds)
            try:
                async with asyncio.timeout_at(deadline):
                    ends = await watch.ends(backend.store)
            except TimeoutError:
                expired, ends = True, await _final_check(backend, watch)
            for group in in_groups(oldest_first(ends.values())):
                results = await fetch_output(backend, group, wanted=output)
                for status, _ in group:
                    watch.drop(status.id)
                yield results
            for job_id, report in ends.items():
                if report is None:
                    raise job_is_gone(job_id)


async def wait_until_ended(backend: Backend, job_ids: list[str]) -> None:
    """A job that is removed meanwhile has ended too."""
    with backend.watcher.watch("settled", job_ids) as watch:
        while watch.jobs:
            for job_id in await watch.ends(backend.store):
                watch.drop(job_id)


async def wait_until_none_pending(backend: Backend, tags: list[str]) -> None:
    """For all the jobs with these `key=value` tags. It watches one at a time, the last in line."""
    while (job_id := await backend.store.pending(tags, FOREVER)) is not None:
        await (wait_until_ended(backend, [job_id]) if job_id else asyncio.sleep(_WHILE_QUEUEING))


async def _final_check(backend: Backend, watch: Watch) -> dict[str, EndReport | None]:
    """A job that has ended is reported as such, however short the timeout."""
    job_ids = list(watch.jobs)
    statuses: list[JobStatus | None] = []
    with suppress(TimeoutError, FarhandError):
        for page in pages(job_ids, PAGE):
            async with asyncio.timeout(_FINAL_CHECK_TIMEOUT):
                statuses += await backend.store.statuses(page)
    return ends_among(job_ids[: len(statuses)], statuses)


def oldest_first(reports: Iterable[EndReport | None]) -> list[EndReport]:
    return sorted(
        filter(None, reports), key=lambda each: each.status.finished_at or each.status.submitted_at
    )


def in_groups(ended: list[EndReport]) -> Iterator[list[EndReport]]:
    group: list[EndReport] = []
    size = 0
    for report in ended:
        if group and size + report.status.output_bytes > _FETCH_AHEAD:
            yield group
            group, size = [], 0
        group.append(report)
        size += report.status.output_bytes
    if group:
        yield group


async def fetch_output(
    backend: Backend, ended: list[EndReport], *, wanted: bool = True, may_be_gone: bool = False
) -> list[Ended]:
    async def fetch(status: JobStatus, collector: Collector) -> None:
        cursor = Cursor(status.attempt)
        with suppress(JobNotFound) if may_be_gone else nullcontext():
            async for page in read_pages(
                backend, status.id, cursor, follow=False, waits_out_outages=True
            ):
                collector.add([event for event in page.events if event.attempt == status.attempt])

    results, fetches = [], []
    for status, output in ended:
        results.append((status, Collector(output if wanted else None)))
        if wanted and output is None and status.output_bytes and not status.gone:
            fetches.append(fetch(*results[-1]))
    if fetches:
        await asyncio.gather(*fetches)
    return results
