"""Runs the scheduler on Redis: holds its lease, reads the changes, and commits its decisions."""

import asyncio
from asyncio import to_thread
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import Any, TypeVar

from farhand_protocol.connection.address import Address
from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.keys import KEY, RQ
from farhand_protocol.model.names import new_id
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.decisions import (
    Decision,
    Evict,
    Hostable,
    Offer,
    Place,
    Reserve,
    Restart,
    Seat,
)
from farhand_protocol.scheduling.facts import Fact
from farhand_protocol.scheduling.scheduler import Scheduler
from farhand_protocol.store.facts import lanes_among, parse_facts, scan
from farhand_protocol.store.mending import Mender
from farhand_protocol.store.transactions import Step, expect, transact
from farhand_protocol.store.workspace_records import placement

# In seconds. A worker learns of a vacancy at its next heartbeat, up to a second later.
LEASE = 2.5
_LONGEST_WAIT = 1.0
_OFFERS_AT_ONCE, _SUBJECTS_AT_ONCE = 200, 1000
# Under a flood of changes it decides after so many pages, though more have come.
_MOST_PAGES = 16

_T = TypeVar("_T")


class Deposed(Exception):
    """Its lease has passed, or a reply was lost. Either way it must start again from Redis."""


class Leader:
    def __init__(self, address: Address, worker_id: str, lease: float = LEASE) -> None:
        self._pipeline = Pipeline(address, lease)
        self._worker_id, self._lease = worker_id, int(lease * 1000)
        self._transact = partial(transact, self._pipeline, retry_for=FOREVER)
        self._token = ""
        self._decisions: list[Decision] = []
        self._contest_steps: list[Step] = []  # They start or end a contest, if that is due.
        self._unread = 0  # How many subjects a new scheduler has to read before it decides.
        self._places: list[list[Step]] = []
        self.scheduler = Scheduler()
        self.due_in: float | None = None  # Seconds until the next timer.
        self.subjects: Iterable[str] = ()  # Those that the last round has read.

    async def close(self) -> None:
        await self._pipeline.close()

    async def take_lease(self) -> bool:
        """If that works, the next round reads all that there is to know."""
        pipeline, key = self._pipeline, KEY["scheduler"]
        held = from_bytes(await pipeline.call("GET", key, retry_for=FOREVER) or b"")
        if held and held.partition(" ")[0] != self._worker_id:
            return False
        replies = await transact(
            pipeline,
            expect(held, "GET", key),
            ("SET", key, self._next_token(), "PX", self._lease),
            ("DEL", KEY["room"]),
            retry_for=FOREVER,
        )
        if not replies:
            return False
        self.scheduler, self._decisions, self._contest_steps = Scheduler(), [], []
        await self._renewing_during(Mender(pipeline).mend())
        self._unread = await self._renewing_during(mark_all_changed(pipeline))
        return True

    async def _renewing_during(self, work: Awaitable[_T]) -> _T:
        """Far from Redis, or with very many lanes, a new scheduler's start outlasts a lease."""
        task, key = asyncio.ensure_future(work), KEY["scheduler"]
        renewal = expect(self._token, "GET", key), ("SET", key, self._token, "PX", self._lease)
        try:
            while True:
                self._transact(*renewal)
                if (await asyncio.wait([task], timeout=self._lease / 5000))[0]:
                    return task.result()
        finally:
            task.cancel()

    async def take_round(self, *, waits: bool) -> bool:
        """Commit the last decisions, wait for a change, and decide again. Raises Deposed.

        Returns whether there is more to do at once.
        """
        pipeline, facts = self._pipeline, dict[str, Fact]()
        replies, places = self._commit(), [it for it in self._decisions if isinstance(it, Place)]
        # These are read again whether or not Redis has taken the decision.
        again = [f"workspace {each.space.name}" for each in places]
        for page in pages(again, _SUBJECTS_AT_ONCE):
            replies.append(pipeline.call("SADD", KEY["changed"], *page, retry_for=FOREVER))
        # Redis refuses to place a workspace with a spoilt record, however soon it is asked again.
        steps = list(map(placement, places))
        has_new_places, self._places = steps and steps != self._places, steps
        if waits and not has_new_places and self.due_in != 0:
            waiting = "BZPOPMIN", KEY["wakeup"], _LONGEST_WAIT
            replies.append(pipeline.call(*waiting, blocks_for=_LONGEST_WAIT, retry_for=FOREVER))
        for _ in range(_MOST_PAGES + self._unread):
            reading = pipeline.run("changes", *self._rotate(), self._lease, retry_for=FOREVER)
            if not (reply := await reading):
                raise Deposed
            now, due_in, contested, has_more, flat = reply
            facts.update(parse_facts(now, flat))
            if not has_more:
                break
        for each in replies:
            each.result()  # An error of any earlier call.
        self.subjects, is_first, self._unread = facts.keys(), self._unread > 0, 0
        self.due_in = 0 if has_more else due_in / 1000 if due_in >= 0 else None
        decide = partial(self.scheduler.handle, now, facts.values())
        # The first round can take seconds, in which this worker must go on with its heartbeats.
        self._decisions = await self._renewing_during(to_thread(decide)) if is_first else decide()
        key, self._contest_steps = KEY["contested"], []
        if self.scheduler.is_contested and not contested:
            self._contest_steps = [("INCR", key)]
        elif contested and not (self.scheduler.is_contested or has_more):
            # It ends only if no more work has come for the scheduler meanwhile.
            self._contest_steps = [expect(contested, "GET", key), ("DEL", key)]
        return bool(self._decisions or self._contest_steps) or self.due_in == 0

    def _commit(self) -> list[asyncio.Future[Any]]:
        """Each call names the last token. Those that must not come twice also change it, so Redis
        refuses a replay as it does the call of a scheduler whose lease has passed.
        """
        key, replies = KEY["scheduler"], []
        offers = [_offer(each) for each in self._decisions if isinstance(each, Offer | Seat)]
        groups = [_steps(each) for each in self._decisions if not isinstance(each, Offer | Seat)]
        for page in pages(offers, _OFFERS_AT_ONCE):
            old, new = self._rotate()
            steps = expect(old, "GET", key), ("SET", key, new, "PX", self._lease)
            replies.append(self._transact(*steps, *page))
        groups += [self._contest_steps] if self._contest_steps else []
        return replies + [self._transact(expect(self._token, "GET", key), *it) for it in groups]

    def _rotate(self) -> tuple[str, str]:
        return self._token, self._next_token()

    def _next_token(self) -> str:
        self._token = f"{self._worker_id} {new_id()}"
        return self._token


