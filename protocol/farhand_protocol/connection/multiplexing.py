"""Carries many TCP connections over one ordered channel. Both ends of a forward use it.

A message is a connection's number, a kind and a value:

- `data`, with bytes. At most `WINDOW` of them are on their way, so the channel's reader never has
  to wait for a connection that has stalled.
- `credit`, with how many more bytes have been written to the receiver's socket.
- `end`, for a half-close.
- `reset`.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.frames import PIECE
from farhand_protocol.model.units import MIB

WINDOW = MIB
# Seconds. What was sent just before a reset, such as an error page, has so long to get through.
_GRACE = 1.0

Value = bytes | int | str | None
Message = tuple[int, str, Value]


def prepare(peer: socket.socket) -> None:
    """Closing it resets it from now on. Otherwise an answer that was cut short would look whole."""
    peer.setblocking(False)
    with suppress(OSError):  # It has been reset already.
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _reset_on_close(peer, True)


def _reset_on_close(peer: socket.socket, is_on: bool) -> None:
    with suppress(OSError):
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_on, 0))


class Stream:
    """One end of one connection."""

    def __init__(self, number: int, send: Callable[[Message], None]) -> None:
        self._number, self._send = number, send
        self._credit, self._has_credit = WINDOW, asyncio.Event()
        self._inbox = asyncio.Queue[bytes | None]()
        self._uncredited = 0  # Bytes that have arrived, and for which no credit has been sent.
        self._was_reset = asyncio.Event()  # By the other end.
        self._is_cut_short = False

    def deliver(self, kind: str, value: Value) -> None:
        """Take a message from the other end, which may not be keeping to the rules."""
        match kind, value:
            case "data", bytes(piece) if piece and self._uncredited + len(piece) <= WINDOW:
                self._uncredited += len(piece)
                self._inbox.put_nowait(piece)
            case "credit", int(count) if 0 < count <= WINDOW - self._credit:
                self._credit += count
                self._has_credit.set()
            case "end", None:
                self._inbox.put_nowait(None)
            case "reset", None:
                self._was_reset.set()
            case _:
                raise FarhandError("a message about a forwarded connection is damaged")

    async def carry(self, peer: socket.socket) -> None:
        """Pass bytes both ways until both have ended, or until a reset. Call `prepare` first."""
        reading = asyncio.create_task(self._read(peer))
        writing = asyncio.create_task(self._write(peer))
        reset = asyncio.create_task(self._was_reset.wait())
        tasks = pending = {reading, writing, reset}
        try:
            while pending != {reset}:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                if reset in done:
                    await asyncio.wait([writing], timeout=_GRACE)
                    return
                if not all(each.result() for each in done):
                    await asyncio.wait([reading], timeout=_GRACE)
                    self._send((self._number, "reset", None))
                    return
            _reset_on_close(peer, False)
        finally:
            for each in tasks:
                each.cancel()
            # The event loop must have let go of the descriptor before it is closed and used again.
            await asyncio.wait(tasks)

    async def _read(self, peer: socket.socket) -> bool:
        """Returns False if the socket has failed, as `_write` does."""
        loop = asyncio.get_running_loop()
        try:
            while piece := await loop.sock_recv(peer, min(self._credit, PIECE)):
                self._credit -= len(piece)
                self._send((self._number, "data", piece))
                while not self._credit:
                    self._has_credit.clear()
                    await self._has_credit.wait()
        except OSError:
            return False
        if not self._is_cut_short:
            self._send((self._number, "end", None))
        return True

    async def _write(self, peer: socket.socket) -> bool:
        loop, written = asyncio.get_running_loop(), 0
        try:
            while piece := await self._inbox.get():
                await loop.sock_sendall(peer, piece)
                if (written := written + len(piece)) >= WINDOW // 4:
                    self._uncredited -= written
                    self._send((self._number, "credit", written))
                    written = 0
            peer.shutdown(socket.SHUT_WR)
        except OSError as error:
            # The kernel reports a reset only once, so reading would now find an ordinary end.
            self._is_cut_short = not isinstance(error, BrokenPipeError)
            return False
        return True
