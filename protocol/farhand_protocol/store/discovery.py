"""Gives records to the jobs that plain RQ has enqueued or requeued, so that listings show them."""

from asyncio import gather
from itertools import count

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY, RQ
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.states import State
from farhand_protocol.store.facts import LANE, lanes_among, scan

_QUEUED = KEY["state"] + State.QUEUED
_PAGE, _ADOPTED_AT_ONCE, _MANY_LANES = 250, 100, 1000


async def discover(pipeline: Pipeline, *, latest_only: bool = False) -> None:
    """Read the lanes from the back, a page at a time, for as long as they may hold such jobs."""
    unread = lanes = [LANE + it for it in lanes_among(await scan(pipeline, RQ["queues"]))]
    if are_many := len(lanes) >= _MANY_LANES:
        # Counting would take too long. A job far from the back of its lane shows once it runs.
        unread = [lane for lane in lanes if "@" not in lane.removeprefix(LANE)]
    for skipped in (0,) if latest_only else count(0, _PAGE):
        surplus = None if are_many else await _surplus(pipeline, lanes)
        if surplus == 0:
            return
        read = await gather(*(_adopt_page(pipeline, lane, skipped) for lane in unread))
        unread = [
            lane
            for lane, (is_full, has_found) in zip(unread, read, strict=True)
            if is_full and (has_found or (surplus or 0) > 0)
        ]
        if not unread:
            return


async def _surplus(pipeline: Pipeline, lanes: list[str]) -> int | None:
    """How many more jobs the lanes hold than Farhand knows of. None if the counts leave it open."""
    before, *lengths, after = await gather(
        pipeline.call("ZCARD", _QUEUED),
        *(pipeline.call("LLEN", lane) for lane in lanes),
        pipeline.call("ZCARD", _QUEUED),
    )
    # Jobs may be submitted or claimed between these commands, so this is the least it can be.
    least: int = sum(lengths) - max(before, after)
    return least if least > 0 or before == after else None


async def _adopt_page(pipeline: Pipeline, lane: str, skipped: int) -> tuple[bool, bool]:
    """Return whether the page was full, and whether it had a job to adopt."""
    ids = await pipeline.call("LRANGE", lane, -skipped - _PAGE, -skipped - 1)
    scores = await pipeline.call("ZMSCORE", _QUEUED, *ids) if ids else []
    unknown = [each for each, score in zip(ids, scores, strict=True) if score is None]
    found = await gather(*(pipeline.run("status", *it) for it in pages(unknown, _ADOPTED_AT_ONCE)))
    return len(ids) == _PAGE, any(map(any, found))
