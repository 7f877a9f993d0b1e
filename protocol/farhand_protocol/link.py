"""One connection to Redis that batches, keeps order, and replays what got no reply.

Calls made while the loop is busy, or while a batch is under way, share the next round trip.
Every command sent here must be safe to run twice.
"""

import asyncio
import logging
import random
import re
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from farhand_protocol.address import Address
from farhand_protocol.errors import CommandRefused, FarhandError, RedisFull, RedisUnavailable
from farhand_protocol.scripts import Script, script

Argument = str | bytes | int | float

PATIENCE = 5.0
FOREVER = float("inf")
REPLY_TIMEOUT = 5.0
CONNECTION_FAULTS = (exceptions.RedisError, OSError)

_LONGEST_REPLY_TIMEOUT = 80.0
_BATCH = 512
# Redis 6 buries the code of an error that a script met in the middle of the message.
_PASSING = re.compile(
    r"(?:^| -)(LOADING|READONLY|UNBLOCKED|NOSCRIPT|BUSY|MASTERDOWN|MISCONF|NOREPLICAS)\b"
)
_FULL = re.compile(r"(?:^| -)OOM\b")

log = logging.getLogger("farhand")


@dataclass(slots=True)
class _Call:
    script: Script | None
    arguments: tuple[Argument, ...]
    patience: float
    reply: asyncio.Future[Any]
    made_at: float = field(default_factory=time.monotonic)


