"""What a client can see of the workers and do to them. A worker that exits uses this too."""

import asyncio
import json
from collections import Counter

from farhand_protocol.connection.pipeline import RETRY_FOR, Pipeline
from farhand_protocol.keys import KEY, RQ
from farhand_protocol.model.resources import format_amounts, read_amounts
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.status import WorkerStatus
from farhand_protocol.scheduling.rules import SILENT_AFTER
from farhand_protocol.store.facts import read_owned
from farhand_protocol.store.records import worker_status
from farhand_protocol.store.transactions import Step, expect, milliseconds, transact

_DRAIN_REMEMBERED = 7 * 86400  # In seconds.


def message(worker_id: str, kind: str) -> Step:
    return "XADD", KEY["inbox"] + worker_id, "*", "message", f'{{"type":"{kind}"}}'


async def list_workers(pipeline: Pipeline) -> list[WorkerStatus]:
    async def read(worker_id: str) -> WorkerStatus | None:
        flat, owned, hosted, idle = await transact(
            pipeline,
            ("HGETALL", KEY["worker"] + worker_id),
            ("HVALS", KEY["owned"] + worker_id),
            ("ZCARD", KEY["hosted"] + worker_id),
            ("ZCOUNT", KEY["hosted"] + worker_id, 0, "(+inf"),
        )
        words = [each.decode(errors="replace") for each in flat]
        fields = {name: value for name, value in pairs(words) if value}
        attempts, in_use = (
            list(map(read_owned, owned)),
            Counter(read_amounts(fields.get("kept", ""))),
        )
        for each in attempts:
            in_use.update(read_amounts(each.needs))
        states = {
            "unreachable": milliseconds(time) - float(fields.get("renewed_at", 0)) > SILENT_AFTER,
            "draining": "draining" in fields,
            "unhealthy": "problem" in fields,
            "suspended": is_suspended,
            "busy": len(attempts) > idle,
        }
        derived = {
            "id": worker_id,
            "state": next((name for name, holds in states.items() if holds), "idle"),
            "running": sum(each.kind == "job" for each in attempts),
            "hosted": hosted,
            "in_use": format_amounts(in_use),
        }
        return worker_status(json.dumps(fields | derived).encode()) if fields else None

    has_reaped = True
    while has_reaped:
        has_reaped, time, is_suspended, ids = await transact(
            pipeline,
            ("reap",),
            ("TIME",),
            ("EXISTS", RQ["suspended"]),
            ("ZRANGE", KEY["leases"], 0, -1),
        )
    return list(filter(None, await asyncio.gather(*map(read, sorted(map(from_bytes, ids))))))


async def drain(pipeline: Pipeline, worker_id: str) -> None:
    await transact(
        pipeline,
        expect(1, "EXISTS", KEY["worker"] + worker_id),
        ("HSET", KEY["worker"] + worker_id, "draining", 1),
        # Apart from the worker's record, which goes if it is reaped before it hears of this.
        ("SET", KEY["drained"] + worker_id, 1, "EX", _DRAIN_REMEMBERED),
        ("changed", "worker", worker_id),
        message(worker_id, "drain"),
    )


async def unregister(pipeline: Pipeline, worker_id: str, retry_for: float = RETRY_FOR) -> None:
    """For a worker that has exited. If it was the scheduler, another takes over at once."""
    has_more = True
    while has_more:
        has_more, _, heirs = await transact(
            pipeline,
            ("remove_worker", worker_id, "its worker exited without reporting the outcome"),
            ("DEL", KEY["drained"] + worker_id),
            ("ZREVRANGE", KEY["leases"], 0, 0),
            retry_for=retry_for,
        )
    for heir in map(from_bytes, heirs):
        is_there = expect(1, "EXISTS", KEY["worker"] + heir)
        await transact(pipeline, is_there, message(heir, "vacancy"), retry_for=retry_for)
