"""All that the scheduler knows: the facts, and the offers that workers have yet to claim.

It also notes what has changed, since only that can make another job start.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from farhand_protocol.scheduling.decisions import Decision, Offer, Reserve, Seat
from farhand_protocol.scheduling.facts import (
    Fact,
    Gone,
    HostingFacts,
    LaneFacts,
    LimitFacts,
    SessionFacts,
    WorkerFacts,
    WorkspaceFacts,
)
from farhand_protocol.scheduling.fit import Demand
from farhand_protocol.scheduling.fleet import NOBODY, Audience, Fleet, Worker
from farhand_protocol.scheduling.order import Board, Lane, Order, add_to_count

# After so many milliseconds, the jobs that a worker has not claimed are offered to others.
PATIENCE = 1000
_UNLIMITED = 2**62


class State:
    def __init__(self) -> None:
        self.now = 0
        self.fleet, self.order = Fleet(), Order()
        self.lanes: dict[str, Lane] = {}
        self.sessions: dict[str, SessionFacts] = {}
        self.workspaces: dict[str, WorkspaceFacts] = {}
        self.homeless: set[str] = set()  # The workspaces whose disk no worker has.
        self.lanes_in: defaultdict[str, set[Lane]] = defaultdict(set)  # By workspace.
        self.special: Counter[Board] = Counter()  # How many lanes only an offer can start.
        self.offered: Counter[tuple[str, str]] = Counter()  # By kind and name.
        self.held: dict[Worker, Lane] = {}
        self.changed_boards: dict[Board, None] = {}
        self.changed_workers: dict[Worker, None] = {}
        self.decisions: list[Decision] = []
        self._limits: dict[str, int] = {}
        self._offered_units: Counter[str] = Counter()
        self._with_offers: set[Worker] = set()
        self._early: dict[str, HostingFacts] = {}  # Read before their workers' own facts.

    def free_units(self, limit: str) -> int:
        return self._limits.get(limit, _UNLIMITED) - self._offered_units[limit]

    def audience(self, demand: Demand) -> Audience:
        """Any worker may take a job whose workspace is gone or has failed: that only fails it."""
        space = self.workspaces.get(demand.workspace)
        if not space or space.state == "failed":
            return self.fleet.audience(demand)
        is_ready = space.state == "ready" and space.disk
        return self.fleet.audience(demand, space.disk) if is_ready else NOBODY

    # Facts.

    def learn(self, facts: Iterable[Fact]) -> None:
        lanes, workers, hosting = list[LaneFacts](), list[WorkerFacts](), list[HostingFacts]()
        has_new_fleet = False
        for fact in facts:
            match fact:
                case WorkerFacts():
                    workers.append(fact)
                    has_new_fleet |= self._admit(fact)
                case LaneFacts():
                    lanes.append(fact)
                case Gone("lane", name):
                    self._drop_lane(name)
                case HostingFacts():
                    hosting.append(fact)
                case WorkspaceFacts():
                    self._set_workspace(fact.name, fact)
                case Gone("workspace", name):
                    self._set_workspace(name, None)
                case LimitFacts():
                    self._limits[fact.name] = fact.free
                case Gone("limit", name):
                    self._limits.pop(name, None)
                case SessionFacts():
                    self.sessions[fact.key] = fact
                case Gone("session", key):
                    self.sessions.pop(key, None)
                case Gone("worker", worker_id):
                    has_new_fleet |= self._drop_worker(worker_id)
                    self._early.pop(worker_id, None)
        for lane in self.lanes.values() if has_new_fleet else ():
            self._file(lane)
        # Owners that have never been served are ranked in the order in which they are filed.
        for each in sorted(lanes, key=lambda each: each.sequences[0]):
            self._set_lane(each)
        for seats in hosting:
            if worker := self.fleet.workers.get(seats.id):
                worker.hosting = seats
            elif seats.seats:
                self._early[seats.id] = seats
            else:
                self._early.pop(seats.id, None)
        for latest in workers:
            if worker := self.fleet.workers.get(latest.id):
                self._set_worker(worker, latest)
        for worker in [w for w in self._with_offers if self.now - w.offered_at > PATIENCE]:
            self._set_worker(worker, worker.facts._replace(offered_at=worker.offered_at))

    def _admit(self, facts: WorkerFacts) -> bool:
        """Returns whether the worker is new, or could run other jobs than before."""
        old = self.fleet.workers.get(facts.id)
        if old and old.facts.profile == facts.profile:
            return False
        self._drop_worker(facts.id)
        hosting = old.hosting if old else self._early.pop(facts.id, HostingFacts(facts.id))
        self.fleet.add(Worker(facts, hosting))
        return True

    def _drop_worker(self, worker_id: str) -> bool:
        if not (worker := self.fleet.workers.get(worker_id)):
            return False
        self._set_worker(worker, worker.facts._replace(is_silent=True, running=()))
        self.changed_workers.pop(worker, None)
        self.fleet.remove(worker)
        return True

    def _set_worker(self, worker: Worker, facts: WorkerFacts) -> None:
        earlier, worker.offered = worker.offered, []
        worker.facts, worker.free, worker.offered_at = facts, dict(facts.free), facts.offered_at
        worker.is_late = bool(facts.offered_at) and self.now - facts.offered_at > PATIENCE
        shares, slots = Counter(facts.running), facts.free_slots
        self._with_offers.discard(worker)
        if worker.is_late or not worker.is_available:
            slots = 0
            self.release(worker)
        else:
            for name in facts.offered_lanes:
                slots -= 1
                if lane := self.lanes.get(name):
                    shares[lane.facts.owner] += 1
                    self._book(worker, "lane", name, lane.facts.demand)
        # Even a broken worker takes the turns of the sessions that it hosts.
        for key in () if worker.is_late or facts.is_silent else facts.offered_seats:
            if session := self.sessions.get(key):
                self._book(worker, "seat", key, _asked_by(session))
        for kind, name, demand in earlier:
            self._count_offer(kind, name, demand, -1)
        for owner in sorted(shares.keys() | worker.shares.keys()):
            if change := shares[owner] - worker.shares[owner]:
                self.order.count_running(owner, change, self.now)
        worker.shares = shares
        self.fleet.set_slots(worker, slots)
        self.changed_workers[worker] = None

    def _set_lane(self, facts: LaneFacts) -> None:
        lane = self.lanes.get(facts.name)
        if lane and _kind_of(lane.facts) != _kind_of(facts):
            self._drop_lane(facts.name)
        if not (lane := self.lanes.get(facts.name)):
            lane = self.lanes[facts.name] = self.order.add(facts)
            if facts.demand.workspace:
                self.lanes_in[facts.demand.workspace].add(lane)
        lane.facts = facts
        self._file(lane)

    def _drop_lane(self, name: str) -> None:
        if not (lane := self.lanes.pop(name, None)):
            return
        self._count_special(lane, lane.board, -1)
        self.order.remove(lane)
        for worker in lane.holders[:]:
            self.release(worker)
        self.lanes_in.get(lane.facts.demand.workspace, set()).discard(lane)

    def _file(self, lane: Lane) -> None:
        audience, old = self.audience(lane.facts.demand), lane.board
        if self.order.file(lane, audience, self.offered["lane", lane.facts.name]) and lane.board:
            self.changed_boards[lane.board] = None
        if lane.board is not old:
            self._count_special(lane, lane.board, 1)
            self._count_special(lane, old, -1)
        for worker in lane.holders[:]:
            if not lane.branch or worker not in audience:
                self.release(worker)

    def _count_special(self, lane: Lane, board: Board | None, change: int) -> None:
        if board and lane.facts.name != lane.facts.demand.queue:
            add_to_count(self.special, board, change)

    def _set_workspace(self, name: str, space: WorkspaceFacts | None) -> None:
        old = self.workspaces.pop(name, None)
        self.homeless.discard(name)
        if space:
            self.workspaces[name] = space
            if space.placing or not space.holder:
                self.homeless.add(name)
        if not (old and space and (old.state, old.disk) == (space.state, space.disk)):
            for lane in self.lanes_in.get(name, ()):
                self._file(lane)

    def tidy(self) -> None:
        """Forget what no waiting job needs."""
        self.order.tidy(self.now)
        if not (self.lanes or self.sessions):
            self.fleet.forget_audiences()
        for name in [name for name, lanes in self.lanes_in.items() if not lanes]:
            del self.lanes_in[name]
        wanted = self.lanes_in.keys() | {each.demand.workspace for each in self.sessions.values()}
        for name in self.workspaces.keys() - wanted:
            self._set_workspace(name, None)

    # Decisions.

    def offer(self, worker: Worker, lane: Lane) -> None:
        facts = lane.facts
        self.decisions.append(Offer(worker.id, facts.name))
        for holder in lane.holders[:]:
            self.release(holder)
        assert lane.board
        lane.overtaken, lane.board.last_start = 0, next(self.order.starts)
        worker.shares[facts.owner] += 1
        self.order.count_running(facts.owner, 1, self.now, is_start=True)
        self.fleet.set_slots(worker, worker.slots - 1)
        self._book(worker, "lane", facts.name, facts.demand)

    def seat(self, worker: Worker, session: SessionFacts) -> None:
        self.decisions.append(Seat(worker.id, session.key))
        self._book(worker, "seat", session.key, _asked_by(session))

    def hold(self, worker: Worker, lane: Lane) -> None:
        """The worker keeps room for the lane's first job, and a unit of each of its limits."""
        self.held[worker], lane.held_at = lane, self.now
        lane.holders.append(worker)
        self.decisions.append(Reserve(lane.facts.name, lane.holders[0].facts.profile.name))

    def release(self, worker: Worker) -> None:
        if not (lane := self.held.pop(worker, None)):
            return
        lane.holders.remove(worker)
        name = lane.holders[0].facts.profile.name if lane.holders else ""
        self.decisions.append(Reserve(lane.facts.name, name))
        self.changed_workers[worker] = None

    def _book(
        self, worker: Worker, kind: Literal["lane", "seat"], name: str, asked: Demand
    ) -> None:
        worker.offered.append((kind, name, asked))
        worker.offered_at = worker.offered_at or self.now
        worker.book(asked.needs)
        self._with_offers.add(worker)
        self._count_offer(kind, name, asked, 1)

    def _count_offer(self, kind: str, name: str, demand: Demand, change: int) -> None:
        add_to_count(self.offered, (kind, name), change)
        for limit in demand.limits:
            add_to_count(self._offered_units, limit, change)
        if kind == "lane" and (lane := self.lanes.get(name)):
            self._file(lane)


def _kind_of(lane: LaneFacts) -> object:
    """An entry lane's name is used again for other jobs."""
    return lane.demand, lane.level, lane.owner


def _asked_by(session: SessionFacts) -> Demand:
    """A process that runs already has its resources."""
    return session.demand._replace(needs=()) if session.worker else session.demand
