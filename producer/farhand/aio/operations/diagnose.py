"""Gathers what a diagnosis needs, once or again and again."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from msgspec.structs import asdict

from farhand.aio.backend import Backend
from farhand.aio.operations.read_events import Page, read_pages
from farhand.aio.operations.requests import probe
from farhand.results.diagnosis import Diagnosis, Progress, diagnose, why_waiting
from farhand.results.excerpt import Excerpt
from farhand.results.fit import Demand
from farhand.results.queued import why_queued, why_turn_waits
from farhand.results.text import plain
from farhand.results.workspace import why_workspace_holds
from farhand_protocol.model.cursor import Cursor
from farhand_protocol.model.events import Output
from farhand_protocol.model.sandbox import abilities_in
from farhand_protocol.model.states import State
from farhand_protocol.model.status import JobStatus, WorkerStatus
from farhand_protocol.model.units import KIB, Size
from farhand_protocol.scheduling.dependencies import BATCH_PREFIX
from farhand_protocol.store.client import ClientStore
from farhand_protocol.store.records import worker_in_route

_CPU_WINDOW = 0.2
_LAST_LINES, _LAST_BYTES, _LONGEST_LINE = 10, 4 * KIB, 200


async def why(backend: Backend, job_id: str) -> Diagnosis:
    store, found = backend.store, None
    status = await store.status(job_id)
    if status.state in (State.RUNNING, State.PAUSED):
        found = await probe(backend, job_id, _CPU_WINDOW)
        status = await store.status(job_id)
    obstacle = None
    match status.state:
        case State.RUNNING | State.PAUSED:
            obstacle = f"its worker {status.worker} does not say what it is doing"
        case State.QUEUED:
            found, obstacle = None, await _why_queued(store, status)
        case State.WAITING if status.session:
            found, obstacle = None, await _why_turn_waits(store, status, status.session)
        case State.WAITING:
            found, obstacle = None, await _why_waiting(store, status)
        case _:
            found = await store.last_probe(job_id)
    return diagnose(status, found, await _last_lines(backend, job_id), obstacle)


async def _why_waiting(store: ClientStore, job: JobStatus) -> str:
    parents = [*job.after, *job.after_any]
    if job.reason != "held" and job.due_at is None:
        for batch in (each for each in parents if each.startswith(BATCH_PREFIX)):
            if (pending := await store.pending([batch])) is not None:
                [member] = await store.statuses([pending]) if pending else [None]
                cause = f"job {member.id} is {member.state}" if member else "`map` is queueing"
                return f"it waits for {batch}, whose {cause}"
    return why_waiting(job, list(filter(None, await store.statuses(parents))))


async def _why_queued(store: ClientStore, job: JobStatus) -> str:
    route = await store.route(job.id)
    demand = Demand(
        job.queue, job.on, job.resources, job.limits, worker_in_route(route), abilities_in(route)
    )
    limits = await store.limits() if demand.limits else []
    workers, place = await store.workers(), await store.place(job.id)
    return await _with_workspace(
        store, job, demand, workers, lambda demand: why_queued(demand, workers, limits, place)
    )


async def _why_turn_waits(store: ClientStore, turn: JobStatus, key: str) -> str:
    session = next(iter(await store.sessions.read(key)), None)
    asked = await store.sessions.demand(key, turn.id)
    demand = Demand(turn.queue, turn.on, asked.resources, turn.limits or asked.limits)
    route = await store.route(turn.id)
    demand = demand._replace(abilities=abilities_in(route))
    limits = await store.limits() if demand.limits else []
    workers = await store.workers()

    def explain(demand: Demand) -> str:
        return why_turn_waits(demand, session, workers, limits)

    if session and session.turn:
        return explain(demand)
    return await _with_workspace(store, turn, demand, workers, explain)


async def _with_workspace(
    store: ClientStore,
    job: JobStatus,
    demand: Demand,
    workers: list[WorkerStatus],
    explain: Callable[[Demand], str],
) -> str:
    """Only its workspace's worker can take a job that has one."""
    if job.workspace is None:
        return explain(demand)
    if not (found := await store.workspaces.read(job.workspace)):
        return f"its workspace {job.workspace} has been removed, so it will fail"
    [space] = found
    if cause := why_workspace_holds(demand, space, workers):
        return cause
    if space.worker_id is None:
        return explain(demand)
    cause = explain(demand._replace(worker_id=space.worker_id))
    return f"its workspace {job.workspace} is on worker {space.status.worker}; {cause}"


async def watch(
    backend: Backend,
    job_id: str,
    follow: Callable[[Cursor], AsyncGenerator[Page]],
    every: float,
    max_output: Size,
) -> AsyncGenerator[Progress]:
    cursor, has_ended = Cursor(), False
    while not has_ended:
        excerpt = Excerpt(max_output)
        with suppress(TimeoutError):
            async with asyncio.timeout(every):
                await _read(follow(cursor), excerpt)
        diagnosis = await why(backend, job_id)
        has_ended = diagnosis.state.final
        await _read(read_pages(backend, job_id, cursor, follow=False), excerpt)
        yield Progress(
            **asdict(diagnosis),
            output=excerpt.text,
            truncated=excerpt.truncated,
            cursor=str(cursor),
        )


async def _read(pages: AsyncGenerator[Page], excerpt: Excerpt) -> None:
    async with aclosing(pages):
        async for page in pages:
            for event in page.events:
                excerpt.add(event)


async def _last_lines(backend: Backend, job_id: str) -> list[str]:
    cursor, text = await backend.store.streams.find_tail(job_id, _LAST_BYTES), ""
    async for page in read_pages(backend, job_id, cursor, follow=False):
        news = "".join(event.text for event in page.events if isinstance(event, Output))
        text = (text + news)[-_LAST_BYTES:]
    lines = [line[-_LONGEST_LINE:] for line in plain(text).split("\n") if line.strip()]
    return lines[-_LAST_LINES:]
