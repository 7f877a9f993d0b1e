"""The processes that a shell has started, and whether any keeps it busy between two commands."""

import asyncio
import os
from contextlib import suppress

from farhand_worker.diagnosis.survey import Subject, Survey
from farhand_worker.job.attempt import Attempt
from farhand_worker.process.proc_reader import ProcReader

READ_TIMEOUT = 0.5
_LOOK_EVERY = 0.5

_listings = ProcReader()


class Children:
    """They include orphans, which have become the keeper's, but not the shell itself."""

    def __init__(self, host: Attempt, keeper: int, shell: int) -> None:
        self._host = host
        self._keeper = keeper
        self._shell = shell
        self._watching: asyncio.Task[None] | None = None

    @property
    def keep_it_busy(self) -> bool:
        return self._watching is not None

    def are_surely_none(self) -> bool:
        """It needs no thread, since these two files take no lock that a hung process can hold."""
        try:
            # The shell's first: a process can only move from there to the keeper.
            return not _listed_by(self._shell) and _listed_by(self._keeper) == [self._shell]
        except OSError:
            return False

    async def pids(self, subject: Subject | None = None) -> list[int] | None:
        """None if they cannot be listed now."""
        whose = subject or Subject(self._keeper)
        with suppress(OSError):  # TimeoutError is one.
            async with asyncio.timeout(READ_TIMEOUT):
                pids = await _listings.read(self, lambda: list(Survey().pids(whose)))
                return [pid for pid in pids if pid != self._shell]
        return None

    def set_busy(self, is_busy: bool) -> None:
        """Call before a turn is finished, so that Redis never takes a busy shell for idle."""
        if is_busy != self.keep_it_busy and (seat := self._host.claim.seat):
            self._host.store.note_background(self._host.id, seat.key, is_busy)
        if self._watching:
            self._watching.cancel()  # What it is reading may be from before this command.
        self._watching = self._host.owner.start_task(self._watch()) if is_busy else None

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if await self.pids() == []:
                return self.set_busy(False)


def _listed_by(pid: int) -> list[int]:
    """The first few children of a process that has one thread."""
    descriptor = os.open(f"/proc/{pid}/task/{pid}/children", os.O_RDONLY)
    try:
        return list(map(int, os.read(descriptor, 64).split()))
    finally:
        os.close(descriptor)
