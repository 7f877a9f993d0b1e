"""Any number of pub/sub subscriptions on one connection, which heals itself."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from redis.asyncio.connection import AbstractConnection

from farhand_protocol.address import Address
from farhand_protocol.errors import FarhandError
from farhand_protocol.link import CONNECTION_FAULTS, REPLY_TIMEOUT, backoff

# Gets the channel and the message. None stands for "whatever was published until now is lost":
# it comes whenever a subscription begins, so a subscriber that then reads the facts misses nothing.
Subscriber = Callable[[str, bytes | None], None]

_PING_EVERY = 2.0


class Listener:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._subscribers: dict[str, set[Subscriber]] = {}
        self._changed: dict[str, None] = {}
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._heard = False

    def add(self, channel: str, subscriber: Subscriber) -> None:
        self._subscribers.setdefault(channel, set()).add(subscriber)
        self._note_change(channel)
        if self._task is None:
            self._task = asyncio.create_task(self._listen())

    def discard(self, channel: str, subscriber: Subscriber, *, at_once: bool = False) -> None:
        subscribers = self._subscribers.get(channel, set())
        subscribers.discard(subscriber)
        if not subscribers and self._subscribers.pop(channel, None) is not None:
            self._changed[channel] = None  # It leaves with the next subscription or ping.
            if at_once:
                self._wake.set()

    async def close(self) -> None:
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])

    def _note_change(self, channel: str) -> None:
        self._changed[channel] = None
        self._wake.set()

    async def _listen(self) -> None:
        failures = 0
        while self._subscribers:
            self._heard = False
            with suppress(FarhandError, *CONNECTION_FAULTS):
                await self._converse(await self._address.connect())
            failures = 0 if self._heard else failures + 1
            await asyncio.sleep(backoff(failures))
        self._task = None

    async def _converse(self, connection: AbstractConnection) -> None:
        self._changed = dict.fromkeys(self._subscribers)
        try:
            async with asyncio.timeout(_PING_EVERY + REPLY_TIMEOUT) as silence:
                async with asyncio.TaskGroup() as halves:
                    halves.create_task(self._send(connection))
                    halves.create_task(self._receive(connection, silence))
        except* CONNECTION_FAULTS:
            pass
        finally:
            await connection.disconnect(nowait=True)

    async def _send(self, connection: AbstractConnection) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._address.confirm(connection)
            self._wake.clear()
            changed, self._changed = self._changed, {}
            commands = [
                ("SUBSCRIBE", *(name for name in changed if name in self._subscribers)),
                ("UNSUBSCRIBE", *(name for name in changed if name not in self._subscribers)),
            ]
            commands = [command for command in commands if len(command) > 1] or [("PING",)]
            await connection.send_packed_command(connection.pack_commands(commands), False)
            ping = loop.call_later(_PING_EVERY, self._wake.set)
            await self._wake.wait()
            ping.cancel()

    async def _receive(self, connection: AbstractConnection, silence: asyncio.Timeout) -> None:
        loop = asyncio.get_running_loop()
        noted = loop.time()
        while True:
            match await connection.read_response():
                case [b"message", channel, message]:
                    self._deliver(channel.decode(), message)
                case [b"subscribe", channel, _]:
                    self._deliver(channel.decode(), None)
            self._heard = True
            if loop.time() > noted + 1 and not silence.expired():
                noted = loop.time()
                silence.reschedule(noted + _PING_EVERY + REPLY_TIMEOUT)

    def _deliver(self, channel: str, message: bytes | None) -> None:
        for subscriber in tuple(self._subscribers.get(channel, ())):
            subscriber(channel, message)
