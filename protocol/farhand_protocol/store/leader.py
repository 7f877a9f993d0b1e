"""Runs the scheduler on Redis: holds its lease, reads the changes, and commits its decisions."""

import asyncio
import json
from asyncio import to_thread
from collections import Counter
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from farhand_protocol.connection.address import Address
from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.keys import KEY, RQ
from farhand_protocol.model.names import new_id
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
from farhand_protocol.store.facts import LANE, lanes_among, parse_facts, scan
from farhand_protocol.store.mending import Mender
from farhand_protocol.store.transactions import Step, expect, transact
from farhand_protocol.store.workspace_records import placement

# In seconds. A worker learns of a vacancy at its next heartbeat, up to a second later.
LEASE = 2.5
_LONGEST_WAIT = 1.0
_OFFERS_AT_ONCE, _SUBJECTS_AT_ONCE = 200, 1000
# Under a flood of changes it decides after so many pages, though more have come.
_MOST_PAGES = 16
# A job that claims refuse so many times in a row is failed. Chance refusals are few, or further
# apart than this many milliseconds.
_MOST_REFUSALS, _IN_A_ROW = 50, 2000

_T = TypeVar("_T")


class Deposed(Exception):
    """Its lease has passed, or a reply was lost. Either way it must start again from Redis."""


class _Repeats(NamedTuple):
    """How often the first job of a lane, or the first turn of a session, has been offered."""

    sequence: int
    offered_at: int = 0
    times: int = 0
    witness: tuple[str, bytes | None] | None = None  # The job's id, and when it last started.


