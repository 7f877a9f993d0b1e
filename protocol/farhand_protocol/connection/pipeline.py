"""One connection to Redis that batches, keeps order, and replays what got no reply.

Calls made while the loop is busy, or while a batch is under way, share the next batch.
Every command sent here must be safe to run twice.
"""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from redis import exceptions

from farhand_protocol.connection.address import Address
from farhand_protocol.connection.faults import (
    CONNECTION_FAULTS,
    is_login_fault,
    is_temporary,
    refusal,
    unavailable,
)
from farhand_protocol.connection.transport import (
    Argument,
    Command,
    ErrorReply,
    Transport,
    as_command,
)
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.scripts import library

RETRY_FOR = 5.0
FOREVER = float("inf")
REPLY_TIMEOUT = 5.0

_LONGEST_REPLY_TIMEOUT = 80.0
_BATCH = 512
# A reply that takes longer than this comes from afar, and is not worth waiting for.
_OVERLAP_AFTER = 0.005
# Bytes a second. A large command gets the time that so slow a link would take to carry it.
_SLOWEST_LINK = 65536
# Scripts that come in runs. A run is sent as one call, whose scripts share some of their reads.
_BUNDLED = {b"submit", b"finish", b"claim"}
# In bytes. Redis serves nobody else during a call, and checks maxmemory only before it.
_HEAVIEST_BUNDLE, _WEIGHT_OF_AN_ARGUMENT = 32768, 60

log = logging.getLogger("farhand")


@dataclass(slots=True)
class _Call:
    function: bytes | None  # For a script, whose name is then the first argument.
    arguments: Command
    retry_for: float
    reply: asyncio.Future[Any]
    blocks_for: float = 0
    made_at: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> int:
        return sum(map(len, self.arguments))

    @property
    def weight(self) -> int:
        return self.size + _WEIGHT_OF_AN_ARGUMENT * len(self.arguments)


