"""Unpacked images, on disk and within a limit.

An image is a folder named by its key, with its files and a record. It gets that name by a rename
once it is whole, and loses it by a rename before it is removed. Any other folder is a leftover.
"""

import asyncio
import hashlib
import os
import shutil
import uuid
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import format_size
from farhand_worker.faults.owner import NOBODY
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.images.files import (
    flush,
    hand_over,
    in_thread,
    measure,
    outlast,
    remove,
)
from farhand_worker.sandbox.images.pulling import ROOT, Pull
from farhand_worker.sandbox.images.refs import Layout, read_ref

_RECORD = "image.json"  # Its time of change is the image's last use.
_KEY_LENGTH = 32


class Image(NamedTuple):
    root: Path
    env: dict[str, str]


class _Record(Struct, frozen=True):
    key: str
    ref: str
    size: int
    env: dict[str, str]


@dataclass
class _SharedPull:
    task: asyncio.Task[_Record | Exception] = field(init=False)
    lines: list[str] = field(default_factory=list)
    waiters: set[asyncio.Event] = field(default_factory=set)

    def say(self, line: str) -> None:
        self.lines.append(line)
        self.wake()

    def wake(self, _: object = None) -> None:
        for waiter in self.waiters:
            waiter.set()


def missing_tools() -> list[str]:
    return [name for name in ("skopeo", "umoci") if not shutil.which(name)]