class Leader:
    def __init__(self, address: Address, worker_id: str, lease: float = LEASE) -> None:
        self._pipeline = Pipeline(address, lease)
        self._worker_id, self._lease = worker_id, int(lease * 1000)
        self._transact = partial(transact, self._pipeline, retry_for=FOREVER)
        self._token = ""
        self._decisions: list[Decision] = []
        self._contest: str | None = None
        self._unread = 0  # How many subjects a new scheduler has to read before it decides.
        self._places: list[list[Step]] = []
        self._repeats: dict[tuple[str, str], _Repeats] = {}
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
        self.scheduler, self._decisions, self._contest = Scheduler(), [], None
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
        in_doubt = await self._watch_for_refusals(expect(self._token, "GET", KEY["scheduler"]))
        replies, places = self._commit(), [it for it in self._decisions if isinstance(it, Place)]
        # These are read again whether or not Redis has taken the decision.
        again = [f"workspace {each.space.name}" for each in places] + sorted(in_doubt)
        # Redis refuses to place a workspace with a spoilt record, however soon it is asked again.
        steps = list(map(placement, places))
        has_new_places, self._places = steps and steps != self._places, steps
        if waits and not has_new_places and self.due_in != 0:
            waiting = "BZPOPMIN", KEY["wakeup"], _LONGEST_WAIT
            replies.append(pipeline.call(*waiting, blocks_for=_LONGEST_WAIT, retry_for=FOREVER))
        for _ in range(_MOST_PAGES + self._unread):
            reading = pipeline.run(
                "changes", *self._rotate(), self._lease, *again, retry_for=FOREVER
            )
            if not (reply := await reading):
                raise Deposed
            again = []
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
        if self.scheduler.is_contested:
            self._contest = None if contested else ""
        else:
            self._contest = str(contested) if contested and not has_more else None
        return bool(self._decisions) or self._contest is not None or self.due_in == 0

    async def _watch_for_refusals(self, fence: Step) -> set[str]:
        """Keeps a job that is offered and refused in turn from busying the fleet for ever.

        The scheduler may have missed a change, so this returns subjects to read again. If that does
        not help, a spoilt record means one thing to it and another to a claim, and the job fails.
        """
        state, in_doubt = self.scheduler.state, set[str]()
        offers = Counter(("lane", it.lane) for it in self._decisions if isinstance(it, Offer))
        offers.update(("seat", it.session) for it in self._decisions if isinstance(it, Seat))
        repeats = self._repeats = {
            key: each
            for key, each in self._repeats.items()
            if state.now - each.offered_at < _IN_A_ROW
        }
        for key, count in offers.items():
            kind, name = key
            if state.offered[key] > count:  # An earlier offer, not yet claimed, is for the first.
                continue
            if kind == "lane":
                facts = state.lanes[name].facts
                demand, sequence = facts.demand, facts.sequences[0]
            else:
                demand, sequence = state.sessions[name].demand, state.sessions[name].sequence
            last = repeats.get(key)
            if not (last and last.sequence == sequence):
                last = _Repeats(sequence)
            repeats[key] = last._replace(offered_at=state.now, times=last.times + 1)
            if last.times:
                in_doubt.update(f"limit {each}" for each in demand.limits)
                in_doubt.update([f"workspace {demand.workspace}"] * bool(demand.workspace))
            if last.times in (_MOST_REFUSALS // 2, _MOST_REFUSALS):
                await self._check_first(fence, kind, name)
        return in_doubt

    async def _check_first(self, fence: Step, kind: str, name: str) -> None:
        """Sets the first job aside if two calls find that it has not started in between.

        A job that is retried or handed back is offered again and again too, but it does start.
        """
        first = ("LRANGE", LANE + name) if kind == "lane" else ("ZRANGE", KEY["line"] + name)
        call = partial(self._pipeline.call, retry_for=FOREVER)
        job_id = from_bytes(b"".join(await call(*first, 0, 0)))
        witness = job_id, await call("HGET", RQ["job"] + job_id, "started_at")
        last = self._repeats.pop((kind, name))
        if not last.witness:
            self._repeats[kind, name] = last._replace(witness=witness)
        if witness != last.witness:
            return
        key, cause = KEY["job"] + job_id, "each worker that was offered it refused it"
        await transact(
            self._pipeline,
            fence,
            expect(1, "EXISTS", key),
            expect(0, "HEXISTS", key, "owner"),
            ("HSETNX", key, "set_aside", cause),
            ("contained", "record", f"job {json.dumps(job_id)[:40]}: {cause}"),
            retry_for=FOREVER,
        )

    def _commit(self) -> list[asyncio.Future[Any]]:
        """Each call names the last token. Those that must not come twice also change it, so Redis
        refuses a replay as it does the call of a scheduler whose lease has passed.
        """
        key, replies = KEY["scheduler"], []
        offers = [_offer(each) for each in self._decisions if isinstance(each, Offer | Seat)]
        groups = [_steps(each) for each in self._decisions if not isinstance(each, Offer | Seat)]
        for at in range(0, len(offers), _OFFERS_AT_ONCE):
            old, new = self._rotate()
            steps = expect(old, "GET", key), ("SET", key, new, "PX", self._lease)
            replies.append(self._transact(*steps, *offers[at : at + _OFFERS_AT_ONCE]))
        if self._contest == "":
            groups.append([("INCR", KEY["contested"])])
        elif self._contest:  # It ends only if no more work has come for the scheduler.
            groups.append(
                [expect(self._contest, "GET", KEY["contested"]), ("DEL", KEY["contested"])]
            )
        return replies + [self._transact(expect(self._token, "GET", key), *it) for it in groups]

    def _rotate(self) -> tuple[str, str]:
        return self._token, self._next_token()

    def _next_token(self) -> str:
        self._token = f"{self._worker_id} {new_id()}"
        return self._token


async def mark_changed(pipeline: Pipeline, subjects: list[str]) -> None:
    """Has the scheduler read these again."""
    for at in range(0, len(subjects), _SUBJECTS_AT_ONCE):
        adding = "SADD", KEY["changed"], *subjects[at : at + _SUBJECTS_AT_ONCE]
        await transact(pipeline, adding, ("wake",), retry_for=FOREVER)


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
