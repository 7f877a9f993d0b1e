"""The workers as the scheduler sees them, with indexes that spare it from comparing them all."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from farhand_protocol.scheduling.facts import HostingFacts, Owner, WorkerFacts
from farhand_protocol.scheduling.fit import Demand, Needs, could_run

_FEW = 16
_MOST_REMEMBERED = 100_000


@dataclass(eq=False, slots=True)
class Worker:
    facts: WorkerFacts
    hosting: HostingFacts
    # What it has free once it has claimed its offers.
    slots: int = 0
    since: int = 0  # Orders the workers by when their `slots` last changed.
    free: dict[str, int] = field(default_factory=dict)
    shares: Counter[Owner] = field(default_factory=Counter)  # Its jobs, with those offered.
    offered: list[tuple[str, str, Demand]] = field(default_factory=list)  # Kind, name, demand.
    offered_at: int = 0
    is_late: bool = False  # It has left an offer unclaimed for too long.
    # When it was last given workspaces. Their jobs have yet to show in its load.
    placed_at: deque[int] = field(default_factory=deque)

    @property
    def id(self) -> str:
        return self.facts.id

    @property
    def is_available(self) -> bool:
        return not (self.facts.is_silent or self.facts.is_draining or self.facts.is_broken)

    def book(self, needs: Needs, times: int = 1) -> None:
        for name, amount in needs:
            self.free[name] = self.free.get(name, 0) - times * amount


# The workers that could ever run some job. Equal ones are one object.
Audience = frozenset[Worker]
NOBODY: Audience = frozenset()


class Fleet:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self._by_label: defaultdict[str, set[Worker]] = defaultdict(set)
        self._by_disk: defaultdict[str, set[Worker]] = defaultdict(set)
        # Among those with as many free slots, the one that has had them longest comes first.
        self._by_slots: defaultdict[int, dict[Worker, None]] = defaultdict(dict)
        self._changes = count()
        self._audiences: dict[tuple[object, ...], Audience] = {}
        self._interned: dict[Audience, Audience] = {}

    def add(self, worker: Worker) -> None:
        self.workers[worker.id] = worker
        for label in worker.facts.profile.labels:
            self._by_label[label].add(worker)
        self._by_disk[worker.facts.profile.disk].add(worker)
        self.forget_audiences()

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id]
        self.set_slots(worker, 0)
        profile = worker.facts.profile
        for index, keys in ((self._by_label, profile.labels), (self._by_disk, [profile.disk])):
            for key in keys:
                index[key].remove(worker)
                if not index[key]:
                    del index[key]
        self.forget_audiences()

    def set_slots(self, worker: Worker, slots: int) -> None:
        if slots == worker.slots:
            return
        if worker.slots > 0:
            del (alike := self._by_slots[worker.slots])[worker]
            if not alike:
                del self._by_slots[worker.slots]
        if slots > 0:
            self._by_slots[slots][worker] = None
        worker.slots, worker.since = slots, next(self._changes)

    def audience(self, demand: Demand, disk: str = "") -> Audience:
        """With a `disk`, only of the workers that have it."""
        key = demand.queue, demand.labels, demand.needs, disk
        if (known := self._audiences.get(key)) is not None:
            return known
        if len(self._audiences) > _MOST_REMEMBERED:
            self.forget_audiences()
        groups = [self._by_label.get(label, NOBODY) for label in demand.labels]
        groups += [self._by_disk.get(disk, NOBODY)] if disk else []
        found = frozenset(
            each
            for each in min(groups, key=len, default=self.workers.values())
            if could_run(each.facts.profile, demand) and disk in ("", each.facts.profile.disk)
        )
        self._audiences[key] = found = self._interned.setdefault(found, found)
        return found

    def with_slots(self, audience: Audience) -> Iterator[Worker]:
        """Those that have a free slot, the roomiest first. Stop iterating after an offer."""
        if len(audience) <= _FEW < len(self.workers):
            able = (each for each in audience if each.slots > 0)
            return iter(sorted(able, key=lambda each: (-each.slots, each.since)))
        groups = (self._by_slots[slots] for slots in sorted(self._by_slots, reverse=True))
        return (worker for group in groups for worker in group if worker in audience)

    def forget_audiences(self) -> None:
        self._audiences.clear()
        self._interned.clear()
