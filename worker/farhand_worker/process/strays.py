"""The worker's part in leaving nothing behind: the processes that a keeper cannot end."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import psutil

from farhand_worker.faults.owner import current_owner
from farhand_worker.keeper.linux import Family, is_alive, start_time
from farhand_worker.keeper.supervision import GIVE_UP_AFTER
from farhand_worker.process.handle import Keeper
from farhand_worker.process.proc_reader import ProcReader

_RECHECK_EVERY = 0.01
# How long a kill waits for the look at the tree that should come before it.
_WAIT_FOR_LOOK = 0.5


class Strays(Protocol):
    def note(self, then: Callable[[], None]) -> None:
        """Record the job's processes before a kill can orphan them, and then call back."""

    async def clear(self, *, keeper_died: bool) -> None:
        """Kill what the keeper has left, and return when it has gone."""


def own_children() -> set[tuple[int, int | None]]:
    """Each with its start time, so that a pid which is used again counts as another process."""
    return {(pid, start_time(pid)) for pid in Family().child_pids(os.getpid())}


class Orphans:
    """On Linux a dead keeper's children re-parent to the worker.

    So do others: those of the shell that exec'd it, which are `inherited`, and as PID 1 any orphan
    in the container. One that is older than the job is not the job's.
    """

    def __init__(
        self, own_pids: Callable[[], set[int | None]], inherited: set[tuple[int, int | None]]
    ) -> None:
        self._own_pids = own_pids
        self._inherited = inherited
        self._since = time.clock_gettime(time.CLOCK_BOOTTIME)

    def note(self, then: Callable[[], None]) -> None:
        then()

    async def clear(self, *, keeper_died: bool) -> None:
        if keeper_died:
            # A dying process closes its socket a moment before its children re-parent.
            await asyncio.sleep(5 * _RECHECK_EVERY)
            await _repeat(self._kill)

    def _kill(self) -> bool:
        family, found = Family(), False
        first_tick = int(self._since * os.sysconf("SC_CLK_TCK")) - 1
        children, own = set(family.child_pids(os.getpid())), self._own_pids()
        if None in own:
            return True
        for child in children - own:
            started = start_time(child)  # None if /proc hides it.
            is_new = started is None or started >= first_tick
            if is_new and (child, started) not in self._inherited:
                found = True
                for pid in (child, *(each.pid for each in family.descendants(child))):
                    with suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
        return found


class SandboxOrphans:
    """In a sandbox a dead keeper's children re-parent to its first process, which reaps none."""

    def __init__(self, holder: int, is_open: Callable[[], bool]) -> None:
        self._holder = holder
        self._is_open = is_open

    def note(self, then: Callable[[], None]) -> None:
        then()

    async def clear(self, *, keeper_died: bool) -> None:
        if keeper_died:
            await asyncio.sleep(5 * _RECHECK_EVERY)
            await _repeat(self._kill)

    def _kill(self) -> bool:
        found = [each.pid for each in Family().descendants(self._holder) if is_alive(each.pid)]
        if not self._is_open():
            return False  # The holder's pid may have gone to a stranger.
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        return bool(found)


class SeenProcesses:
    """Without subreapers the worker can only kill the processes that it has seen."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._seen: set[psutil.Process] = set()
        self._has_ended = False
        self._reader = ProcReader()
        self._owner = current_owner()

    def note(self, then: Callable[[], None]) -> None:
        async def look() -> None:
            with suppress(OSError):  # TimeoutError is one.
                async with asyncio.timeout(_WAIT_FOR_LOOK):
                    await self._reader.read(None, self._look)
            then()

        self._owner.start_task(look())

    async def clear(self, *, keeper_died: bool) -> None:
        self._has_ended = True
        if self._seen:
            await _repeat(self._kill)

    def _look(self) -> None:
        seen = set(filter(_is_alive, self._seen))
        if self._keeper.alive and self._keeper.pid:
            with suppress(psutil.Error):
                seen.update(psutil.Process(self._keeper.pid).children(recursive=True))
        if not self._has_ended:  # Or these may be the processes of the keeper's next job.
            self._seen = seen

    def _kill(self) -> bool:
        alive = list(filter(_is_alive, self._seen))
        for process in alive:
            with suppress(psutil.Error):
                self._seen.update(process.children(recursive=True))
                process.kill()  # psutil checks that the pid has not gone to a stranger.
        return bool(alive)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


async def _repeat(kill: Callable[[], bool]) -> None:
    """Call `kill` in a thread until it finds nothing left."""
    reader = ProcReader()
    with suppress(TimeoutError):
        async with asyncio.timeout(GIVE_UP_AFTER):
            while True:
                with suppress(OSError):  # With no descriptor free, say.
                    if not await reader.read(None, kill):
                        return
                await asyncio.sleep(_RECHECK_EVERY)
