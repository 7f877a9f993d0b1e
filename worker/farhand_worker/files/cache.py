"""The chunks of recent trees, on disk and within a limit."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO
from weakref import WeakValueDictionary

from farhand_protocol.model.sequences import pages
from farhand_protocol.store.archives import CHUNKS_AT_ONCE, ArchiveStore
from farhand_worker.process.cancelling import in_thread

_DISK_BLOCK = 4096


class Cache:
    def __init__(self, archives: ArchiveStore, folder: Path, limit: int) -> None:
        self._archives = archives
        self._folder = folder
        self._room = limit
        self._sizes: OrderedDict[str, int] = OrderedDict()  # The longest unused comes first.
        self._lock = asyncio.Lock()  # For the folder and its sizes.
        # Shards that start together download once, but a slow store holds up no other tree.
        self._downloads = WeakValueDictionary[str, asyncio.Lock]()

    async def copy(self, tree: str, target: IO[bytes]) -> None:
        """Write the tree's compressed chunks in order."""
        downloading = self._downloads.setdefault(tree, asyncio.Lock())
        for page in pages(await self._archives.digests(tree), CHUNKS_AT_ONCE):
            async with downloading:
                async with self._lock:
                    found = await in_thread(partial(self._read, page))
                missing = [digest for digest in page if digest not in found]
                found |= zip(missing, await self._archives.chunks(missing), strict=True)
                async with self._lock:
                    await in_thread(partial(self._write, page, found, target))

    async def empty(self) -> None:
        def drop_all() -> None:
            for digest in list(self._sizes):
                self._drop(digest)

        async with self._lock:
            if self._sizes:
                await in_thread(drop_all)

    def _read(self, digests: Sequence[str]) -> dict[str, bytes]:
        found = {}
        for digest in self._sizes.keys() & digests:
            try:
                found[digest] = (self._folder / digest).read_bytes()
                self._sizes.move_to_end(digest)
            except OSError:
                self._drop(digest)
        return found

    def _write(self, digests: Sequence[str], chunks: dict[str, bytes], target: IO[bytes]) -> None:
        target.writelines(chunks[digest] for digest in digests)
        with suppress(OSError):  # Each time, since a cleaner of old files may have removed it.
            self._folder.mkdir(0o700, exist_ok=True)
        for digest in chunks.keys() - self._sizes.keys():
            self._sizes[digest] = len(chunks[digest]) + _DISK_BLOCK
            self._room -= self._sizes[digest]
            try:
                (self._folder / digest).write_bytes(chunks[digest])
            except OSError:
                self._drop(digest)
        while self._room < 0:
            self._drop(next(iter(self._sizes)))

    def _drop(self, digest: str) -> None:
        self._room += self._sizes.pop(digest)
        with suppress(OSError):
            (self._folder / digest).unlink()
