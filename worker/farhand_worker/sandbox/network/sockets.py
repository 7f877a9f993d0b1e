"""One end of a proxied connection.

Unlike a transport it has no buffer, so a slow receiver holds up the sender, and it closes at once.
"""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress

_LINGER_SECONDS = 2
_RELAY_BYTES = 128 * 1024


class ProxySocket:
    def __init__(self, raw: socket.socket) -> None:
        self._raw = raw
        self._loop = asyncio.get_running_loop()
        raw.setblocking(False)
        with suppress(OSError):  # The peer may have gone already.
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    @classmethod
    async def connect(cls, address: str, port: int) -> "ProxySocket":
        self = cls(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
        try:
            if (code := self._raw.connect_ex((address, port))) == errno.EINPROGRESS:
                await self._wait(self._loop.add_writer, self._loop.remove_writer)
                code = self._raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
        except BaseException:
            self.close()
            raise
        return self

    async def receive(self, most: int) -> bytes:
        await asyncio.sleep(0)  # A peer that always has more must not hold the loop.
        while True:
            with suppress(BlockingIOError):
                return self._raw.recv(most)
            await self._wait(self._loop.add_reader, self._loop.remove_reader)

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            with suppress(BlockingIOError):
                rest = rest[self._raw.send(rest, socket.MSG_NOSIGNAL) :]
            if rest:
                await self._wait(self._loop.add_writer, self._loop.remove_writer)

    async def relay_to(self, other: "ProxySocket", first: bytes = b"") -> None:
        """Until this side has no more to say, or the other takes no more."""
        with suppress(OSError):
            await other.send(first)
            while data := await self.receive(_RELAY_BYTES):
                await other.send(data)
                del data  # An idle tunnel holds no memory.
        other.end_sending()

    def end_sending(self) -> None:
        with suppress(OSError):
            self._raw.shutdown(socket.SHUT_WR)

    async def linger(self) -> None:
        """Closing with input unread resets the connection, and the peer may lose our answer."""
        self.end_sending()
        with suppress(OSError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self.receive(_RELAY_BYTES):
                    pass

    def close(self) -> None:
        """Whoever waits on this socket must be cancelled too."""
        if (descriptor := self._raw.fileno()) >= 0:
            self._loop.remove_reader(descriptor)
            self._loop.remove_writer(descriptor)
            self._raw.close()

    async def _wait(
        self, watch: Callable[[int, Callable[[], None]], None], unwatch: Callable[[int], bool]
    ) -> None:
        ready = asyncio.Event()
        watch(self._raw.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            if (descriptor := self._raw.fileno()) >= 0:
                unwatch(descriptor)
