"""The scheduler: a state machine that takes facts and returns decisions."""

from collections.abc import Iterable

from farhand_protocol.scheduling.decisions import Decision
from farhand_protocol.scheduling.facts import Fact
from farhand_protocol.scheduling.fleet import Worker
from farhand_protocol.scheduling.placement import place_workspaces
from farhand_protocol.scheduling.seats import Seats
from farhand_protocol.scheduling.slots import Slots
from farhand_protocol.scheduling.state import State


class Scheduler:
    """All that it knows comes from facts, so a new one can take over from any other."""

    def __init__(self) -> None:
        self.state = State()
        self.slots = Slots(self.state)
        self._seats = Seats(self.state, self.slots)
        self._had_reserved: list[Worker] = []

    def handle(self, now: int, facts: Iterable[Fact]) -> list[Decision]:
        """Afterwards, no job waits that a worker with a free slot may start."""
        state = self.state
        state.now = now
        # The room that was kept for sessions in the last round may be free in this one.
        state.changed_workers |= dict.fromkeys(self._had_reserved)
        state.learn(facts)
        place_workspaces(state)
        self._seats.fill(before_jobs=True)
        self.slots.fill()
        if self.slots.turns_first:
            waited = {worker: None for worker, _ in self.slots.turns_first}
            state.changed_workers |= waited | dict.fromkeys(self._seats.give_up_room())
            self._seats.fill(before_jobs=False)
            self.slots.fill()
        self._had_reserved = self._seats.give_up_room()
        decisions, state.decisions = state.decisions, []
        return decisions

    @property
    def is_contested(self) -> bool:
        """If not, each queue's jobs are all alike, and workers may take them without an offer."""
        return self._seats.has_hope or any(
            worker.is_available for board in self.state.special for worker in board.audience
        )