class Pipeline:
    """A call's `retry_for` is how long it is replayed through an outage before it fails.

    With `overlaps`, calls follow a slow batch without waiting for its replies. That saves a round
    trip on a long link, at the price of smaller batches for a busy Redis.
    """

    def __init__(
        self, address: Address, reply_timeout: float = REPLY_TIMEOUT, *, overlaps: bool = False
    ) -> None:
        self._address = address
        # Under Sentinel each batch waits to hear that this is still the primary.
        self._overlaps = overlaps and not address.needs_confirming
        self._overlap_timer: asyncio.TimerHandle | None = None
        self._usual_timeout = self._timeout = reply_timeout
        self._unsent: deque[_Call] = deque()
        self._unanswered: deque[_Call] = deque()
        # For each unanswered command, how many scripts it runs.
        self._sizes: deque[int] = deque()
        self._transport: Transport | None = None
        self._is_busy = self._closed = self.has_sent = False
        self._connecting: asyncio.Task[None] | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._sent_at = 0.0
        self._failures = 0
        self.on_reconnect: Callable[[], None] | None = None

    def call(
        self, *command: Argument, retry_for: float = RETRY_FOR, blocks_for: float = 0
    ) -> asyncio.Future[Any]:
        """`blocks_for` is the time for which the command may rightly wait."""
        return self._enqueue(None, command, retry_for, blocks_for)

    def run(
        self, name: str, *arguments: Argument, retry_for: float = RETRY_FOR, adds: bool = False
    ) -> asyncio.Future[Any]:
        """Run the script of this name in `lua/`. If it `adds` data, a full Redis refuses it."""
        function = library().adding if adds else library().function
        return self._enqueue(function, (name, len(arguments), *arguments), retry_for, 0)

    def reconnect(self) -> None:
        """For when the connection may have died without a word."""
        if self._transport:
            self._on_loss(exceptions.ConnectionError("the connection was given up"))

    def connect_soon(self) -> None:
        """So that the first call need not wait for that. A failure is left for it to meet."""
        if not (self.has_sent or self._is_busy):
            self.call("PING", retry_for=0)

    async def close(self, linger: float = 0) -> None:
        """Give the calls under way `linger` seconds, then fail them."""
        self._closed = True
        replies = [call.reply for call in (*self._unanswered, *self._unsent)]
        if linger and replies and self._failures < 2:
            await asyncio.wait(replies, timeout=linger)
        self._disconnect()
        self._fail_all(FarhandError("the client is closed"))
        if task := self._connecting:
            task.cancel()
            await asyncio.wait([task])
        await asyncio.sleep(0)  # The transport closes its socket in the loop's next turn.

    def _enqueue(
        self,
        function: bytes | None,
        arguments: Sequence[Argument],
        retry_for: float,
        blocks_for: float,
    ) -> asyncio.Future[Any]:
        if self._closed:
            raise FarhandError("the client is closed")
        loop = asyncio.get_running_loop()
        call = _Call(function, (), retry_for, loop.create_future(), blocks_for)
        try:
            call.arguments = as_command(arguments)
        except FarhandError as error:
            _fail(call, error)
            return call.reply
        self._unsent.append(call)
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._send_or_connect)
        elif self._overlaps and self._unanswered and not self._overlap_timer:
            wait = self._sent_at + _OVERLAP_AFTER - time.monotonic()
            self._overlap_timer = loop.call_later(max(wait, 0), self._overlap)
        return call.reply

    def _overlap(self) -> None:
        self._overlap_timer = None
        if self._transport and self._unanswered and not self._failures:
            self._send(self._transport)

    def _send_or_connect(self) -> None:
        if not self._unsent:
            self._is_busy, self._failures = False, 0
        elif self._transport is None or self._address.needs_confirming:
            self._connecting = asyncio.create_task(self._connect())
        else:
            self._send(self._transport)

    async def _connect(self) -> None:
        try:
            if self._failures > 1:
                await asyncio.sleep(backoff(self._failures))
            if self._transport is None:
                self._transport = Transport(
                    await self._address.connect(), self._on_reply, self._on_loss
                )
                if self.has_sent and self.on_reconnect:
                    self.on_reconnect()
            await self._address.confirm((transport := self._transport).connection)
        except CONNECTION_FAULTS as fault:
            self._recover(fault)
        except Exception as error:
            self._give_up(error)
        else:
            self._send(transport) if transport is self._transport else self._send_or_connect()

    def _send(self, transport: Transport) -> None:
        batch: list[_Call] = []
        while self._unsent and len(self._unanswered) + len(batch) < _BATCH:
            if not (call := self._unsent.popleft()).reply.done():
                batch.append(call)
        if not batch:
            self._is_busy = bool(self._unanswered)
            return
        if not self._unanswered:  # Or a stream of new calls would hide the server's silence.
            self._sent_at = time.monotonic()
        self.has_sent = True
        self._unanswered += batch
        transport.send([self._command(run) for run in _runs(batch)])
        self._watchdog = self._watchdog or self._start_watchdog(self._timeout)

    def _command(self, run: list[_Call]) -> Command:
        function = run[0].function
        self._sizes.append(len(run) if function else 0)
        if not function:
            return run[0].arguments
        return (b"FCALL", function, b"0", *chain.from_iterable(call.arguments for call in run))

    def _on_reply(self, reply: Any) -> None:
        if not self._sizes:
            return self._on_loss(exceptions.InvalidResponse("a reply that nobody asked for"))
        size = self._sizes.popleft()
        for each in reply if size and isinstance(reply, list) else [reply] * (size or 1):
            if isinstance(each, ErrorReply):
                if is_temporary(message := " ".join(str(each).split())):
                    return self._recover(exceptions.ResponseError(message))
                _fail(self._unanswered.popleft(), refusal(self._address, message))
            elif not (future := self._unanswered.popleft().reply).done():
                future.set_result(each)
        if not self._unanswered:
            self._failures = 0
            if time.monotonic() - self._sent_at < self._usual_timeout / 2:
                self._timeout = self._usual_timeout
            # Not at once: callers that were just answered can then join the next batch.
            asyncio.get_running_loop().call_soon(self._send_or_connect)
        return None

    def _on_loss(self, fault: Exception) -> None:
        self._recover(fault) if self._unanswered else self._disconnect()

    def _start_watchdog(self, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._check_for_silence)

    def _check_for_silence(self) -> None:
        self._watchdog = None
        if not (self._unanswered and self._transport):
            return
        quiet_for = time.monotonic() - max(self._sent_at, self._transport.heard_at)
        first = self._unanswered[0]
        left = self._timeout + first.blocks_for + first.size / _SLOWEST_LINK - quiet_for
        if left > 0:
            self._watchdog = self._start_watchdog(min(max(left, 0.01), self._timeout))
        else:
            # The network may be merely slow, and the same batch would time out for ever.
            self._timeout = min(2 * self._timeout, _LONGEST_REPLY_TIMEOUT)
            self._recover(TimeoutError())

    def _recover(self, fault: Exception) -> None:
        self._disconnect()
        self._failures += 1
        self._give_up_where_due(fault)
        self._send_or_connect()

    def _give_up(self, error: Exception) -> None:
        self._disconnect()
        self._fail_all(error)
        self._is_busy = False

    def _give_up_where_due(self, fault: Exception) -> None:
        error = unavailable(self._address, fault)
        if self._failures == 2 and any(call.retry_for == FOREVER for call in self._unsent):
            log.warning("%s; still trying", error)
        hopeless = not self._address.has_answered or is_login_fault(fault)
        now = time.monotonic()
        for call in self._unsent:
            # One failure proves little: the connection may just have been idle for too long.
            overdue = self._failures > 1 and now - call.made_at >= call.retry_for
            if call.retry_for != FOREVER and (hopeless or overdue):
                _fail(call, error)
        self._unsent = deque(call for call in self._unsent if not call.reply.done())

    def _fail_all(self, error: Exception) -> None:
        while self._unsent:
            _fail(self._unsent.popleft(), error)

    def _disconnect(self) -> None:
        """What has had no reply will be sent again, in its order."""
        self._unsent.extendleft(reversed(self._unanswered))
        self._unanswered.clear()
        self._sizes.clear()
        if self._watchdog:
            self._watchdog.cancel()
        if self._transport:
            self._transport.close()
        self._transport = self._watchdog = None


def _runs(calls: Iterable[_Call]) -> Iterator[list[_Call]]:
    """Neighbours that can share a bundle, and the others one by one."""
    run: list[_Call] = []
    kind, weight = None, 0
    for call in calls:
        own_kind = call.function if call.arguments[0] in _BUNDLED else None
        own_weight = call.weight if own_kind else 0
        if run and not (own_kind and own_kind == kind and weight + own_weight <= _HEAVIEST_BUNDLE):
            yield run
            run, weight = [], 0
        run.append(call)
        kind, weight = own_kind, weight + own_weight
    yield run


def backoff(failures: int) -> float:
    return min(0.02 * 2 ** min(failures, 10), 0.5) * random.uniform(0.5, 1)


def _fail(call: _Call, error: Exception) -> None:
    if not call.reply.done():
        call.reply.set_exception(error)
        call.reply.exception()  # Some calls are never awaited, and asyncio would log those.
