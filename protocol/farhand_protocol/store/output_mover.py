"""Moves the output of ended jobs from Redis to the store."""

import asyncio
import tempfile
from functools import partial
from typing import IO, TYPE_CHECKING

import msgspec

from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.cursor import Stored
from farhand_protocol.model.errors import CommandRefused, StoreFailed
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.units import KIB
from farhand_protocol.scheduling.rules import WORTH_MOVING
from farhand_protocol.store.archives import ArchiveStore
from farhand_protocol.store.job_entries import JobEntries
from farhand_protocol.store.transactions import expect, milliseconds, transact

if TYPE_CHECKING:
    from farhand_protocol.store.packed_entries import PackedEntries

_JOBS_AT_ONCE, _ENTRIES_AT_ONCE = 8, 32
_CHUNK = 512 * KIB
# In milliseconds. Most output is read, if ever, right after its job's end.
_LEFT_FOR = 5000
# Whoever enqueued a job with plain RQ or Redis reads its stream in Redis.
_LEFT_FOR_OTHER_PRODUCERS = 3_600_000
_FAILED_AGAIN_AFTER = 60_000
# If any of these changes meanwhile, so may the job's entries have.
_WATCHED = "sequence", "attempt", "size", "output", "finished_at"


class OutputMover:
    def __init__(self, pipeline: Pipeline, archives: ArchiveStore) -> None:
        self._call = partial(pipeline.call, retry_for=FOREVER)
        self._transact = partial(transact, pipeline, retry_for=FOREVER)
        self._archives, self._entries = archives, JobEntries(pipeline, archives)

    async def move_due(self) -> bool:
        """Takes a few jobs. Returns whether there were any."""
        time, usage, budget = await self._transact(
            ("TIME",), ("GET", KEY["usage"]), ("HGET", KEY["upkeep"], "budget")
        )
        now, is_crowded = milliseconds(time), budget and int(usage or 0) > int(budget) / 2
        due = "ZRANGEBYSCORE", KEY["unmoved"], 0, now if is_crowded else now - _LEFT_FOR
        ids = map(from_bytes, await self._call(*due, "LIMIT", 0, _JOBS_AT_ONCE))
        results = await asyncio.gather(*(self._try(it, now) for it in ids), return_exceptions=True)
        for error in filter(None, results):
            raise error
        return bool(results)

    async def _try(self, job_id: str, now: int) -> None:
        try:
            await self._move(job_id, now)
        except CommandRefused:  # Its keys are spoilt.
            await self._call("ZREM", KEY["unmoved"], job_id)
        except StoreFailed:
            await self._postpone(job_id, now + _LEFT_FOR)
            raise
        except Exception:  # One job must not hold up the others.
            await self._postpone(job_id, now + _FAILED_AGAIN_AFTER)
            raise

    async def _move(self, job_id: str, now: int) -> None:
        key = KEY["job"] + job_id
        (*seen, is_adopted), is_held = await self._transact(
            ("HMGET", key, *_WATCHED, "adopted"), ("EXISTS", KEY["holds"] + job_id)
        )
        same = [expect(b or "", "HGET", key, a) for a, b in zip(_WATCHED, seen, strict=True)]
        done = "ZREM", KEY["unmoved"], job_id
        if not (ended_at := seen[-1]):
            await self._transact(*same, done)
        elif is_adopted and now < (due := int(ended_at) + _LEFT_FOR_OTHER_PRODUCERS):
            await self._postpone(job_id, due)
        elif is_held:
            await self._transact(("drop_stale_holds", job_id))
            await self._postpone(job_id, now + 1000)
        else:
            with tempfile.TemporaryFile() as file:
                if not (packed := await self._pack(job_id, file)).parts:
                    await self._transact(*same, done)
                    return
                await self._archives.upload(packed)
            unheld = expect(0, "EXISTS", KEY["holds"] + job_id)
            step = "move_output", job_id, packed.id, msgspec.json.encode(packed.parts)
            await self._transact(*same, unheld, step, done)
            await self._transact(("end_upload", packed.upload_id))

    async def _postpone(self, job_id: str, until: int) -> None:
        await self._call("ZADD", KEY["unmoved"], "XX", until, job_id)

    async def _pack(self, job_id: str, file: IO[bytes]) -> "PackedEntries":
        """All its entries, also those that moved before a retry. Or none, if they are small."""
        from farhand_protocol.store.packed_entries import PackedEntries  # Slow to import.

        packed, pending, size, first = PackedEntries(file), list[Stored](), 0, "0-0"
        while page := await self._entries.read(job_id, first, _ENTRIES_AT_ONCE, FOREVER):
            for stored in page:
                pending.append(stored)
                if (size := size + len(stored.header) + len(stored.data)) >= _CHUNK:
                    await asyncio.to_thread(packed.add_chunk, pending)
                    pending, size = [], 0
            if len(page) < _ENTRIES_AT_ONCE:
                break
            first = f"{page[-1].attempt}-{page[-1].number + 1}"
        if pending and (packed.parts or size >= WORTH_MOVING):
            await asyncio.to_thread(packed.add_chunk, pending)
        return packed
