"""Measures the running jobs."""

import asyncio

from farhand_worker.diagnosis.examiner import look_at
from farhand_worker.roster import Roster

# So many at a time, so that no heartbeat is old when it is sent, and the loop is never long away.
_GROUP = 25


async def send_heartbeats(roster: Roster, every: float) -> None:
    while True:
        await asyncio.sleep(every)
        running = roster.executions
        for start in range(0, len(running), _GROUP):
            group = {each: each.subject for each in running[start : start + _GROUP]}
            for execution, tree in zip(group, await look_at(list(group.values())), strict=True):
                if not execution.is_over:
                    execution.beat(tree)
