"""What a live view reads. No call's work grows with the size of a batch."""

import re
from asyncio import gather
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.errors import CommandRefused
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.states import State
from farhand_protocol.store.discovery import discover
from farhand_protocol.store.salvage import load_pairs
from farhand_protocol.store.spans import WAYS, Span, below_run
from farhand_protocol.store.tally import StateCounter

_ALL_JOBS = Span(0, 2**53)
_PAGE, _MOST_PAGES = 16, 128  # For each state, after a first page of as many jobs as are wanted.


class Tally(NamedTuple):
    total: int  # With the jobs that a `map` has yet to queue.
    is_exact: bool
    counts: dict[State, int]


class _Job(NamedTuple):
    sequence: int
    id: str
    batch: str | None  # The key of its batch's index, if it stands for that batch.


class OverviewStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def discover(self) -> None:
        """Notice the latest jobs that plain RQ has enqueued."""
        await discover(self._pipeline, latest_only=True)

    async def newest(
        self, most: int, states: Collection[State], tags: Mapping[str, str], *, fold: bool
    ) -> list[str]:
        """With `fold`, one job stands for its batch. Fewer come if batches are too mixed."""
        tagged = [f"{KEY['tag']}{key}={value}" for key, value in tags.items()]
        caught_up = self._pipeline.run("status")  # It reaps expired leases and obeys timers.
        searches = (self._search([KEY["state"] + each, *tagged], most, fold) for each in states)
        found, _ = await gather(gather(*searches), caught_up)
        jobs = _one_of_each([job for jobs in found for job in jobs])
        return [job.id for job in sorted(jobs, reverse=True)[:most]]

    async def tally(self, batch: str) -> Tally:
        call, tag = self._pipeline.call, f"{KEY['tag']}batch={batch}"
        first, last, stored = await gather(
            *(call("ZRANGE", tag, end, end, "WITHSCORES") for end in (0, -1)), call("ZCARD", tag)
        )
        if not (first and last):
            return Tally(0, True, {})
        counter = StateCounter(self._pipeline, tag)
        counts, (blocked, shard), stored = await gather(
            counter.count(Span(int(first[1]), int(last[1])), stored),
            self._fields(from_bytes(first[0]), "blocked", "shard"),
            call("ZCARD", tag),
        )
        # While `map` is queuing a batch, its last job stands first.
        planned = int(shard) if blocked == "reserved" and re.fullmatch(r"\d{1,15}", shard) else 0
        # A job that moved on meanwhile may be counted twice, so the earliest states give way.
        left = stored
        for state in reversed(State):
            counts[state] = min(counts[state], left)
            left -= counts[state]
        return Tally(max(stored, planned), counter.is_exact, {k: n for k, n in counts.items() if n})

    async def _search(self, indexes: list[str], most: int, fold: bool) -> list[_Job]:
        """The newest jobs that all these indexes have. Each round reads several spans at once."""
        found: list[_Job] = []
        unread, size, pages = [_ALL_JOBS], max(most, _PAGE), 0
        while unread and pages < _MOST_PAGES:
            spans, later = unread[:WAYS], unread[WAYS:]
            results = await gather(*(self._read(indexes, span, size, fold) for span in spans))
            found += [job for jobs, _ in results for job in jobs]
            found = _one_of_each(sorted(found, reverse=True))[:most]
            oldest = found[-1].sequence if found and len(found) == most else 0
            unread = [span for _, rest in results for span in rest] + later
            unread = [span for span in unread if span.high > oldest]
            size, pages = _PAGE, pages + len(spans)
        return found

    async def _read(
        self, indexes: list[str], span: Span, size: int, fold: bool
    ) -> tuple[list[_Job], list[Span]]:
        """Return a page of jobs from the top of the span, and the spans that are left to read."""
        call, paging = self._pipeline.call, (span.high, span.low, "WITHSCORES", "LIMIT", 0, size)
        pages = await gather(*(call("ZREVRANGEBYSCORE", each, *paging) for each in indexes))
        # Any index's page has all the matches as far as it reaches, so take the farthest.
        reach, page = min((int(each[-1]) if len(each) == 2 * size else 0, each) for each in pages)
        if not (ids := list(map(from_bytes, page[::2]))):
            return [], []
        others = [index for index, its in zip(indexes, pages, strict=True) if its is not page]
        scores, batches = await gather(
            gather(*(call("ZMSCORE", each, *ids) for each in others)),
            gather(*(self._batch_of(each, fold) for each in ids)),
        )
        jobs = [
            _Job(int(sequence), job_id, batch)
            for sequence, job_id, batch, *own in zip(page[1::2], ids, batches, *scores, strict=True)
            if None not in own
        ]
        rest = Span(span.low, reach - 1)
        last_batches = {job.batch for job in jobs[-_PAGE // 2 :]}
        if rest.width > 0 and len(last_batches) == 1 and (batch := last_batches.pop()):
            rest = await below_run(self._pipeline, batch, rest)
        return jobs, _cut(rest, int(page[1]) - rest.high)

    async def _batch_of(self, job_id: str, fold: bool) -> str | None:
        name = load_pairs(*await self._fields(job_id, "tags")).get("batch") if fold else None
        return None if name is None else f"{KEY['tag']}batch={name}"

    async def _fields(self, job_id: str, *names: str) -> list[str]:
        with suppress(CommandRefused):  # Any client may have stored another type at its key.
            stored = await self._pipeline.call("HMGET", KEY["job"] + job_id, *names)
            return [from_bytes(each or b"") for each in stored]
        return [""] * len(names)


def _one_of_each(jobs: list[_Job]) -> list[_Job]:
    """Keep only the first job of each batch, and a job that was read in two states once."""
    firsts: dict[str, _Job] = {}
    for job in jobs:
        firsts.setdefault(job.batch or job.id, job)
    return list(firsts.values())


def _cut(span: Span, step: int) -> list[Span]:
    """From the top. The next pages or batches are likely to be as wide as the last, `step`."""
    highs = range(span.high, span.low - 1, -max(step, _PAGE))[: WAYS // 2]
    lows = [*(high + 1 for high in highs[1:]), span.low]
    return list(map(Span, lows, highs))
