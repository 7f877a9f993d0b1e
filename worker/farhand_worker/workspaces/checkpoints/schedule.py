"""Decides when each workspace of this disk is saved: after jobs, on a timer, and at a shutdown."""

import asyncio
import os
import time
from contextlib import suppress
from math import inf
from weakref import WeakValueDictionary

from farhand_protocol.model.errors import FarhandError, RedisUnavailable
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.faults.owner import NOBODY
from farhand_worker.workspaces.background import Background
from farhand_worker.workspaces.checkpoints.layer_files import LayerFiles
from farhand_worker.workspaces.checkpoints.saving import Saver
from farhand_worker.workspaces.disk import Disk

# In seconds. While anything runs there, a workspace is saved this often.
WHILE_RUNNING = 45.0
# What could not be packed or stored is tried again after so long.
RETRY_AFTER, _LONGEST_RETRY = 10.0, 300.0
# After each look at a workspace it is left alone for a second, or for this many times as long.
_REST = 4
_AT_ONCE = 4


class Schedule:
    def __init__(
        self,
        store: WorkerStore,
        disk: Disk,
        saver: Saver,
        files: LayerFiles,
        background: Background,
    ) -> None:
        self._store, self._disk, self._saver, self._files = store, disk, saver, files
        self._background = background
        self.wanted = store.chores()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        # These go by the workspace's name.
        self._saving: dict[str, asyncio.Task[None]] = {}
        self._rests_until: dict[str, float] = {}
        self._due_at: dict[str, float] = {}  # Those that Redis does not list as unsaved.
        self.troubled: dict[str, float] = {}  # Those not stored whole, with their last pause.
        self._clean: set[str] = set()  # By id. Nothing has run there since its last look began.
        self._has_begun = False

    def note_writer(self, name: str, workspace_id: str) -> None:
        """Call whenever something that may write there begins or ends."""
        self._clean.discard(workspace_id)
        self._due_at.setdefault(name, time.monotonic() + WHILE_RUNNING)
        self.wanted.set()

    def note_end_of_leftovers(self, name: str, workspace_id: str) -> None:
        self._due_at[name] = 0
        self.note_writer(name, workspace_id)

    async def start_due(self) -> float:
        """Returns the seconds until it should be called again."""
        if not self._has_begun:
            for each in await self._store.checkpoints.on_disk(self._disk.id):
                if each.was_busy or each.only_on_disk or each.checkpoint_problem:
                    self._due_at[each.name] = 0
            self._has_begun = True
        unsaved, now = await self._store.checkpoints.unsaved(self._disk.id), time.monotonic()
        self._rests_until = {name: end for name, end in self._rests_until.items() if end > now}
        due = {*unsaved, *(name for name, at in self._due_at.items() if at <= now)}
        for name in due - self._saving.keys() - self._rests_until.keys():
            self._saving[name] = NOBODY.start_task(self._save_in_turn(name))
        return 1 if due else min(self._due_at.values(), default=inf) - now

    async def save_now(self, name: str, *, is_asked: bool = True) -> str:
        """Returns why it has no whole checkpoint, or "". Raises RedisUnavailable."""
        async with self._locks.setdefault(name, asyncio.Lock()):
            time_now, space = await self._store.checkpoints.find(self._disk.id, name)
            self._due_at.pop(name, None)
            if not space:
                self.troubled.pop(name, None)
                return "it has moved, or has been removed"
            looks = is_asked or space.id not in self._clean
            if not looks and space.is_saved and name not in self.troubled:
                await self._store.checkpoints.note_saved(space)
                return ""
            if self._background.has_processes(space.id):
                self._due_at[name] = time.monotonic() + WHILE_RUNNING
            else:
                self._clean.add(space.id)
            problem, is_stored = "it was interrupted", False
            try:
                problem, is_stored = await self._saver.save(
                    space, time_now, is_asked=is_asked, looks=looks
                )
            finally:
                if problem:
                    self._clean.discard(space.id)
                # Only packing is costly to repeat, so only its pauses grow.
                pause = min(2 * self.troubled.pop(name, 0), _LONGEST_RETRY) if problem else 0
                if problem or not is_stored:
                    self.troubled[name] = pause = max(pause, RETRY_AFTER)
                    self._due_at[name] = min(time.monotonic() + pause, self._due_at.get(name, inf))
                else:
                    self.troubled.pop(name, None)
                self.wanted.set()
            return problem

    def forget(self, workspace_id: str) -> None:
        self._clean.discard(workspace_id)

    async def let_go(self) -> None:
        """After a drain: save everything, so that other workers can take the workspaces over."""
        self._files.is_leaving = True
        if all(name.startswith(".") or name == "id" for name in os.listdir(self._disk.path)) and (
            not self._files.held()
        ):
            return
        with suppress(FarhandError):
            spaces = await self._store.checkpoints.on_disk(self._disk.id)
            await asyncio.gather(*map(self._let_go, spaces))
            for layer in self._files.held():  # Those of snapshots.
                await self._files.hand_over(layer)

    async def _let_go(self, space: WorkspaceFacts) -> None:
        if not space.is_saved or space.was_busy or space.name in self._due_at:
            async with self._turns:
                await self.save_now(space.name, is_asked=False)
        _, saved = await self._store.checkpoints.find(self._disk.id, space.name)
        if not (saved and saved.is_saved):
            return
        layers = [each.id for each in (await self._store.checkpoints.read(saved.latest)).layers]
        for layer, place in (await self._store.layers.locate(layers)).items():
            if not (place.is_stored or await self._files.hand_over(layer)):
                log.warning("workspace %s stays: no other worker takes its files", space.name)
                return
        await self._store.checkpoints.let_go(saved)

    async def _save_in_turn(self, name: str) -> None:
        try:
            with suppress(RedisUnavailable):  # The lease reports it.
                _, space = await self._store.checkpoints.find(self._disk.id, name)
                # Its creation takes several jobs, and is quick to repeat.
                if space and space.state == "creating":
                    self._rests_until[name] = time.monotonic() + 0.5
                    return
                async with self._turns:
                    began = time.monotonic()
                    await self.save_now(name, is_asked=False)
                    took = time.monotonic() - began
                self._rests_until[name] = began + took + min(max(1, _REST * took), WHILE_RUNNING)
        finally:
            del self._saving[name]
