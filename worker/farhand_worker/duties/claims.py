"""Fills free slots with jobs."""

import asyncio
import logging

from farhand_protocol.errors import FarhandError
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.duties.lease import safe_until
from farhand_worker.roster import Roster
from farhand_worker.settings import Settings

log = logging.getLogger("farhand")


async def claim_jobs(store: WorkerStore, roster: Roster, settings: Settings) -> None:
    while True:
        await roster.claim_wanted.wait()
        roster.claim_wanted.clear()
        # With no free slot the claim still tells Redis so, and passes a poke on.
        wanted = 0 if roster.draining.is_set() else roster.free_slots
        deadline = safe_until(settings)
        if wanted:
            roster.claim_answered.clear()
        try:
            for claim in await store.claim(roster.last_claim + 1, wanted):
                roster.start(claim, deadline)
        except FarhandError as error:
            log.warning("cannot claim jobs: %s", error)
            await asyncio.sleep(1)
        roster.last_claim += 1
        roster.claim_answered.set()
