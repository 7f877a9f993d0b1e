"""Fills free slots with jobs."""

import asyncio

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.job.health import Health
from farhand_worker.lifecycle.active_jobs import ActiveJobs


async def claim_jobs(store: WorkerStore, active: ActiveJobs, health: Health) -> None:
    loop = asyncio.get_running_loop()
    alarm: asyncio.TimerHandle | None = None
    store.listen_for_pokes()
    while True:
        await active.claim_wanted.wait()
        active.claim_wanted.clear()
        # Claim even with no free slot: a turn needs none, and others must learn that it is full.
        wanted = -1 if active.draining.is_set() else active.free_slots
        if wanted >= 0:  # Even a claim for 0 jobs can bring a session's turn.
            active.claim_answered.clear()
        try:
            free, problem = active.inventory.on_offer, health.problem
            claims, due_in = await store.claim(active.last_claim + 1, wanted, free, problem)
            for claim in claims:
                active.start(claim)
            if alarm:
                alarm.cancel()
            if due_in == 0:
                active.claim_wanted.set()
            elif due_in is not None:
                alarm = loop.call_later(due_in + 0.001, active.claim_wanted.set)
        except FarhandError:
            active.claim_wanted.set()  # For when this duty has been started again.
            raise
        finally:
            active.last_claim += 1
            active.claim_answered.set()
