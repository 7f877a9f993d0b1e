"""Writes archives' chunks to the store, and reads them back.

An object's name is its chunk's digest and a token. A chunk that is needed again after its last
user has gone gets a new token, so no deletion, however late it arrives, can hit it.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

import zstandard

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.model.errors import StoreFailed
from farhand_protocol.model.names import new_id
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.units import MIB
from farhand_protocol.objects.place import Place
from farhand_protocol.store.sendable import Sendable
from farhand_protocol.store.transactions import transact

T = TypeVar("T")

# While one lane talks to Redis or reads its next page, the other keeps the store busy.
_LANES, _PAGE = 2, 16
_READS = 3
# More than any chunk, so that a damaged frame cannot take all memory.
_MOST_UNPACKED = 16 * MIB


class _Expired(Exception):
    """Redis has forgotten the upload, or the fleet has another store."""


class StoredChunks:
    def __init__(self, pipeline: Pipeline, retry_for: float, place: Place) -> None:
        self._run = partial(pipeline.run, retry_for=retry_for)
        self._transact = partial(transact, pipeline, retry_for=retry_for)
        self._place = place

    async def send(self, spool: Sendable, digests: Sequence[str]) -> bool:
        """False if the upload must begin again."""
        await self._place.require_marker()
        waiting, reading = iter(pages(digests, _PAGE)), asyncio.Lock()
        try:
            await _all(self._send_pages(spool, waiting, reading) for _ in range(_LANES))
        except _Expired:
            return False
        return True

    async def _send_pages(
        self, spool: Sendable, waiting: Iterator[Sequence[str]], reading: asyncio.Lock
    ) -> None:
        terms = spool.upload_id, self._place.url, self._place.fleet
        for page in waiting:
            tokens = await self._run("name_chunks", *terms, new_id(), *page, adds=True)
            if tokens is None:
                raise _Expired
            wanted = {a: from_bytes(b) for a, b in zip(page, tokens, strict=True) if b}
            async with reading:  # A spool has one position.
                frames = await asyncio.to_thread(list, map(spool.read, wanted))
            await _all(map(self._place.put, map(object_name, wanted, wanted.values()), frames))
            written = zip(wanted, wanted.values(), (str(len(it)) for it in frames), strict=True)
            if not await self._run("confirm_chunks", *terms, *chain.from_iterable(written)):
                raise _Expired

    async def fetch(self, entries: dict[str, bytes], *, verify: bool) -> list[bytes | None]:
        """Takes each digest with its entry in Redis. Gives None for one that has gone since."""
        return await _all(self._fetch(*each, verify) for each in entries.items())

    async def _fetch(self, digest: str, entry: bytes, verify: bool) -> bytes | None:
        token = from_bytes(entry).partition(" ")[0]
        name = object_name(digest, token)
        for _ in range(_READS):
            frame = await self._place.get(name)
            if frame and (not verify or await asyncio.to_thread(_is_sound, frame, digest)):
                return frame
        await self._place.require_marker()
        if await self._transact(("doubt_chunk", digest, token)) == [None]:
            return None
        raise StoreFailed(
            f"the store {self._place.url} has {'lost' if frame is None else 'damaged'} "
            f"{self._place.fleet}/{name}; sending the same files again repairs it"
        )


def object_name(digest: str, token: str) -> str:
    return f"{digest[:2]}/{digest}.{token}"


def _is_sound(frame: bytes, digest: str) -> bool:
    try:
        if zstandard.frame_content_size(frame) > _MOST_UNPACKED:
            return False
        plain = zstandard.ZstdDecompressor().decompress(
            frame, max_output_size=_MOST_UNPACKED, allow_extra_data=False
        )
    except zstandard.ZstdError:
        return False
    return hashlib.sha256(plain).hexdigest() == digest


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but a failure stops the others."""
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
