"""Ends the jobs that use more memory than they may."""

import asyncio
import time

from farhand_worker import outcomes
from farhand_worker.diagnosis.survey import Survey
from farhand_worker.roster import Roster
from farhand_worker.running import Running

_LOOK_EVERY = 0.1
# However many jobs have a limit, looking takes no more than this share of the time.
_MOST_EFFORT = 0.2


async def limit_memory(roster: Roster) -> None:
    effort = 0.0
    while True:
        await asyncio.sleep(max(_LOOK_EVERY, effort / _MOST_EFFORT))
        began = time.monotonic()
        if limits := {each: limit for each in roster.executions if (limit := each.spec.max_memory)}:
            for execution in await asyncio.to_thread(_over_limit, limits):
                execution.expire(outcomes.outgrew(limits[execution]), grace=0)
        effort = time.monotonic() - began


def _over_limit(limits: dict[Running, int]) -> list[Running]:
    survey = Survey()
    return [each for each, limit in limits.items() if survey.uses_more_than(each.subject, limit)]
