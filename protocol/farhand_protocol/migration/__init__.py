"""Converts what an earlier release stored in Redis. No other module knows an earlier format.

Every new connection that meets such data helps to convert it. Each step is one transaction, and the
progress is kept in Redis, so any number of processes may take part, and any may be killed.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from farhand_protocol import __version__
from farhand_protocol.keys import FORMAT_VERSION, KEY
from farhand_protocol.migration.format_1 import STAGES, Read, as_text
from farhand_protocol.model.errors import WrongFormat
from farhand_protocol.model.units import format_duration
from farhand_protocol.scripts import Step, flatten, library

# The format key holds the second from the first step to the last, so that no release uses the data.
_UNDER_WAY = "1 to 2"
_PROGRESS = KEY["format"] + ":progress"
# After a restart of Redis, a live worker's lease may have run out. It is back within this time.
_LEAST_WATCH = 2.0
_LONGEST_WAIT = 60.0
_LOOK_EVERY = 0.1
_MOST_NAMED = 5

log = logging.getLogger("farhand")

Call = Callable[..., Awaitable[Any]]


class _Overtaken(Exception):
    """Another process has taken this step."""


class _OldWorker(NamedTuple):
    name: str
    renewed_at: str | None
    lease_left: float  # In milliseconds.


async def migrate(call: Call, server: str, *, is_local: bool) -> None:
    """Return once Redis holds today's format. `call` sends a command and returns its reply."""
    transact = partial(_transact, call)
    while True:
        found, progress = await transact(("GET", KEY["format"]), ("GET", _PROGRESS))
        if found == "1":
            await _await_old_workers(transact, server, is_local)
            await _begin(call)
        elif found == _UNDER_WAY:
            await _take_step(transact, progress or "")
        elif found in (None, str(FORMAT_VERSION)):
            return
        else:
            raise _unknown_format(found, server)


async def _transact(call: Call, *steps: Step) -> Any:
    words = flatten(steps)
    [reply] = await call("FCALL", library().function, 0, "transact", len(words), *words)
    if isinstance(reply, Exception):
        raise reply
    return as_text(reply)


async def _await_old_workers(read: Read, server: str, is_local: bool) -> None:
    """Return once all are dead for certain, or another process has begun. Raise if one is alive."""
    began, first_seen, has_told = time.monotonic(), None, False
    while True:
        has_watched = time.monotonic() - began >= _LEAST_WATCH
        leases, (seconds, micros) = await read(
            ("ZRANGE", KEY["leases"], 0, -1, "WITHSCORES"), ("TIME",)
        )
        ids, now = leases[::2], int(seconds) * 1000 + int(micros) // 1000
        found, *records = await read(
            ("GET", KEY["format"]),
            *(("HMGET", KEY["worker"] + it, "name", "renewed_at") for it in ids),
        )
        workers = [
            _OldWorker(name or worker_id, renewed_at, float(expiry) - now)
            for worker_id, expiry, (name, renewed_at) in zip(
                ids, leases[1::2], records, strict=True
            )
        ]
        wait = max((each.lease_left for each in workers), default=0) / 1000
        if found != "1" or not workers or (has_watched and wait <= 0):
            return
        first_seen = first_seen or {each[:2] for each in workers}
        has_renewed = any(each[:2] not in first_seen for each in workers if each.renewed_at)
        if has_renewed or (has_watched and wait > _LONGEST_WAIT):
            raise _still_in_use(server, workers, is_local)
        if has_watched and not has_told:
            has_told = True
            log.warning(
                "waiting %s for the lease of an earlier release's worker to run out",
                format_duration(wait),
            )
        await asyncio.sleep(_LOOK_EVERY)


async def _begin(call: Call) -> None:
    seconds, micros = await call("TIME")
    alive = "ZCOUNT", KEY["leases"], f"({int(seconds) * 1000 + int(micros) // 1000}", "+inf"
    guards = ("expect", 1, "GET", KEY["format"]), ("expect", 0, *alive)
    if await _transact(call, *guards, ("SET", KEY["format"], _UNDER_WAY)):
        # A client of the earlier release that is still connected then finds its scripts gone,
        # reconnects, and meets the new format. An ACL user may lack this right.
        with suppress(ResponseError):
            await call("SCRIPT", "FLUSH")


async def _take_step(transact: Read, progress: str) -> None:
    number, _, cursor = progress.partition(" ")
    stage = int(number or 0)
    guards = ("expect", _UNDER_WAY, "GET", KEY["format"]), ("expect", progress, "GET", _PROGRESS)
    if stage == len(STAGES):
        if await transact(*guards, ("DEL", _PROGRESS), ("SET", KEY["format"], FORMAT_VERSION)):
            log.warning("converted the data in Redis to storage format %d", FORMAT_VERSION)
        return

    async def read(*commands: Step) -> list[Any]:
        if (replies := await transact(*guards, *commands)) is None:
            raise _Overtaken
        return list(replies)

    with suppress(_Overtaken):
        steps, next_cursor = await STAGES[stage](read, cursor)
        reached = f"{stage + 1} " if next_cursor is None else f"{stage} {next_cursor}"
        await read(("SET", _PROGRESS, reached), *steps)


def _unknown_format(found: str, server: str) -> WrongFormat:
    return WrongFormat(
        f"Redis at {server} holds storage format {found!r:.20}, and "
        f"Farhand {__version__} reads format {FORMAT_VERSION}: upgrade Farhand on this machine "
        "to the version that the fleet runs"
    )


def _still_in_use(server: str, workers: list[_OldWorker], is_local: bool) -> WrongFormat:
    if is_local:
        return WrongFormat(
            "the local cluster of an earlier release is still busy; wait until it is idle, or run "
            "`farhand local stop`, which ends its running jobs and keeps all else"
        )
    names = sorted(each.name for each in workers)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return WrongFormat(
        f"Redis at {server} still has workers of an earlier release "
        f"({', '.join(names[:_MOST_NAMED])}{more}), and all machines of a fleet must run one "
        "version; stop each of them with SIGTERM, which lets its jobs finish, and upgrade it to "
        f"Farhand {__version__}. The data is then converted by itself"
    )
