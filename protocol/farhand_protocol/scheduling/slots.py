"""Fills free slots: each with the first job in order that its worker has room for.

Smaller jobs fill the room that a big one cannot use yet. Held room stands idle, so a worker holds
some for the big job only when that has been overtaken a few times, or outranks the smaller one.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from farhand_protocol.scheduling.fit import Demand, fits
from farhand_protocol.scheduling.fleet import Worker
from farhand_protocol.scheduling.order import Board, Lane
from farhand_protocol.scheduling.state import State

MOST_OVERTAKEN = 4
# A holder may be stuck behind one long job. After this another joins it, and so on ever later.
SECOND_HOLDER_AFTER = 5000
# After so many refusals on a board, it is quicker to ask whether any of its demands would do.
_FEW_REFUSALS = 8


class Slots:
    def __init__(self, state: State) -> None:
        self._state = state
        self.turns_first: set[tuple[Worker, str]] = set()  # A turn there waits for that limit.

    def fill(self) -> None:
        state = self._state
        while state.changed_lanes or state.changed_workers:
            # Lanes first, so that new jobs spread over the fleet, and a limit's unit is contested.
            lanes, state.changed_lanes = state.changed_lanes, set()
            for lane in sorted(filter(self._may_start_somewhere, lanes), key=_turn_at_a_limit):
                self._spread(lane)
            workers, state.changed_workers = list(state.changed_workers), {}
            while workers:
                workers = [each for each in workers if each.slots > 0 and self._fill_one(each)]
        # A worker that has tried a job may take it now that the others have filled up.
        for lane in sorted(state.retries, key=_turn_at_a_limit):
            self._spread(lane)
        if state.changed_lanes or state.changed_workers:
            self.fill()

    def has_units(self, demand: Demand, held_for: Lane | None = None) -> bool:
        """Each lane that has room held for it keeps a unit of its limits from the others."""
        state = self._state
        for limit in demand.limits:
            keepers = {each for each in state.held.values() if limit in each.condition.limits}
            if state.free_units(limit) <= (0 if held_for in keepers else len(keepers)):
                return False
        return True

    def spare(self, worker: Worker) -> Mapping[str, int]:
        """What it has free, less the room that it holds."""
        if not (held := self._state.held.get(worker)):
            return worker.free
        return worker.free | {
            name: worker.free.get(name, 0) - amount for name, amount in held.condition.needs
        }

    def may_start(self, worker: Worker, lane: Lane) -> bool:
        room = worker.free if worker in lane.holders else self.spare(worker)
        return fits(lane.condition.needs, room) and self._allows(worker, lane.condition, lane)

    def _may_start_somewhere(self, lane: Lane) -> bool:
        has_audience = bool(lane.board and lane.board.audience)
        return (
            has_audience and self._state.waiting(lane) > 0 and self.has_units(lane.condition, lane)
        )

    def _spread(self, lane: Lane) -> None:
        suits = partial(self.may_start, lane=lane)
        while lane.board and self._may_start_somewhere(lane):
            worker = self._state.fleet.roomiest(lane.board.audience, suits)
            if not (worker and self._fill_one(worker)):
                return

    def _allows(self, worker: Worker, demand: Demand, lane: Lane | None = None) -> bool:
        """Whether the worker may take such a job now, if it has the room."""
        if demand.limits and not (
            self.has_units(demand, lane)
            and self.turns_first.isdisjoint((worker, limit) for limit in demand.limits)
        ):
            return False
        return worker.id not in demand.tried or not self._is_left_to_another(demand)

    def _is_left_to_another(self, retry: Demand) -> bool:
        return any(
            each.id not in retry.tried
            and each.is_available
            and (retry.lacked_something or (each.slots > 0 and fits(retry.needs, self.spare(each))))
            for each in self._state.audience(retry)
        )

    def _fill_one(self, worker: Worker) -> bool:
        """Returns whether the worker was offered a job, or has begun to hold room."""
        state, spare = self._state, self.spare(worker)
        allows = partial(self._allows, worker)

        def is_its_concern(lane: Lane) -> bool:
            return fits(lane.condition.needs, spare) or self._wants_holder(lane, worker)

        first = self._first(worker, allows, is_its_concern)
        if held := state.held.get(worker):
            is_outranked = first is not None and _class(worker, first) < _class(worker, held)
            is_demanding = first and (first.condition.needs or first.condition.limits)
            if (is_outranked and is_demanding) or not allows(held.condition, held):
                state.release(worker)
                return self._fill_one(worker)
            if not is_outranked and state.waiting(held) > 0 and self.may_start(worker, held):
                state.offer(worker, held)
                return True
        if not (chosen := first):
            return False
        if not fits(first.condition.needs, spare):
            chosen = self._first(worker, lambda each: fits(each.needs, spare) and allows(each))
            if chosen and not held and _is_due_room(worker, first, chosen):
                state.hold(worker, first)
                return True
        if chosen:
            state.offer(worker, chosen)
        return chosen is not None

    def _wants_holder(self, lane: Lane, worker: Worker) -> bool:
        if not lane.holders or worker in lane.holders:
            return True
        waited: int = self._state.now - lane.held_at
        return waited >= SECOND_HOLDER_AFTER << 2 * (len(lane.holders) - 1)

    def _first(
        self,
        worker: Worker,
        accepts: Callable[[Demand], bool],
        concerns: Callable[[Lane], bool] | None = None,
    ) -> Lane | None:
        def first_on(board: Board) -> Lane | None:
            refusals = 0
            for lane in board:
                if self._state.waiting(lane) <= 0:
                    continue
                if accepts(lane.condition) and (not concerns or concerns(lane)):
                    return lane
                refusals += 1
                if refusals == _FEW_REFUSALS and not any(map(accepts, board.demands)):
                    break
            return None

        boards = [each for each in self._state.order.boards_of.get(worker, ()) if each.demands]
        if len(boards) == 1:
            return first_on(boards[0])
        found = filter(None, map(first_on, boards))
        return min(found, key=lambda it: (_class(worker, it), it.standing, it.rank), default=None)


def _class(worker: Worker, lane: Lane) -> tuple[int, int]:
    """A lane of a lower class goes first, whoever owns it."""
    return worker.facts.profile.queues.index(lane.condition.queue), lane.facts.level


def _turn_at_a_limit(lane: Lane) -> tuple[Any, ...]:
    """Among equals the lanes take turns, or one busy worker could keep all of a limit's units."""
    return lane.standing, lane.last_start, lane.rank


def _is_due_room(worker: Worker, big: Lane, small: Lane) -> bool:
    """Call when `small` is about to overtake `big`."""
    wanted, taken = big.condition, small.condition
    if not (dict(wanted.needs).keys() & dict(taken.needs) or {*wanted.limits} & {*taken.limits}):
        return False
    big.overtaken += 1
    return big.overtaken > MOST_OVERTAKEN or _class(worker, big) < _class(worker, small)
