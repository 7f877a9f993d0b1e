"""Looks after this disk's workspaces: their checkpoints, their old copies, and their retention."""

import asyncio
import time
from contextlib import suppress

from farhand_protocol.model.errors import RedisUnavailable
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.config.settings import Settings
from farhand_worker.workspaces.changes.retention import Retention
from farhand_worker.workspaces.checkpoints.schedule import RETRY_AFTER
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.workspaces import Workspaces

_LONGEST_PAUSE = 600.0
# A job's end is often followed at once by the next job.
_SHORTEST_PAUSE = 0.1


async def save_workspaces(workspaces: Workspaces) -> None:
    schedule = workspaces.schedule
    while True:
        schedule.wanted.clear()
        pause = 1.0
        with suppress(RedisUnavailable):  # The lease reports it.
            pause = await schedule.start_due()
        await _wait(schedule.wanted, pause)
        await asyncio.sleep(_SHORTEST_PAUSE)


async def tidy_disk(store: WorkerStore, workspaces: Workspaces, settings: Settings) -> None:
    keep = None if "keep" in settings.defaults else settings.keep
    retention, wanted = Retention(store.retention, workspaces.tools, keep), workspaces.untidy
    upload_at = time.monotonic() + RETRY_AFTER
    while True:
        wanted.clear()
        pause = 1.0
        with suppress(RedisUnavailable):
            await _look_at_copies(store, workspaces, settings.name)
            if is_due := time.monotonic() >= upload_at:
                upload_at = time.monotonic() + RETRY_AFTER
            await workspaces.layers.tidy(retries_uploads=is_due)
            has_spare_bases = await workspaces.restorer.cloner.tidy()
            while await retention.step(workspaces.disk):
                pass
            longest = RETRY_AFTER if has_spare_bases or workspaces.layers.held() else _LONGEST_PAUSE
            pause = min(max(retention.idle_for, 1), longest)
        await _wait(wanted, pause)
        await asyncio.sleep(_SHORTEST_PAUSE)


async def _look_at_copies(store: WorkerStore, workspaces: Workspaces, worker_name: str) -> None:
    """Those that moves have left behind."""
    disk = workspaces.disk
    for copy in await store.checkpoints.left_behind(disk.id):
        await workspaces.stop(copy.id)  # The workspace's own `stop` no longer reaches it.
        message = ""
        if await workspaces.saver.differs(copy):
            message = (
                f"it moved without its latest changes, which worker {worker_name} "
                f"has set aside in {Home(disk.path / copy.id).files}"
            )
            log.warning("workspace %s: %s", copy.name, message)
        await store.checkpoints.set_aside(disk.id, copy, message)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    # Python 3.11's `wait_for` drops a cancellation that comes just as the event is set.
    with suppress(TimeoutError):
        async with asyncio.timeout(min(seconds, _LONGEST_PAUSE)):
            await event.wait()
