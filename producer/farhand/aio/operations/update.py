"""Changes when jobs run: their priority, their hold, and how many of a batch run at once."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import aclosing
from typing import NamedTuple

from farhand.aio.backend import Backend
from farhand.results.text import show_count
from farhand_protocol.model.errors import InvalidInput, RequestRefused
from farhand_protocol.model.names import check_pairs
from farhand_protocol.model.option import parse_switch
from farhand_protocol.model.resources import parse_priority
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.states import State
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.units import parse_count
from farhand_protocol.store.client import PAGE, UPDATE_PAGE
from farhand_protocol.store.replies import job_is_gone

_REFUSALS = {
    "ended": "it has ended",
    "started": "it has started, so it cannot be held (see `farhand pause`)",
    "session": "it belongs to a session, so it cannot be held",
    "no_batch": "it is in no batch, so -j does not apply",
}

log = logging.getLogger("farhand")


class Change(NamedTuple):
    """None leaves a setting as it is."""

    priority: int | None
    hold: bool | None
    concurrency: int | None


def check_change(priority: int | None, hold: bool | None, concurrency: int | None) -> Change:
    if priority is None and hold is None and concurrency is None:
        raise InvalidInput("update needs something to change, such as priority or hold")
    return Change(
        None if priority is None else parse_priority(priority, "priority"),
        None if hold is None else parse_switch(hold, "hold"),
        None if concurrency is None else parse_count(concurrency, "concurrency (-j)", 1, 10**6),
    )


async def update_job(backend: Backend, job_id: str, change: Change) -> JobStatus:
    [answer] = await backend.store.update([job_id], *change)
    if answer is None:
        raise job_is_gone(job_id)
    if answer != "applied":
        raise RequestRefused(_refusal(job_id, answer))
    return await backend.store.status(job_id)


async def update_tagged(
    backend: Backend, tags: Mapping[str, str], change: Change
) -> list[JobStatus]:
    if not (tags := check_pairs(tags, "tag")):
        raise InvalidInput("update needs a tag")
    answers: dict[str, str | None] = {}
    # Twice, because a `map` goes on queueing until the first round has reached its reserved job.
    for _ in range(2):
        ids = await _unseen_oldest_first(backend, tags, answers)
        for page in pages(ids, UPDATE_PAGE):
            answers.update(zip(page, await backend.store.update(page, *change), strict=True))
    changed = [job_id for job_id, answer in answers.items() if answer == "applied"]
    refusals = _sum_up_refusals(answers)
    if refusals and not changed:
        raise RequestRefused("; ".join(refusals))
    for refusal in refusals:
        log.warning("%s", refusal)
    statuses: list[JobStatus] = []
    for page in pages(changed, PAGE):
        statuses += filter(None, await backend.store.statuses(page))
    return statuses


async def _unseen_oldest_first(
    backend: Backend, tags: Mapping[str, str], seen: Mapping[str, object]
) -> list[str]:
    ids: list[str] = []
    unfinished = [state for state in State if not state.final]
    async with aclosing(backend.store.list_ids(unfinished, tags)) as pages:
        async for page in pages:
            ids += (job_id for job_id in page if job_id not in seen)
            if page[-1] in seen:
                break
    return ids[::-1]


def _sum_up_refusals(answers: Mapping[str, str | None]) -> list[str]:
    """One sentence for each cause. A job that has ended or gone meanwhile is of no concern."""
    sentences = []
    for answer, count in Counter(answers.values()).items():
        if answer not in (None, "applied", "ended"):
            first = next(job_id for job_id, its in answers.items() if its == answer)
            others = f"; likewise {show_count(count - 1, 'other job')}" if count > 1 else ""
            sentences.append(_refusal(first, str(answer)) + others)
    return sentences


def _refusal(job_id: str, answer: str) -> str:
    return f"cannot update job {job_id}: {_REFUSALS.get(answer, answer)}"
