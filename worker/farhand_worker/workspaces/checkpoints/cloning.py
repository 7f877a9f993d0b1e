"""Gives a new folder the files of a checkpoint, as cheaply as this worker can.

A base is a checkpoint that has been unpacked once, as a workspace in which nothing ever runs.
A fork reads through overlays on it, or else gets a copy of it, and adds the layers that it lacks.
"""

import asyncio
import shutil
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import psutil

from farhand_protocol.model.checkpoints import Checkpoint, Layer, stack_id
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import SandboxSpec
from farhand_protocol.store.layers import LayerStore
from farhand_worker.config.logs import log
from farhand_worker.process.cancelling import to_the_end
from farhand_worker.sandbox.builder import Shown
from farhand_worker.sandbox.folders import FILLED, LOWER
from farhand_worker.sandbox.machine import Machine
from farhand_worker.sandbox.tenant import Tenant
from farhand_worker.workspaces.checkpoints.feeding import SMALL_LAYERS, Feeder
from farhand_worker.workspaces.checkpoints.parts import ROOT, UPPER
from farhand_worker.workspaces.copies import Copy
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.tools import Tools

BASE = "+base-"  # No workspace's id begins so.
_KEPT_UNUSED = 86400.0  # In seconds, unless the disk has less than the next share free.
_LEAST_FREE = 0.1
_AT_ONCE = 4
_BOOT = Path("/proc/sys/kernel/random/boot_id")


class Model(NamedTuple):
    """What a copy is made from."""

    checkpoint: Checkpoint
    sandbox: SandboxSpec | None
    tenant: Tenant  # For getting its image.


class _Base(NamedTuple):
    id: str
    depth: int  # How many of the checkpoint's layers it has.


