"""Unpacked images, on disk and within a limit.

An image is a folder named by its key, with its files and a record. It gets that name by a rename
once it is whole, and loses it by a rename before it is removed. Any other folder is a leftover.
"""

import asyncio
import os
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import format_size
from farhand_worker.faults.owner import NOBODY
from farhand_worker.process.cancelling import in_thread, outlast
from farhand_worker.sandbox.namespaces.outer import OuterNamespace
from farhand_worker.sandbox.tenant import Notify

ROOT = "root"
KEY_LENGTH = 32
TAGS = "tags.json"  # The one file among the folders: see images.py.
_RECORD = "image.json"  # Its time of change is the image's last use.
_LINES_KEPT = 1000  # For a job that joins late, or has fallen behind.


class Record(Struct, frozen=True, omit_defaults=True):
    key: str
    ref: str  # Its name, or for a build the archive of its Dockerfile.
    size: int
    env: dict[str, str]
    user: str = ""
    workdir: str = ""
    digest: str = ""  # For a build, each base as `NAME@DIGEST`, with spaces between them.
    start: dict[str, list[str]] = {}  # Its `entrypoint` and its `command`.


class Draft(NamedTuple):
    """An empty folder, in which an image is to be made. Its files go to `ROOT`."""

    folder: Path
    say: Notify
    check_size: Callable[[int], None]  # It raises if an image of that size cannot be kept.
    measure: Callable[[], Awaitable[int]]


Make = Callable[[Draft], Awaitable[Record]]


@dataclass
class _Making:
    task: asyncio.Task[Record | Exception] = field(init=False)
    lines: list[str] = field(default_factory=list)
    listeners: dict[asyncio.Event, Notify] = field(default_factory=dict)

    def say(self, line: str) -> None:
        self.lines = [*self.lines[-_LINES_KEPT:], line]
        for notify in self.listeners.values():
            notify(line)

    def wake(self, _: object) -> None:
        for ended in self.listeners:
            ended.set()


class Cache:
    def __init__(
        self, folder: Path, limit: int, outer: OuterNamespace, in_use: Callable[[], set[str]]
    ) -> None:
        """`outer` can delete any image. The keys that `in_use` gives are never dropped."""
        self.folder = folder.absolute()
        self._limit = limit
        self._outer = outer
        self._in_use = in_use
        self.records: OrderedDict[str, Record] = OrderedDict()  # The longest unused comes first.
        self._is_loaded = self._is_trimmed = False
        self._making: dict[str, _Making] = {}
        self._lock = asyncio.Lock()  # Held while a folder gets or loses a key as its name.

    async def load(self) -> None:
        if not self._is_loaded:
            async with self._lock:
                if not self._is_loaded:
                    records, leftovers = await in_thread(self._scan)
                    self.records.update((each.key, each) for each in records)
                    if leftovers:
                        await self._outer.remove(*leftovers)
                    self._is_loaded = True

    async def get(self, key: str, make: Make, progress: Notify) -> Record:
        """Jobs that want the same image share its making, which ends with the last of them."""
        await self.load()
        if not self._is_trimmed:  # The limit may be lower than it was.
            self._is_trimmed = True
            async with self._lock:
                await self._trim(key)
        return self._find(key) or await self._join(key, make, progress)

    def _scan(self) -> tuple[list[Record], list[Path]]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        found, leftovers = [], []
        for path in list(self.folder.iterdir()):
            try:
                record = msgspec.json.decode((path / _RECORD).read_bytes(), type=Record)
            except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
                record = None
            if record and record.key == path.name:
                found.append(((path / _RECORD).stat().st_mtime_ns, record))
            elif path.name != TAGS:
                leftovers.append(path)
        return [record for _, record in sorted(found, key=lambda pair: pair[0])], leftovers

    def _find(self, key: str) -> Record | None:
        if key in self.records:
            self.records.move_to_end(key)
            with suppress(OSError):
                os.utime(self.folder / key / _RECORD)
            if not (self.folder / key / ROOT).is_dir():
                del self.records[key]
        return self.records.get(key)

    async def _join(self, key: str, make: Make, progress: Notify) -> Record:
        if not (making := self._making.get(key)) or making.task.done():
            making = self._making[key] = _Making()
            # It may outlive the job that asked first, so its faults must not go to that job.
            NOBODY.call(self._start, making, key, make)
        making.listeners[ended := asyncio.Event()] = progress
        try:
            for line in making.lines:
                progress(line)
            await ended.wait()
        finally:
            del making.listeners[ended]
            if not making.listeners:
                if self._making.get(key) is making:
                    del self._making[key]
                making.task.cancel()
                await outlast(making.task)
        if isinstance(result := making.task.result(), Exception):
            raise result
        return result

    def _start(self, making: _Making, key: str, make: Make) -> None:
        async def run() -> Record | Exception:
            try:
                return await self._make(key, make, making.say)
            except Exception as error:
                return error  # For each waiter to raise.

        making.task = asyncio.create_task(run())
        making.task.add_done_callback(making.wake)

    async def _make(self, key: str, make: Make, say: Notify) -> Record:
        folder = self._spare_path()
        measure = partial(self._outer.measure, folder)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # Somebody may have removed it.
            folder.mkdir()
            record = await make(Draft(folder, say, partial(self._check_size, key), measure))
            record = replace(record, key=key, size=await measure())
            await in_thread((folder / _RECORD).write_bytes, msgspec.json.encode(record))
            # Or a power cut could leave an image that looks whole, with empty files.
            await self._outer.run("sync", "-f", folder)
            # Not cancelled half-way, or the records would not match the folders.
            await outlast(admission := asyncio.create_task(self._admit(folder, record)))
            admission.result()
        finally:
            await self._outer.remove(folder)
        say(f"ready, {format_size(record.size)} on disk")
        return self.records.get(key, record)

    async def _admit(self, folder: Path, record: Record) -> None:
        async with self._lock:
            if (
                record.key not in self.records
            ):  # Or it is from a making that was cancelled as it ended.
                self._check_size(record.key, record.size)
                await self._drop(record.key)  # What is left of a damaged one.
                folder.rename(self.folder / record.key)
                self.records[record.key] = record
                await self._trim(record.key)

    def _check_size(self, key: str, size: int) -> None:
        others = self._in_use() - {key}
        held = sum(each.size for each in self.records.values() if each.key in others)
        if size + held > self._limit:
            taken = f", of which images in use take {format_size(held)}" if held else ""
            raise FarhandError(
                f"it needs at least {format_size(size)}, and the worker's cache holds "
                f"{format_size(self._limit)}{taken}; raise `worker --image-cache`"
            )

    async def _trim(self, keep: str) -> None:
        while sum(record.size for record in self.records.values()) > self._limit:
            held = self._in_use() | {keep}  # Each time, since jobs start while one is removed.
            if not (key := next((each for each in self.records if each not in held), None)):
                return
            del self.records[key]
            await self._drop(key)

    async def _drop(self, key: str) -> None:
        with suppress(FileNotFoundError):
            await self._outer.remove((self.folder / key).rename(self._spare_path()))

    def _spare_path(self) -> Path:
        # As long as a key, so that no path in it passes the system's limit by a rename.
        return self.folder / f"part-{uuid.uuid4().hex}"[:KEY_LENGTH]
