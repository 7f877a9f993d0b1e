"""The worker's part in leaving nothing behind: the processes that a keeper cannot end."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import psutil

from farhand_worker.process.handle import Keeper
from farhand_worker.process.keeper.linux import Family
from farhand_worker.process.keeper.supervision import GIVE_UP_AFTER

_RECHECK_EVERY = 0.01


class Strays(Protocol):
    def note(self) -> None:
        """Look at the job's tree now, while it still hangs together."""

    async def clear(self, *, keeper_died: bool) -> None:
        """Kill what the keeper has left, and return when it has gone."""


class Orphans:
    """On Linux a dead keeper's children re-parent to the worker."""

    def __init__(self, own_pids: Callable[[], set[int | None]]) -> None:
        self._own_pids = own_pids
        self._inherited = {(child.pid, child.started) for child in Family().children(os.getpid())}

    def from_now(self) -> Strays:
        ticks = time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")
        return _OrphansSince(self, int(ticks) - 1)

    def kill(self, since: int) -> bool:
        # The worker may have children of its own: those of the shell that exec'd it and, as
        # PID 1, any orphan in the container. One that is older than the job is not the job's.
        family, own_pids, found = Family(), self._own_pids(), False
        for child in family.children(os.getpid()):
            inherited = (child.pid, child.started) in self._inherited
            if child.started >= since and child.pid not in own_pids and not inherited:
                for process in (child, *family.descendants(child.pid)):
                    found = True
                    with suppress(OSError):
                        os.kill(process.pid, signal.SIGKILL)
        return found


class _OrphansSince:
    def __init__(self, orphans: Orphans, since: int) -> None:
        self._orphans = orphans
        self._since = since

    def note(self) -> None:
        pass

    async def clear(self, *, keeper_died: bool) -> None:
        if keeper_died:
            # A dying process closes its socket a moment before its children re-parent.
            await asyncio.sleep(5 * _RECHECK_EVERY)
            await _repeat(lambda: self._orphans.kill(self._since))


class Witness:
    """Without subreapers the worker can only kill the processes that it has seen."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._seen: set[psutil.Process] = set()

    def note(self) -> None:
        self._seen = set(filter(_is_alive, self._seen))
        if self._keeper.alive and self._keeper.pid:
            with suppress(psutil.Error):
                self._seen.update(psutil.Process(self._keeper.pid).children(recursive=True))

    async def clear(self, *, keeper_died: bool) -> None:
        await _repeat(self._kill)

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
    deadline = time.monotonic() + GIVE_UP_AFTER
    while kill() and time.monotonic() < deadline:
        await asyncio.sleep(_RECHECK_EVERY)
