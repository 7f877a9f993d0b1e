"""One look at any number of jobs' process trees. It can hang: run it by a `ProcReader`."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil

from farhand_worker.diagnosis.files import Files, Sockets, Streams
from farhand_worker.diagnosis.threads import examine_process
from farhand_worker.diagnosis.verdict import Kind, Wait
from farhand_worker.keeper.linux import Family
from farhand_worker.process.memory import held_by

_KINDS: dict[str, Kind] = {
    psutil.STATUS_RUNNING: Kind.RUNNING,
    psutil.STATUS_DISK_SLEEP: Kind.DISK,
    psutil.STATUS_STOPPED: Kind.STOPPED,
}


class Subject(NamedTuple):
    keeper: int
    streams: Streams = Streams()
    ignored: frozenset[int] = frozenset()  # Processes that are not this job's, with their children.


class Sighting(NamedTuple):
    pid: int
    parent: int
    name: str
    command: str  # Its arguments, with NUL between them.
    cpu_seconds: float
    rss: int
    wait: Wait


class Tree(NamedTuple):
    time: float
    cpu_seconds: float
    processes: list[Sighting]  # Each before its children.
    failure: str | None = None  # Why there is no new look, if these come from an earlier one.


class Survey:
    """It reads nothing until it is first used, so it can be made on the event loop."""

    def __init__(self) -> None:
        self._sockets = Sockets()
        self._is_linux = psutil.LINUX and not os.environ.get("FARHAND_PORTABLE_PROCESSES")
        self._family: Family | None = None
        self._children: dict[int, list[int]] | None = None

    def look(self, subject: Subject) -> Tree:
        now, seen, cpu_seconds = time.monotonic(), [], 0.0
        for process in self._processes(subject):
            with suppress(psutil.Error), process.oneshot():
                times = process.cpu_times()
                # With the children that it has reaped, so that a build's short compilers count.
                cpu_seconds += sum(times[:4])
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    seen.append(self._sight(process, sum(times[:2]), subject.streams))
        return Tree(now, cpu_seconds, seen)

    def measure_memory(self, subject: Subject, limit: int) -> tuple[int, bool]:
        """The summed RSS of its processes, and whether they use more than `limit`."""
        sizes = {}
        for process in self._processes(subject):
            with suppress(psutil.Error):
                sizes[process.pid] = process.memory_info().rss
        if (used := (rss := sum(sizes.values()))) > limit and psutil.LINUX:
            used = sum(map(sum, held_by(sizes, limit).values()))
        return rss, used > limit

    def pids(self, subject: Subject) -> Iterator[int]:
        """Each before its children."""
        unvisited = self._children_of(subject.keeper)[::-1]
        while unvisited:
            if (pid := unvisited.pop()) not in subject.ignored:
                unvisited += self._children_of(pid)[::-1]
                yield pid

    def _processes(self, subject: Subject) -> Iterator[psutil.Process]:
        for pid in self.pids(subject):
            with suppress(psutil.Error):
                yield psutil.Process(pid)

    def _children_of(self, pid: int) -> list[int]:
        if self._is_linux:
            self._family = self._family or Family()
            return self._family.child_pids(pid)
        if self._children is None:
            children = defaultdict(list)
            for process in psutil.process_iter(["ppid"]):
                children[process.info["ppid"]].append(process.pid)
            self._children = children
        return self._children.get(pid, [])

    def _sight(self, process: psutil.Process, cpu_seconds: float, streams: Streams) -> Sighting:
        if self._is_linux:
            wait = examine_process(process.pid, Files(process.pid, streams, self._sockets))
        else:
            wait = Wait(_KINDS.get(process.status(), Kind.HIDDEN))
        name = command = process.name()
        with suppress(psutil.Error):
            command = "\0".join(process.cmdline()) or name
        rss = process.memory_info().rss
        return Sighting(process.pid, process.ppid(), name, command, cpu_seconds, rss, wait)
