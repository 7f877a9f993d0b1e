"""The layers on this worker's disk: those that are not stored, and that other workers may want."""

import asyncio
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import IO
from weakref import WeakValueDictionary

from farhand_protocol.archive.chunks import Spool
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.store.layers import Upload
from farhand_protocol.store.peers import PIECE, Hold, Wanted
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.faults.owner import NOBODY
from farhand_worker.process.cancelling import in_thread
from farhand_worker.workspaces.disk import Disk

# In seconds. A worker that has asked for nothing for so long is not fetching.
_STALLED_AFTER = 10.0
_LOOK_EVERY = 0.05


class LayerFiles:
    """Its methods raise FarhandError or OSError."""

    def __init__(self, store: WorkerStore, disk: Disk, on_unused: Callable[[], None]) -> None:
        self._store, self._disk, self._on_unused = store, disk, on_unused
        self._folder = disk.path / ".layers"
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._in_use = Counter[str]()
        self._recently_used: set[str] = set()  # Since `tidy` last began.
        self._served_at = 0.0
        self.is_leaving = False

    def serve(self) -> None:
        shutil.rmtree(self._folder / "drafts", ignore_errors=True)
        self._store.peers.serve(self._disk.id, lambda it: NOBODY.start_task(self._obey(it)))

    def has(self, layer: str) -> bool:
        return (self._folder / layer).exists()

    def held(self) -> list[str]:
        return [each.name for each in self._folder.glob("?" * 64)]

    @contextmanager
    def using(self, layers: Sequence[str]) -> Iterator[None]:
        """They are not deleted meanwhile, even if Redis does not know them."""
        self._in_use.update(layers)
        try:
            yield
        finally:
            self._in_use -= Counter(layers)
            self._recently_used.update(layers)
            if layers:
                self._on_unused()

    @contextmanager
    def draft(self) -> Iterator[IO[bytes]]:
        self._folder.mkdir(0o700, exist_ok=True)
        (drafts := self._folder / "drafts").mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=drafts) as file:
            yield file

    def keep(self, draft: IO[bytes], layer: str, offset: int) -> int:
        """Cut the layer off the draft's end. Returns the bytes that it takes once it is stored."""
        if offset:
            with self.draft() as own:
                draft.seek(offset)
                shutil.copyfileobj(draft, own)
                draft.truncate(offset)
                return self.keep(own, layer, 0)
        draft.flush()
        if (spool := Spool(draft)).id != layer:
            raise FarhandError("a layer of it has other chunks than its id says")
        with suppress(FileExistsError):
            os.link(draft.name, self._folder / layer)
        return spool.distinct_size

    async def upload(self, layer: str, *, has_store: bool) -> Upload:
        with self.using([layer]), open(self._folder / layer, "rb") as file:
            spool = await in_thread(Spool, file)
            await self._store.archives.upload(spool, yields=True)
        return Upload(layer, spool.upload_id, 0 if has_store else spool.distinct_size)

    async def fetch(self, layer: str, disks: list[str]) -> None:
        """From another worker. From then on this one holds it too."""
        async with self._locks.setdefault(layer, asyncio.Lock()):
            with self.using([layer]):
                if not self.has(layer):
                    await self._receive(layer, [it for it in disks if it != self._disk.id])
                await self._store.layers.note_held(layer, self._disk.id)

    async def read(self, layer: str) -> AsyncGenerator[bytes]:
        with open(self._folder / layer, "rb", 0) as file:
            while piece := await in_thread(file.read, 4 * PIECE):
                yield piece

    async def tidy(self, *, retries_uploads: bool) -> None:
        """Delete those that are stored or no longer used. With a store, upload the others."""
        self._recently_used.clear()
        for layer, place in (await self._store.layers.locate(self.held())).items():
            if layer in self._in_use or layer in self._recently_used:
                continue
            if place.is_sound or not place.exists:
                await self._delete(layer)
            elif retries_uploads and await self._store.archives.has_store():
                with suppress(FarhandError, OSError):  # The status of its workspace says why.
                    await self._store.layers.note_stored(await self.upload(layer, has_store=True))

    async def hand_over(self, layer: str) -> bool:
        """For a worker that is leaving. Returns whether others can get the layer without it."""
        async with self._locks.setdefault(layer, asyncio.Lock()):
            others = await self._store.other_disks()
            for disk in others:
                if await self._is_safe(layer, others):
                    break
                await self._store.peers.ask_to_hold(disk, Hold(layer, self._disk.id))
                self._served_at = time.monotonic()
                while time.monotonic() - self._served_at < _STALLED_AFTER:
                    if await self._is_safe(layer, others):
                        break
                    await asyncio.sleep(_LOOK_EVERY)
            return await self._is_safe(layer, others)

    async def _delete(self, layer: str) -> None:
        """Its name goes at once, and its blocks in a thread: that can take a second."""
        with suppress(FileNotFoundError):
            descriptor = os.open(self._folder / layer, os.O_RDONLY)
            (self._folder / layer).unlink()
            await in_thread(os.close, descriptor)

    async def _is_safe(self, layer: str, others: list[str]) -> bool:
        place = (await self._store.layers.locate([layer]))[layer]
        return place.is_stored or not place.exists or any(it in others for it in place.online)

    async def _receive(self, layer: str, disks: list[str]) -> None:
        if not disks:
            raise FarhandError("no worker that has its files is online")
        with self.draft() as draft:
            async with aclosing(self._store.peers.fetch(layer, disks)) as pieces:
                async for piece in pieces:
                    await in_thread(draft.write, piece)
            await in_thread(self.keep, draft, layer, 0)

    async def _obey(self, request: Wanted | Hold) -> None:
        try:
            if isinstance(request, Wanted):
                self._served_at = time.monotonic()
                piece = await in_thread(_read_piece, self._folder / request.layer, request.offset)
                await self._store.peers.answer(request, piece)
            elif not self.is_leaving:
                await self.fetch(request.layer, [request.disk])
        except (FarhandError, OSError) as error:  # Its sender asks again, or asks another worker.
            log.warning("the layer %.12s cannot be passed on: %s", request.layer, error)


def _read_piece(path: Path, offset: int) -> bytes:
    with open(path, "rb", 0) as file:
        return os.pread(file.fileno(), PIECE, offset)
