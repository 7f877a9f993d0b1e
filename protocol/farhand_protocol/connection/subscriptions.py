"""Any number of pub/sub subscriptions on one connection, which reconnects by itself."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from farhand_protocol.connection.address import Address
from farhand_protocol.connection.faults import CONNECTION_FAULTS
from farhand_protocol.connection.pipeline import REPLY_TIMEOUT, backoff
from farhand_protocol.connection.transport import ErrorReply, Transport, as_command
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.spec import from_bytes

# Gets the channel and the message, or None whenever the subscription begins or is restored.
# Messages before a None may be lost, so the subscriber should then read the current state.
Subscriber = Callable[[str, bytes | None], None]

# With more subscriptions than this, reading pauses between messages, so that one wake-up gets many.
_MANY_SUBSCRIPTIONS, _READ_PAUSE = 100, 0.01


class Subscriptions:
    def __init__(self, address: Address, ping_every: Callable[[], float] = lambda: 2.0) -> None:
        self._ping_every = ping_every
        self._address = address
        self._subscribers: dict[str, set[Subscriber]] = {}
        self._changed: dict[str, None] = {}
        self._unconfirmed: Counter[str] = Counter()
        self._transport: Transport | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_sending = self._is_paused = False
        self._heard_at = self._message_at = 0.0

    def add(self, channel: str, subscriber: Subscriber) -> None:
        self._subscribers.setdefault(channel, set()).add(subscriber)
        self._changed[channel] = None
        self._send_soon()
        if self._task is None:
            self._task = asyncio.create_task(self._listen())

    def discard(self, channel: str, subscriber: Subscriber, *, at_once: bool = False) -> None:
        subscribers = self._subscribers.get(channel, set())
        subscribers.discard(subscriber)
        if not subscribers and self._subscribers.pop(channel, None) is not None:
            self._changed[channel] = None  # UNSUBSCRIBE goes with the next send.
            if at_once:
                self._send_soon()

    def is_settled(self, channel: str) -> bool:
        """Whether Redis has confirmed the latest `add`, so that no older message can arrive."""
        return channel not in self._changed and channel not in self._unconfirmed

    def reconnect(self) -> None:
        """For when the connection may have died without a word."""
        if self._transport:
            self._transport.stream.abort()

    async def close(self) -> None:
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])

    async def _listen(self) -> None:
        failures = 0
        while self._subscribers:
            began = time.monotonic()
            with suppress(FarhandError, *CONNECTION_FAULTS):
                await self._listen_until_lost()
            failures = 0 if self._heard_at > began else failures + 1
            await asyncio.sleep(backoff(failures))
        self._task = None

    async def _listen_until_lost(self) -> None:
        lost: asyncio.Future[object] = asyncio.get_running_loop().create_future()

        def on_reply(reply: Any) -> None:
            if not isinstance(reply, ErrorReply):
                self._receive(reply)
            elif not lost.done():
                lost.set_result(reply)

        transport = Transport(
            await self._address.connect(), on_reply, lambda _: on_reply(ErrorReply())
        )
        self._transport, self._changed = transport, dict.fromkeys(self._subscribers)
        self._unconfirmed.clear()
        asked_at = time.monotonic()  # Of the oldest command that has had no answer.
        try:
            while self._heard_at >= asked_at or time.monotonic() < asked_at + REPLY_TIMEOUT:
                asked_at = time.monotonic() if self._heard_at >= asked_at else asked_at
                await self._address.confirm(transport.connection)
                self._send()
                if (await asyncio.wait([lost], timeout=self._ping_every()))[0]:
                    return
        finally:
            self._transport = None
            transport.close()

    def _send_soon(self) -> None:
        if self._transport and not self._is_sending:
            self._is_sending = True
            asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        self._is_sending = False
        if self._transport is None:
            return
        changed, self._changed = self._changed, {}
        wanted = [name for name in changed if name in self._subscribers]
        self._unconfirmed.update(wanted)
        commands = [
            ("SUBSCRIBE", *wanted),
            ("UNSUBSCRIBE", *(name for name in changed if name not in self._subscribers)),
        ]
        self._transport.send(
            [as_command(each) for each in commands if len(each) > 1] or [(b"PING",)]
        )

    def _receive(self, reply: Any) -> None:
        self._heard_at = time.monotonic()
        match reply:
            case [b"message", channel, message]:
                self._deliver(from_bytes(channel), message)
                if message and len(self._subscribers) > _MANY_SUBSCRIPTIONS and not self._is_paused:
                    self._pause_if_busy()
            case [b"subscribe", channel, _]:
                self._unconfirmed[name := from_bytes(channel)] -= 1
                if self._unconfirmed[name] <= 0:
                    del self._unconfirmed[name]
                self._deliver(name, None)

    def _pause_if_busy(self) -> None:
        def resume(transport: Transport) -> None:
            self._is_paused = False
            if transport is self._transport and not transport.stream.is_closing():
                transport.stream.resume_reading()

        # Only when messages follow each other closely, so that a lone one is never delayed.
        earlier, self._message_at = self._message_at, self._heard_at
        if self._transport and self._message_at - earlier < 2 * _READ_PAUSE:
            self._is_paused = True
            self._transport.stream.pause_reading()
            asyncio.get_running_loop().call_later(_READ_PAUSE, resume, self._transport)

    def _deliver(self, channel: str, message: bytes | None) -> None:
        for subscriber in tuple(self._subscribers.get(channel, ())):
            try:
                subscriber(channel, message)
            except Exception as error:  # It must not cost the others their connection.
                context = {"message": "a subscriber failed", "exception": error}
                asyncio.get_running_loop().call_exception_handler(context)
