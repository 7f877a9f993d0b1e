"""Waits for any number of jobs to end."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import nullcontext, suppress

from farhand.aio.backend import Backend
from farhand.aio.reading import read_pages
from farhand.aio.watch import Watch
from farhand.result import Collector
from farhand_protocol.cursor import Cursor
from farhand_protocol.errors import FarhandError, InvalidInput, JobNotFound, WaitTimeout
from farhand_protocol.link import FOREVER
from farhand_protocol.status import JobStatus
from farhand_protocol.store.producer import PAGE, job_is_gone
from farhand_protocol.units import MIB, Duration, parse_duration

# How much output is fetched ahead of the caller.
_FETCH_AHEAD = 16 * MIB
_LAST_LOOK = 1.0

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
                    stirred = await watch.stirred()
                    statuses = await backend.store.statuses(stirred, FOREVER)
            except TimeoutError:
                expired = True
                stirred, statuses = await _last_look(backend, watch)
            ended = sorted(
                (status for status in statuses if status and status.state.final),
                key=lambda status: status.finished_at or status.submitted_at,
            )
            for group in in_groups(ended):
                results = await fetch_output(backend, group, wanted=output)
                for status in group:
                    watch.drop(status.id)
                yield results
            for job_id, found in zip(stirred, statuses, strict=True):
                if found is None:
                    raise job_is_gone(job_id)


async def wait_until_ended(backend: Backend, job_ids: list[str]) -> None:
    """A job that is removed meanwhile has ended too."""
    with backend.watcher.watch("settled", job_ids) as watch:
        while watch.jobs:
            stirred = await watch.stirred()
            statuses = await backend.store.statuses(stirred, FOREVER)
            for job_id, status in zip(stirred, statuses, strict=True):
                if status is None or status.state.final:
                    watch.drop(job_id)


async def _last_look(backend: Backend, watch: Watch) -> tuple[list[str], list[JobStatus | None]]:
    """A job that has ended is reported as such, however short the timeout."""
    job_ids = list(watch.jobs)
    statuses: list[JobStatus | None] = []
    try:
        for start in range(0, len(job_ids), PAGE):
            async with asyncio.timeout(_LAST_LOOK):
                statuses += await backend.store.statuses(job_ids[start : start + PAGE])
    except (TimeoutError, FarhandError):
        pass
    return job_ids[: len(statuses)], statuses


def in_groups(ended: list[JobStatus]) -> Iterator[list[JobStatus]]:
    group: list[JobStatus] = []
    size = 0
    for status in ended:
        if group and size + status.output_bytes > _FETCH_AHEAD:
            yield group
            group, size = [], 0
        group.append(status)
        size += status.output_bytes
    if group:
        yield group


async def fetch_output(
    backend: Backend, ended: list[JobStatus], *, wanted: bool = True, may_be_gone: bool = False
) -> list[Ended]:
    async def fetch(status: JobStatus, collector: Collector) -> None:
        cursor = Cursor(status.attempt)
        with suppress(JobNotFound) if may_be_gone else nullcontext():
            async for page in read_pages(backend, status.id, cursor, follow=False, patient=True):
                collector.add([event for event in page.events if event.attempt == status.attempt])

    results = [(status, Collector()) for status in ended]
    if wanted and (fetches := [fetch(*each) for each in results if each[0].output_bytes]):
        await asyncio.gather(*fetches)
    return results
