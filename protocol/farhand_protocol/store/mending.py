"""Deletes what other clients have spoilt in the keys that many jobs share.

A script can set one job aside, but a shared key of the wrong type would fail it for all of them.
Such a key has already lost its contents, so nothing more is lost by deleting it.
"""

import asyncio
import json
import re
from typing import Any

from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.keys import KEY, RQ
from farhand_protocol.model.sequences import pages, pairs
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.facts import Gone
from farhand_protocol.store.facts import LANE, lanes_among, read_facts, scan
from farhand_protocol.store.transactions import Step, expect, milliseconds, transact

_PAGE = 500
_WHOLE_NUMBER = re.compile(rb"-?(0|[1-9]\d{0,17})")
_SINGLE_KEYS = {
    "hash": ("contained", "upkeep", "gone", "room", "limits", "store", "objects"),
    "set": ("changed", "waiting_sessions"),
    "zset": ("wakeup", "awaited", "gone_order", "timers", "garbage", "unmoved", "old_turns"),
    "list": ("dropped",),
    "string": ("contested",),
}
_PER_WORKER = {"worker": "hash", "owned": "hash", "ready": "list", "hosted": "zset"}
# What claims keep in a worker's record. Registering again does not rewrite these.
_COUNTERS = "claim", "free_slots", "full_at"


class Mender:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._has_mended = False

    async def mend(self) -> bool:
        """Returns whether anything was spoilt."""
        self._has_mended = False
        await self._check_types({KEY[it]: kind for kind, own in _SINGLE_KEYS.items() for it in own})
        time, leases, limits, upkeep, contested = await self._transact(
            ("TIME",),
            ("ZRANGE", KEY["leases"], 0, -1, "WITHSCORES"),
            ("HKEYS", KEY["limits"]),
            ("HGETALL", KEY["upkeep"]),
            ("GET", KEY["contested"]),
        )
        workers = {from_bytes(it): float(expiry) for it, expiry in pairs(leases)}
        lanes = lanes_among(await scan(self._pipeline, RQ["queues"], FOREVER))
        await self._check_types(
            {KEY[name] + it: kind for it in workers for name, kind in _PER_WORKER.items()}
            | {KEY["holders"] + from_bytes(it): "set" for it in limits}
            | {LANE + it: "list" for it in lanes}
        )
        for name, value in pairs(upkeep):
            await self._check_number(KEY["upkeep"], from_bytes(name), value)
        if contested is not None and not (contested.isdigit() and _is_number(contested)):
            await self._change(KEY["contested"], ("SET", KEY["contested"], 1))
        # The others are about to be reaped, and may be an earlier release's.
        await self._check_workers([it for it in workers if workers[it] > milliseconds(time)])
        return self._has_mended

    async def _check_types(self, wanted: dict[str, str]) -> None:
        for keys in pages(list(wanted), _PAGE):
            kinds = await self._transact(*(("TYPE", key) for key in keys))
            for key, kind in zip(keys, kinds, strict=True):
                if from_bytes(kind) not in ("none", wanted[key]):
                    await self._change(key, ("DEL", key))

    async def _check_number(self, key: str, field: str, value: bytes | None) -> None:
        if value is not None and not _is_number(value):
            await self._change(key, expect(value, "HGET", key, field), ("HDEL", key, field))

    async def _check_workers(self, worker_ids: list[str]) -> None:
        """A live worker whose record has gone registers again, and keeps its jobs."""
        for page in pages(worker_ids, _PAGE):
            _, facts = await read_facts(self._pipeline, [f"worker {it}" for it in page], FOREVER)
            keys = [KEY["worker"] + it for it in page]
            records = await self._transact(*(("HMGET", key, "spared", *_COUNTERS) for key in keys))
            for worker_id, key, fields in zip(page, keys, records, strict=True):
                if isinstance(facts[f"worker {worker_id}"], Gone) and any(fields):
                    await self._change(key, ("DEL", key))
                    continue
                for name, value in zip(_COUNTERS, fields[1:], strict=True):
                    await self._check_number(key, name, value)

    async def _change(self, key: str, *steps: Step) -> None:
        self._has_mended = True
        await self._transact(*steps, ("contained", "key", f"{json.dumps(key)[:200]} was spoilt"))

    def _transact(self, *steps: Step) -> asyncio.Future[Any]:
        return transact(self._pipeline, *steps, retry_for=FOREVER)


def _is_number(value: bytes) -> bool:
    return bool(_WHOLE_NUMBER.fullmatch(value))
