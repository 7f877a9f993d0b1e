"""Chooses a worker for each session that needs a process, and lets turns past their limits."""

from collections import Counter
from collections.abc import Mapping
from math import inf

from farhand_protocol.scheduling.decisions import Evict, Hostable, Restart
from farhand_protocol.scheduling.facts import SessionFacts
from farhand_protocol.scheduling.fit import Needs, fits
from farhand_protocol.scheduling.fleet import Worker
from farhand_protocol.scheduling.slots import Slots
from farhand_protocol.scheduling.state import State


class Seats:
    def __init__(self, state: State, slots: Slots) -> None:
        self._state, self._slots = state, slots
        self._reserved: list[tuple[Worker, Needs]] = []
        self._promised: Counter[Worker] = Counter()  # Of the seats that are about to be free.
        self._went_to_a_turn: set[str] = set()  # The limits whose last unit did.
        self.has_hope = False  # Whether any waiting session could be served.

    def give_up_room(self) -> list[Worker]:
        """Room is reserved for one round only. Returns the workers on which it was."""
        reserved, self._reserved = self._reserved, []
        for worker, needs in reserved:
            worker.book(needs, -1)
        return [worker for worker, _ in reserved]

    def fill(self, *, before_jobs: bool) -> None:
        """Call before the slots are filled, and again afterwards if a turn let jobs go first."""
        state, self.has_hope = self._state, False
        self._promised.clear()
        self._slots.turns_first.clear()
        self._went_to_a_turn = set(filter(self._is_wanted_by_jobs, self._went_to_a_turn))
        stuck: dict[object, bool] = {}  # Sessions that are alike, and whether they are hostable.
        for session in sorted(state.sessions.values(), key=lambda it: (it.level, it.sequence)):
            kind = session.demand, session.home, session.worker, session.restarts
            if state.offered["seat", session.key]:
                self.has_hope = True
                continue
            if (is_hostable := stuck.get(kind)) is None:
                is_hostable = bool(hosts := self._hosts(session))
                self.has_hope |= is_hostable
                if not (hosts and self._serve(session, hosts, before_jobs)):
                    stuck[kind] = is_hostable
            still_waits = session.key in state.sessions and not state.offered["seat", session.key]
            if still_waits and session.is_hostable != is_hostable:
                state.sessions[session.key] = session._replace(is_hostable=is_hostable)
                state.decisions.append(Hostable(session.key, is_hostable))
        self._went_to_a_turn -= {limit for _, limit in self._slots.turns_first}

    def _hosts(self, session: SessionFacts) -> list[Worker]:
        """Only the worker that it is bound to, if that one is there."""
        if session.worker and not session.restarts:
            own = self._state.fleet.workers.get(session.worker)
            return [own] if own and not own.facts.is_silent else []
        audience = self._state.audience(session.demand)
        able = [each for each in audience if each.is_available and each.facts.profile.sessions]
        return [each for each in able if each.facts.profile.name == session.home] or able

    def _serve(self, session: SessionFacts, hosts: list[Worker], before_jobs: bool) -> bool:
        """Returns whether the sessions that are like it should be looked at too."""
        state, demand = self._state, session.demand
        if session.worker and session.restarts:
            state.decisions.append(Restart(session.key))
            del state.sessions[session.key]
            return True
        if not self._slots.has_units(demand, session.level):
            return False
        hosts = [each for each in hosts if not each.is_late]
        if not session.worker:
            if not (with_seat := [each for each in hosts if self._free_seats(each) > 0]):
                return self._free_a_seat(hosts)
            hosts = [each for each in with_seat if fits(demand.needs, self._room(each, session))]
            if not hosts:
                return self._reserve(min(with_seat, key=lambda each: each.id), session)
        if not hosts:
            return False
        worker = max(hosts, key=lambda each: (self._free_seats(each), each.slots, each.id))
        # Other workers' jobs go first if they outrank the turn, or a turn had the last unit.
        if before_jobs and any(
            self._is_wanted_by_jobs(it, inf if it in self._went_to_a_turn else session.level)
            for it in demand.limits
        ):
            self._slots.turns_first.update((worker, limit) for limit in demand.limits)
            return False
        self._went_to_a_turn.update(demand.limits)
        state.seat(worker, session)
        return True

    def _is_wanted_by_jobs(self, limit: str, before_level: float = inf) -> bool:
        order = self._state.order
        return order.first_level(order.boards_under.get(limit, ())) < before_level

    def _room(self, worker: Worker, session: SessionFacts) -> Mapping[str, int]:
        """A session that may reserve room also takes held room, or each would block the other."""
        held = self._state.held.get(worker)
        return (
            self._slots.spare(worker) if held and held.facts.level < session.level else worker.free
        )

    def _free_seats(self, worker: Worker) -> int:
        sessions = self._state.sessions
        offered = (sessions.get(name) for kind, name, _ in worker.offered if kind == "seat")
        taken = worker.hosting.seats + sum(1 for each in offered if each and not each.worker)
        return worker.facts.profile.sessions - taken

    def _free_a_seat(self, hosts: list[Worker]) -> bool:
        """Wait for a seat that is being freed, or else evict the session that is idle longest."""
        worker = next((each for each in hosts if each.hosting.closing > self._promised[each]), None)
        if not worker:
            if not (idle := [each for each in hosts if each.hosting.idle]):
                return False
            worker = min(idle, key=lambda each: each.hosting.idle[0])
            (_, key), *rest = worker.hosting.idle
            worker.hosting = worker.hosting._replace(idle=rest, closing=worker.hosting.closing + 1)
            self._state.decisions.append(Evict(key, worker.id))
        self._promised[worker] += 1
        return True

    def _reserve(self, worker: Worker, session: SessionFacts) -> bool:
        """Keep the room from smaller jobs, unless one of a higher priority waits."""
        order = self._state.order
        if session.level <= order.first_level(order.boards_of.get(worker, ())):
            worker.book(session.demand.needs)
            self._reserved.append((worker, session.demand.needs))
        return False
