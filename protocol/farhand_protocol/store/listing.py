"""Finds jobs by their states and tags, or by what a user has typed."""

import asyncio
import shlex
from collections.abc import AsyncGenerator, Collection, Mapping

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.errors import InvalidInput, JobNotFound
from farhand_protocol.model.spec import from_bytes, to_bytes
from farhand_protocol.model.states import State
from farhand_protocol.store.salvage import load_pairs
from farhand_protocol.store.transactions import Step, transact

SHORTEST_PREFIX = 4
_PAGE = 250


async def list_ids(
    pipeline: Pipeline, states: Collection[State], tags: Mapping[str, str], *, gone: bool
) -> AsyncGenerator[list[str]]:
    """In pages, newest first. All indexes are read at once, so no job that moves on is missed."""
    of_states, pairs = [KEY["state"] + each for each in states], list(map("=".join, tags.items()))
    of_tags, of_gone = ([KEY[kind] + each for each in pairs] for kind in ("tag", "gone_with"))
    # Walk whichever is shorter: the states' indexes together, or the rarest tag's.
    walked = of_states
    if of_tags:
        sizes = await transact(pipeline, *(("ZCARD", each) for each in of_tags + of_states))
        size, rarest = min(zip(sizes, of_tags, strict=False))
        walked = ([rarest] if size < sum(sizes[len(of_tags) :]) else of_states) + of_gone[:gone]

    async def matching(ids: list[bytes]) -> list[bytes]:
        looks: list[Step] = [("ZMSCORE", each, *ids) for each in of_tags + of_gone + of_states]
        found, count = [], len(of_tags)
        rows = zip(
            ids, *await transact(pipeline, ("HMGET", KEY["gone"], *ids), *looks), strict=True
        )
        for job_id, outcome, *scores in rows:
            is_stored = all(scores[:count]) and any(scores[2 * count :])
            is_remembered = gone and outcome and all(scores[count : 2 * count])
            if is_stored or (
                is_remembered and load_pairs(from_bytes(outcome)).get("state") in states
            ):
                found.append(job_id)
        return found

    below = "+inf"
    while below:
        paging = f"({below}", "-inf", "WITHSCORES", "LIMIT", 0, _PAGE
        pages = await transact(pipeline, *(("ZREVRANGEBYSCORE", each, *paging) for each in walked))
        jobs = (zip(map(float, page[1::2]), page[::2], strict=True) for page in pages)
        newest = sorted((job for each in jobs for job in each), reverse=True)[:_PAGE]
        below, ids = str(newest[-1][0]) if len(newest) == _PAGE else "", [it for _, it in newest]
        if ids := await matching(ids) if ids and of_tags else ids:
            yield list(map(from_bytes, ids))


async def resolve(pipeline: Pipeline, reference: str) -> str:
    """The job that a user means: by id, else by name, else by a prefix of its id."""
    typed, is_long = to_bytes(reference), len(reference) >= SHORTEST_PREFIX
    [exact], named, prefixed = await asyncio.gather(
        pipeline.run("status", typed),
        pipeline.call("ZREVRANGE", KEY["name"] + reference, 0, _PAGE),
        pipeline.call(
            "ZRANGEBYLEX", KEY["ids"], b"[" + typed, b"[" + typed + b"\xff", "LIMIT", 0, 4
        ),
    )
    if exact:
        return reference
    for index, job_id in enumerate(named):
        [found] = await pipeline.run("status", job_id)
        if found:
            await _refuse_if_shared(pipeline, reference, found[0], named[index + 1 :])
            return from_bytes(job_id)
    looks = (pipeline.run("status", each) for each in (prefixed if is_long else ()))
    ids = [
        from_bytes(it)
        for it, [found] in zip(prefixed, await asyncio.gather(*looks), strict=False)
        if found
    ]
    if len(ids) > 1:
        raise InvalidInput(f"the prefix {reference!r} is ambiguous: it fits {', '.join(ids)}")
    if not ids:
        hint = "" if is_long else f" (a prefix needs {SHORTEST_PREFIX} characters)"
        raise JobNotFound(f"no such job: {reference!r:.80}{hint}")
    return ids[0]


async def _refuse_if_shared(
    pipeline: Pipeline, name: str, record: bytes, older: list[bytes]
) -> None:
    """A batch's jobs are neighbours in a name's index, but for others submitted meanwhile."""
    job = load_pairs(from_bytes(record))
    if not (older and "batch" in job):
        return
    looks = (("HGET", KEY["job"] + from_bytes(each), "batch") for each in older)
    gone, *stored = await transact(pipeline, ("HMGET", KEY["gone"], *older), *looks)
    batches = [load_pairs(from_bytes(each)).get("batch") for each in gone if each]
    if job["batch"] in batches or to_bytes(job["batch"]) in stored:
        tag = load_pairs(job.get("tags")).get("batch")
        advice = (
            "give a job's id, or tag the jobs and use --tag"
            if tag is None
            else f"give a job's id, or use --tag {shlex.quote(f'batch={tag}')} with "
            "ps, wait, get, retry, kill or rm"
        )
        raise InvalidInput(
            f"the name {name!r:.80} is ambiguous: the jobs of one map share it; {advice}"
        )
