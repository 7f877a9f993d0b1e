"""Finds out that a limit on memory was passed: from a cgroup, or else by polling."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from farhand_worker.keeper.linux import Family
from farhand_worker.process.memory import Held, held_by
from farhand_worker.process.proc_reader import ProcReader
from farhand_worker.sandbox.limits.cgroups import Group
from farhand_worker.sandbox.limits.watch import Limit

# With this share of the limit in files of /dev/shm, hardly a program can start.
_STUCK_AT = 0.9


class MemoryLimit(Limit):
    """As in Docker, the largest process is killed."""

    reason, what = "max_memory", "memory"
    is_stuck = False  # Killing processes did not free enough.


class CgroupMemory(MemoryLimit):
    def __init__(self, size: int, group: Group) -> None:
        self.size = size
        self._group = group
        self._kills = 0

    async def was_passed(self) -> bool:
        known, self._kills = self._kills, max(self._kills, self._group.count_kills())
        if self._kills > known:
            self.is_stuck = self._group.shared_memory() >= _STUCK_AT * self.size
        return self._kills > known


class PolledMemory(MemoryLimit):
    """It counts what `keepers` have below them, and what `folders` in memory gain from now on."""

    def __init__(self, size: int, keepers: Callable[[], list[int]], folders: list[int]) -> None:
        self.size = size
        self._keepers = keepers
        self._folders = folders
        self._at_first = self._in_files()
        self._reader = ProcReader()

    async def was_passed(self) -> bool:
        keepers, in_files = self._keepers(), max(self._in_files() - self._at_first, 0)
        self.is_stuck = in_files >= _STUCK_AT * self.size
        if not keepers:
            return in_files > self.size
        return await self._reader.read(None, lambda: self._enforce(keepers, in_files))

    def _in_files(self) -> int:
        return sum(
            (it.f_blocks - it.f_bfree) * it.f_frsize for it in map(os.statvfs, self._folders)
        )

    def _enforce(self, keepers: list[int], in_files: int) -> bool:
        family = Family()
        pids = (each.pid for keeper in keepers for each in family.descendants(keeper))
        sizes = held_by(pids, self.size - in_files)
        private, shared = map(sum, zip(Held(), *sizes.values(), strict=True))
        if private + max(shared, in_files) <= self.size:  # A mapped file of /dev/shm is in both.
            return False
        if sizes:
            with suppress(OSError):
                os.kill(max(sizes, key=lambda pid: sum(sizes[pid])), signal.SIGKILL)
        return True
