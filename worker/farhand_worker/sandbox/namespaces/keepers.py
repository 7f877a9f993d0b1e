"""The keepers inside one sandbox."""

import asyncio
import os
import signal
import socket
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from farhand_worker.keeper.channel import Launch, Message, pack
from farhand_worker.keeper.entering import Entrance
from farhand_worker.keeper.linux import Family, innermost_pid
from farhand_worker.keeper.supervision import GIVE_UP_AFTER
from farhand_worker.process.handle import Done, Ending, Keeper, Observer
from farhand_worker.process.pool import KeeperPool
from farhand_worker.process.strays import SandboxOrphans, Strays
from farhand_worker.sandbox.namespaces.holder import Holder

_MOST_IDLE = 2
# Beyond the time after which a keeper would itself have given up on its job's processes.
_OVERDUE_AFTER = 2.0


class SandboxKeeper(Keeper):
    """A job can signal it, and it sees other pids than the worker."""

    is_workers_child = True

    def __init__(
        self, entrance: Entrance, connection: socket.socket, on_death: Callable[[Keeper], None]
    ) -> None:
        super().__init__(connection, on_death)
        self.entrance = entrance
        self._write(pack(("enter", entrance._asdict())))

    def run(
        self, launch: Launch, descriptors: list[int], fence: float, observer: Observer | None
    ) -> asyncio.Future[Ending]:
        for descriptor in descriptors:
            if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                # Or the job could not open /dev/stdout. Only its own /proc leads to such a pipe.
                os.fchmod(descriptor, 0o666)
        return super().run(launch._replace(scratch=None), descriptors, fence, observer)

    def stop(self, grace: float) -> None:
        super().stop(grace)
        if ending := self._ending:
            timer = self._loop.call_later(grace + GIVE_UP_AFTER + _OVERDUE_AFTER, self._kill)
            ending.add_done_callback(lambda _: timer.cancel())

    def _kill(self) -> None:
        """A job that keeps stopping its keeper must not outlast a kill."""
        if self.alive and self.pid:
            with suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)

    def _handle(self, message: Message) -> None:
        match message:
            case ("hello", _):
                pass  # That process exits on the way in.
            case ("entered", pid):
                self.pid = pid
            case ("started", inner):
                # Taken as it is, the number would name a stranger. 0 if it has ended already.
                children = Family().child_pids(self.pid) if self.pid else []
                outer = next((pid for pid in children if innermost_pid(pid) == inner), 0)
                super()._handle(("started", outer))
            case _:
                super()._handle(message)


class SandboxKeepers:
    def __init__(self, holder: Holder, entrance: Entrance, pool: KeeperPool) -> None:
        self._holder = holder
        self._entrance = entrance
        self._pool = pool
        self._idle: list[SandboxKeeper] = []
        self.busy: set[Keeper] = set()  # With a job, or with what one has left in the background.

    def take(self, cgroups: list[str] | None = None) -> Keeper:
        """With `cgroups` it is in those, and not in the sandbox's own."""
        self._idle = [each for each in self._idle if each.alive]
        entrance = self._entrance._replace(cgroups=cgroups) if cgroups else self._entrance
        make = partial(SandboxKeeper, entrance)
        keeper = self._idle.pop() if self._idle and not cgroups else self._pool.fork(make)
        keeper.wake()
        self.busy.add(keeper)
        return keeper

    def give_back(self, keeper: Keeper, *, reusable: bool = True) -> None:
        assert isinstance(keeper, SandboxKeeper)
        self.busy.discard(keeper)
        is_usual = keeper.entrance is self._entrance
        if reusable and is_usual and keeper.is_reusable and len(self._idle) < _MOST_IDLE:
            self._idle.append(keeper)
        else:
            self._pool.give_back(keeper, reusable=False)

    def strays_of(self, keeper: Keeper) -> Strays:
        return SandboxOrphans(self._holder.pid, lambda: self._holder.is_open)

    async def perform(self, step: str, *arguments: object) -> Done:
        keeper = self.take()
        try:
            return await keeper.perform(step, *arguments)
        finally:
            self.give_back(keeper)

    async def listen(self, port: int) -> socket.socket:
        """A socket on the sandbox's own loopback, whose clients the worker serves."""
        return socket.socket(fileno=(await self.perform("listen", port)).descriptors[0])
