"""Lists and kills jobs by their states, tags and other fields."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from datetime import timedelta
from typing import NamedTuple

from farhand.aio.backend import Backend
from farhand.aio.operations.wait import (
    parse_timeout,
    wait_timeout,
    wait_until_ended,
    wait_until_none_pending,
)
from farhand.results.text import show_pairs
from farhand.submission.options import check_list
from farhand_protocol.model.errors import InvalidInput, WaitTimeout
from farhand_protocol.model.names import check_pairs, check_text
from farhand_protocol.model.states import State
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.units import Duration, parse_count, parse_duration
from farhand_protocol.scheduling.rules import WORKSPACE_TAG

_ALL = 10**9


class Selection(NamedTuple):
    """The keywords of `jobs`, unchecked."""

    states: Iterable[str] | None = None
    tags: Mapping[str, str] | None = None
    limit: int | None = None
    user: str | None = None
    worker: str | None = None
    name: str | None = None
    since: Duration | None = None
    session: str | None = None
    workspace: str | None = None


async def job_pages(
    backend: Backend, selection: Selection, *, gone: bool = False
) -> AsyncGenerator[list[JobStatus]]:
    """Newest first. No page is empty. `gone` adds tagged jobs of which only the outcome is left."""
    wanted = parse_count(_ALL if selection.limit is None else selection.limit, "limit", 1, _ALL)
    states, tags = _states(selection.states), check_pairs(selection.tags or {}, "tag")
    fields = {
        field: check_text(value, field)
        for field in ("user", "worker", "name", "session", "workspace")
        if (value := getattr(selection, field)) is not None
    }
    if "workspace" in fields:
        tags[WORKSPACE_TAG] = fields.pop("workspace")
    earliest = None
    if selection.since is not None:
        age = timedelta(seconds=parse_duration(selection.since, "since"))
        earliest = await backend.store.now() - age

    def is_selected(job: JobStatus) -> bool:
        return (
            job.state in states
            and (gone or not job.gone)
            and (earliest is None or job.submitted_at >= earliest)
            and all(getattr(job, field) == value for field, value in fields.items())
        )

    async with aclosing(backend.store.list_ids(states, tags, gone=gone)) as pages:
        async for ids in pages:
            while ids:
                count = len(ids) if fields else wanted
                jobs, ids = await backend.store.statuses(ids[:count]), ids[count:]
                if page := list(filter(is_selected, filter(None, jobs)))[:wanted]:
                    yield page
                wanted -= len(page)
                if not wanted or (earliest and jobs[-1] and jobs[-1].submitted_at < earliest):
                    return


async def kill_tagged(
    backend: Backend, tags: Mapping[str, str], grace: Duration | None
) -> list[JobStatus]:
    if not (tags := check_pairs(tags, "tag")):
        raise InvalidInput("kill needs a tag")
    seconds = None if grace is None else parse_duration(grace, "grace", zero=True)
    pages, dying = [], []
    # Newest first, so that no queued job takes the slot of one that was just killed.
    async for page in backend.store.list_ids([each for each in State if not each.final], tags):
        pages.append(page)
        dying += await backend.store.kill_tagged(page, seconds)
    await wait_until_ended(backend, dying)
    return [status for page in pages for status in await backend.store.statuses(page) if status]


async def wait_tagged(
    backend: Backend, tags: Mapping[str, str], timeout: Duration | None
) -> list[JobStatus]:
    if not (tags := check_pairs(tags, "tag")):
        raise InvalidInput("wait needs a tag")
    pairs, seconds = [f"{key}={value}" for key, value in tags.items()], parse_timeout(timeout)
    deadline = None if seconds is None else asyncio.get_running_loop().time() + seconds
    # While a tag's channel has a listener, retention keeps its jobs.
    with backend.watcher.watch("settled", pairs[:1]):
        while True:
            try:
                if await backend.store.pending(pairs) is not None:
                    async with asyncio.timeout_at(deadline):
                        await wait_until_none_pending(backend, pairs)
            except TimeoutError:
                pages = backend.store.list_ids([each for each in State if not each.final], tags)
                if unfinished := [job_id async for page in pages for job_id in page]:
                    raise wait_timeout(unfinished, seconds) from None
                if await backend.store.pending(pairs) is not None:
                    raise WaitTimeout(
                        f"{show_pairs(tags)} has not ended after {seconds:g}s"
                    ) from None
            everything = job_pages(backend, Selection(tags=tags), gone=True)
            jobs = [job async for page in everything for job in page]
            if all(job.state.final for job in jobs):  # One may have been retried meanwhile.
                return sorted(jobs, key=lambda job: (job.finished_at, job.submitted_at))


def _states(names: Iterable[str] | None) -> set[State]:
    if names is None:
        return set(State)
    states = set()
    for name in [names] if isinstance(names, str) else check_list(names, "jobs", "states"):
        try:
            states.add(State(name))
        except ValueError:
            raise InvalidInput(f"unknown state {name!r:.60} (try {', '.join(State)})") from None
    return states
