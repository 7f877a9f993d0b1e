"""Fills free slots: each with the first job in order that its worker has room for.

Smaller jobs fill the room that a big one cannot use yet. Held room stands idle, so a worker holds
some for the big job only when that has been overtaken a few times, or outranks the smaller one.
"""

from collections.abc import Iterable, Mapping
from heapq import heapify, heappop, heappush
from itertools import chain
from typing import Any

from farhand_protocol.scheduling.fit import Demand, fits
from farhand_protocol.scheduling.fleet import Worker
from farhand_protocol.scheduling.order import Board, Lane
from farhand_protocol.scheduling.state import State

MOST_OVERTAKEN = 4
# A holder may be stuck behind one long job. After this another joins it, and so on ever later.
SECOND_HOLDER_AFTER = 5000
# After so many refusals on a board, it is quicker to ask whether any of its needs would fit.
_FEW_REFUSALS = 8


class Slots:
    def __init__(self, state: State) -> None:
        self._state = state
        self.turns_first: set[tuple[Worker, str]] = set()  # A turn there waits for that limit.
        # These two obstacles can go without any change to the lane or to the worker.
        self._short: set[str] = set()  # The limits that have kept a job from starting.
        self._passed_over: dict[Worker, None] = {}  # They have left a retry to other workers.

    def fill(self) -> None:
        state, decided = self._state, -1
        while decided < len(state.decisions):
            decided = len(state.decisions)
            self._review_obstacles()
            # Boards first, so that new jobs spread over the fleet, and a limit's unit is contested.
            if state.changed_boards:
                self._spread()
            workers, state.changed_workers = list(state.changed_workers), {}
            while workers:
                workers = [each for each in workers if each.slots > 0 and self._fill_one(each)]

    def has_units(self, demand: Demand, level: int, lane: Lane | None = None) -> bool:
        """A lane that has room held for it keeps a unit of its limits, unless it is outranked."""
        for limit in demand.limits:
            held = self._state.held.values()
            keepers = {it for it in held if limit in it.facts.demand.limits}
            kept = 0 if lane in keepers else sum(it.facts.level <= level for it in keepers)
            if self._state.free_units(limit) <= kept:
                self._short.add(limit)
                return False
        return True

    def spare(self, worker: Worker) -> Mapping[str, int]:
        """What it has free, less the room that it holds."""
        if not (held := self._state.held.get(worker)):
            return worker.free
        return worker.free | {
            name: worker.free.get(name, 0) - amount for name, amount in held.facts.demand.needs
        }

    def _room_for(self, worker: Worker, lane: Lane) -> Mapping[str, int]:
        held = self._state.held.get(worker)
        may_use_all = not held or held is lane or _class(worker, lane) < _class(worker, held)
        return worker.free if may_use_all else self.spare(worker)

    def _review_obstacles(self) -> None:
        state = self._state
        for worker, lane in list(state.held.items()):
            if not self._allows(worker, lane):
                state.release(worker)
        for limit in sorted(each for each in self._short if state.free_units(each) > 0):
            self._short.remove(limit)
            state.changed_boards |= dict.fromkeys(state.order.boards_under.get(limit, ()))
        passed_over, self._passed_over = self._passed_over, {}
        state.changed_workers |= passed_over

    def _spread(self) -> None:
        """Offers the changed boards' jobs one at a time, each to the roomiest worker."""
        state, unable = self._state, set[Worker]()
        boards, state.changed_boards = list(state.changed_boards), {}
        line = [(turn, n) for n, board in enumerate(boards) if (turn := self._turn_of(board))]
        heapify(line)
        while line:
            board = boards[number := heappop(line)[1]]
            for worker in state.fleet.with_slots(board.audience) if self._turn_of(board) else ():
                if worker in unable or not fits(board.least.needs, worker.free):
                    continue
                if self._fill_one(worker):
                    heappush(line, (self._turn_of(board), number))
                    break
                unable.add(worker)

    def _turn_of(self, board: Board) -> tuple[Any, ...]:
        """Among equals the boards take turns, or one busy worker could keep all of a limit's units.

        It is empty if the board has nothing that may start.
        """
        first = next(iter(self._candidates(board)), None)
        return (first.standing, board.last_start, first.rank) if first else ()

    def _candidates(self, board: Board) -> Iterable[Lane]:
        """Its lanes in order, as far as its limits have a unit for them."""
        lanes = self._state.order.lanes_on(board)
        if not board.least.limits:
            return lanes
        if (first := next(lanes, None)) and self.has_units(board.least, first.facts.level):
            return chain([first], lanes)
        held = {each for each in self._state.held.values() if each.board is board}
        keepers = (it for it in held if self.has_units(board.least, it.facts.level, it))
        return sorted(keepers, key=lambda it: (it.standing, it.rank))

    def _allows(self, worker: Worker, lane: Lane) -> bool:
        """Whether the worker may take the lane's job now, if it has the room."""
        demand = lane.facts.demand
        if demand.limits and not self.has_units(demand, lane.facts.level, lane):
            return False
        if worker.id in demand.tried and self._is_left_to_another(demand):
            self._passed_over[worker] = None
            return False
        return True

    def _is_left_to_another(self, retry: Demand) -> bool:
        audience = self._state.audience(retry)
        if retry.lacked_something:
            return any(each.is_available and each.id not in retry.tried for each in audience)
        others = (it for it in self._state.fleet.with_slots(audience) if it.id not in retry.tried)
        return any(fits(retry.needs, self.spare(each)) for each in others)

    def _fill_one(self, worker: Worker) -> bool:
        """Returns whether the worker was offered a job, or has begun to hold room."""
        state, held = self._state, self._state.held.get(worker)
        boards = [each for each in state.order.boards_of.get(worker, ()) if each.needs]
        if self.turns_first:
            waits = {limit for host, limit in self.turns_first if host is worker}
            boards = [each for each in boards if waits.isdisjoint(each.least.limits)]
        chosen = _first_of(worker, [self._first_that_fits(worker, each) for each in boards])
        if (
            held
            and held.board in boards
            and not (chosen and _class(worker, chosen) < _class(worker, held))
            and fits(held.facts.demand.needs, worker.free)
            and self._allows(worker, held)
        ):
            chosen = held
        if not chosen:
            return False
        big = self._overtaken_by(worker, chosen, boards)
        if big and (not held or _class(worker, big) < _class(worker, held)):
            big.overtaken += 1
            if big.overtaken > MOST_OVERTAKEN or _class(worker, big) < _class(worker, chosen):
                state.release(worker)
                state.hold(worker, big)
                return True
        state.offer(worker, chosen)
        return True

    def _first_that_fits(self, worker: Worker, board: Board) -> Lane | None:
        for refusals, lane in enumerate(self._candidates(board)):
            room = self._room_for(worker, lane)
            if fits(lane.facts.demand.needs, room) and self._allows(worker, lane):
                return lane
            if not fits(board.least.needs, room) or (
                refusals == _FEW_REFUSALS and not any(fits(each, room) for each in board.needs)
            ):
                break
        return None

    def _overtaken_by(self, worker: Worker, small: Lane, boards: list[Board]) -> Lane | None:
        """The first lane ahead of `small` that needs what it would take, and wants a holder."""
        taken = small.facts.demand
        if not (taken.needs or taken.limits):
            return None
        lines = (self._candidates(each) for each in boards if _compete(each.least, taken))
        found = [
            next((it for it in line if it is small or self._wants_holder(worker, it)), None)
            for line in lines
        ]
        first = _first_of(worker, [small, *found])
        return None if first is small else first

    def _wants_holder(self, worker: Worker, lane: Lane) -> bool:
        if lane.holders and (
            worker in lane.holders
            or self._state.now - lane.held_at < SECOND_HOLDER_AFTER << 2 * (len(lane.holders) - 1)
        ):
            return False
        return self._allows(worker, lane)


def _class(worker: Worker, lane: Lane) -> tuple[int, int]:
    """A lane of a lower class goes first, whoever owns it."""
    return worker.facts.profile.queues.index(lane.facts.demand.queue), lane.facts.level


def _first_of(worker: Worker, lanes: list[Lane | None]) -> Lane | None:
    if len(lanes) == 1:
        return lanes[0]
    found = filter(None, lanes)
    return min(found, key=lambda it: (_class(worker, it), it.standing, it.rank), default=None)


def _compete(one: Demand, other: Demand) -> bool:
    return bool(dict(one.needs).keys() & dict(other.needs) or {*one.limits} & {*other.limits})
