"""The order in which lanes are served: by priority, user, batch, and then by submission.

Lanes that the same workers could run are on one board, so a worker passes none that it could not.
A board is a tree of sorted lists, and its first leaf is the next lane to be served.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from farhand_protocol.scheduling.facts import LaneFacts, Owner
from farhand_protocol.scheduling.fit import Demand
from farhand_protocol.scheduling.fleet import Audience, Worker

# An idle user's or batch's last start is remembered for so many milliseconds.
_REMEMBERED_FOR = 600_000
_NEVER_SERVED = -(2**62)
_rank = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Share:
    """A user's or a batch's use of the fleet."""

    last_start: int  # A count of all starts. Before its first one, its order of submission.
    running: int = 0
    used_at: int = 0
    branches: set["Branch"] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Branch:
    parent: "Branch | None" = None
    key: object = None
    rank: tuple[Any, ...] = ()
    share: Share | None = None
    children: list[Any] = field(default_factory=list)  # Branches, or lanes at the lowest depth.
    by_key: dict[object, "Branch"] = field(default_factory=dict)

    def take_out(self, child: "Branch | Lane") -> None:
        del self.children[bisect_left(self.children, child.rank, key=_rank)]


@dataclass(eq=False, slots=True)
class Board:
    queue: str
    audience: Audience
    root: Branch = field(default_factory=Branch)
    demands: Counter[Demand] = field(default_factory=Counter)  # Each lane's `condition`.

    def __iter__(self) -> Iterator["Lane"]:
        for level in self.root.children:
            for user in level.children:
                for batch in user.children:
                    yield from batch.children


@dataclass(eq=False, slots=True)
class Lane:
    facts: LaneFacts
    condition: Demand  # The part of its demand that is not settled by its board.
    board: Board | None = None
    batch: Branch | None = None
    rank: tuple[Any, ...] = ()
    last_start: int = 0
    overtaken: int = 0
    holders: list[Worker] = field(default_factory=list)  # They hold room for its first job.
    held_at: int = 0

    @property
    def standing(self) -> tuple[Any, ...]:
        """Its level and its owner's ranks, which compare across boards."""
        assert self.batch
        assert self.batch.parent
        return self.facts.level, self.batch.parent.rank[:2], self.batch.rank[:2]


class Order:
    def __init__(self) -> None:
        self.boards: dict[tuple[str, Audience], Board] = {}
        self.boards_of: dict[Worker, list[Board]] = {}
        self.starts = count(1)
        self._shares: dict[object, Share] = {}

    def file(self, lane: Lane, audience: Audience, offered: int) -> None:
        """Rank it by the first of its jobs that has not been `offered`."""
        facts, queue = lane.facts, lane.facts.demand.queue
        if not (board := self.boards.get((queue, audience))):
            board = self.boards[queue, audience] = Board(queue, audience)
            for worker in audience:
                self.boards_of.setdefault(worker, []).append(board)
        sequence, branch = _sequence_at(facts, offered), board.root
        for key in (facts.level, facts.owner.user, facts.owner):
            if not (child := branch.by_key.get(key)):
                child = branch.by_key[key] = Branch(branch, key, (key,))
                if branch is not board.root:
                    share = child.share = self._share(key, sequence)
                    child.rank = share.running, share.last_start, key
                    share.branches.add(child)
                insort(branch.children, child, key=_rank)
            branch = child
        # Routed jobs go first, since fewer workers can take them.
        is_routed = any(label[0] != "~" for label in facts.demand.labels)
        lane.board, lane.batch, lane.rank = board, branch, (not is_routed, sequence, facts.name)
        insort(branch.children, lane, key=_rank)
        board.demands[lane.condition] += 1

    def unfile(self, lane: Lane) -> None:
        if not (lane.board and (branch := lane.batch)):
            return
        branch.take_out(lane)
        while branch.parent and not branch.children:
            if branch.share:
                branch.share.branches.remove(branch)
            branch.parent.take_out(branch)
            del branch.parent.by_key[branch.key]
            branch = branch.parent
        lane.board.demands[lane.condition] -= 1
        if not lane.board.demands[lane.condition]:
            del lane.board.demands[lane.condition]
        lane.board = lane.batch = None

    def count_running(self, owner: Owner, change: int, now: int, *, is_start: bool = False) -> None:
        for key in (owner.user, owner):
            share = self._share(key, 0)
            share.running, share.used_at = share.running + change, now
            if is_start or share.last_start < 0 < share.running:
                share.last_start = next(self.starts)
            for branch in share.branches:
                assert branch.parent
                branch.parent.take_out(branch)
                branch.rank = share.running, share.last_start, key
                insort(branch.parent.children, branch, key=_rank)

    def tidy(self, now: int) -> None:
        """Forget empty boards, and the owners that have long been idle."""
        if empty := [key for key, board in self.boards.items() if not board.demands]:
            for worker in {worker for key in empty for worker in self.boards.pop(key).audience}:
                if boards := [each for each in self.boards_of.pop(worker) if each.demands]:
                    self.boards_of[worker] = boards
        self._shares = {
            key: share
            for key, share in self._shares.items()
            if share.running or share.branches or now - share.used_at < _REMEMBERED_FOR
        }

    def _share(self, key: object, sequence: int) -> Share:
        if not (share := self._shares.get(key)):
            share = self._shares[key] = Share(_NEVER_SERVED + sequence)
        return share


def _sequence_at(lane: LaneFacts, index: int) -> int:
    """Past the known ones, it assumes that they go on at the same pace."""
    known = lane.sequences
    if index < len(known):
        return known[index]
    return known[0] + (known[-1] - known[0]) * index // max(len(known) - 1, 1)


class Position(NamedTuple):
    number: int  # Counted from 1.
    is_exact: bool


def position_of(own: LaneFacts, ahead: int, sequence: int, lanes: Iterable[LaneFacts]) -> Position:
    """Where the job with this sequence number stands, if so many of its lane are `ahead` of it."""
    before, is_exact, of_others = 0, True, Counter[object]()
    for lane in lanes:
        if lane.name == own.name or lane.level > own.level:
            continue
        if lane.level < own.level:
            before += lane.size
            continue
        is_exact = False
        if lane.owner == own.owner:
            ahead += max(min(lane.size, sequence - lane.sequences[0]), 0)
        else:
            of_others[lane.owner.user] += lane.size
    # Fair share lets about one job of each other user through for each of this one's.
    before += sum(min(size, ahead) for size in of_others.values())
    return Position(before + ahead + 1, is_exact)
