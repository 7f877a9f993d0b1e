"""Keeps a job that needs no slot from waiting for a worker that has died.

Such a job is sent to one worker, which counts as alive for some seconds after its death.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from farhand.aio.backend import Backend
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.submission import Submission

_LOOK_EVERY = 0.5
# Looks in a row. After an outage of Redis every worker seems silent, until it has reconnected.
_MOST_MISSES = 5


@asynccontextmanager
async def tracking(backend: Backend, job: Submission) -> AsyncIterator[None]:
    """Within the block the job follows its workspace's move, or ends with its worker's name."""
    task = asyncio.create_task(_track_until_started(backend, job))
    try:
        yield
    finally:
        task.cancel()


async def _track_until_started(backend: Backend, job: Submission) -> None:
    store, misses = backend.store.workspaces, 0
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        try:
            state = await store.track(job.id)
            if state == "away" and job.record.workspace:
                await store.find_worker(job.record.workspace)
            misses = misses + 1 if state == "away" else 0
            if misses >= _MOST_MISSES:
                state = await store.track(job.id, give_up=True)
        except FarhandError:  # The job's reader reports an outage.
            misses = 0
            continue
        if state not in ("waiting", "away"):
            return
