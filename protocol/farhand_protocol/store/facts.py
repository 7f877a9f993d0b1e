"""Reads what the scheduler decides by, as lua/lib/queues/facts.lua returns it."""

import asyncio
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from farhand_protocol.connection.pipeline import RETRY_FOR, Pipeline
from farhand_protocol.keys import QUEUE_PREFIX, RQ
from farhand_protocol.model.resources import read_amounts
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.facts import (
    Fact,
    Gone,
    HostingFacts,
    LaneFacts,
    LimitFacts,
    Owner,
    SessionFacts,
    WorkerFacts,
    WorkspaceFacts,
    level_of,
)
from farhand_protocol.scheduling.fit import Demand, Profile, labels_in
from farhand_protocol.scheduling.rules import SILENT_AFTER
from farhand_protocol.store.salvage import reader

LANE = RQ["queue"] + QUEUE_PREFIX
_PAGE, _SCANNED = 128, 1000
_SUB_LANE = re.compile(r"[@+]~lane=\w+\Z")
_read_workspace = reader(WorkspaceFacts)


class Owned(NamedTuple):
    """What a worker's hash of its attempts says of one."""

    kind: str  # A `job`, a session's `host`, or a `turn`.
    needs: str
    workspace: str
    owner: Owner


async def read_facts(
    pipeline: Pipeline, subjects: Sequence[str], retry_for: float = RETRY_FOR
) -> tuple[int, dict[str, Fact]]:
    """Redis's time, and the facts by subject: a kind, a space and a name."""
    starts = range(0, len(subjects) or 1, _PAGE)
    pages = await asyncio.gather(
        *(pipeline.run("facts", *subjects[at : at + _PAGE], retry_for=retry_for) for at in starts)
    )
    return pages[0][0], dict(each for now, flat in pages for each in parse_facts(now, flat))


async def scan(pipeline: Pipeline, key: str, retry_for: float = RETRY_FOR) -> list[str]:
    """All members of a set, read in parts."""
    cursor, members = None, set()
    while cursor != b"0":
        scanning = "SSCAN", key, cursor or 0, "COUNT", _SCANNED
        cursor, page = await pipeline.call(*scanning, retry_for=retry_for)
        members.update(page)
    return sorted(map(from_bytes, members))


def lanes_among(queues: Iterable[str]) -> list[str]:
    """From the members of RQ's set of queues."""
    return [each.removeprefix(LANE) for each in queues if each.startswith(LANE)]


def entry_of(lane: str) -> str:
    """The lane of all jobs with these labels, of which `lane` may be a sub-lane."""
    return _SUB_LANE.sub("", lane)


def parse_facts(now: int, flat: list[Any]) -> Iterable[tuple[str, Fact]]:
    """Any client can write to Redis. What cannot be read counts as gone, and stops nothing."""
    for encoded, stored in pairs(flat):
        kind, _, name = (subject := from_bytes(encoded)).partition(" ")
        try:
            fact = _PARSERS[kind](name, stored, now) if stored else None
        except (ValueError, TypeError, LookupError, RecursionError):
            fact = None
        yield subject, fact or Gone(kind, name)


@lru_cache(maxsize=4096)
def read_owned(stored: bytes) -> Owned:
    kind, needs, workspace, user, batch, *_ = *from_bytes(stored).split("\n", 4), *[""] * 4
    return Owned(kind, needs, workspace, Owner(user, batch))


@lru_cache(maxsize=16384)
def read_demand(
    queue: str, route: str, needs: bytes | None, limits: bytes | None, avoid: bytes | None
) -> Demand:
    """`avoid` has the ids of the workers that have tried it, after `!` if they lacked something."""
    tried = _text(avoid).split()
    return Demand(
        queue,
        labels_in(route),
        tuple(read_amounts(_text(needs)).items()),
        tuple(dict.fromkeys(filter(None, _text(limits).split(",")))),
        frozenset(tried) - {"!"},
        "!" in tried,
    )


def _text(stored: bytes | None) -> str:
    return from_bytes(stored) if stored else ""


def _number(stored: bytes | None) -> int:
    try:
        return int(stored or 0)
    except ValueError:
        return 0


@lru_cache(maxsize=16384)
def _profile(*stored: bytes | None) -> Profile:
    name, queues, labels, offers, disk, data, slots, sessions = map(_text, stored)
    served = tuple(msgspec.json.decode(queues, type=list[str]))
    if labels[:1] + labels[-1:] != "++":  # A claim would not find them.
        raise ValueError("its labels are spoilt")
    return Profile(
        name, served, labels_in(labels), read_amounts(offers), int(slots), int(sessions), disk, data
    )


def _worker(worker_id: str, stored: list[Any], now: int) -> Fact:
    fields, owned, ready = stored
    lease, keep, most, renewed_at, draining, problem, slots, free, offered_at = fields[8:]
    entries = [from_bytes(each).partition(" ") for each in ready]
    return WorkerFacts(
        worker_id,
        _profile(*fields[:8]),
        now - _number(renewed_at) > SILENT_AFTER,
        bool(draining),
        bool(problem),
        _number(slots),
        read_amounts(_text(free)),
        [each.owner for each in map(read_owned, owned) if each.kind == "job"],
        len(owned),
        [name for kind, _, name in entries if kind == "offer"],
        [name for kind, _, name in entries if kind == "seat"],
        _number(offered_at),
        int(lease),
        _number(keep),
        _number(most),
    )


def _hosting(worker_id: str, stored: list[Any], _: int) -> Fact:
    workspaces, flat = stored
    seats = [(float(score), from_bytes(key)) for key, score in pairs(flat)]
    idle = [seat for seat in seats if 0 <= seat[0] < float("inf")]
    closing = sum(score < 0 for score, _ in seats)
    return HostingFacts(worker_id, workspaces, len(seats), closing, idle)


def _lane(name: str, stored: list[Any], _now: int) -> Fact:
    size, sequences, owner, (priority, front, needs, limits, avoid, workspace) = stored
    entry = entry_of(name)
    # `rq requeue` puts any job in its entry lane, where it must not hold up the jobs behind it.
    # The claim that takes it from there moves it to a sub-lane.
    if entry == name:
        priority = front = needs = limits = avoid = workspace = None
    queue, _, route = entry.partition("@")
    demand = read_demand(queue, route, needs, limits, avoid)
    user, _, batch = from_bytes(owner).partition("\n")
    return LaneFacts(
        name,
        demand._replace(workspace=from_bytes(workspace)) if workspace else demand,
        Owner(user, batch),
        level_of(_number(priority), front=bool(front)),
        size,
        list(map(_number, sequences)),
    )


def _session(key: str, stored: list[Any], _: int) -> Fact:
    sequence, priority, queue, route, needs, limits, workspace, home, worker, *flags = stored
    demand = read_demand(_text(queue), _text(route), needs, limits, None)
    return SessionFacts(
        key,
        demand._replace(workspace=_text(workspace)),
        level_of(_number(priority)),
        _number(sequence),
        _text(home),
        _text(worker),
        *map(bool, flags),
    )


_PARSERS: dict[str, Callable[[str, Any, int], Fact]] = {
    "worker": _worker,
    "hosting": _hosting,
    "lane": _lane,
    "session": _session,
    "limit": lambda name, stored, _: LimitFacts(name, int(stored[0]) - stored[1]),
    "workspace": lambda _name, stored, _: _read_workspace(stored),
}
