"""A scope is a set of unfinished jobs under one lease. It exists only while it has any."""

import asyncio

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.store.transactions import expect, milliseconds, transact

_PAGE = 100


async def renew_scope(pipeline: Pipeline, scope: str, lease: int, retry_for: float) -> bool:
    """Return whether it has any jobs."""
    now = milliseconds(await pipeline.call("TIME", retry_for=retry_for))
    steps = ("ZADD", KEY["scopes"], "XX", now + lease, scope), ("EXISTS", KEY["scope"] + scope)
    return bool((await transact(pipeline, *steps, retry_for=retry_for))[1])


async def kill_scope(pipeline: Pipeline, scope: str, reason: str, retry_for: float) -> list[str]:
    """Return the jobs that have yet to end. They stay in the scope, with the score 0."""
    key = KEY["scope"] + scope
    # Newest first, so that no queued job takes a slot that a killed one has freed.
    alive = "ZREVRANGEBYSCORE", key, "+inf", "(0", "LIMIT", 0, _PAGE
    while True:
        ids = await pipeline.call(*alive, retry_for=retry_for)
        kills = (pipeline.run("kill", each, reason, "", scope, retry_for=retry_for) for each in ids)
        await asyncio.gather(*kills)
        closing = ("ZREM", KEY["scopes"], scope), ("ZRANGE", key, 0, -1)
        none_alive = expect(0, "ZCOUNT", key, "(0", "+inf")
        if replies := await transact(pipeline, none_alive, *closing, retry_for=retry_for):
            return list(map(from_bytes, replies[1]))
