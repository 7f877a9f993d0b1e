"""Finds out that a sandbox has filled more of the disk than it may."""

import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from farhand_protocol.model.units import KIB
from farhand_worker.sandbox.limits.watch import Limit

# A measurement is repeated after a second, or after this many times as long as it took.
_REST = 20
# A sandbox that is over its limit may add this much, so that a shell can start and delete files.
_LEEWAY = 256 * KIB


class DiskLimit(Limit):
    """Measuring is slow. So between two, all that the disk loses counts as the sandbox's own."""

    reason, what = "max_disk", "disk"

    def __init__(self, size: int, folder: Path, measure: Callable[[], Awaitable[int]]) -> None:
        self.size = size
        self._folder = folder
        self._measure = measure
        self._allowed = size
        self._at_most = 0
        self._free = self._free_now()
        self._due = time.monotonic() + 1

    async def accept_present_use(self) -> None:
        """Even if it is over the limit: only further growth ends a job."""
        await self._measure_now()
        self._allowed = self.size if self._at_most <= self.size else self._at_most + _LEEWAY

    async def was_passed(self) -> bool:
        before, self._free = self._free, self._free_now()
        self._at_most += max(before - self._free, 0)
        if self._at_most > self._allowed or time.monotonic() >= self._due:
            await self._measure_now()
            self._allowed = min(self._allowed, max(self.size, self._at_most + _LEEWAY))
        return self._at_most > self._allowed

    async def _measure_now(self) -> None:
        started, self._free = time.monotonic(), self._free_now()
        self._at_most = await self._measure()
        self._due = time.monotonic() + max(1, _REST * (time.monotonic() - started))

    def _free_now(self) -> int:
        found = os.statvfs(self._folder)
        return found.f_bfree * found.f_frsize
