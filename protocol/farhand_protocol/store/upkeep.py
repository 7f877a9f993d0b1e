"""What the scheduler does beside its rounds: sweeps, retention, dependencies and dead scopes."""

import asyncio
import re
from contextlib import suppress
from functools import partial
from typing import Any

from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.keys import KEY, QUEUE_PREFIX, RQ
from farhand_protocol.model.errors import CommandRefused
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.retention import DEFAULT_KEEP, Limits, budget_for, fleet_setting
from farhand_protocol.scheduling.rules import DEFAULT_MOST, SILENT_AFTER
from farhand_protocol.scheduling.state import State
from farhand_protocol.store.dependencies import Dependencies
from farhand_protocol.store.eviction import Evictor
from farhand_protocol.store.facts import LANE, lanes_among
from farhand_protocol.store.leader import mark_all_changed, mark_changed
from farhand_protocol.store.mending import Mender
from farhand_protocol.store.scopes import kill_scope
from farhand_protocol.store.transactions import expect, milliseconds, transact, write

_PAGE = 100
# The time that a scope's owner gets to renew after nobody could reach Redis.
_AFTER_AN_OUTAGE = 5000
_MEMORY_CHECKED_EVERY = 5000
_SWEEPS_BETWEEN_MENDS = 10
_WITH_WORK = "ended", "unfetched", "old_turns", "gone", "awaited"


