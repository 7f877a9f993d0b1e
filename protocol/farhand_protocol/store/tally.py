"""Counts a tag's jobs by state, with work that does not grow with their number."""

from asyncio import gather

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.states import State
from farhand_protocol.store.spans import WAYS, Census, Span, take_census

_SMALL_TAG = 2000  # Redis intersects so many jobs with a state in well under a millisecond.
_FEW = 500  # So many ids are fetched and looked up, rather than searched for.
_MOST_COMMANDS, _IDS_FOR_A_COMMAND = 4000, 4


class StateCounter:
    """It counts once. Where the tag's jobs are too mixed with others, it estimates."""

    def __init__(self, pipeline: Pipeline, tag: str) -> None:
        self._pipeline, self._tag = pipeline, tag
        self._commands_left = _MOST_COMMANDS
        self.is_exact = True

    async def count(self, span: Span, stored: int) -> dict[State, int]:
        """`span` reaches from the tag's first job to its last, and `stored` is their number."""
        if stored <= _SMALL_TAG:
            pairs = ((self._tag, KEY["state"] + state) for state in State)
            sizes = await gather(*(self._pipeline.call("ZINTERCARD", 2, *each) for each in pairs))
            return dict(zip(State, sizes, strict=True))
        whole = await take_census(self._pipeline, self._tag, span)
        if whole.is_run:
            return whole.states
        # The rarest states are the first to spend commands. The commonest has what is left.
        *rare, commonest = sorted(State, key=whole.states.__getitem__)
        shares = await gather(*(self._count_in(state, whole) for state in rare))
        counts = dict(zip(rare, map(round, shares), strict=True))
        counts[commonest] = max(whole.tagged - sum(counts.values()), 0)
        if all(state.final for state in counts if counts[state]):
            # A job that changed state between two round trips may have been missed.
            self.is_exact &= whole == await take_census(self._pipeline, self._tag, span)
        return counts

    async def _count_in(self, state: State, census: Census) -> float:
        in_state, index = census.states[state], KEY["state"] + state
        fewest = min(in_state, census.tagged)
        if not fewest or census.is_run:
            return fewest
        if fewest <= _FEW and self._spend(2 + fewest // _IDS_FOR_A_COMMAND):
            few, other = (index, self._tag) if fewest == in_state else (self._tag, index)
            ids = await self._pipeline.call("ZRANGEBYSCORE", few, *census.span, "LIMIT", 0, _FEW)
            scores = await self._pipeline.call("ZMSCORE", other, *ids) if ids else []
            return len(scores) - scores.count(None)
        if fewest > _FEW and self._spend(WAYS * (1 + len(State))):
            parts = (take_census(self._pipeline, self._tag, each) for each in census.span.split())
            counts = (self._count_in(state, each) for each in await gather(*parts))
            return sum(await gather(*counts))
        self.is_exact = False
        return in_state * census.tagged / sum(census.states.values())

    def _spend(self, commands: int) -> bool:
        self._commands_left -= commands
        return self._commands_left >= 0
