"""Looks at limits for as long as something runs under them."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.states import State
from farhand_protocol.model.units import format_size
from farhand_worker.faults.owner import NOBODY

_LOOK_EVERY = 0.1
_REST = 4  # After a slow look it rests this many times as long.


class Limit(ABC):
    reason: str
    what: str
    size: int

    @abstractmethod
    async def was_passed(self) -> bool:
        """Since the last call."""

    def outcome(self, subject: str) -> Outcome:
        message = f"{subject} used more than {format_size(self.size)} of {self.what}"
        return Outcome(State.FAILED, self.reason, message)


class Watch:
    def __init__(
        self, is_busy: Callable[[], bool], on_passed: Callable[[Limit], Awaitable[None]]
    ) -> None:
        self.limits: list[Limit] = []
        self._is_busy = is_busy
        self._on_passed = on_passed
        self._tasks: dict[Limit, asyncio.Task[None]] = {}
        self._locks: dict[Limit, asyncio.Lock] = {}

    def start(self) -> None:
        """Each limit has a task, so that a slow measurement of the disk delays no other."""
        for limit in self.limits:
            if limit not in self._tasks or self._tasks[limit].done():
                self._tasks[limit] = NOBODY.start_task(self._keep_looking(limit))

    def end(self) -> None:
        """A look that is under way goes on, since it may be the one that closes the sandbox."""
        self.limits = []

    async def look(self) -> None:
        for limit in self.limits:
            await self._look_at(limit)

    async def _keep_looking(self, limit: Limit) -> None:
        pause, is_busy = _LOOK_EVERY, True
        while is_busy and self.limits:
            await asyncio.sleep(pause)
            started, is_busy = time.monotonic(), self._is_busy()
            await self._look_at(limit)
            is_busy |= self._is_busy()
            pause = min(max(_LOOK_EVERY, _REST * (time.monotonic() - started)), 1)

    async def _look_at(self, limit: Limit) -> None:
        async with self._locks.setdefault(limit, asyncio.Lock()):
            with suppress(FarhandError, OSError):  # With no descriptor free, say.
                if self.limits and await limit.was_passed():
                    await self._on_passed(limit)
