"""The files that ended jobs have left on this worker: for a day, and within a budget.

Each attempt's are one archive in the data folder, so they outlast the worker, and no job can reach
into them.
"""

import asyncio
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from farhand_protocol.model.names import new_id
from farhand_protocol.model.units import MIB, format_size
from farhand_protocol.store.archives import ArchiveStore

_DAY = 86400
_DRAFT = ".draft"
# What stays free on the disk for workspaces and running jobs: a twentieth of it, or this.
_MOST_SPARED = 1024 * MIB


class _Archive(NamedTuple):
    is_unsent: bool  # In this order, so that those that have been fetched are the first to go.
    time: float
    size: int


class KeptFiles:
    def __init__(self, archives: ArchiveStore, disk_id: str, disk: Path, budget: int) -> None:
        self.disk_id = disk_id
        self._archives = archives
        self._folder = disk / ".kept"
        self.budget = budget
        self._stored: dict[str, _Archive] = {}
        for path in self._folder.glob("*"):
            with suppress(OSError):
                if path.suffix == _DRAFT:
                    path.unlink()
                else:
                    found = path.stat()
                    self._stored[path.name] = _Archive(True, found.st_mtime, found.st_size)

    @property
    def terms(self) -> str:
        return f"for a day, within {format_size(self.budget)} (worker --keep-files)"

    def room(self) -> int:
        """The most bytes that one attempt can have."""
        disk = shutil.disk_usage(self._folder.parent)
        return min(self.budget, disk.free - min(disk.total // 20, _MOST_SPARED))

    @contextmanager
    def draft(self) -> Iterator[IO[bytes]]:
        """A file that is deleted afterwards, unless it has been given to `add`."""
        self._folder.mkdir(0o700, exist_ok=True)
        path = self._folder / (new_id() + _DRAFT)
        try:
            with path.open("x+b") as file:
                yield file
        finally:
            path.unlink(missing_ok=True)

    async def add(self, draft: IO[bytes]) -> str:
        """Return the archive's name. Older ones make room for it."""
        await asyncio.to_thread(os.fsync, draft.fileno())
        size, name = os.fstat(draft.fileno()).st_size, Path(draft.name).stem
        os.rename(draft.name, self._folder / name)
        excess, unwanted = size + sum(each.size for each in self._stored.values()) - self.budget, []
        for other in sorted(self._stored, key=self._stored.__getitem__) if excess > 0 else ():
            if excess > 0:
                excess -= self._stored[other].size
                unwanted.append(other)
        self._stored[name] = _Archive(True, time.time(), size)
        await self._delete(unwanted)
        return name

    def path_to_send(self, name: str) -> Path | None:
        if name not in self._stored or not (path := self._folder / name).exists():
            return None
        self._stored[name] = self._stored[name]._replace(is_unsent=False)
        return path

    async def delete_unwanted(self, wanted: asyncio.Event) -> None:
        """Delete those that are a day old, and those whose job was removed or retried."""
        while await wanted.wait():
            wanted.clear()
            if self._stored:
                oldest = time.time() - _DAY
                await self._delete([n for n, each in self._stored.items() if each.time < oldest])
                await self._delete(await self._archives.take_discarded(self.disk_id))

    async def _delete(self, names: list[str]) -> None:
        for name in [name for name in names if self._stored.pop(name, None)]:
            with suppress(OSError):
                await asyncio.to_thread(os.unlink, self._folder / name)
