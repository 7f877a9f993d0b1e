"""The real scheduler, with each decision and each round checked by brute force."""

from collections import Counter

from farhand_protocol.scheduling.decisions import Evict, Place, Reserve
from farhand_protocol.scheduling.facts import (
    Gone,
    HostingFacts,
    LaneFacts,
    LimitFacts,
    SessionFacts,
    WorkerFacts,
    WorkspaceFacts,
)
from farhand_protocol.scheduling.fit import could_run, fits, labels_in
from farhand_protocol.scheduling.scheduler import Scheduler
from farhand_protocol.scheduling.state import PATIENCE

_KINDS = {WorkerFacts: "worker", HostingFacts: "hosting", LaneFacts: "lane", LimitFacts: "limit"}
_KINDS |= {SessionFacts: "session", WorkspaceFacts: "workspace"}
_MOST_DECISIONS = 1000


class _Bounded(list):
    def append(self, decision):
        assert len(self) < _MOST_DECISIONS, f"the round does not end: {self[-4:]}"
        super().append(decision)


class CheckedScheduler(Scheduler):
    def __init__(self):
        super().__init__()
        self._told = {kind: {} for kind in _KINDS.values()}
        self._offers = {}  # By worker: the kind, the name, the demand and the owner of each.
        self._offered_at, self._reserved = {}, {}
        state = self.state
        state.offer = _with_check(state.offer, self._check_offer)
        state.seat = _with_check(state.seat, self._check_seat)

    def handle(self, now, facts):
        self._learn(now, facts)
        self.state.decisions = _Bounded()
        decisions = super().handle(now, facts)
        for each in decisions:
            self._check_decision(each)
        self._check_books()
        self._check_boards()
        self._check_holds()
        self._check_nothing_waits_in_vain()
        self._check_contest()
        return decisions

    # What it should know, worked out without any index.

    def _learn(self, now, facts):
        told = self._told
        for fact in facts:
            if isinstance(fact, Gone):
                for kind in (fact.kind, *["hosting"] * (fact.kind == "worker")):
                    told.get(kind, {}).pop(fact.name, None)
            else:
                name = fact.name if isinstance(fact, WorkspaceFacts) else fact[0]
                told[_KINDS[type(fact)]][name] = fact
        for fact in (each for each in facts if isinstance(each, WorkerFacts)):
            lanes = filter(None, map(told["lane"].get, fact.offered_lanes))
            sessions = filter(None, map(told["session"].get, fact.offered_seats))
            self._offers[fact.id], self._offered_at[fact.id] = [], fact.offered_at
            for each in (*(lanes if _is_well(fact) else ()), *(() if fact.is_silent else sessions)):
                self._note_offer(fact.id, each)
        for name, at in self._offered_at.items():
            if name not in told["worker"] or (at and now - at > PATIENCE):
                self._offers[name] = []

    def _note_offer(self, worker_id, facts):
        if isinstance(facts, LaneFacts):
            offer = "lane", facts.name, facts.demand, facts.owner
        else:
            asked = facts.demand._replace(needs=()) if facts.worker else facts.demand
            offer = "seat", facts.key, asked, None
        self._offers[worker_id].append(offer)
        self._offered_at[worker_id] = self._offered_at[worker_id] or self.state.now

    def _all_offers(self):
        return [offer for each in self._offers.values() for offer in each]

    def _free_units(self, name):
        limit = self._told["limit"].get(name)
        offered = sum(name in asked.limits for _, _, asked, _ in self._all_offers())
        return limit.free - offered if limit else float("inf")

    def _waiting(self):
        offered = Counter(offer[:2] for offer in self._all_offers())
        lanes = self.state.lanes.items()
        return [lane for name, lane in lanes if lane.facts.size > offered["lane", name]]

    def _could_run(self, worker, demand):
        space, profile = self.state.workspaces.get(demand.workspace), worker.facts.profile
        is_there = not space or space.state == "failed"
        is_there = is_there or (space.state == "ready" and space.disk == profile.disk)
        return is_there and could_run(profile, demand)

    def _room(self, worker, lane=None):
        room, held = Counter(worker.free), self.state.held.get(worker)
        if held and held is not lane and not (lane and _class(worker, lane) < _class(worker, held)):
            room.subtract(dict(held.facts.demand.needs))
        return room

    def _has_units(self, demand, level, lane=None):
        for name in demand.limits:
            keepers = {it for it in self.state.held.values() if name in it.facts.demand.limits}
            kept = 0 if lane in keepers else sum(it.facts.level <= level for it in keepers)
            if self._free_units(name) <= kept:
                return False
        return True

    def _may_start(self, worker, lane):
        demand = lane.facts.demand
        return (
            worker.slots > 0
            and self._could_run(worker, demand)
            and fits(demand.needs, self._room(worker, lane))
            and self._has_units(demand, lane.facts.level, lane)
            and not any((worker, name) in self.slots.turns_first for name in demand.limits)
            and not (worker.id in demand.tried and self._is_left_to_another(demand))
        )

    def _is_left_to_another(self, retry):
        return any(
            retry.lacked_something or (each.slots > 0 and fits(retry.needs, self._room(each)))
            for each in self.state.fleet.workers.values()
            if each.id not in retry.tried and _is_well(each.facts) and self._could_run(each, retry)
        )

    # Each decision.

    def _check_offer(self, worker, lane):
        startable = [each for each in self._waiting() if self._may_start(worker, each)]
        assert lane in startable
        first = min(startable, key=lambda it: (_class(worker, it), it.standing, it.rank))
        if self.state.held.get(worker) is lane:
            assert _class(worker, lane) == _class(worker, first)
        else:
            assert lane is first
        self._note_offer(worker.id, lane.facts)

    def _check_seat(self, worker, session):
        assert ("seat", session.key) not in [offer[:2] for offer in self._all_offers()]
        assert self._has_units(session.demand, session.level)
        assert (worker.facts.is_silent, worker.is_late) == (False, False)
        if session.worker:
            assert (worker.id, session.restarts) == (session.worker, False)
        else:
            assert _is_well(worker.facts)
            assert self._could_run(worker, session.demand)
            assert fits(session.demand.needs, worker.free)
            assert self._free_seats(worker) > 0
        self._note_offer(worker.id, session)

    def _free_seats(self, worker):
        offered = (self.state.sessions.get(it[1]) for it in self._offers[worker.id])
        taken = worker.hosting.seats + sum(not each.worker for each in filter(None, offered))
        return worker.facts.profile.sessions - taken

    def _check_decision(self, decision):
        match decision:
            case Reserve(lane, name):
                self._reserved[lane] = name
            case Evict(key, worker_id):
                assert key in [each for _, each in self._told["hosting"][worker_id].idle]
            case Place(space, worker) if worker:
                assert not space.holder
                assert _is_well(worker)
                assert space.queue in worker.profile.queues
                assert labels_in(space.route) <= worker.profile.labels

    # Each round.

    def _check_books(self):
        state, told, running = self.state, self._told, Counter()
        assert {name: lane.facts for name, lane in state.lanes.items()} == told["lane"]
        assert state.fleet.workers.keys() == told["worker"].keys()
        assert dict(state.offered) == dict(Counter(offer[:2] for offer in self._all_offers()))
        assert all(state.free_units(name) == self._free_units(name) for name in told["limit"])
        for name, facts in told["worker"].items():
            worker, offers, free = (
                state.fleet.workers[name],
                self._offers[name],
                Counter(facts.free),
            )
            owners = [owner for *_, owner in offers if owner]
            for _, _, asked, _ in offers:
                free.subtract(dict(asked.needs))
            assert Counter(worker.free) == free
            assert worker.hosting.seats == told["hosting"].get(name, HostingFacts(name)).seats
            # An offer for a lane that has gone still takes up a slot until it is claimed.
            most = facts.free_slots - len(owners) if _is_well(facts) and not worker.is_late else 0
            assert most - len(facts.offered_lanes) <= worker.slots <= most
            assert offers or facts.offered_at or worker.slots == most or worker.is_late
            running.update(key for it in (*facts.running, *owners) for key in (it.user, it))
        assert Counter({key: it.running for key, it in state.order._shares.items()}) == running
        everyone = frozenset(state.fleet.workers.values())
        with_slots = list(state.fleet.with_slots(everyone))
        assert set(with_slots) == {each for each in everyone if each.slots > 0}
        assert with_slots == sorted(with_slots, key=lambda each: (-each.slots, each.since))

    def _check_boards(self):
        state, order, waiting = self.state, self.state.order, self._waiting()
        offered = Counter(offer[:2] for offer in self._all_offers())
        for name, lane in state.lanes.items():
            facts, workers = lane.facts, state.fleet.workers.values()
            assert lane.board.audience == {
                it for it in workers if self._could_run(it, facts.demand)
            }
            assert all(lane.board in order.boards_of[each] for each in lane.board.audience)
            assert all(lane.board in order.boards_under[each] for each in facts.demand.limits)
            assert lane.user_share is order._shares[facts.owner.user]
            assert lane.batch_share is order._shares[facts.owner]
            if offered["lane", name] < len(facts.sequences):
                assert lane.rank[1] == facts.sequences[offered["lane", name]]
        for board in order.boards.values():
            lanes = [each for each in waiting if each.board is board]
            assert board.lanes == sum(each.board is board for each in state.lanes.values())
            assert dict(board.needs) == dict(Counter(each.facts.demand.needs for each in lanes))
            # Reading a board sorts it, so some are left to fall behind.
            if (state.now + board.lanes) % 3 == 0:
                expected = sorted(lanes, key=lambda it: (it.standing, it.rank))
                assert list(order.lanes_on(board)) == expected

    def _check_holds(self):
        state = self.state
        holders = {worker: lane for lane in state.lanes.values() for worker in lane.holders}
        assert state.held == holders
        for worker, lane in holders.items():
            assert _is_well(worker.facts)
            assert self._could_run(worker, lane.facts.demand)
            assert lane in self._waiting()
            assert self._has_units(lane.facts.demand, lane.facts.level, lane)
        names = {lane.facts.name: lane.holders[0].facts.profile.name for lane in holders.values()}
        assert {lane: name for lane, name in self._reserved.items() if name} == names

    def _hosts(self, session):
        workers = self.state.fleet.workers.values()
        if session.worker and not session.restarts:
            return [it for it in workers if it.id == session.worker and not it.facts.is_silent]
        able = [it for it in workers if _is_well(it.facts) and it.facts.profile.sessions]
        able = [it for it in able if self._could_run(it, session.demand)]
        return [it for it in able if it.facts.profile.name == session.home] or able

    def _check_nothing_waits_in_vain(self):
        state, waiting = self.state, self._waiting()
        for worker in state.fleet.workers.values():
            for lane in (each for each in waiting if self._may_start(worker, each)):
                assert worker in self._had_reserved, f"{worker.id} could start {lane.facts}"
                assert lane.facts.demand.needs
        for session in state.sessions.values():
            if state.offered["seat", session.key]:
                continue
            hosts = self._hosts(session)
            assert session.is_hostable == bool(hosts)
            for worker in hosts if self._has_units(session.demand, session.level) else ():
                has_room = fits(session.demand.needs, self._room(worker))
                has_seat = self._free_seats(worker) > 0 and worker not in self._had_reserved
                can_begin = session.worker or (has_seat and has_room)
                assert worker.is_late or not can_begin, f"{worker.id} could host {session}"

    def _check_contest(self):
        state = self.state
        workers = [each for each in state.fleet.workers.values() if _is_well(each.facts)]
        lanes = [it.facts for name, it in state.lanes.items() if name != it.facts.demand.queue]
        has_job = any(self._could_run(it, lane.demand) for it in workers for lane in lanes)
        sessions = state.sessions.values()
        has_turn = any(self._hosts(it) or state.offered["seat", it.key] for it in sessions)
        # A restart is decided in this round, and its turn comes back in a later one.
        restarts = self._told["session"].keys() - state.sessions.keys()
        assert self.is_contested == (has_job or has_turn) or (restarts and self.is_contested)
        for key in restarts:
            del self._told["session"][key]


def _with_check(decide, check):
    def checked(*arguments):
        check(*arguments)
        decide(*arguments)

    return checked


def _is_well(facts):
    return not (facts.is_silent or facts.is_draining or facts.is_broken)


def _class(worker, lane):
    return worker.facts.profile.queues.index(lane.facts.demand.queue), lane.facts.level