class Cloner:
    """Its methods raise FarhandError or OSError."""

    def __init__(self, tools: Tools, feeder: Feeder, layers: LayerStore) -> None:
        self._tools, self._copies, self._feeder, self._layers = tools, tools.copies, feeder, layers
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._in_use = Counter[str]()
        self._used_at: dict[str, float] = {}
        self._boot = _BOOT.read_text() if _BOOT.exists() else str(psutil.boot_time())

    async def make_empty(self, home: Home, model: Model) -> None:
        """With its image, and without whatever an interrupted restore has left."""
        own, sandboxes = home.root.name, self._tools.sandboxes
        await sandboxes.close(own, even_if_used=True)
        if not await self._copies.remove(own):
            raise FarhandError(f"what is left of {home.root} cannot be deleted")
        self._tools.make_folders(home, is_sandboxed=bool(model.sandbox))
        if model.sandbox and model.sandbox.has_image:
            stored = model.checkpoint.machine
            like = msgspec.json.decode(stored, type=Machine) if stored else None
            await sandboxes.prepare_image(model.sandbox, home.files, model.tenant, like)
            sandboxes.make_upper(own)
            self._copies.folder_of(own, FILLED).touch()

    async def fill(
        self, home: Home, model: Model, copy: Copy, *, is_fork: bool, is_shared: bool
    ) -> str:
        """After `make_empty`. Returns the files whose owners or attributes it could not keep."""
        layers, base = model.checkpoint.layers, self._find_base(model)
        lacking = sum(each.size for each in layers[base.depth if base else 0 :])
        is_worth_one = (is_shared or (is_fork and self._copies.can_mount)) and (
            not base or (is_shared and lacking > SMALL_LAYERS)
        )
        async with self._using(await self._build_base(model) if is_worth_one else base) as base:
            is_linked = bool(base and await self._link(home, base, copy))
            inexact = self._copies.all[base.id].notice if base else ""
            if is_linked and base and base.depth == len(layers):
                return inexact
            return await self._unpack(home, layers, base, copy) or inexact

    async def tidy(self) -> bool:
        """Delete the bases that no copy uses or is likely to want. Says if any spare stays."""
        needed = {each.base for each in self._copies.all.values()}
        bases = {
            own: it for own, it in self._copies.all.items() if it.top_layer and own not in needed
        }
        places = await self._layers.locate(each.top_layer for each in bases.values())
        for own, base in bases.items():
            unused_for = time.monotonic() - self._used_at.setdefault(own, time.monotonic())
            disk = shutil.disk_usage(self._tools.disk.path)
            is_wanted = unused_for < _KEPT_UNUSED and disk.free > _LEAST_FREE * disk.total
            if is_wanted and places[base.top_layer].exists:
                continue
            async with self._lock(own):
                if not (
                    self._in_use[own] or any(it.base == own for it in self._copies.all.values())
                ):
                    self._copies.write(own, Copy())  # From now on it is not complete.
                    await self._copies.remove(own)
                    del self._used_at[own]
        return any(own in self._copies.all for own in bases)

    def _base_id(self, model: Model, depth: int) -> str:
        """Equal layers are unpacked differently for another image, or another user.

        A base is not flushed to disk, so no new fork trusts one from before a reboot.
        """
        tools, stack = self._tools, stack_id(each.id for each in model.checkpoint.layers[:depth])
        kind = bool(model.sandbox), model.checkpoint.machine, tools.launcher.user, self._boot
        return f"{BASE}{stack}-{zlib.crc32(repr(kind).encode()):08x}"

    def _find_base(self, model: Model) -> _Base | None:
        for depth in range(len(model.checkpoint.layers), 0, -1):
            if self._copies.all.get(own := self._base_id(model, depth), Copy()).top_layer:
                return _Base(own, depth)
        return None

    @asynccontextmanager
    async def _using(self, base: _Base | None) -> AsyncIterator[_Base | None]:
        own = Counter([base.id] if base else [])
        self._in_use += own
        try:
            yield base
        finally:
            self._in_use -= own
            self._used_at |= dict.fromkeys(own, time.monotonic())

    async def _build_base(self, model: Model) -> _Base:
        layers = model.checkpoint.layers
        home = Home(self._tools.disk.path / (own := self._base_id(model, len(layers))))
        async with self._lock(own), self._using(self._find_base(model)) as earlier:
            if not (earlier and earlier.id == own):
                try:
                    await self.make_empty(home, model)
                    inexact = await self._unpack(home, layers, earlier, Copy())
                    inexact = inexact or (self._copies.all[earlier.id].notice if earlier else "")
                    self._copies.write(own, Copy(top_layer=layers[-1].id, notice=inexact))
                except BaseException:
                    await to_the_end(self._copies.remove(own))
                    raise
        return _Base(own, len(layers))

    async def _link(self, home: Home, base: _Base, copy: Copy) -> bool:
        """Have it read through to the base where it can. Returns whether that is everywhere."""
        own, copies = home.root.name, self._copies
        parts = [ROOT, *self._tools.sandbox_parts(own)]
        if UPPER in parts:
            parts.remove(UPPER)
            copies.folder_of(own, LOWER).symlink_to(f"../{base.id}/{UPPER}")
            copy.base = base.id
        if copies.can_mount:
            copy.base, copy.mounted = base.id, parts
        copies.write(own, copy)
        if not copy.mounted:
            return False
        home.files.rmdir()  # So that it has no folder, and not an empty one, while unmounted.
        try:
            for part in parts:
                await copies.mount(own, part, is_throwaway=own.startswith("+"))
        except OSError as error:
            if part != ROOT:
                raise
            log.info("forks are full copies here, since it cannot mount overlays: %s", error)
            copies.can_mount, copy.mounted = False, []
            copies.write(own, copy)
        return bool(copy.mounted)

    async def _unpack(
        self, home: Home, layers: Sequence[Layer], base: _Base | None, copy: Copy
    ) -> str:
        own, depth = home.root.name, base.depth if base else 0
        shown, ids = self._tools.parts_of(home, writable=True), [each.id for each in layers]
        for part in [ROOT, *self._tools.sandbox_parts(own)] if base else ():
            if base and part not in copy.mounted and not (part == UPPER and "lower" in shown):
                shown[f"base-{part}"] = Shown(self._copies.folder_of(base.id, part))
        details = {"only": None, "stack": ids, "base_stack": stack_id(ids[:depth])}
        async with self._turns:
            return str(
                (await self._feeder.unpack(home, layers[depth:], shown, **details))["inexact"]
            )

    def _lock(self, base_id: str) -> asyncio.Lock:
        return self._locks.setdefault(base_id, asyncio.Lock())