class Upkeep:
    """Each step is safe for any process to take, so none needs the scheduler's fence."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._call = pipeline, partial(pipeline.call, retry_for=FOREVER)
        self._transact = partial(transact, pipeline, retry_for=FOREVER)
        self.dependencies, self.evictor = (
            Dependencies(pipeline, FOREVER),
            Evictor(pipeline, FOREVER),
        )
        self.limits: Limits | None = None
        self.has_store_work = False  # As of the last sweep.
        self._lanes_cursor = self._swept_to = b""
        self._memory, self._memory_checked_at = (0, 0), 0
        self._contained: list[bytes] = []
        self._sweeps = 0

    async def sweep(self, state: State) -> bool:
        """For each second. Returns whether retention or dependencies may have something to do."""
        await self._mend_if_due()
        first = (0, 0, "WITHSCORES")
        (
            time,
            leases,
            (self._lanes_cursor, queues),
            stored,
            has_store,
            ids,
            *firsts,
            has_work,
            has_store_work,
        ) = await self._transact(
            ("TIME",),
            ("ZRANGE", KEY["leases"], 0, -1, "WITHSCORES"),
            ("SSCAN", RQ["queues"], self._lanes_cursor or 0, "COUNT", _PAGE),
            ("HGETALL", KEY["upkeep"]),
            ("HEXISTS", KEY["store"], "url"),
            ("ZRANGEBYLEX", KEY["ids"], b"(" + self._swept_to, "+", "LIMIT", 0, _PAGE),
            *(("ZRANGE", KEY[name], *first) for name in ("scopes", "uploads", "pins", "sessions")),
            ("EXISTS", *(KEY[name] for name in _WITH_WORK)),
            ("EXISTS", *(KEY[name] for name in ("garbage", "dropped", "unmoved"))),
        )
        self.has_store_work = bool(has_store_work)
        now = milliseconds(time)
        scope, upload, pin, session = (float(each[1]) if each else now for each in firsts)
        served = {it for each in state.fleet.workers.values() for it in each.facts.profile.queues}
        lanes = served.union(lanes_among(map(from_bytes, queues)))
        limits = await self._settle_limits(state, now, dict(pairs(stored)))
        self.limits = limits._replace(evicts=not has_store)
        await mark_changed(self._pipeline, _out_of_date(state, now, leases))
        await asyncio.gather(self._sweep_jobs(ids), *(self._sweep_lane(it, now) for it in lanes))
        if scope < now:
            await self._expire_scopes()
        if upload < now:
            await self._expire("uploads", "end_upload", now)
        if pin < now:
            await self._expire("pins", "unpin", now)
        if session < (oldest := now - self.limits.keep_sessions):
            await self._expire("sessions", "forget_session", oldest)
        state.tidy()
        return bool(has_work)

    async def _mend_if_due(self) -> None:
        """At once after a fault was contained, and now and then for keys that cause none."""
        before, has_fault = self._contained, True
        with suppress(CommandRefused):
            signs = ("HVALS", KEY["contained"]), ("GET", KEY["contested"])
            self._contained, count = await self._transact(*signs)
            has_fault = self._contained != before or not (count is None or count.isdigit())
        self._sweeps += 1
        is_due = has_fault or self._sweeps % _SWEEPS_BETWEEN_MENDS == 0
        if is_due and await Mender(self._pipeline).mend():
            await mark_all_changed(self._pipeline)

    async def _sweep_lane(self, lane: str, now: int) -> None:
        """RQ's tools queue and schedule jobs without a word."""
        scheduled = RQ["scheduled"] + QUEUE_PREFIX + lane
        try:
            size, due, *_ = await self._transact(
                ("LLEN", LANE + lane),
                ("ZRANGEBYSCORE", scheduled, "-inf", now / 1000 + 2, "LIMIT", 0, _PAGE),
                ("unlist_if_unused", lane),
            )
        except CommandRefused as error:
            await self._transact(("contained", "lane", f"{lane!a:.200}: {error}"))
            return
        if size:
            await mark_changed(self._pipeline, [f"lane {lane}"])
        timers = await self._call("ZMSCORE", KEY["timers"], *due) if due else []
        # Loading a job gives it a timer.
        for job_id in await self._load([it for it, at in zip(due, timers, strict=True) if not at]):
            await self._call("ZREM", scheduled, job_id)

    async def _sweep_jobs(self, ids: list[bytes]) -> None:
        """Visits every job in turn, for those that RQ has deleted or whose reader has vanished."""
        self._swept_to = ids[-1] if len(ids) == _PAGE else b""
        for job_id in await self._load(ids):
            is_gone = expect(0, "EXISTS", KEY["job"] + from_bytes(job_id))
            await self._transact(is_gone, *(("ZREM", KEY[it], job_id) for it in ("ids", "timers")))
        if ids:
            await self._transact(*(("drop_stale_holds", each) for each in ids))

    async def _load(self, ids: list[bytes]) -> list[bytes]:
        """Has these jobs catch up with RQ and with their parents. Returns those that are gone."""
        records: list[Any] = []
        while rest := ids[len(records) :]:
            records += await self._pipeline.run("status", *rest, retry_for=FOREVER)
        found = {it: record[0] for it, record in zip(ids, records, strict=True) if record}
        await self.dependencies.catch_up((from_bytes(it), found[it]) for it in found)
        return [it for it in ids if b'"gone":' in found.get(it, b'"gone":')]

    async def _settle_limits(self, state: State, now: int, stored: dict[bytes, bytes]) -> Limits:
        if abs(now - self._memory_checked_at) >= _MEMORY_CHECKED_EVERY:
            self._memory_checked_at = now
            with suppress(CommandRefused):  # An ACL user may lack the right.
                info = dict(re.findall(rb"(\w+):(\d+)\r", await self._call("INFO", "memory")))
                self._memory = (
                    int(info.get(b"maxmemory", 0)),
                    int(info.get(b"used_memory_startup", 0)),
                )
        fields, workers = {}, [each.facts for each in state.fleet.workers.values()]
        for name, default in (("keep", DEFAULT_KEEP), ("most", DEFAULT_MOST)):
            given = list(filter(None, (getattr(each, name) for each in workers)))
            last = stored.get(f"given_{name}".encode(), b"")
            fields[name] = fleet_setting(
                given, int(last) if last.isdigit() and len(last) < 20 else 0, default
            )
            fields |= {f"given_{name}": fields[name]} if given else {}
        fields["budget"] = budget_for(fields["most"], *self._memory)
        if any(stored.get(name.encode()) != b"%d" % value for name, value in fields.items()):
            await self._transact(write(KEY["upkeep"], fields))
        return Limits(fields["keep"], fields["budget"])

    async def _expire_scopes(self) -> None:
        while True:
            _, time, since, first = await self._transact(
                ("reap",),  # That notes the end of an outage.
                ("TIME",),
                ("HGET", KEY["contact"], "since"),
                ("ZRANGE", KEY["scopes"], 0, 0, "WITHSCORES"),
            )
            now = milliseconds(time)
            if not first or float(first[1]) >= now or now - int(since or 0) < _AFTER_AN_OUTAGE:
                return
            await kill_scope(self._pipeline, from_bytes(first[0]), "scope_expired", FOREVER)

    async def _expire(self, index: str, step: str, until: float) -> None:
        due = "ZRANGEBYSCORE", KEY[index], 0, until, "WITHSCORES", "LIMIT", 0, _PAGE
        await asyncio.gather(
            *(
                self._transact(expect(score, "ZSCORE", KEY[index], name), (step, name))
                for name, score in pairs(await self._call(*due))
            )
        )


def _out_of_date(state: State, now: int, leases: list[bytes]) -> list[str]:
    """The subjects that change with time or with a heartbeat, of which no script tells."""
    expiries = dict(zip(map(from_bytes, leases[::2]), map(float, leases[1::2]), strict=True))
    subjects = [f"worker {each}" for each in expiries.keys() ^ state.fleet.workers.keys()]
    for worker_id, worker in state.fleet.workers.items():
        renewed_at = expiries.get(worker_id, 0) - worker.facts.lease
        if worker.facts.is_silent != (now - renewed_at > SILENT_AFTER):
            subjects.append(f"worker {worker_id}")
    for name, space in state.workspaces.items():
        if space.state == "creating" or space.holder not in expiries:
            subjects.append(f"workspace {name}")
    return subjects
