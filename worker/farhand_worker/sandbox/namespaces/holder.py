"""The first process of a sandbox, which holds it open for keepers and helpers to enter."""

import asyncio
import os
import select
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from farhand_protocol.model.errors import FarhandError
from farhand_worker.keeper.opening import Opening
from farhand_worker.keeper.supervision import GIVE_UP_AFTER
from farhand_worker.process.cancelling import to_the_end
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.namespaces.outer import OuterNamespace

_TIMEOUT = 30


class Holder:
    pid: int
    namespace: int  # The inode of its user namespace.
    # Descriptors of its /dev, /dev/pts and /dev/shm.
    devices: int
    terminals: int
    shared_memory: int

    def __init__(self, pool: KeeperPool, outer: OuterNamespace) -> None:
        self._pool = pool
        self._outer = outer
        self._parts = ExitStack()
        self._pidfd: int | None = None
        self._closing: asyncio.Future[None] | None = None

    @property
    def is_open(self) -> bool:
        if self._pidfd is None or self._closing:
            return False
        (poll := select.poll()).register(self._pidfd)
        return not poll.poll(0)

    async def open(self, opening: Opening, descriptors: list[int], cgroups: Sequence[str]) -> None:
        """Raises FarhandError or OSError. Call `close` in any case."""
        await to_the_end(self._open(opening, descriptors, cgroups))

    async def change_devices(self, added: Sequence[str], removed: Sequence[str]) -> None:
        """These are paths in the worker's /dev."""
        if self.is_open and self._pidfd is not None:
            async with self._outer.overseer() as overseer:
                paths = list(added), list(removed)
                await overseer.perform("change_devices", *paths, descriptors=[self._pidfd])

    async def close(self) -> None:
        """Kill all that runs in it, and return when that has gone."""
        self._closing = self._closing or asyncio.ensure_future(self._close())
        await asyncio.shield(self._closing)

    async def _open(self, opening: Opening, descriptors: list[int], cgroups: Sequence[str]) -> None:
        their_hold, hold = os.pipe()
        self._parts.callback(os.close, hold)
        try:
            async with self._outer.overseer(cgroups) as overseer, asyncio.timeout(_TIMEOUT):
                given = [their_hold, *descriptors]
                staying, folders = await overseer.perform(
                    "open_sandbox", tuple(opening), descriptors=given
                )
                self._adopt(staying, folders)  # Before the overseer exits, and they become ours.
        except TimeoutError:
            raise FarhandError(f"bubblewrap has not finished after {_TIMEOUT}s") from None
        finally:
            os.close(their_hold)

    def _adopt(self, staying: list[int], folders: list[int]) -> None:
        for descriptor in folders:
            self._parts.callback(os.close, descriptor)
        self.devices, self.terminals, self.shared_memory = folders
        self._pool.holders.update(staying)
        self._parts.callback(self._pool.holders.difference_update, staying)
        self.pid = staying[0]
        self._pidfd = os.pidfd_open(self.pid)
        self._parts.callback(os.close, self._pidfd)
        self._pool.first_processes.add(self.pid)
        self._parts.callback(self._pool.first_processes.discard, self.pid)
        self.namespace = os.stat(f"/proc/{self.pid}/ns/user").st_ino

    async def _close(self) -> None:
        with self._parts, suppress(ProcessLookupError, TimeoutError):
            if self._pidfd is not None:
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
                async with asyncio.timeout(GIVE_UP_AFTER):
                    await _until_readable(self._pidfd)


async def _until_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
