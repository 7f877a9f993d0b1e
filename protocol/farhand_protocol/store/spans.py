"""Reads the indexes of jobs by spans of sequence numbers, which are the scores in all of them.

A run is a span in which every stored job has one tag. A batch is a few long runs.
"""

from asyncio import gather
from typing import NamedTuple

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.states import State

WAYS = 16  # Each round trip narrows a search by this factor.


class Span(NamedTuple):
    low: int
    high: int

    @property
    def width(self) -> int:
        return self.high - self.low + 1

    def split(self) -> list["Span"]:
        step = -(-self.width // WAYS)
        lows = range(self.low, self.high + 1, step)
        return [Span(low, min(low + step - 1, self.high)) for low in lows]


class Census(NamedTuple):
    """How many jobs in a span have a tag, and how many, with or without it, are in each state."""

    span: Span
    tagged: int
    states: dict[State, int]

    @property
    def is_run(self) -> bool:
        return self.tagged == self.span.width or self.tagged == sum(self.states.values())


async def take_census(pipeline: Pipeline, tag: str, span: Span) -> Census:
    # States are read in the order of a job's life, so one that moves on meanwhile is not missed.
    indexes = [tag, *(KEY["state"] + state for state in State)]
    tagged, *sizes = await gather(*(pipeline.call("ZCOUNT", each, *span) for each in indexes))
    return Census(span, tagged, dict(zip(State, sizes, strict=True)))


async def below_run(pipeline: Pipeline, tag: str, span: Span) -> Span:
    """What is left of the span without the tag's run at its top."""
    first, tagged = await gather(
        pipeline.call("ZRANGEBYSCORE", tag, *span, "WITHSCORES", "LIMIT", 0, 1),
        pipeline.call("ZCOUNT", tag, *span),
    )
    if not first:
        return span
    doubt = Span(int(first[1]), span.high)
    if tagged == doubt.width or (await take_census(pipeline, tag, doubt)).is_run:
        return Span(span.low, doubt.low - 1)
    # A removed job is taken for another tag's here, which only makes the run shorter.
    while doubt.width > WAYS:
        parts = doubt.split()
        sizes = await gather(*(pipeline.call("ZCOUNT", tag, *part) for part in parts))
        broken = [part for part, size in zip(parts, sizes, strict=True) if size < part.width]
        doubt = (broken or parts[:1])[-1]
    return Span(span.low, doubt.high)
