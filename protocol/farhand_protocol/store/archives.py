"""Archives, for clients and workers alike. Their chunks are in the store, or else in Redis."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.connection.transport import Argument
from farhand_protocol.keys import FORMAT_VERSION, KEY
from farhand_protocol.model.errors import FarhandError, RedisFull
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.units import format_size
from farhand_protocol.scheduling.rules import UPLOAD_EXPIRY
from farhand_protocol.store.eviction import Evictor
from farhand_protocol.store.records import job_status
from farhand_protocol.store.replies import HOW_TO_MAKE_ROOM, job_is_gone
from farhand_protocol.store.salvage import reader
from farhand_protocol.store.sendable import Sendable
from farhand_protocol.store.store_setting import StoreSetting
from farhand_protocol.store.transactions import Fence, Step, expect, milliseconds, transact

if TYPE_CHECKING:
    from farhand_protocol.objects.place import Place
    from farhand_protocol.store.stored_chunks import StoredChunks

# Few enough that output on the same connection does not wait long.
CHUNKS_AT_ONCE = 8
_TRIES = 3
# Redis serves nobody else during a script, so each takes no more digests than this.
_PAGE = 500
_MOST_DISCARDED = 5000


class JobFiles(msgspec.Struct):
    """What a job's record says of the files of its last attempt."""

    files: str | None = None  # The archive of those that it has sent.
    kept_on: str | None = None  # The data folder of the worker that keeps some.
    kept_as: str | None = None
    uncollected: bool = False  # Some are in neither place.
    collects: bool = False
    tree: str | None = None  # What the job was synced from.


_decode_files = reader(JobFiles)


