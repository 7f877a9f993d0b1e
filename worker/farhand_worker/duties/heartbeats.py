"""Measures the running jobs."""

import asyncio

from farhand_worker.process.probe import measure
from farhand_worker.roster import Roster


async def send_heartbeats(roster: Roster, every: float) -> None:
    while True:
        await asyncio.sleep(every)
        executions = filter(None, (attempt.execution for attempt in roster.attempts.values()))
        running = {each.keeper.pid: each for each in executions if each.keeper.pid}
        if running:
            for pid, usage in (await asyncio.to_thread(measure, running)).items():
                if not running[pid].is_over:
                    running[pid].beat(usage)
