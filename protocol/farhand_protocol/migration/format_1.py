"""The steps from storage format 1 to format 2.

Format 1 let two releases share a fleet, and so had routes that kept a job from the older workers
or showed it to them. Its scheduler was a set of scripts, which kept their own indexes in Redis.
It had no index of a workspace's jobs.

Each stage reads a page from a cursor on, and returns the steps that convert that page, and the next
cursor, or None at its end. Nothing else writes meanwhile.
"""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.json import encode

from farhand_protocol.keys import KEY, QUEUE_PREFIX, RQ
from farhand_protocol.model.checkpoints import Checkpoint, Layer
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.spec import from_bytes, to_bytes
from farhand_protocol.scheduling.rules import WORKSPACE_TAG
from farhand_protocol.scripts import Step

# Runs commands at once, and returns their replies with bytes as text.
Read = Callable[..., Awaitable[list[Any]]]
Page = tuple[list[Step], str | None]

ROOT = KEY["format"].removesuffix("format")
_OLD_LANES = KEY["format"] + ":lanes"
_LANE = RQ["queue"] + QUEUE_PREFIX
_MARKERS = {"~resources=1", "~needs=1"}
_REGISTRIES = "started", "finished", "failed", "canceled", "scheduled", "deferred"
_NEVER_SAVED = "0" * 64
_UNSAVED_FILES = "the files that git ignores, and those of its sandbox (Farhand 0.1.0 saved it)"
_PAGE, _MOST_STEPS = 100, 3000


def as_text(reply: Any) -> Any:
    if isinstance(reply, list):
        return list(map(as_text, reply))
    return from_bytes(reply) if isinstance(reply, bytes) else reply


def _new_route(route: str) -> str:
    """Without the markers, and without what named a sub-lane: `+` signs or a number."""
    labels = filter(None, route.split("+"))
    return "+".join(it for it in labels if it not in _MARKERS and not it.startswith("~lane="))


def _new_lane(lane: str) -> str:
    """A lane that changes its name becomes a sub-lane of its own, and so keeps its order."""
    queue, has_route, route = lane.partition("@")
    if not has_route or (route and _new_route(route) == route):
        return lane
    own = f"~lane={hashlib.sha256(to_bytes(lane)).hexdigest()[:16]}"
    return f"{queue}@{_new_route(route)}+{own}".replace("@+", "@")


def _set(key: str, field: str, value: str | None) -> Step:
    return ("HSET", key, field, value) if value else ("HDEL", key, field)


async def _hashes(read: Read, keys: list[str], *fields: str) -> list[list[Any]]:
    """A key that is no hash counts as an empty one."""
    kinds = await read(*(("TYPE", key) for key in keys))
    names = (key if kind == "hash" else ROOT for key, kind in zip(keys, kinds, strict=True))
    return await read(*(("HMGET", name, *fields) for name in names))


async def _workers(read: Read, cursor: str) -> Page:
    """All are dead. They are left for the usual reaping, which ends their jobs."""
    [ids] = await read(("ZRANGE", KEY["leases"], (index := int(cursor or 0)), index))
    if not ids:
        return [], None
    key, owned = KEY["worker"] + ids[0], KEY["owned"] + ids[0]
    jobs, lanes = await read(("SMEMBERS", owned), ("HGET", key, "lanes"))
    steps: list[Step] = [
        ("HSET", key, "spared", 1, "draining", 1),
        ("DEL", owned, KEY["ready"] + ids[0]),
    ]
    for lane in re.findall(r'"([^"]*@[^"]*)"', (lanes or "").replace("\\/", "/")):
        steps.append(("DEL", KEY["idle"] + lane, RQ["queue_workers"] + QUEUE_PREFIX + lane))
    return steps + [("HSET", owned, each, "job") for each in jobs], str(index + 1)


