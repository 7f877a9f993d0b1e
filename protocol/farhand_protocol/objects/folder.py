"""A fleet's objects in a folder. Several users may share it, and the power may fail."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from obstore.store import LocalStore

T = TypeVar("T")

# Threads of its own, so that a mount that hangs cannot take those that running jobs need.
_THREADS = ThreadPoolExecutor(16, "store")


class Folder:
    hint = ""

    def __init__(self, root: str, fleet: str) -> None:
        self._top = Path(root, fleet)
        self._store = LocalStore()

    async def create(self) -> None:
        def create() -> None:
            with suppress(FileExistsError):
                self._top.parent.mkdir(0o700)
            _make_like_parent(self._top)

        await _in_thread(create)

    async def put(self, name: str, data: bytes) -> None:
        def put() -> None:
            # This fails if the mount has gone, where obstore would make every parent afresh.
            _make_like_parent((path := self._top / name).parent)
            self._store.put(str(path), data, use_multipart=False)
            # Redis is about to record it as stored, and obstore does not call fsync.
            _flush(path, path.parent.stat().st_mode & 0o666)
            _flush(path.parent)

        await _in_thread(put)

    async def get(self, name: str) -> bytes:
        return await _in_thread((self._top / name).read_bytes)

    async def delete(self, names: Sequence[str]) -> None:
        def delete() -> None:
            for name in names:
                (self._top / name).unlink(missing_ok=True)

        await _in_thread(delete)

    async def sizes(self) -> AsyncIterator[dict[str, int]]:
        async for page in self._store.list(str(self._top), chunk_size=1000):
            yield {each["path"].rpartition("/")[2]: each["size"] for each in page}


def _make_like_parent(folder: Path) -> None:
    """The mode of the store's own folder says who may use it, whatever this process's umask."""
    with suppress(FileExistsError):
        folder.mkdir(mode := folder.parent.stat().st_mode & 0o2777)
        _flush(folder, mode)
        _flush(folder.parent)


def _flush(path: Path, mode: int | None = None) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW * (mode is not None))
    try:
        if mode is not None:
            with suppress(PermissionError):  # Some network file systems have no modes.
                os.fchmod(descriptor, mode)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, work)
