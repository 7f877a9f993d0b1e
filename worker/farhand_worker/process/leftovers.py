"""The processes that one job has left in the background, under the keeper that it had."""

import asyncio
from contextlib import suppress

import psutil

from farhand_worker.faults.owner import NOBODY
from farhand_worker.keeper.channel import Ended
from farhand_worker.keeper.linux import Family
from farhand_worker.process.handle import Keeper, KeeperDied
from farhand_worker.process.pool import Keepers
from farhand_worker.process.strays import Strays


class Leftovers:
    def __init__(self, keeper: Keeper, pool: Keepers, strays: Strays, grace: float) -> None:
        self.keeper = keeper
        self._strays = strays
        self._grace = grace
        self.survivors: list[int] = []  # The pids of those that could not be killed.
        self.gone: asyncio.Task[None] = NOBODY.start_task(self._see_out(pool))

    def stop(self) -> None:
        """TERM, the job's grace, then KILL."""
        self._strays.note(lambda: self.keeper.stop(self._grace))

    def cpu_seconds(self) -> float:
        """A total that grows as they compute. It reads /proc, and so may hang."""
        seconds = 0.0
        with suppress(psutil.Error):
            keeper = psutil.Process(self.keeper.pid)
            for process in (keeper, *keeper.children(recursive=True)):
                with suppress(psutil.Error):
                    seconds += sum(process.cpu_times()[:4])  # With the children that it has reaped.
        return seconds

    async def _see_out(self, pool: Keepers) -> None:
        assert self.keeper.background
        try:
            ending = await self.keeper.background
            if isinstance(ending, Ended) and ending.survivors and self.keeper.pid:
                with suppress(OSError):
                    self.survivors = [each.pid for each in Family().descendants(self.keeper.pid)]
        finally:
            pool.give_back(self.keeper, reusable=False)
        await self._strays.clear(keeper_died=isinstance(ending, KeeperDied))