async def _jobs(read: Read, after: str) -> Page:
    [ids] = await read(("ZRANGEBYLEX", KEY["ids"], f"({after}", "+", "LIMIT", 0, _PAGE))
    names = "queue", "route", "attempt", "blocked", "workspace", "sequence"
    jobs = await _hashes(read, [KEY["job"] + it for it in ids], *names)
    turns = await _hashes(read, [KEY["turn"] + it for it in ids], "route")
    origins = await _hashes(read, [RQ["job"] + it for it in ids], "origin")
    steps: list[Step] = []
    for job_id, job, [of_turn], [origin] in zip(ids, jobs, turns, origins, strict=True):
        queue, route, attempt, blocked, workspace, sequence = job
        if workspace:
            # A spoilt record gets this sequence number when it is repaired.
            score = sequence if re.fullmatch("[0-9]{1,15}", sequence or "") else 1
            steps.append(("ZADD", f"{KEY['tag']}{WORKSPACE_TAG}={workspace}", score, job_id))
        if of_turn is not None:
            steps.append(_set(KEY["turn"] + job_id, "route", _new_route(of_turn)))
        if queue and route is not None and (_new_route(route) != route or not route):
            steps.append(_set(KEY["job"] + job_id, "route", _new_route(route)))
            if origin:
                new = f"{queue}@{_new_route(route)}".removesuffix("@")
                steps += await _move_in_rq(read, job_id, attempt, f"{queue}@{route}", new)
        if blocked == "parents":  # It may have yet to be told that they have ended.
            [parents] = await read(("SMEMBERS", f"{RQ['job']}:{job_id}:dependencies"))
            for parent in parents:
                steps.append(("SADD", f"{RQ['job']}{parent}:dependents", job_id))
                steps += ("ZADD", KEY["awaited"], 0, parent), ("DEL", KEY["progress"] + parent)
        if len(steps) > _MOST_STEPS:
            return steps, job_id
    return steps, ids[-1] if len(ids) == _PAGE else None


async def _move_in_rq(read: Read, job_id: str, attempt: str, old: str, new: str) -> list[Step]:
    """A queued job is moved again with its lane."""
    steps: list[Step] = [("HSET", RQ["job"] + job_id, "origin", QUEUE_PREFIX + new)]
    places = [
        (RQ[name] + QUEUE_PREFIX, f"{job_id}:{attempt}" if name == "started" else job_id)
        for name in _REGISTRIES
    ]
    scores = await read(*(("ZSCORE", registry + old, member) for registry, member in places))
    for (registry, member), score in zip(places, scores, strict=True):
        if score is not None:
            steps += ("ZREM", registry + old, member), ("ZADD", registry + new, score, member)
    return [*steps, ("SADD", RQ["queues"], _LANE + new)]


async def _sessions(read: Read, cursor: str) -> Page:
    [keys] = await read(("ZRANGE", KEY["sessions"], (done := int(cursor or 0)), done + _PAGE - 1))
    names = "route", "old route", "cost", "ended", "turns", "worker", "waits_in"
    stored = await _hashes(read, [KEY["session"] + each for each in keys], *names)
    steps: list[Step] = []
    for name, fields in zip(keys, stored, strict=True):
        key, (route, old_route, cost, ended, turns, worker, group) = KEY["session"] + name, fields
        if not any(fields):
            continue
        steps += _set(key, "route", _new_route(route or "")), ("HDEL", key, "waits_in", "evicting")
        steps.append(_set(key, "old route", _new_route(old_route or "")))
        steps += [("HSETNX", key, "spent", cost)] if cost else []
        # The reason for its last process's end began with the number of turns at that time.
        number, _, reason = (ended or "").partition(" ")
        steps.append(_set(key, "ended", reason if number == (turns or "0") else None))
        if group and not worker:
            steps += ("DEL", f"{ROOT}unplaced:{group}"), ("advance_session", name)
    return steps, str(done + _PAGE) if len(keys) == _PAGE else None


async def _checkpoints(read: Read, after: str) -> Page:
    """A checkpoint was one archive, without ignored files and without the sandbox's own.

    It becomes a layer, under an extra one that nobody has and that stands for those.
    """
    [names] = await read(("SMEMBERS", KEY["workspaces"]))
    names = sorted(each for each in names if each > after)[:_PAGE]
    fields = "id", "disk", "data", "sandbox", "checkpoint", "restoring"
    stored = await _hashes(read, [KEY["workspace"] + each for each in names], *fields)
    steps: list[Step] = []
    for name, (own, disk, data, sandbox, archive, restoring) in zip(names, stored, strict=True):
        key = KEY["workspace"] + name
        if not own:
            continue
        steps.append(("HDEL", key, "digest", "source", "source_id", "checkpoint_problem"))
        if disk:  # Its worker then makes a whole one.
            steps += ("HINCRBY", key, "uses", 1), ("SADD", KEY["unsaved"] + disk, name)
            steps.append(("HINCRBY", key, "settled_uses", 1))
        if archive:
            folder = f"{json.loads(data)}/{own}" if data else f"/{own}"
            layers = [Layer(archive, 0), Layer(_NEVER_SAVED, 0, _UNSAVED_FILES, is_extra=True)]
            new = Checkpoint(layers, path="" if sandbox else folder)
            adding = "add_checkpoint", new.id, encode(new), f"{archive} {_NEVER_SAVED}"
            steps += adding, adding, ("store_layer", archive, 0), ("release", archive)
            steps.append(("HSET", key, "checkpoint", new.id, "latest", new.id))
            steps.append(_set(key, "restoring", restoring and new.id))
    return steps, names[-1] if len(names) == _PAGE else None


