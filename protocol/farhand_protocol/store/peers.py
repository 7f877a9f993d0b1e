"""Sends a layer from one worker's disk to another worker, through Redis but not stored there.

The receiver asks for each piece over pub/sub, and has only a few requests open at a time. So Redis
holds a few MB at most, and a lost message is simply asked for again.
"""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from itertools import count

import msgspec

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.connection.subscriptions import Subscriptions
from farhand_protocol.keys import KEY
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.names import new_id
from farhand_protocol.model.sandbox import Digest
from farhand_protocol.model.units import MIB

PIECE = MIB
# For all of a worker's transfers. Redis drops a subscriber that stays over 8 MB behind.
_MOST_OPEN = 6
_ASK_AGAIN_AFTER, _TRIES = 5.0, 6
_TOKEN_SIZE = 8


class Wanted(msgspec.Struct, tag=True):
    layer: Digest
    offset: int
    reply_to: str
    token: bytes


class Hold(msgspec.Struct, tag=True):
    """From a worker that is shutting down: fetch this layer from its disk, and keep it."""

    layer: Digest
    disk: str


_decode = msgspec.msgpack.Decoder(Wanted | Hold).decode


class Peers:
    def __init__(self, pipeline: Pipeline, requests: Subscriptions, replies: Subscriptions) -> None:
        """Replies have a connection of their own, so that they delay no other message."""
        self._pipeline, self._requests, self._replies = pipeline, requests, replies
        self._channel = KEY["peer"] + f"reply:{new_id()}"
        self._waiting: dict[bytes, asyncio.Future[bytes]] = {}
        self._open = asyncio.Semaphore(_MOST_OPEN)
        self._is_listening: asyncio.Event | None = None

    def serve(self, disk: str, on_request: Callable[[Wanted | Hold], object]) -> None:
        def receive(channel: str, message: bytes | None) -> None:
            with suppress(msgspec.MsgspecError):
                on_request(_decode(message or b""))

        self._requests.add(KEY["peer"] + disk, receive)

    async def answer(self, wanted: Wanted, piece: bytes) -> None:
        await self._pipeline.call("PUBLISH", wanted.reply_to, wanted.token + piece)

    async def ask_to_hold(self, disk: str, request: Hold) -> None:
        await self._pipeline.call("PUBLISH", KEY["peer"] + disk, msgspec.msgpack.encode(request))

    async def fetch(self, layer: str, disks: list[str]) -> AsyncGenerator[bytes]:
        """Its spool, in pieces, from whichever of these disks answers."""
        await self._listen()
        running: deque[asyncio.Task[bytes]] = deque()
        offsets, disks = count(0, PIECE), list(disks)
        try:
            piece = await self._piece(layer, next(offsets), disks)
            while len(piece) == PIECE:
                while len(running) < _MOST_OPEN:
                    running.append(asyncio.create_task(self._piece(layer, next(offsets), disks)))
                yield piece
                piece = await running.popleft()
            yield piece
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _listen(self) -> None:
        if not self._is_listening:
            self._is_listening = asyncio.Event()
            self._replies.add(self._channel, self._on_reply)
        await self._is_listening.wait()

    def _on_reply(self, channel: str, message: bytes | None) -> None:
        if message is None and self._is_listening:
            self._is_listening.set()
        elif message and (reply := self._waiting.get(message[:_TOKEN_SIZE])) and not reply.done():
            reply.set_result(message[_TOKEN_SIZE:])

    async def _piece(self, layer: str, offset: int, disks: list[str]) -> bytes:
        """A disk that does not answer goes to the end of `disks`."""
        wanted = Wanted(layer, offset, self._channel, os.urandom(_TOKEN_SIZE))
        self._waiting[wanted.token] = reply = asyncio.get_running_loop().create_future()
        try:
            async with self._open:
                for _ in range(_TRIES):
                    disk, request = disks[0], msgspec.msgpack.encode(wanted)
                    is_heard = await self._pipeline.call("PUBLISH", KEY["peer"] + disk, request)
                    wait = _ASK_AGAIN_AFTER if is_heard else _ASK_AGAIN_AFTER / 10
                    if (await asyncio.wait([reply], timeout=wait))[0]:
                        piece: bytes = reply.result()
                        return piece
                    disks.sort(key=disk.__eq__)
        finally:
            del self._waiting[wanted.token]
        raise FarhandError("the worker that has its files does not answer")
