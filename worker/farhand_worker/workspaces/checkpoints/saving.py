"""Sends checkpoints of this disk's workspaces to Redis, one at a time and beside their jobs."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from farhand_protocol.archive.chunks import Spool
from farhand_protocol.model.errors import FarhandError, RedisUnavailable
from farhand_protocol.store.checkpoints import LeftBehind, Unsaved
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.config.settings import Settings
from farhand_worker.workspaces.changes.retention import Retention
from farhand_worker.workspaces.checkpoints.conversation_keeper import ConversationKeeper
from farhand_worker.workspaces.disk import Disk
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.tools import Tools

# After each look at a workspace it is left alone for a second, or for this many times as long.
_REST = 4
# One checkpoint may take this share of --max-data.
_SHARE = 4


class Saver:
    def __init__(
        self,
        store: WorkerStore,
        tools: Tools,
        disk: Disk | None,
        settings: Settings,
        stop_workspace: Callable[[str], Awaitable[object]],
    ) -> None:
        self._stop_workspace = stop_workspace
        self._store = store
        self._tools = tools
        self._disk = disk
        self._worker_name = settings.name
        self._limit = settings.max_data // _SHARE
        keep = None if "keep" in settings.defaults else settings.keep
        self._retention = Retention(store.retention, tools, keep)
        self._rests_until: dict[str, float] = {}
        self.conversations = ConversationKeeper(tools, settings.secrets)
        self.had_background: set[str] = set()  # By name. Such a process writes after its job.
        self.wanted = store.chores()

    async def keep_saving(self) -> None:
        while self._disk:
            self.wanted.clear()
            pause = 1.0
            with suppress(RedisUnavailable):  # The lease reports it.
                is_saved = await self._round(self._disk)
                if await self._retention.step(self._disk):
                    self.wanted.set()
                pause = max(self._retention.idle_for, pause) if is_saved else pause
            # Python 3.11's `wait_for` drops a cancellation that comes just as the event is set.
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self.wanted.wait()
            await asyncio.sleep(0.1)  # A job's end is often followed at once by the next job.

    async def let_go(self) -> None:
        """After a drain: save everything, so that other workers can take the workspaces over."""
        if self._disk and len(list(self._disk.path.iterdir())) > 1:
            self._rests_until.clear()
            with suppress(FarhandError):
                await self._round(self._disk, *self.had_background)
                await self._store.checkpoints.let_go(self._disk.id)

    async def _round(self, disk: Disk, *touched: str) -> bool:
        """Returns whether there was nothing to do."""
        unsaved, copies = await self._store.checkpoints.due(disk.id, *touched)
        now = time.monotonic()
        self._rests_until = {key: end for key, end in self._rests_until.items() if end > now}
        for space in unsaved:
            if space.id not in self._rests_until:
                started = time.monotonic()
                await self._save(space, Home(disk.path / space.id))
                ended = time.monotonic()
                self._rests_until[space.id] = ended + max(1, _REST * (ended - started))
        for copy in copies:
            await self._stop_workspace(copy.id)  # The workspace's own `stop` no longer reaches it.
            message = await self._compare(copy, Home(disk.path / copy.id))
            await self._store.checkpoints.set_aside(disk.id, copy, message)
        return not (unsaved or copies)

    async def _save(self, space: Unsaved, home: Home) -> None:
        record = self._store.checkpoints.record
        # What has not been restored in full must never replace its checkpoint.
        if not home.files.exists() or (space.restoring and not home.restored.exists()):
            return await record(space)
        details: dict[str, Any] = {"digest": space.digest, "limit": self._limit}
        upload = ""
        try:
            await self.conversations.copy(home)
            with tempfile.TemporaryFile() as file:
                found = await self._tools.run_step("save", home, file, **details)
                if found["digest"] != space.digest:
                    await self._store.archives.upload(spool := Spool(file))
                    upload = spool.upload_id
        except (FarhandError, OSError) as error:
            log.warning("workspace %s has no new checkpoint: %s", space.name, error)
            return await record(space, problem=str(error))
        return await record(space, upload=upload, digest=found["digest"])

    async def _compare(self, copy: LeftBehind, home: Home) -> str:
        """Says where its unsaved changes are, if it may have any."""
        if not home.files.exists():
            return ""
        with suppress(FarhandError, OSError):
            await self.conversations.copy(home)
            found = await self._tools.run_step("save", home, digest="", limit=0)
            if found["digest"] == copy.digest:
                return ""
        message = (
            f"it moved without its latest changes, which worker {self._worker_name} "
            f"has set aside in {home.files}"
        )
        log.warning("workspace %s: %s", copy.name, message)
        return message
