"""Stops a worker when there is nothing left for it to do."""

import asyncio
from contextlib import suppress

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.lifecycle.active_jobs import ActiveJobs

_LOOK_EVERY = 0.1


async def drain_when_done(store: WorkerStore, active: ActiveJobs) -> None:
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        if active.has_work:
            continue
        with suppress(FarhandError):  # The other duties report it.
            # On the claims' own connection, so each job is still in a lane or already started.
            # One that runs while many lanes are read may be back in its lane unseen, to be retried.
            started = active.started
            if not await store.has_work_ahead() and active.started == started:
                return active.drain()