class Link:
    """A call's `patience` is how long it is replayed through an outage before it fails."""

    def __init__(self, address: Address, reply_timeout: float = REPLY_TIMEOUT) -> None:
        self._address = address
        self._usual_timeout = self._timeout = reply_timeout
        self._calls: deque[_Call] = deque()
        self._connection: AbstractConnection | None = None
        self._loaded: set[str] = set()
        self._task: asyncio.Task[None] | None = None
        self._closed = False
        self.has_sent = False
        self._outage: RedisUnavailable | None = None

    def call(self, *command: Argument, patience: float = PATIENCE) -> asyncio.Future[Any]:
        return self._enqueue(None, command, patience)

    def run(
        self, name: str, *arguments: Argument, patience: float = PATIENCE
    ) -> asyncio.Future[Any]:
        """Run the script `lua/<name>.lua`."""
        return self._enqueue(script(name), arguments, patience)

    async def close(self, linger: float = 0) -> None:
        """Give the calls under way `linger` seconds, then fail them."""
        self._closed = True
        if task := self._task:
            if linger and not self._outage:
                await asyncio.wait([task], timeout=linger)
            task.cancel()
            await asyncio.wait([task])
        self._fail_all(FarhandError("the client is closed"))
        await self._disconnect()

    def _enqueue(
        self, lua: Script | None, arguments: tuple[Argument, ...], patience: float
    ) -> asyncio.Future[Any]:
        if self._closed:
            raise FarhandError("the client is closed")
        loop = asyncio.get_running_loop()
        call = _Call(lua, arguments, patience, loop.create_future())
        self._calls.append(call)
        if self._task is None:
            self._task = loop.create_task(self._serve())
        return call.reply

    async def _serve(self) -> None:
        failures = 0
        try:
            while self._calls:
                try:
                    await self._exchange()
                except CONNECTION_FAULTS as fault:
                    await self._disconnect()
                    failures += 1
                    self._give_up_where_due(fault, failures)
                    if failures > 1 and self._calls:
                        await asyncio.sleep(backoff(failures))
                except Exception as error:
                    await self._disconnect()
                    self._fail_all(error)
                else:
                    failures = 0
                    self._outage = None
        finally:
            self._task = None

    async def _exchange(self) -> None:
        if self._connection is None:
            self._connection = await self._address.connect()
            self._loaded.clear()
        connection = self._connection
        await self._address.confirm(connection)
        batch = list(islice(self._calls, _BATCH))
        sent = [not call.reply.done() for call in batch]
        commands = [self._command(call) for call in batch if not call.reply.done()]
        self.has_sent = True
        loop = asyncio.get_running_loop()
        started = progressed = loop.time()
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                await connection.send_packed_command(connection.pack_commands(commands), False)
                for call, was_sent in zip(batch, sent, strict=True):
                    if was_sent:
                        await self._read_reply(connection, call)
                    self._calls.popleft()
                    if loop.time() > progressed + 0.25:
                        progressed = loop.time()
                        deadline.reschedule(progressed + self._timeout)
        except TimeoutError:
            # The network may be merely slow, and the same batch would time out for ever.
            self._timeout = min(2 * self._timeout, _LONGEST_REPLY_TIMEOUT)
            raise
        if loop.time() - started < self._usual_timeout / 2:
            self._timeout = self._usual_timeout

    def _command(self, call: _Call) -> tuple[Argument, ...]:
        if call.script is None:
            return call.arguments
        if call.script.sha in self._loaded:
            return ("EVALSHA", call.script.sha, 0, *call.arguments)
        self._loaded.add(call.script.sha)
        return ("EVAL", call.script.source, 0, *call.arguments)

    async def _read_reply(self, connection: AbstractConnection, call: _Call) -> None:
        try:
            reply = await connection.read_response()
        except exceptions.ResponseError as error:
            message = _full_message(error)
            if _PASSING.search(message):
                raise
            _fail(call, self._refusal(message))
        else:
            if not call.reply.done():
                call.reply.set_result(reply)

    def _refusal(self, message: str) -> FarhandError:
        if _FULL.search(message):
            return RedisFull(
                f"Redis at {self._address} is full (maxmemory); "
                "remove jobs with `farhand rm`, or give it more memory"
            )
        return CommandRefused(f"Redis at {self._address} refused a command: {message}")

    def _give_up_where_due(self, fault: Exception, failures: int) -> None:
        error = RedisUnavailable(_describe(self._address, fault))
        if failures > 1 and self._outage is None:
            self._outage = error
            if any(call.patience == FOREVER for call in self._calls):
                log.warning("%s; still trying", error)
        hopeless = not self._address.has_answered or _is_login_fault(fault)
        now = time.monotonic()
        for call in self._calls:
            # One failure proves little: the connection may just have been idle for too long.
            overdue = failures > 1 and now - call.made_at >= call.patience
            if call.patience != FOREVER and (hopeless or overdue):
                _fail(call, error)
        self._calls = deque(call for call in self._calls if not call.reply.done())

    def _fail_all(self, error: Exception) -> None:
        while self._calls:
            _fail(self._calls.popleft(), error)

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.disconnect(nowait=True)


def backoff(failures: int) -> float:
    return min(0.02 * 2 ** min(failures, 10), 0.5) * random.uniform(0.5, 1)


def _fail(call: _Call, error: Exception) -> None:
    if not call.reply.done():
        call.reply.set_exception(error)
        call.reply.exception()  # Some calls are never awaited, and asyncio would log those.


def _full_message(error: exceptions.RedisError) -> str:
    code, text = error.status_code or "", " ".join(str(error).split())
    return text if text.startswith(code) else f"{code} {text}"


def _is_login_fault(fault: Exception) -> bool:
    return isinstance(fault, exceptions.AuthenticationError | exceptions.NoPermissionError)


def _describe(address: Address, fault: Exception) -> str:
    match fault:
        case exceptions.AuthenticationError():
            return f"Redis at {address} refused the login: wrong or missing password or user name"
        case TimeoutError() | exceptions.TimeoutError():
            cause = "no answer in time"
        case exceptions.InvalidResponse():
            cause = "what answers there is not Redis"
        case exceptions.RedisError():
            cause = _full_message(fault)
        case _:
            cause = str(fault)
    return f"cannot reach Redis at {address}: {cause.rstrip('.')}"
