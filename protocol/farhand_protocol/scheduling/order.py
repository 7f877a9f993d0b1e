"""The order in which lanes are served: by priority, user, batch, and then by submission.

Lanes that the same workers could run, and that need about as much, are on one board. So a worker
can pass over all of them at once. A board is a tree of sorted lists: its first leaf is served next.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple

from farhand_protocol.scheduling.facts import LaneFacts, Owner
from farhand_protocol.scheduling.fit import Demand, Needs
from farhand_protocol.scheduling.fleet import Audience, Worker

# An idle user's or batch's last start is remembered for so many milliseconds.
_REMEMBERED_FOR = 600_000
_NEVER_SERVED = -(2**62)
_rank = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Share:
    """A user's or a batch's use of the fleet."""

    key: object
    last_start: int  # A count of all starts. Before its first one, its order of submission.
    running: int = 0
    used_at: int = 0
    lanes: int = 0
    version: int = 0  # A count of all changes to shares, as of its own last change.

    @property
    def rank(self) -> tuple[Any, ...]:
        return self.running, self.last_start, self.key


@dataclass(eq=False, slots=True)
class Branch:
    """A board's lanes of one level, of one user within that, or of one batch within that."""

    parent: "Branch | None" = None
    key: object = None
    rank: tuple[Any, ...] = ()
    children: list[Any] = field(default_factory=list)  # Branches, or lanes at the lowest depth.
    by_key: dict[object, "Branch"] = field(default_factory=dict)
    version: int = 0  # Its children are sorted by their shares as they were at this version.

    def take_out(self, child: "Branch | Lane") -> None:
        del self.children[bisect_left(self.children, child.rank, key=_rank)]

    def put_in(self, child: "Branch | Lane", rank: tuple[Any, ...]) -> None:
        child.rank = rank
        insort(self.children, child, key=_rank)


@dataclass(eq=False, slots=True)
class Board:
    least: Demand  # Its lanes' queue and limits, and their needs rounded down to powers of two.
    audience: Audience
    lanes: int = 0  # With those whose jobs have all been offered, which are not in the tree.
    root: Branch = field(default_factory=Branch)
    needs: Counter[Needs] = field(default_factory=Counter)  # Of the lanes in the tree.
    last_start: int = 0


@dataclass(eq=False, slots=True)
class Lane:
    facts: LaneFacts
    user_share: Share
    batch_share: Share
    board: Board | None = None
    branch: Branch | None = None  # None once all of its jobs have been offered.
    rank: tuple[Any, ...] = ()
    overtaken: int = 0
    holders: list[Worker] = field(default_factory=list)  # They hold room for its first job.
    held_at: int = 0

    @property
    def standing(self) -> tuple[int, ...]:
        """Its level and its owner's use of the fleet, which compare across boards."""
        user, batch = self.user_share, self.batch_share
        return self.facts.level, user.running, user.last_start, batch.running, batch.last_start