class ArchiveStore:
    """`retry_for` is for uploads. A download outlasts any outage of Redis, but not of the store."""

    def __init__(self, pipeline: Pipeline, retry_for: float) -> None:
        self._pipeline = pipeline
        self._retry_for = retry_for
        self._call = partial(pipeline.call, retry_for=retry_for)
        self._transact = partial(transact, pipeline, retry_for=retry_for)
        self.setting = StoreSetting(pipeline, retry_for)
        self._setting_for_reads = StoreSetting(pipeline, FOREVER)

    async def has_store(self) -> bool:
        return await self.setting.exists()

    async def upload(
        self, spool: Sendable, fence: Fence | None = None, *, yields: bool = False
    ) -> None:
        """Send the chunks that the fleet lacks. They stay for a minute, or until a job takes them.

        With an attempt's `fence`, they stay for as long as that attempt does. Without a store, an
        upload that `yields` is refused before it could crowd out jobs.
        """
        renewing = asyncio.create_task(self.keep_renewing(spool.upload_id))
        try:
            for _ in range(_TRIES):
                if await self._try_upload(spool, fence, yields):
                    return
            raise FarhandError("the upload stalled for too long")
        except BaseException:
            with suppress(FarhandError):  # The client is closed, and the upload will expire.
                await asyncio.wait([self._transact(("end_upload", spool.upload_id))], timeout=1)
            raise
        finally:
            renewing.cancel()

    async def keep_renewing(self, upload: str) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(UPLOAD_EXPIRY / 4000)
            with suppress(FarhandError):
                await self._renew(upload)

    async def _renew(self, upload: str) -> bool:
        """Returns whether it has yet to expire."""
        expiry = milliseconds(await self._call("TIME")) + UPLOAD_EXPIRY
        renewal = "ZADD", KEY["uploads"], "XX", expiry, upload
        return bool((await self._transact(renewal, ("ZSCORE", KEY["uploads"], upload)))[1])

    async def _try_upload(self, spool: Sendable, fence: Fence | None, yields: bool) -> bool:
        """False if Redis has dropped or forgotten the archive meanwhile."""
        missing, place = await asyncio.gather(self._open(spool, fence), self.setting.place())
        if missing and place:
            is_sent = await self._in_store(place, self._retry_for).send(spool, missing)
            return is_sent and await self._renew(spool.upload_id)
        kind = "yielding" if yields else "collected" if fence else ""
        for page in pages(missing, CHUNKS_AT_ONCE):
            verdicts = await self._store(spool, page, kind, "")
            if b"crowded" in verdicts:
                evictor = Evictor(self._pipeline, self._retry_for)
                live = await evictor.make_room(for_files=not yields)
                verdicts = await self._store(spool, page, kind, live)
            for verdict in verdicts:
                if verdict == b"expired":
                    return False
                if verdict != b"stored":
                    raise RedisFull(
                        f"the files do not fit: Farhand's data has reached its limit of "
                        f"{format_size(verdict)} (worker --max-data); {HOW_TO_MAKE_ROOM}"
                    )
        return True

    def _in_store(self, place: "Place", retry_for: float) -> "StoredChunks":
        from farhand_protocol.store.stored_chunks import StoredChunks  # Slow to import.

        return StoredChunks(self._pipeline, retry_for, place)

    async def _open(self, spool: Sendable, fence: Fence | None) -> list[str]:
        """Begin the upload, which uses the archive. Return the digests that the fleet lacks."""
        upload, digests, run = spool.upload_id, spool.digests, self._transact
        archive, distinct = upload.partition(":")[0], list(dict.fromkeys(digests))
        key, time = KEY["archive"] + archive, await self._call("TIME")
        renewal = "ZADD", KEY["uploads"], milliseconds(time) + UPLOAD_EXPIRY, upload
        beginning = expect("", "ZSCORE", KEY["uploads"], upload), renewal, ("use", archive)
        creation: list[Step] = [
            ("HSET", key, "chunks", "".join(digests), "users", 0, "counted", 0),
            ("INCRBY", KEY["usage"], 64 * len(digests)),
            ("SET", KEY["format"], FORMAT_VERSION, "NX"),
        ]
        # Only one of the first two takes effect, and neither after a lost reply.
        calls = [
            run(expect(0, "EXISTS", key), *creation, *beginning[1:]),
            run(expect(1, "EXISTS", key), *beginning),
        ]
        if fence:
            job, owned = KEY["job"] + fence.job, fence.guards
            is_free = expect(0, "HEXISTS", job, "files"), expect(1, "EXISTS", key)
            calls.append(run(*owned, *is_free, ("use", archive), ("HSET", job, "files", archive)))
        # A page at a time, since Redis would run all that a connection has sent in one go.
        await asyncio.gather(*calls, run(*_counting(key, digests, 0)))
        for start in range(_PAGE, len(digests), _PAGE):
            await run(*_counting(key, digests, start))
        # Now that they are counted, none that is found can be deleted.
        return [it for page in pages(distinct, _PAGE) for it in await self._missing(page)]

    async def _missing(self, digests: Sequence[str]) -> list[str]:
        entries, *in_redis = await self._transact(
            ("HMGET", KEY["objects"], *digests), *(("EXISTS", KEY["chunk"] + it) for it in digests)
        )
        # An entry has a size after its token once the chunk has been written.
        found = zip(digests, entries, in_redis, strict=True)
        return [it for it, entry, is_here in found if not (is_here or b" " in (entry or b""))]

    async def _store(self, spool: Sendable, digests: Sequence[str], *terms: Argument) -> list[Any]:
        run = partial(self._pipeline.run, "store_chunk", retry_for=self._retry_for, adds=True)
        return await asyncio.gather(
            *(run(spool.upload_id, it, spool.read(it), *terms) for it in digests)
        )

    async def of_job(self, job_id: str) -> tuple[JobStatus, JobFiles]:
        [found] = await self._pipeline.run("status", job_id, retry_for=FOREVER)
        if not found:
            raise job_is_gone(job_id)
        return job_status(job_id, *found), _decode_files(found[0])

    async def note_fetched(self, job_id: str, archive: str) -> None:
        """Someone has written the job's collected files, so it may be evicted again."""
        key, run = KEY["job"] + job_id, self._transact
        same = expect(archive, "HGET", key, "files")
        replies = await run(same, ("HSET", key, "fetched", 1), ("ZSCORE", KEY["unfetched"], job_id))
        if replies and (ended_at := replies[1]):
            moving = ("ZREM", KEY["unfetched"], job_id), ("ZADD", KEY["ended"], ended_at, job_id)
            await run(expect(ended_at, "ZSCORE", KEY["unfetched"], job_id), *moving)

    async def take_discarded(self, disk: str) -> list[str]:
        """The names of the kept files that this data folder should delete, each once."""
        key, call = KEY["discarded"] + disk, partial(self._pipeline.call, retry_for=FOREVER)
        if names := (await call("SMEMBERS", key))[:_MOST_DISCARDED]:
            await call("SREM", key, *names)
        return [name.decode(errors="replace") for name in names]

    async def digests(self, archive: str) -> list[str]:
        key = KEY["archive"] + archive
        joined = await self._pipeline.call("HGET", key, "chunks", retry_for=FOREVER)
        if joined is None:
            raise _gone()
        return re.findall("[0-9a-f]{64}", joined.decode(errors="replace"))

    async def chunks(self, digests: Sequence[str], *, verify: bool = True) -> list[bytes]:
        """Their zstd frames. Without `verify`, the caller checks them and reports to `distrust`."""
        if not (distinct := list(dict.fromkeys(digests))):
            return []
        call = partial(self._pipeline.call, retry_for=FOREVER)
        entries, place, *in_redis = await asyncio.gather(
            call("HMGET", KEY["objects"], *distinct),
            self._setting_for_reads.place(),
            *(call("GET", KEY["chunk"] + digest) for digest in distinct),
        )
        found = dict(zip(distinct, in_redis, strict=True))
        wanted = {a: b for a, b in zip(distinct, entries, strict=True) if b and not found[a]}
        if wanted and place:
            frames = await self._in_store(place, FOREVER).fetch(wanted, verify=verify)
            found |= zip(wanted, frames, strict=True)
        if not all(found.values()):
            raise _gone()
        return [found[digest] for digest in digests]

    async def distrust(self, digests: Sequence[str]) -> None:
        """Has the next upload of these chunks write them to the store again."""
        for page in pages(digests, _PAGE):
            await self._transact(*(("doubt_chunk", digest) for digest in page))


def _counting(key: str, digests: Sequence[str], start: int) -> list[Step]:
    """Counts a page of an archive's chunks as used, unless another upload has done so."""
    end = start + _PAGE
    return [
        expect(start, "HGET", key, "counted"),
        *(("HINCRBY", KEY["chunks"], each, 1) for each in digests[start:end]),
        ("HSET", key, "counted", end) if end < len(digests) else ("HDEL", key, "counted"),
    ]


def _gone() -> FarhandError:
    return FarhandError("the files are gone from Redis")