class Images:
    def __init__(
        self,
        folder: Path,
        limit: int,
        pool: KeeperPool,
        env: dict[bytes, bytes],
        owner: tuple[int, int] | None,
        in_use: Callable[[], set[str]],
    ) -> None:
        """`owner` gets all the files. The keys that `in_use` gives are never dropped."""
        self._folder = folder.absolute()
        self._limit = limit
        self._pool = pool
        self._env = env
        self._owner = owner
        self._in_use = in_use
        self._records: OrderedDict[str, _Record] = OrderedDict()  # The longest unused comes first.
        self._is_loaded = False
        self._pulls: dict[str, _SharedPull] = {}
        self._lock = asyncio.Lock()  # Held while a folder gets or loses a key as its name.

    def key_of(self, ref: str) -> str:
        digest = hashlib.sha256(ascii((ref, self._owner)).encode())
        if isinstance(source := read_ref(ref), Layout):
            with suppress(OSError, ValueError):  # The pull will say what is wrong.
                digest.update(source.read("index.json"))
        return digest.hexdigest()[:_KEY_LENGTH]

    async def get(self, ref: str, key: str, progress: Callable[[str], None]) -> Image:
        try:
            if not self._is_loaded:
                await self._load(key)
            record = await self._find(key) or await self._join_pull(ref, key, progress)
        except (FarhandError, OSError) as error:
            raise FarhandError(f"cannot pull the image {ref}: {error}") from None
        return Image(self._folder / key / ROOT, dict(record.env))

    async def _load(self, wanted: str) -> None:
        async with self._lock:
            if not self._is_loaded:
                self._records.update((each.key, each) for each in await in_thread(self._scan))
                self._is_loaded = True
                await self._trim(wanted)  # The limit may be lower than it was.

    def _scan(self) -> list[_Record]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        found = []
        for path in list(self._folder.iterdir()):
            try:
                record = msgspec.json.decode((path / _RECORD).read_bytes(), type=_Record)
            except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
                record = None
            if record and record.key == path.name:
                found.append(((path / _RECORD).stat().st_mtime_ns, record))
            else:
                remove(path)
        return [record for _, record in sorted(found, key=lambda pair: pair[0])]

    async def _find(self, key: str) -> _Record | None:
        if key in self._records:
            self._records.move_to_end(key)
            if not await in_thread(_note_use, self._folder / key):
                self._records.pop(key, None)
        return self._records.get(key)

    async def _join_pull(self, ref: str, key: str, progress: Callable[[str], None]) -> _Record:
        if not (pull := self._pulls.get(key)) or pull.task.done():
            pull = self._pulls[key] = _SharedPull()
            # It may outlive the job that asked first, so its faults must not go to that job.
            NOBODY.call(self._start, pull, ref, key)
        pull.waiters.add(news := asyncio.Event())
        told = 0
        try:
            while True:
                news.clear()
                for line in pull.lines[told:]:
                    told += 1
                    progress(line)
                if pull.task.done():
                    break
                await news.wait()
        finally:
            pull.waiters.remove(news)
            if not pull.waiters:
                if self._pulls.get(key) is pull:
                    del self._pulls[key]
                pull.task.cancel()
                await outlast(pull.task)
        if isinstance(result := pull.task.result(), Exception):
            raise result
        return result

    def _start(self, pull: _SharedPull, ref: str, key: str) -> None:
        async def run() -> _Record | Exception:
            try:
                return await self._pull(ref, key, lambda line: pull.say(f"image {ref}: {line}"))
            except Exception as error:
                return error  # For each waiter to raise.

        pull.task = asyncio.create_task(run())
        pull.task.add_done_callback(pull.wake)

    async def _pull(self, ref: str, key: str, say: Callable[[str], None]) -> _Record:
        say("pulling")
        folder = self._spare_path()
        try:
            await in_thread(self._make, folder)
            check_size = partial(self._check_size, key)
            env = await Pull(ref, folder, self._pool, self._env, say, check_size).run()
            await in_thread(hand_over, folder / ROOT, self._owner)
            record = _Record(key, ref, (await in_thread(measure, folder)).size, env)
            await in_thread((folder / _RECORD).write_bytes, msgspec.json.encode(record))
            await in_thread(flush, folder)
            # Not cancelled half-way, or the records would not match the folders.
            await outlast(admission := asyncio.create_task(self._admit(folder, record)))
            if refusal := admission.result():
                raise refusal
        finally:
            await in_thread(remove, folder)
        say(f"ready, {format_size(record.size)} on disk")
        return self._records.get(key, record)

    def _make(self, folder: Path) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # Somebody may have removed it.
        folder.mkdir()
        folder.chmod(0o711)

    async def _admit(self, folder: Path, record: _Record) -> Exception | None:
        async with self._lock:
            if record.key in self._records:  # From a pull that was cancelled as it ended.
                return None
            try:
                self._check_size(record.key, record.size)
                await in_thread(self._drop, record.key)  # What is left of a damaged one.
                await in_thread(folder.rename, self._folder / record.key)
                self._records[record.key] = record
                await self._trim(record.key)
            except (FarhandError, OSError) as error:
                return error
        return None

    def _check_size(self, key: str, size: int) -> None:
        others = self._in_use() - {key}
        held = sum(each.size for each in self._records.values() if each.key in others)
        if size + held > self._limit:
            taken = f", of which images in use take {format_size(held)}" if held else ""
            raise FarhandError(
                f"it needs at least {format_size(size)}, and the worker's cache holds "
                f"{format_size(self._limit)}{taken}; raise `worker --image-cache`"
            )

    async def _trim(self, keep: str) -> None:
        while sum(record.size for record in self._records.values()) > self._limit:
            held = self._in_use() | {keep}  # Each time, since jobs start while one is removed.
            if not (key := next((each for each in self._records if each not in held), None)):
                return
            del self._records[key]
            await in_thread(self._drop, key)

    def _drop(self, key: str) -> None:
        with suppress(FileNotFoundError):
            remove((self._folder / key).rename(self._spare_path()))

    def _spare_path(self) -> Path:
        # As long as a key, so that no path in it passes the system's limit by a rename.
        return self._folder / f"part-{uuid.uuid4().hex}"[:_KEY_LENGTH]


def _note_use(folder: Path) -> bool:
    """Return whether the image is still there."""
    with suppress(OSError):
        os.utime(folder / _RECORD)
    return (folder / ROOT).is_dir()
