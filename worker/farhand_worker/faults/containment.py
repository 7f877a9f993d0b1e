"""The one place where a fault that was kept from spreading is logged, counted and recorded."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal, get_args

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.faults.owner import current_owner

Kind = Literal["duty", "job", "message", "callback"]

# Short enough that a renewal which has failed still saves the shortest lease.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 5.0


class Containment:
    def __init__(self, store: WorkerStore, worker_name: str) -> None:
        self._store = store
        self._worker_name = worker_name
        self.counts: Counter[Kind] = Counter(dict.fromkeys(get_args(Kind), 0))
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)

    def note(self, kind: Kind, what: str, error: BaseException | None = None) -> None:
        message = f"{what}: {describe(error)}" if error else what
        is_a_bug = error and not isinstance(error, FarhandError | OSError)
        log.error("contained: %s", message, exc_info=error if is_a_bug else None)
        self.counts[kind] += 1
        with suppress(FarhandError):  # The store has been closed.
            self._store.note_contained(kind, f"worker {self._worker_name}: {message}")

    async def keep_running(
        self, name: str, duty: Callable[[], Awaitable[None]], longest_pause: float | None = None
    ) -> None:
        """Start the duty again whenever it fails, ever more slowly while it goes on failing."""
        pause = _FIRST_BACKOFF
        while True:
            began = time.monotonic()
            try:
                return await duty()
            except Exception as error:
                self.note("duty", f"the duty {name} failed, and starts again", error)
            if time.monotonic() - began > 2 * _LONGEST_BACKOFF:
                pause = _FIRST_BACKOFF
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest_pause or _LONGEST_BACKOFF)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # uvloop reports a failed callback from inside that callback's context. Other reports, such
        # as that of a task that nobody awaited, come from wherever the garbage collector runs.
        error = context.get("exception")
        if "handle" in context and isinstance(error, Exception):
            current_owner().fail(error)
        else:
            self.note("callback", "a callback failed", error)


def describe(error: BaseException) -> str:
    """Only our own errors and the system's are quoted: another may hold a variable's value."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) if isinstance(error, FarhandError) else type(error).__name__
