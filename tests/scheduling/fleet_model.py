"""A fleet in memory. It stands in for Redis and the workers, and feeds the real scheduler."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from farhand_protocol.scheduling.decisions import Evict, Hostable, Offer, Place, Restart, Seat
from farhand_protocol.scheduling.facts import (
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
from farhand_protocol.scheduling.fit import Demand, Profile, all_labels, could_run, fits
from farhand_protocol.scheduling.scheduler import Scheduler

BUSY, CLOSING = float("inf"), -1


def demand(queue="default", on=(), limits=(), tried=(), lacked=False, workspace="", **needs):
    needs = tuple(sorted(needs.items()))
    return Demand(queue, frozenset(on), needs, tuple(limits), frozenset(tried), lacked, workspace)


@dataclass(eq=False)
class Job:
    sequence: int
    demand: Demand
    owner: Owner
    level: int


@dataclass(eq=False)
class Session:
    key: str
    demand: Demand
    waits: SessionFacts | None = None
    worker: str = ""
    seat: float = BUSY  # Or CLOSING, or since when it has been idle.
    has_turn: bool = False


@dataclass(eq=False)
class Machine:
    id: str
    profile: Profile
    state: str = "well"  # Or silent, draining or broken.
    jobs: list = field(default_factory=list)
    sessions: list = field(default_factory=list)
    ready: list = field(default_factory=list)
    offered_at: int = 0
    claimed: tuple = (0, {})  # The slots and resources that its last claim left.

    @property
    def slots(self):
        return self.profile.slots - len(self.jobs) if self.state == "well" else 0

    @property
    def free(self):
        free = Counter(self.profile.offers)
        for each in self.jobs + self.sessions:
            free.subtract(dict(each.demand.needs))
        return dict(free)


class Model:
    def __init__(self, new_scheduler=Scheduler):
        self.now, self._numbers, self._new_scheduler = 1, count(1), new_scheduler
        self.workers, self.lanes, self.limits, self.sessions, self.spaces = {}, {}, {}, {}, {}
        self.started = []  # Jobs and sessions, in order.
        self._lane_names = {}
        self.take_over()

    # The scheduler's side.

    def take_over(self):
        self.scheduler = self._new_scheduler()
        subjects = {"worker": self.workers, "hosting": self.workers, "lane": self.lanes}
        subjects |= {"limit": self.limits, "session": self.sessions, "workspace": self.spaces}
        self.changed = {(kind, name) for kind, names in subjects.items() for name in names}

    def schedule(self, is_read=lambda: True):
        """One round. It returns the decisions, and leaves the changes that are not read."""
        subjects = [each for each in sorted(self.changed) if is_read()]
        self.changed.difference_update(subjects)
        facts = {}
        for kind, name in subjects:
            fact = facts[kind, name] = getattr(self, f"_read_{kind}")(name) or Gone(kind, name)
            if isinstance(fact, LaneFacts | SessionFacts) and fact.demand.workspace:
                subjects.append(("workspace", fact.demand.workspace))
        decisions = self.scheduler.handle(self.now, list(facts.values()))
        for each in decisions:
            self._commit(each)
        return decisions

    def sweep(self):
        self.changed |= {("workspace", name) for name in self.scheduler.state.workspaces}
        self.scheduler.state.tidy()

    def _read_worker(self, name):
        if not (it := self.workers.get(name)):
            return None
        states = (it.state == each for each in ("silent", "draining", "broken"))
        running = [job.owner for job in it.jobs]
        offers = ([name for kind, name in it.ready if kind is each] for each in (Offer, Seat))
        return WorkerFacts(
            name, it.profile, *states, *it.claimed, running, len(running), *offers, it.offered_at
        )

    def _read_hosting(self, name):
        seats = self.workers[name].sessions if name in self.workers else []
        idle = sorted((it.seat, it.key) for it in seats if it.seat not in (BUSY, CLOSING))
        spaces = sum(each.disk == name for each in self.spaces.values())
        return HostingFacts(name, spaces, len(seats), sum(it.seat == CLOSING for it in seats), idle)

    def _read_lane(self, name):
        if not (jobs := self.lanes.get(name)):
            return None
        first, sequences = jobs[0], [job.sequence for job in jobs[:16]]
        return LaneFacts(name, first.demand, first.owner, first.level, len(jobs), sequences)

    def _read_limit(self, name):
        return name in self.limits and LimitFacts(name, self.free_units(name))

    def _read_session(self, key):
        session = self.sessions.get(key)
        if not (session and session.waits) or (session.worker and session.seat == CLOSING):
            return None
        restarts = session.waits.restarts and bool(session.worker)
        return session.waits._replace(worker=session.worker, restarts=restarts)

    def _read_workspace(self, name):
        if not (space := self.spaces.get(name)):
            return None
        holder = space.disk if space.disk in self.workers else ""
        return replace(space, holder=holder, worker_id=holder or None)

    def _commit(self, decision):
        match decision:
            case Offer(name, subject) | Seat(name, subject):
                if worker := self.workers.get(name):
                    worker.ready.append((type(decision), subject))
                    worker.offered_at = worker.offered_at or self.now
            case Evict(key, name):
                if key in self.sessions and self.sessions[key].seat != BUSY:
                    self.stop_process(self.sessions[key])
                self.changed.add(("hosting", name))
            case Restart(key) if key in self.sessions and self.sessions[key].waits:
                self.stop_process(self.sessions[key])
            case Hostable(key, answer) if key in self.sessions and self.sessions[key].waits:
                self.sessions[key].waits = self.sessions[key].waits._replace(is_hostable=answer)
            case Place(space, worker) if space.name in self.spaces:
                self.change_workspace(space.name, placing=False)
                if worker:
                    self.change_workspace(space.name, disk=worker.id)
                    self.changed.add(("hosting", worker.id))

    # What users do.

    def submit(self, count=1, user="ann", batch="", priority=0, front=False, **options):
        kind = demand(**options), Owner(user, batch), level_of(priority, front=front)
        jobs = [Job(next(self._numbers), *kind) for _ in range(count)]
        lane = queue = kind[0].queue
        has_other_owner = any(job.owner != kind[1] for job in self.lanes.get(queue, ())[:1])
        if kind[0] != Demand(queue) or kind[2] or has_other_owner:
            lane = self._lane_names.setdefault(kind, f"{queue}@{len(self._lane_names)}")
        if jobs:
            self.lanes.setdefault(lane, []).extend(jobs)
        self.changed.add(("lane", lane))
        return jobs

    def pop(self, lane):
        self.changed.add(("lane", lane))
        job = self.lanes[lane].pop(0)
        if not self.lanes[lane]:
            del self.lanes[lane]
        return job

    def set_limit(self, name, most):
        self.limits[name] = most
        if most is None:
            del self.limits[name]
        self.changed.add(("limit", name))

    def free_units(self, name):
        holders = [job for each in self.workers.values() for job in each.jobs]
        holders += [each for each in self.sessions.values() if each.has_turn]
        return self.limits.get(name, BUSY) - sum(name in each.demand.limits for each in holders)

    def ask(self, key, priority=0, home="", restarts=False, **options):
        """Adds a turn, unless the session has one."""
        session = self.sessions.setdefault(key, Session(key, demand(**options)))
        if not (session.waits or session.has_turn):
            order = level_of(priority), next(self._numbers)
            session.waits = SessionFacts(key, session.demand, *order, home, restarts=restarts)
            session.seat = CLOSING if session.seat == CLOSING else BUSY
            self._note_session(session)
        return session

    def change_workspace(self, name, **fields):
        new = WorkspaceFacts(name, state="creating", queue="default")
        self.spaces[name] = replace(self.spaces.get(name, new), **fields)
        self.changed.add(("workspace", name))

    # What workers do.

    def join(self, name, slots=1, queues=("default",), labels=None, sessions=0, **offers):
        labels = all_labels(name, {"worker": name} | (labels or {}), (), has_disk=True)
        profile = Profile(name, tuple(queues), labels, offers, slots, sessions, name)
        worker = self.workers[name] = Machine(name, profile)
        self.changed.add(("hosting", name))
        self.claim(worker, pulls=False)
        return worker

    def leave(self, worker):
        for job in worker.jobs[:]:
            self.finish(worker, job)
        for session in worker.sessions[:]:
            self.end_process(session)
        del self.workers[worker.id]
        self.changed.add(("worker", worker.id))
        for space in [each for each in self.spaces.values() if each.disk == worker.id]:
            self.change_workspace(space.name, seen_at=self.now)

    def set_state(self, worker, state):
        worker.state = state
        self.changed.add(("worker", worker.id))

    def claim(self, worker, pulls=True):
        """As in Redis, an offer that no longer applies is dropped."""
        for kind, name in worker.ready:
            (self._take_job if kind is Offer else self._take_turn)(worker, name)
        for queue in worker.profile.queues if pulls and not self.scheduler.is_contested else ():
            while worker.slots and queue in self.lanes:
                self._take_job(worker, queue)
        worker.ready, worker.offered_at, worker.claimed = [], 0, (worker.slots, worker.free)
        self.changed.add(("worker", worker.id))

    def could_run(self, worker, demand):
        space = self.spaces.get(demand.workspace)
        is_there = not space or space.state == "failed"
        is_there = is_there or (space.state == "ready" and space.disk == worker.id)
        return is_there and could_run(worker.profile, demand)

    def _has_units(self, demand):
        return all(self.free_units(name) > 0 for name in demand.limits)

    def _take_job(self, worker, lane):
        self.changed.add(("lane", lane))
        if not (worker.slots and lane in self.lanes):
            return
        asked = self.lanes[lane][0].demand
        has_room = fits(asked.needs, worker.free) and self._has_units(asked)
        if has_room and self.could_run(worker, asked):
            worker.jobs.append(job := self.pop(lane))
            self.started.append(job)
            self.changed |= {("limit", name) for name in asked.limits}

    def _take_turn(self, worker, key):
        self.changed.add(("session", key))
        if not (facts := self._read_session(key)) or not self._has_units(facts.demand):
            return
        session = self.sessions[key]
        has_seat = worker.state == "well" and len(worker.sessions) < worker.profile.sessions
        has_room = has_seat and fits(facts.demand.needs, worker.free)
        if not session.worker and has_room and self.could_run(worker, facts.demand):
            worker.sessions.append(session)
        elif session.worker != worker.id or facts.restarts:
            return
        session.worker, session.waits, session.has_turn, session.seat = worker.id, None, True, BUSY
        self.started.append(session)
        self._note_session(session)

    def finish(self, worker, job):
        worker.jobs.remove(job)
        self.changed |= {("worker", worker.id), *(("limit", it) for it in job.demand.limits)}

    def end_turn(self, session):
        session.has_turn, session.seat = False, self.now
        self._note_session(session)

    def stop_process(self, session):
        if session.worker:
            session.seat = CLOSING
            self._note_session(session)

    def end_process(self, session):
        self._note_session(session)
        self.workers[session.worker].sessions.remove(session)
        session.worker, session.has_turn, session.seat = "", False, BUSY

    def _note_session(self, session):
        self.changed |= {("session", session.key), ("hosting", session.worker)}
        self.changed |= {("limit", name) for name in session.demand.limits}

    def settle(self):
        """The workers claim until nothing more starts. Returns what has started."""
        before = len(self.started)
        for _ in range(100):
            is_busy = bool(decisions := self.schedule())
            for worker in self.workers.values():
                has_news = worker.ready or worker.claimed != (worker.slots, worker.free)
                if has_news and worker.state != "silent":
                    self.claim(worker, pulls=False)
                    is_busy = True
            if not is_busy:
                return self.started[before:]
        raise AssertionError(f"the fleet does not come to rest: {decisions}")
