"""Keeps a reader's hold on a job's output alive, however slowly the reader reads."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.operations.read_events import Page
from farhand_protocol.model.cursor import Cursor
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.names import new_id
from farhand_protocol.model.submission import Hold
from farhand_protocol.model.units import Size, parse_size
from farhand_protocol.scheduling.rules import SMALLEST_WINDOW
from farhand_protocol.store.records import EndReport

_RENEWALS_PER_TIMEOUT = 6


class Holder:
    def __init__(
        self, backend: Backend, max_unread: Size | None, *, until_released: bool = True
    ) -> None:
        limits = backend.limits
        window = limits.unread if max_unread is None else parse_size(max_unread, "max unread")
        window, timeout_ms = max(window, SMALLEST_WINDOW), int(limits.hold_timeout * 1000)
        self.hold = Hold(new_id(), window, timeout_ms, until_released=until_released)
        self._store = backend.store
        self._held_jobs = backend.held_jobs
        self._renew_every = limits.hold_timeout / _RENEWALS_PER_TIMEOUT
        self._job_id = ""
        self._was_renewed = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_active(self) -> bool:
        return self._timer is not None

    def begin(self, job_id: str) -> None:
        """Call once the hold is stored."""
        self._job_id = job_id
        self._held_jobs.add(job_id)
        self._renew_later()

    async def take(self, job_id: str) -> None:
        """Hold a job that exists already."""
        self.begin(job_id)
        await self._store.hold(job_id, self.hold)

    def advance(self, cursor: Cursor, page: Page) -> None:
        position = cursor.position
        if not page.has_more and page.status.attempt == cursor.attempt:
            # Output that a failover forgot will never be read, and must not fill the window.
            position = max(position, page.status.output_bytes)
        reported = self.hold.attempt, self.hold.position + SMALLEST_WINDOW
        if self._timer and (cursor.attempt, position) >= reported:
            self.hold = replace(self.hold, attempt=cursor.attempt, position=position)
            self._send(release=False)

    def release(self, end: EndReport | None = None) -> None:
        """`end` is the report of an end that came after the hold was stored."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._held_jobs.discard(self._job_id)
            if not (end and self._was_dropped_at(end)):
                self._send(release=True)

    def _was_dropped_at(self, end: EndReport) -> bool:
        """Redis drops such a hold when it reports all of a first attempt's output with its end."""
        # A renewal may have crossed that report, and stored the hold again.
        may_remain = self.hold.until_released or self._was_renewed
        return not may_remain and end.output is not None and end.status.attempt == 1

    def _renew_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._renew_every, self._renew)

    def _renew(self) -> None:
        self._renew_later()
        self._send(release=False)

    def _send(self, *, release: bool) -> None:
        self._was_renewed |= not release
        with suppress(FarhandError):  # The client is closed, and the hold lapses by itself.
            self._store.hold(self._job_id, self.hold, release=release)
