"""Reads a job's entries, whether they are in its stream or have moved to the store.

Moved entries are an archive, each chunk of which is a MessagePack array of whole entries.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator
from typing import NamedTuple

import msgspec

from farhand_protocol.connection.pipeline import RETRY_FOR, Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.cursor import Stored
from farhand_protocol.model.errors import FarhandError, StoreFailed
from farhand_protocol.store.archives import ArchiveStore

_CHUNKS_CACHED = 8
_PAGE = 32


class Part(NamedTuple):
    """A chunk of moved entries, and the id of its last one."""

    attempt: int
    number: int
    digest: str


class JobEntries:
    def __init__(self, pipeline: Pipeline, archives: ArchiveStore) -> None:
        self._pipeline, self._archives = pipeline, archives
        self._cache: OrderedDict[str, list[Stored]] = OrderedDict()

    async def read(self, job_id: str, first: str, count: int, retry_for: float) -> list[Stored]:
        """Fewer than `count` means that there are no more."""
        while True:
            command = "XRANGE", KEY["events"] + job_id, first, "+", "COUNT", count
            recent, index = await self._with_index(job_id, command, retry_for)
            if not index:
                return recent
            start, parts, found = tuple(map(int, first.split("-"))), _parts(index), list[Stored]()
            try:
                for part in parts:
                    if part[:2] >= start and len(found) < count:
                        found += (it for it in await self._load(part) if it[:2] >= start)
            except FarhandError:
                if await self._index(job_id, retry_for) == index:
                    raise
                continue  # It has been removed, or moved again after a retry.
            return [*found, *(it for it in recent if it[:2] > parts[-1][:2])][:count]

    async def newest_first(self, job_id: str) -> AsyncGenerator[Stored]:
        last, reached = "+", (float("inf"), 0)
        while True:
            command = "XREVRANGE", KEY["events"] + job_id, last, "-", "COUNT", _PAGE
            recent, index = await self._with_index(job_id, command, RETRY_FOR)
            if not recent:
                break
            for stored in recent:
                yield stored
            reached = recent[-1][:2]
            last = f"({reached[0]}-{reached[1]}"
        for part in reversed(_parts(index) if index else []):
            for stored in reversed(await self._load(part)):
                if stored[:2] < reached:
                    yield stored

    async def _with_index(
        self, job_id: str, command: tuple[str | int, ...], retry_for: float
    ) -> tuple[list[Stored], bytes | None]:
        """The index is read last, so it has whatever had left the stream."""
        entries = self._pipeline.call(*command, retry_for=retry_for)
        index = self._index(job_id, retry_for)
        try:
            return [Stored.from_reply(*each) for each in await entries], await index
        finally:
            index.cancel()

    def _index(self, job_id: str, retry_for: float) -> asyncio.Future[bytes | None]:
        return self._pipeline.call("GET", KEY["moved"] + job_id, retry_for=retry_for)

    async def _load(self, part: Part) -> list[Stored]:
        if (entries := self._cache.pop(part.digest, None)) is None:
            import zstandard  # Most readers never need it.

            [frame] = await self._archives.chunks([part.digest])
            entries = msgspec.msgpack.decode(zstandard.decompress(frame), type=list[Stored])
        self._cache[part.digest] = entries
        if len(self._cache) > _CHUNKS_CACHED:
            self._cache.popitem(last=False)
        return entries


def _parts(index: bytes) -> list[Part]:
    try:
        return msgspec.json.decode(index, type=list[Part])
    except msgspec.DecodeError:
        raise StoreFailed("Redis's index of that job's output is damaged") from None
