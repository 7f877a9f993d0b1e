"""Weighs what threads wait for into one activity. No I/O."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from farhand_protocol.model.probes import Activity


class Kind(IntEnum):
    """When a job waits for several things, the kind listed first is the one reported."""

    RUNNING = auto()
    DISK = auto()
    OUTPUT = auto()
    INPUT = auto()
    LOCK = auto()
    CONNECTION = auto()
    HIDDEN = auto()  # No evidence: it could be anything.
    STOPPED = auto()
    LISTENER = auto()
    TIMER = auto()
    TIMED_FUTEX = auto()
    SIGNAL = auto()
    PEER = auto()  # A child, or the other end of a pipe, which is where to look.
    FUTEX = auto()


class Wait(NamedTuple):
    kind: Kind
    on: str | None = None

    @property
    def activity(self) -> Activity:
        return _ACTIVITIES.get(self.kind, "unknown")

    @property
    def may_be_for_input(self) -> bool:
        return self.kind == Kind.INPUT or (self.kind == Kind.HIDDEN and self != _ANOTHER_THREAD)


_ANOTHER_THREAD = Wait(Kind.HIDDEN, "another thread")

_ACTIVITIES: dict[Kind, Activity] = {
    Kind.RUNNING: "busy",
    Kind.DISK: "waiting_on_disk",
    Kind.OUTPUT: "blocked_on_output",
    Kind.INPUT: "waiting_for_input",
    Kind.LOCK: "waiting_on_lock",
    Kind.CONNECTION: "waiting_on_network",
    Kind.LISTENER: "waiting_on_network",
    Kind.STOPPED: "paused",
    Kind.TIMER: "sleeping",
    Kind.TIMED_FUTEX: "sleeping",
    Kind.SIGNAL: "sleeping",
    Kind.FUTEX: "waiting_on_lock",
}


def of_process(main: Sequence[Wait], others: Sequence[Wait]) -> Wait:
    """From all that the main thread waits for at once, and all that the other threads do."""
    waits = [*main, *others]
    first = min(waits, key=lambda wait: wait.kind)
    connections = [wait for wait in waits if wait.kind == Kind.CONNECTION]
    if first.kind == Kind.INPUT and connections:
        # As ssh does, whether the other side shows a prompt or is hard at work.
        return Wait(Kind.HIDDEN, f"either {first.on} or {connections[0].on}")
    if first.kind == Kind.TIMED_FUTEX and main[0].kind != Kind.TIMED_FUTEX:
        # Runtimes keep threads that wake now and then, also in a deadlock.
        return main[0] if main[0].kind != Kind.FUTEX else _ANOTHER_THREAD
    if first.kind == Kind.FUTEX and others:
        return Wait(Kind.FUTEX, f"a lock, in all of its {len(waits)} threads")
    return first


def culprit(waits: Sequence[Wait]) -> int:
    """Which of a tree's processes explains it. Of equals, the last: that is the deepest."""

    def rank(index: int) -> tuple[int, int]:
        kind = waits[index].kind
        # A process whose threads all wait on locks is blamed before those that wait for it.
        return Kind.TIMED_FUTEX if kind == Kind.FUTEX else kind, -index

    return min(range(len(waits)), key=rank)
