"""Listens on this machine's loopback, and hands each connection to the forward's relay."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from farhand.aio.backend import Backend
from farhand.aio.scope import Scope
from farhand.aio.workspaces.place import Place
from farhand.aio.workspaces.relay import Relay, RelayGone
from farhand_protocol.connection.multiplexing import prepare
from farhand_protocol.model.errors import FarhandError

_LOOPBACK = "127.0.0.1"
# Seconds. If this process dies, its relay ends after so long.
_LEASE = 30
_PAUSE_AFTER_FAILED_ACCEPT = 1.0

log = logging.getLogger("farhand")


@asynccontextmanager
async def forward(backend: Backend, place: Place, port: int, local_port: int) -> AsyncIterator[int]:
    """Gives the port that it listens on."""
    forwarder = _Forwarder(backend, place, port)
    try:
        await forwarder.relay().wait_until_ready()
        yield forwarder.listen(local_port)
    finally:
        await forwarder.close()


class _Forwarder:
    def __init__(self, backend: Backend, place: Place, port: int) -> None:
        self._backend = backend
        self._place = place
        self._port = port
        self._scope = Scope(backend, _LEASE)
        self._relays: list[Relay] = []  # Only the last may take connections.
        self._sockets: dict[asyncio.Task[None], socket.socket] = {}  # By the task that serves each.

    def relay(self) -> Relay:
        if not (self._relays and self._relays[-1].takes_connections):
            self._relays = [each for each in self._relays if not each.task.done()]
            self._relays.append(Relay(self._backend, self._place, self._port, self._scope))
        return self._relays[-1]

    def listen(self, local_port: int) -> int:
        try:
            server = socket.create_server((_LOOPBACK, local_port), backlog=socket.SOMAXCONN)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise FarhandError(f"cannot listen on {_LOOPBACK}:{local_port}: {cause}") from None
        server.setblocking(False)
        self._close_after(asyncio.create_task(self._accept(server)), server)
        return int(server.getsockname()[1])

    async def close(self) -> None:
        for task in self._sockets:
            task.cancel()
        for relay in self._relays:
            relay.close()
        try:
            relays = (each.task for each in self._relays)
            await asyncio.gather(*self._sockets, *relays, return_exceptions=True)
        finally:
            self._scope.stop_renewing()

    def _close_after(self, task: asyncio.Task[None], own: socket.socket) -> None:
        """Not in the task itself, which never runs if it is cancelled at once."""
        self._sockets[task] = own
        task.add_done_callback(lambda _: self._sockets.pop(task).close())

    async def _accept(self, server: socket.socket) -> None:
        while True:
            try:
                peer, _ = await asyncio.get_running_loop().sock_accept(server)
            except ConnectionAbortedError:
                continue
            except OSError as error:  # Probably out of descriptors, until a connection closes.
                log.warning("%s: cannot accept a connection: %s", self._place, error.strerror)
                await asyncio.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
                continue
            prepare(peer)
            self._close_after(asyncio.create_task(self._serve(peer)), peer)

    async def _serve(self, peer: socket.socket) -> None:
        try:
            try:
                await self.relay().carry(peer)
            except RelayGone:
                await self.relay().carry(peer)
        except FarhandError as error:
            log.warning("%s", error)
