"""Archives in Redis, for clients and workers alike."""

import asyncio
import re
from collections.abc import Sequence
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
from farhand_protocol.store.transactions import Fence, Step, expect, milliseconds, transact

if TYPE_CHECKING:
    from farhand_protocol.archive.chunks import Spool

# Few enough that output on the same connection does not wait long.
CHUNKS_AT_ONCE = 8
_TRIES = 3
_MOST_DISCARDED = 5000


class JobFiles(msgspec.Struct):
    """What a job's record says of the files of its last attempt."""

    files: str | None = None  # The archive of those that Redis has.
    kept_on: str | None = None  # The data folder of the worker that keeps some.
    kept_as: str | None = None
    uncollected: bool = False  # Some are in neither place.
    collects: bool = False
    tree: str | None = None  # What the job was synced from.


_decode_files = reader(JobFiles)


class ArchiveStore:
    """`retry_for` is for uploads. A download outlasts any outage."""

    def __init__(self, pipeline: Pipeline, retry_for: float) -> None:
        self._pipeline = pipeline
        self._retry_for = retry_for

    async def upload(self, spool: "Spool", fence: Fence | None = None) -> None:
        """Send the chunks that Redis lacks. They stay for a minute, or until a job takes them.

        With an attempt's `fence`, they stay for as long as that attempt does.
        """
        for _ in range(_TRIES):
            if await self._try_upload(spool, fence):
                return
        raise FarhandError("the upload stalled for too long")

    async def _try_upload(self, spool: "Spool", fence: Fence | None) -> bool:
        """False if Redis has dropped or forgotten the archive meanwhile."""
        missing = await self._open(spool, fence)
        for page in pages(missing, CHUNKS_AT_ONCE):
            verdicts = await self._store(spool, page, +bool(fence), "")
            if b"crowded" in verdicts:
                live = await Evictor(self._pipeline, self._retry_for).make_room(for_files=True)
                verdicts = await self._store(spool, page, +bool(fence), live)
            for verdict in verdicts:
                if verdict == b"expired":
                    return False
                if verdict != b"stored":
                    raise RedisFull(
                        f"the files do not fit: Farhand's data has reached its limit of "
                        f"{format_size(verdict)} (worker --max-data); {HOW_TO_MAKE_ROOM}"
                    )
        return True

    async def _open(self, spool: "Spool", fence: Fence | None) -> list[str]:
        """Begin the upload, which uses the archive. Return the digests that Redis lacks."""
        upload, digests = spool.upload_id, spool.digests
        archive, distinct = upload.partition(":")[0], list(dict.fromkeys(digests))
        key, run = (
            KEY["archive"] + archive,
            partial(transact, self._pipeline, retry_for=self._retry_for),
        )
        time = await self._pipeline.call("TIME", retry_for=self._retry_for)
        renewal = "ZADD", KEY["uploads"], milliseconds(time) + UPLOAD_EXPIRY, upload
        beginning = expect("", "ZSCORE", KEY["uploads"], upload), renewal, ("use", archive)
        creation: list[Step] = [("HSET", key, "chunks", "".join(digests), "users", 0)]
        creation += (
            ("INCRBY", KEY["usage"], 64 * len(digests)),
            ("SET", KEY["format"], FORMAT_VERSION, "NX"),
        )
        creation += (("HINCRBY", KEY["chunks"], each, 1) for each in digests)
        # Only one of the first two takes effect, and neither after a lost reply.
        calls = [
            run(expect(0, "EXISTS", key), *creation, *beginning[1:]),
            run(expect(1, "EXISTS", key), *beginning),
        ]
        if fence:
            job, owned = KEY["job"] + fence.job, fence.guards
            is_free = expect(0, "HEXISTS", job, "files"), expect(1, "EXISTS", key)
            calls.append(run(*owned, *is_free, ("use", archive), ("HSET", job, "files", archive)))
        stored, *_ = await asyncio.gather(
            run(*(("EXISTS", KEY["chunk"] + it) for it in distinct)), *calls
        )
        return [each for each, is_stored in zip(distinct, stored, strict=True) if not is_stored]

    async def _store(self, spool: "Spool", digests: Sequence[str], *terms: Argument) -> list[Any]:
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
        key, run = KEY["job"] + job_id, partial(transact, self._pipeline, retry_for=self._retry_for)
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

    async def chunks(self, digests: Sequence[str]) -> list[bytes]:
        replies = [
            self._pipeline.call("GET", KEY["chunk"] + digest, retry_for=FOREVER)
            for digest in digests
        ]
        if None in (found := await asyncio.gather(*replies)):
            raise _gone()
        return found


def _gone() -> FarhandError:
    return FarhandError("the files are gone from Redis")