async def mark_changed(pipeline: Pipeline, subjects: list[str]) -> None:
    """Has the scheduler read these again."""
    for page in pages(subjects, _SUBJECTS_AT_ONCE):
        await transact(pipeline, ("SADD", KEY["changed"], *page), ("wake",), retry_for=FOREVER)


async def mark_all_changed(pipeline: Pipeline) -> int:
    """Has the scheduler read all that it decides by. Returns how many subjects that is."""
    indexes = ("ZRANGE", KEY["leases"], 0, -1), ("HKEYS", KEY["limits"])
    replies = await transact(pipeline, *indexes, retry_for=FOREVER)
    workers, limits = (list(map(from_bytes, each)) for each in replies)
    names = {
        "worker": workers,
        "hosting": workers,
        "limit": limits,
        "lane": lanes_among(await scan(pipeline, RQ["queues"], FOREVER)),
        "session": await scan(pipeline, KEY["waiting_sessions"], FOREVER),
    }
    subjects = [f"{kind} {name}" for kind, each in names.items() for name in each]
    await mark_changed(pipeline, subjects)
    return len(subjects)


def _offer(decision: Offer | Seat) -> Step:
    worker, subject = decision
    return "offer", worker, f"{'offer' if isinstance(decision, Offer) else 'seat'} {subject}"


def _steps(decision: Reserve | Evict | Restart | Hostable | Place) -> list[Step]:
    """Redis drops a decision that no longer applies."""
    match decision:
        case Reserve(lane, name):  # Only `why` reads this.
            return [("HSET", KEY["room"], lane, name) if name else ("HDEL", KEY["room"], lane)]
        case Evict(key, worker):
            session = KEY["session"] + key
            is_idle = expect("", "HGET", session, "turn"), expect(0, "EXISTS", KEY["line"] + key)
            is_there = expect(worker, "HGET", session, "worker")
            is_quiet = expect("", "HGET", session, "background")
            return [
                ("changed", "hosting", worker),
                *is_idle,
                is_there,
                is_quiet,
                ("stop_session", key, "session_evicted"),
            ]
        case Restart(key):
            return [_waits(key), ("stop_session", key, "session_restarted")]
        case Hostable(key, answer):
            session = KEY["session"] + key
            return [
                _waits(key),
                ("HSET", session, "hostable", 1) if answer else ("HDEL", session, "hostable"),
            ]
    return placement(decision)


def _waits(key: str) -> Step:
    return expect(1, "HEXISTS", KEY["session"] + key, "waits")
