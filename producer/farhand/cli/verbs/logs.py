"""`farhand logs`."""

from collections import deque
from collections.abc import Container, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from farhand import Client, Event, Gap, InvalidInput, Job, JobNotFound, JobStatus, Output
from farhand.cli.arguments.common import no_such_tag
from farhand.cli.render.exit_status import OWN_FAILURE
from farhand.cli.render.live_lines import LiveLines
from farhand.cli.render.screen import DESCRIPTORS, emit, say


def print_logs(job: Job, *, follow: bool, tail: int | None, attempt: int | None) -> int:
    """Return the exit status, which tells whether anything that was asked for is missing."""
    status = job.status()
    if attempt is not None and attempt > status.attempt:
        raise InvalidInput(f"job {job.id} has no attempt {attempt}; its latest is {status.attempt}")
    first = attempt or _attempt_to_show(status)

    def asked_for(events: Iterable[Event]) -> Iterator[Event]:
        return takewhile(lambda event: attempt in (None, event.attempt), events)

    cursor, has_gap = None, False
    if tail is not None:
        cursor, last = _last_lines(asked_for(job.events(attempt=first)), tail)
        has_gap = _print(last)
    if tail is None or follow:
        follow = follow and attempt in (None, status.attempt)
        rest = job.events(since=cursor, attempt=None if cursor else first, follow=follow)
        has_gap |= _print(asked_for(rest))
    return OWN_FAILURE if has_gap else 0


def _print(events: Iterable[Event]) -> bool:
    """Return whether they had a gap."""
    has_gap = False
    for event in events:
        match event:
            case Output():
                emit(event.data, DESCRIPTORS[event.stream])
            case Gap():
                has_gap = True
                say(f"{event.bytes} bytes of {event.stream} were not kept (--max-output)")
    return has_gap


def _attempt_to_show(status: JobStatus) -> int:
    """While a job waits for its next attempt, the last one is what there is to see."""
    return max(status.attempt - (status.started_at is None), 1)


class _Tagged(NamedTuple):
    id: str
    shard: int | None
    attempt: int
    has_output: bool
    has_ended: bool


def print_tagged_logs(
    fleet: Client, tags: dict[str, str], *, follow: bool, tail: int | None
) -> int:
    """What is stored, job by job; then with `follow` the rest as it comes."""
    lines = LiveLines(lambda descriptor, data: emit(data, descriptor))
    labels: dict[str, int | str] = {}
    while jobs := _list_new(fleet, tags, labels):
        shards = {job.shard for job in jobs} - {None} - set(labels.values())
        places: dict[str, str | int] = {}
        for job in jobs:
            label = labels[job.id] = job.shard if job.shard and len(shards) == len(jobs) else job.id
            cursor = _print_stored(fleet, job, label, lines, tail) if job.has_output else None
            if follow and not job.has_ended:
                places[job.id] = cursor or job.attempt
            else:
                lines.finish(label)
        if not follow:
            break
        for job_id, event in fleet._follow_jobs(places):
            lines.show(labels[job_id], event)
        lines.finish_all()
    if not labels:
        raise no_such_tag(tags)
    return OWN_FAILURE if lines.has_gaps else 0


def _list_new(fleet: Client, tags: dict[str, str], known: Container[str]) -> list[_Tagged]:
    """By number, and those without one oldest first."""
    jobs = [
        _Tagged(
            job.id,
            job.shard,
            _attempt_to_show(job),
            bool(job.output_bytes) or job.attempt > 1,
            job.state.final,
        )
        for job in fleet._stream_jobs(tags=tags, gone=True)
        if job.id not in known
    ]
    jobs.reverse()
    return sorted(jobs, key=lambda job: job.shard or 0)


def _print_stored(
    fleet: Client, job: _Tagged, label: int | str, lines: LiveLines, tail: int | None
) -> str | None:
    """Return the cursor that it has come to."""
    cursor = None
    try:
        events: Iterable[Event] = fleet.job(job.id).events(attempt=job.attempt)
        if tail is not None:
            cursor, events = _last_lines(events, tail)
        for event in events:
            cursor = event.cursor if tail is None else cursor
            lines.show(label, event)
    except JobNotFound as error:
        lines.has_gaps = True
        say(f"[{label}] {error}")
    return cursor


def _last_lines(events: Iterable[Event], count: int) -> tuple[str | None, deque[Event]]:
    """The cursor after the events, and the last lines of both streams with the gaps among them.

    A last line without a newline counts.
    """
    every = list(events)
    kept: deque[Event] = deque()
    wanted = count
    for event in reversed(every):
        if not wanted:
            break
        if isinstance(event, Output) and (data := event.data):
            end = len(data) - (not kept and data.endswith(b"\n"))
            while wanted and (end := data.rfind(b"\n", 0, end)) >= 0:
                wanted -= 1
            kept.appendleft(event if wanted else replace(event, data=data[end + 1 :]))
        elif isinstance(event, Gap):
            kept.appendleft(event)
    return every[-1].cursor if every else None, kept
