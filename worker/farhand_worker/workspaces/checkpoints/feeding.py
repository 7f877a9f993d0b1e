"""Streams layers to the helper that unpacks them: from this disk, a peer, Redis or the store."""

import asyncio
import re
import socket
from collections import OrderedDict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any

from farhand_protocol.archive.chunks import END_OF_SPOOL, entry_header
from farhand_protocol.model.checkpoints import Layer
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.units import KIB
from farhand_protocol.store.archives import CHUNKS_AT_ONCE
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.sandbox.builder import Shown
from farhand_worker.workspaces.checkpoints.layer_files import LayerFiles
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.tools import Tools

# Each fork unpacks the layers that its base lacks. Those that are this small stay in memory.
SMALL_LAYERS, _MOST_CACHED = 256 * KIB, 64
_DAMAGED = re.compile(r"the chunk ([0-9a-f]{64}) does not match")
_LOST = re.compile(" has (lost|damaged) |are gone from")


class Feeder:
    def __init__(self, store: WorkerStore, tools: Tools, files: LayerFiles) -> None:
        self._store, self._tools, self._files = store, tools, files
        self._cache = OrderedDict[str, bytes]()

    async def unpack(
        self, home: Home, layers: Sequence[Layer], shown: Mapping[str, Shown], **details: object
    ) -> dict[str, Any]:
        """Returns the helper's report. Raises FarhandError or OSError."""
        ids, (ours, theirs) = [each.id for each in layers], socket.socketpair()
        with (
            ours,
            theirs,
            open(theirs.fileno(), "rb", 0, closefd=False) as stream,
            self._files.using(ids),
        ):
            ours.setblocking(False)
            feeding = asyncio.create_task(self._feed(ours, layers))
            try:
                return await self._tools.run_step(
                    "restore", home, stream, shown, layers=ids, **details
                )
            except FarhandError as error:
                self._cache.clear()  # It may hold what was damaged.
                for digest in _DAMAGED.findall(str(error)):
                    await self._report_damage(digest, ids)
                if feeding.done():
                    feeding.result()  # Its error is the cause of the helper's.
                raise
            finally:
                feeding.cancel()
                await asyncio.gather(feeding, return_exceptions=True)

    async def _report_damage(self, digest: str, layers: list[str]) -> None:
        await self._store.archives.distrust([digest])
        for layer in layers:
            with suppress(FarhandError):  # It is not stored.
                if digest in await self._store.archives.digests(layer):
                    await self._store.layers.note_damaged(layer)

    async def _feed(self, connection: socket.socket, layers: Sequence[Layer]) -> None:
        send = asyncio.get_running_loop().sock_sendall
        try:
            for layer in layers:
                async with aclosing(self._read_or_recall(layer)) as pieces:
                    async for piece in pieces:
                        await send(connection, piece)
                await send(connection, END_OF_SPOOL)
        finally:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

    async def _read_or_recall(self, layer: Layer) -> AsyncGenerator[bytes]:
        if layer.id in self._cache:
            yield self._cache[layer.id]
            return
        kept: list[bytes] = []
        async with aclosing(await self._open(layer.id)) as pieces:
            async for piece in pieces:
                if sum(map(len, kept)) <= SMALL_LAYERS:
                    kept.append(piece)
                yield piece
        if sum(map(len, kept)) <= SMALL_LAYERS and not self._files.has(layer.id):
            self._cache[layer.id] = b"".join(kept)
            if len(self._cache) > _MOST_CACHED:
                self._cache.popitem(last=False)

    async def _open(self, layer: str) -> AsyncGenerator[bytes]:
        if not (place := (await self._store.layers.locate([layer]))[layer]).is_stored:
            try:
                await self._files.fetch(layer, place.online)
            except FarhandError:  # Its holder deletes it once it is stored.
                if not (await self._store.layers.locate([layer]))[layer].is_stored:
                    raise
        return self._files.read(layer) if self._files.has(layer) else self._download(layer)

    async def _download(self, layer: str) -> AsyncGenerator[bytes]:
        archives = self._store.archives

        async def fetch(page: Sequence[str]) -> list[bytes]:
            frames = zip(page, await archives.chunks(page, verify=False), strict=True)
            return [it for digest, frame in frames for it in (entry_header(digest, frame), frame)]

        ahead: list[asyncio.Task[list[bytes]]] = []
        try:
            for page in (*pages(await archives.digests(layer), CHUNKS_AT_ONCE), None):
                ahead += [asyncio.create_task(fetch(page))] if page else []
                while len(ahead) > bool(page):
                    for piece in await ahead.pop(0):
                        yield piece
        except FarhandError as error:
            if _LOST.search(str(error)):
                await self._store.layers.note_damaged(layer)
            raise
        finally:
            for task in ahead:
                task.cancel()
            await asyncio.gather(*ahead, return_exceptions=True)
