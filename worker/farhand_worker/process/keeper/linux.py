"""The Linux calls that let a process know exactly which others descend from it."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
# Kernels without CONFIG_PROC_CHILDREN leave only a scan of every process.
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    started: int  # Clock ticks since boot, which no step of the wall clock moves.
    alive: bool


def become_subreaper() -> bool:
    """Have orphans among our descendants re-parent to us. Return whether the system can."""
    if _prctl is None or not os.access(f"/proc/{os.getpid()}/stat", os.R_OK):
        return False
    zero = ctypes.c_ulong(0)
    return not _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), zero, zero, zero)


def read_process(pid: int) -> Process | None:
    fields = _stat(f"/proc/{pid}/stat")
    if not fields:
        return None
    # A process whose main thread has exited shows as a zombie while its other threads run.
    alive = fields[0] not in (b"Z", b"X") or int(fields[17]) > 1
    return Process(pid, int(fields[1]), int(fields[2]), int(fields[19]), alive)


def thread_states(pid: int) -> set[bytes]:
    stats = (_stat(f"/proc/{pid}/task/{thread}/stat") for thread in _threads(pid))
    return {fields[0] for fields in stats if fields}


class Family:
    """Who descends from whom, at about this moment."""

    def __init__(self) -> None:
        self._by_parent: dict[int, list[Process]] | None = None
        if not _LISTS_CHILDREN:
            self._by_parent = {}
            for name in filter(str.isdecimal, os.listdir("/proc")):
                if process := read_process(int(name)):
                    self._by_parent.setdefault(process.parent, []).append(process)

    def children(self, pid: int) -> list[Process]:
        if self._by_parent is not None:
            return self._by_parent.get(pid, [])
        paths = (f"/proc/{pid}/task/{thread}/children" for thread in _threads(pid))
        listed = b"".join(map(_read, paths))
        found = (read_process(int(child)) for child in listed.split())
        # The parent is checked again, in case the pid has just gone to a stranger.
        return [child for child in found if child and child.parent == pid]

    def descendants(self, pid: int) -> Iterator[Process]:
        """Each comes before its own children."""
        parents = [pid]
        while parents:
            for child in self.children(parents.pop()):
                parents.append(child.pid)
                yield child


def _threads(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def _stat(path: str) -> list[bytes]:
    # The name before these fields may itself hold spaces and brackets.
    return _read(path).rpartition(b") ")[2].split()


def _read(path: str) -> bytes:
    """Without `open`, which would double the system calls of a walk."""
    text = b""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            while piece := os.read(descriptor, 4096):
                text += piece
        finally:
            os.close(descriptor)
        return text
    return b""
