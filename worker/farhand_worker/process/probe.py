"""What jobs' process trees are using, from psutil."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    cpu_seconds: float
    rss: int
    processes: int


def measure(keeper_pids: Iterable[int]) -> dict[int, Usage]:
    """One pass over the process table serves every job. It blocks, so call it in a thread."""
    children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
    return {pid: _measure_below(pid, children) for pid in keeper_pids}


def _measure_below(root: int, children: dict[int, list[psutil.Process]]) -> Usage:
    cpu_seconds, rss, count = 0.0, 0, 0
    unvisited = children.pop(root, [])
    while unvisited:
        process = unvisited.pop()
        unvisited += children.pop(process.pid, [])
        with suppress(psutil.Error), process.oneshot():
            times = process.cpu_times()
            # With the children that it has reaped, so that a build's short compilers count.
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            rss += process.memory_info().rss
            count += process.status() != psutil.STATUS_ZOMBIE
    return Usage(cpu_seconds, rss, count)
