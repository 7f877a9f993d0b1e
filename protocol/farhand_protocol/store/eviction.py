"""Deletes the ended jobs, and forgets the outcomes, that scheduling/retention.py chooses."""

import asyncio
from contextlib import suppress
from functools import partial
from math import inf

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.errors import CommandRefused
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.retention import (
    SHARE_OF_OUTCOMES,
    Ended,
    Limits,
    Outcome,
    TagCounts,
    judge,
    must_remember,
)
from farhand_protocol.store.salvage import load_pairs
from farhand_protocol.store.transactions import expect, milliseconds, transact

_PAGE = 100
_MOST_LIVE, _LATEST_ENDED = 5000, 500


class Evictor:
    def __init__(self, pipeline: Pipeline, retry_for: float) -> None:
        self._call = partial(pipeline.call, retry_for=retry_for)
        self._run = partial(pipeline.run, retry_for=retry_for)
        self._transact = partial(transact, pipeline, retry_for=retry_for)
        self._passed = 0

    async def enforce(self, limits: Limits) -> None:
        now = milliseconds(await self._call("TIME"))
        for index, keep in (("unfetched", limits.keep), ("old_turns", limits.keep_sessions)):
            expired = "ZRANGEBYSCORE", KEY[index], 0, now - keep, "LIMIT", 0, _PAGE
            await asyncio.gather(
                *(self._run("evict", it, "expired") for it in await self._call(*expired))
            )
        await self._evict(limits, for_files=False)
        while await self._forget_outcomes(limits):
            pass

    async def make_room(self, *, for_files: bool) -> int:
        """For a caller whose data was refused. Returns `live_bytes`."""
        budget, has_store = await self._transact(
            ("HGET", KEY["upkeep"], "budget"), ("HEXISTS", KEY["store"], "url")
        )
        if budget and not has_store:
            await self._evict(Limits(inf, float(budget)), for_files=for_files)
        return await self.live_bytes()

    async def live_bytes(self) -> int:
        """The data of jobs that run, or whose reader is behind. At least 1.

        It has bounds of its own, and must not shut new jobs out.
        """
        running, paused, ended = await self._transact(
            ("ZRANGE", KEY["state"] + "running", 0, _MOST_LIVE - 1),
            ("ZRANGE", KEY["state"] + "paused", 0, _MOST_LIVE - 1),
            ("ZREVRANGE", KEY["ended"], 0, _LATEST_ENDED - 1),
        )
        held = await asyncio.gather(
            *(self._call("EXISTS", KEY["holds"] + from_bytes(it)) for it in ended)
        )
        live = (
            running + paused + [each for each, is_held in zip(ended, held, strict=True) if is_held]
        )
        return sum(size for size, _ in await asyncio.gather(*map(self._weigh, live))) or 1

    async def _evict(self, limits: Limits, *, for_files: bool) -> None:
        """Looks at the oldest jobs, and then goes on among those that it has had to keep."""
        has_removed = True
        while has_removed:
            passed, has_removed = await self._evict_page(0, limits, for_files)
            if passed and not has_removed:
                start = max(passed, self._passed)
                self._passed, has_removed = await self._evict_page(start, limits, for_files)

    async def _evict_page(self, start: int, limits: Limits, for_files: bool) -> tuple[int, bool]:
        """Returns where the next page starts or 0 if none is needed, and whether any job went."""
        time, stored, flat = await self._transact(
            ("TIME",),
            ("GET", KEY["usage"]),
            ("ZRANGE", KEY["ended"], start, start + _PAGE - 1, "WITHSCORES"),
        )
        usage, ids = int(stored or 0), flat[::2]
        ages = [milliseconds(time) - float(each) for each in flat[1::2]]
        decide = partial(judge, limits=limits, for_files=for_files)
        if not ids or decide(Ended(ages[0], 0, False), usage) == "enough":
            return 0, False
        evictions, next_start = [], start + _PAGE if len(ids) == _PAGE else 0
        weights = await asyncio.gather(*map(self._weigh, ids))
        for job_id, age, (size, has_files) in zip(ids, ages, weights, strict=True):
            if (verdict := decide(Ended(age, size, has_files), usage)) == "enough":
                break
            if verdict != "spared":
                evictions.append(reply := self._run("evict", job_id, verdict))
                # Only Redis knows what a job's files free, and whether a job is in use.
                is_doubtful = has_files or size > limits.budget / 1000
                usage = (await reply or usage) if is_doubtful else usage - size
        return next_start, any(each is not None for each in await asyncio.gather(*evictions))

    async def _weigh(self, job_id: bytes) -> tuple[int, bool]:
        """Its size, and whether it has a tree or collected files."""
        with suppress(CommandRefused, ValueError):  # A spoilt record is repaired as it is evicted.
            key = KEY["job"] + from_bytes(job_id)
            size, *archives = await self._call("HMGET", key, "size", "files", "tree")
            return int(size or 0), any(archives)
        return 0, False

    async def _forget_outcomes(self, limits: Limits) -> bool:
        """Those that are older than `keep`, or too many. Returns whether to go on."""
        time, size, flat = await self._transact(
            ("TIME",),
            ("HGET", KEY["upkeep"], "gone_bytes"),
            ("ZRANGE", KEY["gone_order"], 0, _PAGE - 1, "WITHSCORES"),
        )
        now, size, forgotten = milliseconds(time), int(size or 0), 0
        for job_id, since in pairs(flat):
            is_short = size > SHARE_OF_OUTCOMES * limits.budget
            if not is_short and now - float(since) < limits.keep:
                break
            unchanged = expect(since, "ZSCORE", KEY["gone_order"], job_id)
            if must_remember(await self._outcome(job_id), is_short_of_room=is_short):
                again_from = now if is_short else now - 0.9 * limits.keep
                await self._transact(unchanged, ("ZADD", KEY["gone_order"], again_from, job_id))
            elif replies := await self._transact(
                unchanged, ("forget", job_id), ("HGET", KEY["upkeep"], "gone_bytes")
            ):
                size, forgotten = int(replies[1] or 0), forgotten + 1
        return forgotten > _PAGE / 2

    async def _remembered(self, job_id: bytes) -> dict[str, str]:
        return load_pairs(from_bytes(await self._call("HGET", KEY["gone"], job_id) or b""))

    async def _outcome(self, job_id: bytes) -> Outcome:
        record = await self._remembered(job_id)
        for name in ("last", "sequence"):
            if not (record.get(name, "").isascii() and record.get(name, "").isdigit()):
                record[name] = "0"
        has_failed, last = record.get("state") != "succeeded", record["last"]

        async def count(tag: str) -> TagCounts:
            telling = KEY["gone_failed" if has_failed else "gone_with"] + tag
            indexes = (KEY[kind] + tag for kind in ("tag", "gone_with", "gone_failed"))
            *counts, newest = await self._transact(
                *(("ZCOUNT", each, 0, last) for each in indexes), ("ZREVRANGE", telling, 0, 0)
            )
            is_told = newest not in ([], [job_id]) and (
                has_failed or "collected" in await self._remembered(newest[0])
            )
            return TagCounts(counts[0], counts[1], counts[2], is_told)

        skipped = "ZCOUNT", KEY["state"] + "skipped", f"({record['sequence']}", last
        return Outcome(
            has_failed,
            "collected" in record or "kept" in record,
            await self._call(*skipped) if has_failed else 0,
            await asyncio.gather(
                *map(count, map("=".join, load_pairs(record.get("tags")).items()))
            ),
        )