class Order:
    def __init__(self) -> None:
        self.boards: dict[tuple[Demand, Audience], Board] = {}
        self.boards_of: dict[Worker, list[Board]] = {}
        self.boards_under: dict[str, list[Board]] = {}  # By limit.
        self.starts = count(1)
        self._shares: dict[object, Share] = {}
        self._changed: dict[Share, None] = {}  # By version.
        self._version = 0

    def lanes_on(self, board: Board) -> Iterator[Lane]:
        """Those that have a job to offer, in order."""
        for level in board.root.children:
            for user in self._sorted(level):
                for batch in self._sorted(user):
                    yield from batch.children

    def first_level(self, boards: Iterable[Board]) -> float:
        """The level of the first job that these boards have to offer. Infinite without one."""
        firsts = (next(self.lanes_on(each)) for each in boards if each.needs)
        return min((each.facts.level for each in firsts), default=inf)

    def add(self, facts: LaneFacts) -> Lane:
        user, batch = (
            self._share(it, facts.sequences[0]) for it in (facts.owner.user, facts.owner)
        )
        user.lanes, batch.lanes = user.lanes + 1, batch.lanes + 1
        return Lane(facts, user, batch)

    def remove(self, lane: Lane) -> None:
        self._take_off(lane)
        lane.user_share.lanes -= 1
        lane.batch_share.lanes -= 1

    def file(self, lane: Lane, audience: Audience, offered: int) -> bool:
        """Rank it by the first of its jobs that has not been `offered`.

        Returns whether it has a job to offer now, and had none on this board before.
        """
        facts, board = lane.facts, lane.board
        if not board or board.audience is not audience:
            self._take_off(lane)
            board = lane.board = self._board(facts.demand, audience)
            board.lanes += 1
        if offered >= facts.size:
            _take_out_of_tree(lane)
            return False
        if was_in := lane.branch:
            was_in.take_out(lane)
        lane.branch = was_in or _branch_for(lane, board)
        # Routed jobs go first, since fewer workers can take them.
        is_routed = any(label[0] != "~" for label in facts.demand.labels)
        lane.branch.put_in(lane, (not is_routed, _sequence_at(facts, offered), facts.name))
        return not was_in

    def count_running(self, owner: Owner, change: int, now: int, *, is_start: bool = False) -> None:
        for key in (owner.user, owner):
            share = self._share(key, 0)
            share.running, share.used_at = share.running + change, now
            if is_start or share.last_start < 0 < share.running:
                share.last_start = next(self.starts)
            share.version = self._version = self._version + 1
            self._changed.pop(share, None)
            self._changed[share] = None

    def tidy(self, now: int) -> None:
        """Forget empty boards, and the owners that have long been idle."""
        empty = [self.boards.pop(key) for key, it in list(self.boards.items()) if not it.lanes]
        _prune(self.boards_of, {worker for each in empty for worker in each.audience})
        _prune(self.boards_under, {limit for each in empty for limit in each.least.limits})
        for key, share in list(self._shares.items()):
            if not (share.running or share.lanes) and now - share.used_at >= _REMEMBERED_FOR:
                del self._shares[key]
                self._changed.pop(share, None)

    def _share(self, key: object, sequence: int) -> Share:
        if not (share := self._shares.get(key)):
            share = self._shares[key] = Share(key, _NEVER_SERVED + sequence)
        return share

    def _board(self, demand: Demand, audience: Audience) -> Board:
        needs = tuple((name, 1 << amount.bit_length() >> 1) for name, amount in demand.needs)
        least = Demand(demand.queue, needs=needs, limits=demand.limits)
        if not (board := self.boards.get((least, audience))):
            board = self.boards[least, audience] = Board(least, audience)
            for worker in audience:
                self.boards_of.setdefault(worker, []).append(board)
            for limit in demand.limits:
                self.boards_under.setdefault(limit, []).append(board)
        board.audience = audience  # It is equal, but `file` compares by identity, which is quicker.
        return board

    def _take_off(self, lane: Lane) -> None:
        if lane.board:
            _take_out_of_tree(lane)
            lane.board.lanes -= 1
            lane.board = None

    def _sorted(self, branch: Branch) -> list[Branch]:
        """A user may be in a thousand branches, so each catches up only when it is read."""
        if branch.version != self._version and (size := len(branch.children)) > 1:
            newer = takewhile(lambda it: it.version > branch.version, reversed(self._changed))
            keys = [share.key for share in islice(newer, size)]
            for key in keys if len(keys) < size else branch.by_key:
                if child := branch.by_key.get(key):
                    branch.take_out(child)
                    branch.put_in(child, self._shares[key].rank)
            branch.version = self._version
        return branch.children


def _branch_for(lane: Lane, board: Board) -> Branch:
    facts, branch = lane.facts, board.root
    path = (facts.level, None), (facts.owner.user, lane.user_share), (facts.owner, lane.batch_share)
    for key, share in path:
        if not (child := branch.by_key.get(key)):
            child = branch.by_key[key] = Branch(branch, key)
            branch.put_in(child, share.rank if share else (key,))
        branch = child
    board.needs[facts.demand.needs] += 1
    return branch


def _take_out_of_tree(lane: Lane) -> None:
    if not ((board := lane.board) and (branch := lane.branch)):
        return
    branch.take_out(lane)
    while branch.parent and not branch.children:
        branch.parent.take_out(branch)
        del branch.parent.by_key[branch.key]
        branch = branch.parent
    add_to_count(board.needs, lane.facts.demand.needs, -1)
    lane.branch = None


def _prune(index: dict[Any, list[Board]], keys: Iterable[object]) -> None:
    for key in keys:
        if boards := [each for each in index.pop(key) if each.lanes]:
            index[key] = boards


def add_to_count(counts: Counter[Any], key: object, change: int) -> None:
    """A count of zero is removed."""
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key)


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