async def _list_lanes(read: Read, cursor: str) -> Page:
    """RQ did not list every sub-lane."""
    [(cursor, filed)] = await read(("HSCAN", ROOT + "places", cursor or 0, "COUNT", _PAGE))
    steps: list[Step] = []
    for lane, flow in pairs(filed):
        level, user, batch = f"{flow}\n\n".split("\n")[:3]
        path = [queue := lane.partition("@")[0], level, user, batch]
        indexes = ["order:" + "\n".join(path[:depth]) for depth in range(1, 5)]
        indexes += f"levels:{user}", f"fits:cpus:{queue}", f"fits:memory:{queue}"
        indexes.append("fits:user:" + "\n".join(path[:3]))
        steps += ("DEL", *(ROOT + it for it in indexes)), ("SADD", RQ["queues"], _LANE + lane)
    return steps, None if cursor == "0" else cursor


async def _choose_lanes(read: Read, cursor: str) -> Page:
    [(cursor, queues)] = await read(("SSCAN", RQ["queues"], cursor or 0, "COUNT", _PAGE))
    lanes = (each.removeprefix(_LANE) for each in queues if each.startswith(_LANE))
    steps: list[Step] = [("ZADD", _OLD_LANES, 0, it) for it in lanes if _new_lane(it) != it]
    return steps, None if cursor == "0" else cursor


async def _move_lanes(read: Read, cursor: str) -> Page:
    steps: list[Step] = []
    for lane in (lanes := (await read(("ZRANGE", _OLD_LANES, 0, _PAGE - 1)))[0]):
        [ids] = await read(("LRANGE", _LANE + lane, 0, _PAGE - 1))
        if ids:
            new = _new_lane(lane)
            steps += ("LPOP", _LANE + lane, len(ids)), ("RPUSH", _LANE + new, *ids)
            steps.append(("SADD", RQ["queues"], _LANE + new))
            origins = await _hashes(read, keys := [RQ["job"] + it for it in ids], "origin")
            jobs = (key for key, [origin] in zip(keys, origins, strict=True) if origin)
            steps += (("HSET", key, "origin", QUEUE_PREFIX + new) for key in jobs)
        if len(ids) < _PAGE:
            steps += ("SREM", RQ["queues"], _LANE + lane), ("ZREM", _OLD_LANES, lane)
        if len(steps) > _MOST_STEPS / 2:
            break
    return steps, str(int(cursor or 0) + 1) if lanes else None


async def _drop_indexes(read: Read, _: str) -> Page:
    """Nothing runs any more, and the first release did not keep the limits' holders up to date."""
    limits, held, waking = await read(
        ("HKEYS", KEY["limits"]),
        ("SMEMBERS", ROOT + "held_limits"),
        ("LRANGE", ROOT + "waking", 0, -1),
    )
    names = [f"{kind}:{name}" for kind in ("holders", "waiters") for name in {*limits, *held}]
    names += (f"waking:{each.split(' ', 2)[-1]}" for each in waking)
    names += "flows", "places", "parked", "aside", "lane_number", "shapes", "shares", "room"
    names += "held_limits", "seatless", "waking"
    fields = "caught_up_at", "counted_at", "swept_at", "swept_to", "passed", "seated_at", "reaping"
    steps: list[Step] = [("HDEL", KEY["upkeep"], *fields, "lanes_cursor", "lanes_visited")]
    return steps + [("DEL", ROOT + each) for each in names], None


STAGES = (
    _workers,
    _jobs,
    _sessions,
    _checkpoints,
    _list_lanes,
    _choose_lanes,
    _move_lanes,
    _drop_indexes,
)
