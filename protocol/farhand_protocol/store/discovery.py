"""Gives records to the jobs that plain RQ has enqueued or requeued, so that listings show them."""

from asyncio import gather
from itertools import count

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY, QUEUE_PREFIX, RQ
from farhand_protocol.model.spec import to_bytes
from farhand_protocol.model.states import State

_QUEUED = KEY["state"] + State.QUEUED
_LANE = to_bytes(RQ["queue"] + QUEUE_PREFIX)
_PAGE, _ADOPTED_AT_ONCE, _MANY_LANES, _SCANNED = 250, 100, 1000, 2000


async def discover(pipeline: Pipeline, *, latest_only: bool = False) -> None:
    """Read the lanes from the back, a page at a time, for as long as they may hold such jobs."""
    unread = lanes = await _list_lanes(pipeline)
    if are_many := len(lanes) >= _MANY_LANES:
        # Counting would take too long. A job far from the back of its lane shows once it runs.
        unread = [lane for lane in lanes if b"@" not in lane.removeprefix(_LANE)]
    for skipped in (0,) if latest_only else count(0, _PAGE):
        surplus = None if are_many else await _surplus(pipeline, lanes)
        if surplus == 0:
            return
        pages = await gather(*(_adopt_page(pipeline, lane, skipped) for lane in unread))
        unread = [
            lane
            for lane, (is_full, has_found) in zip(unread, pages, strict=True)
            if is_full and (has_found or (surplus or 0) > 0)
        ]
        if not unread:
            return


async def _list_lanes(pipeline: Pipeline) -> list[bytes]:
    cursor, queues = None, set()
    while cursor != b"0":
        cursor, page = await pipeline.call("SSCAN", RQ["queues"], cursor or 0, "COUNT", _SCANNED)
        queues.update(page)
    return sorted(key for key in queues if key.startswith(_LANE))


async def _surplus(pipeline: Pipeline, lanes: list[bytes]) -> int | None:
    """How many more jobs the lanes hold than Farhand knows of. None if the counts leave it open."""
    before, *lengths, after = await gather(
        pipeline.call("ZCARD", _QUEUED),
        *(pipeline.call("LLEN", lane) for lane in lanes),
        pipeline.call("ZCARD", _QUEUED),
    )
    # Jobs may be submitted or claimed between these commands, so this is the least it can be.
    least: int = sum(lengths) - max(before, after)
    return least if least > 0 or before == after else None


async def _adopt_page(pipeline: Pipeline, lane: bytes, skipped: int) -> tuple[bool, bool]:
    """Return whether the page was full, and whether it had a job to adopt."""
    ids = await pipeline.call("LRANGE", lane, -skipped - _PAGE, -skipped - 1)
    scores = await pipeline.call("ZMSCORE", _QUEUED, *ids) if ids else []
    unknown = [each for each, score in zip(ids, scores, strict=True) if score is None]
    starts = range(0, len(unknown), _ADOPTED_AT_ONCE)
    found = await gather(
        *(pipeline.run("status", *unknown[start : start + _ADOPTED_AT_ONCE]) for start in starts)
    )
    return len(ids) == _PAGE, any(map(any, found))
