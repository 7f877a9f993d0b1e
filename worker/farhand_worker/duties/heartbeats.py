"""Measures the running jobs."""

import asyncio

from farhand_worker.process.probe import measure
from farhand_worker.roster import Roster


async def send_heartbeats(roster: Roster, every: float) -> None:
    while True:
        await asyncio.sleep(every)
        running = {
            attempt.keeper.pid: attempt
            for attempt in roster.attempts.values()
            if attempt.keeper and attempt.keeper.pid
        }
        if running:
            for pid, usage in (await asyncio.to_thread(measure, running)).items():
                running[pid].beat(usage)
