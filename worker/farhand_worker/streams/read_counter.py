"""Counts how much of the start of its input a job has read.

A client whose stdin the job inherits takes only that much, and leaves the rest to the next reader.
"""

import asyncio
import os
from collections.abc import Callable

from farhand_protocol.environment import unread_bytes
from farhand_protocol.model.spec import OFFERED_INPUT

# No event says that a pipe has been emptied.
_PAUSES = 0.001, 0.1


class ReadCounter:
    """It owns `reader`, a copy of the job's end of the pipe."""

    def __init__(self, reader: int, report: Callable[[int], None]) -> None:
        self._reader: int | None = reader
        self._report = report
        self._written = self._reported = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_counting(self) -> bool:
        return self._reader is not None

    def note_written(self, size: int) -> None:
        self._written += size
        if self._written > OFFERED_INPUT:
            self.close()  # While we hold the pipe open, we cannot see that the job has closed it.
        elif self.is_counting:
            self._look_after(_PAUSES[0])

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._reader is not None:
            self._tell(self._written - unread_bytes(self._reader))
            os.close(self._reader)
            self._reader = None

    def _look_after(self, pause: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(pause, self._look, pause)

    def _look(self, pause: float) -> None:
        if self._reader is not None and unread_bytes(self._reader):
            self._look_after(min(pause * 1.25, _PAUSES[1]))
        else:
            self._tell(self._written)

    def _tell(self, read: int) -> None:
        if read > self._reported:
            self._reported = read
            self._report(read)
