"""Carries an attempt's input from Redis to its stdin."""

import asyncio
import os
import select
import termios
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.spec import LONGEST_LINE
from farhand_protocol.model.units import KIB
from farhand_protocol.store.worker import AttemptId, WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.faults.owner import current_owner
from farhand_worker.process.handle import Keeper
from farhand_worker.process.pipes import write_all
from farhand_worker.streams.read_counter import ReadCounter
from farhand_worker.streams.terminal import Terminal

_LOOK_EVERY = 5.0
# Redis is told what was read only after this many bytes. Writers may always be this far ahead.
_CONSUME_AFTER = 64 * KIB
_END_OF_FILE_EVERY = 0.05, 0.5


class InputStream:
    """It owns `descriptor`, which must not block. `warn` adds a notice to the job's events."""

    def __init__(
        self,
        store: WorkerStore,
        attempt: AttemptId,
        descriptor: int,
        terminal: Terminal | None,
        warn: Callable[[str], None],
    ) -> None:
        self._store = store
        self._attempt = attempt
        self._descriptor: int | None = descriptor
        self._terminal = terminal
        self._warn = warn
        self._counter: ReadCounter | None = None
        self._keeper: Keeper | None = None
        self._position = self._consumed = 0
        self.is_idle = False  # Whether the job has been given all that is stored.
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def count_reads(self, reader: int) -> None:
        """Report how much the job reads from `reader`, its end of the pipe."""
        self._counter = ReadCounter(os.dup(reader), partial(self._store.input_taken, self._attempt))

    def share_with(self, keeper: Keeper) -> None:
        """If the worker dies, the job is then killed before it can take a part for the whole."""
        assert self._descriptor is not None
        self._keeper = keeper
        keeper.hold_input(self._descriptor)

    def start(self, *, has_input: bool) -> None:
        self._task = current_owner().start_task(self._feed(has_input))

    def note_input(self) -> None:
        self.is_idle = False
        self._wake.set()

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self._counter:
            self._counter.close()
        self._close_descriptor()

    async def _feed(self, has_input: bool) -> None:
        try:
            while has_input and await self._feed_what_is_stored():
                pass
        except OSError:  # The job has closed its stdin.
            self._store.consume(self._attempt, self._position, closed=True)
        self._close_descriptor()
        pause, longest_pause = _END_OF_FILE_EVERY
        while self._terminal:
            await asyncio.sleep(pause)
            with suppress(termios.error):  # The job has hung up its terminal.
                await self._terminal.offer_end_of_file(had_input=has_input)
            pause = min(pause * 1.2, longest_pause)

    async def _feed_what_is_stored(self) -> bool:
        """Return whether more may come."""
        self._wake.clear()
        try:
            entries, has_more = await self._store.input(self._attempt, self._position)
        except FarhandError as error:
            log.warning("job %s: cannot read its input: %s", self._attempt.job, error)
            entries, has_more = [], False
        for self._position, data in entries:
            self.is_idle = False
            if not data:
                return False
            await self._write(data)
            if self._position - self._consumed >= _CONSUME_AFTER:
                self._consume()
        if not has_more:
            self.is_idle = not self._wake.is_set()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY):
                    await self._wake.wait()
            if not self._wake.is_set() and self._position > self._consumed:
                self._consume()
        return True

    def _consume(self) -> None:
        self._consumed = self._position
        self._store.consume(self._attempt, self._position, closed=False)

    async def _write(self, data: bytes) -> None:
        assert self._descriptor is not None
        if self._terminal and self._terminal.cuts_a_line_of(data):
            self._warn(f"its terminal is in line mode, and cut a line at {LONGEST_LINE} bytes")
        while data and self._counter and self._counter.is_counting:
            # A pipe takes so much whole or not at all, which keeps the count exact.
            piece, data = data[: select.PIPE_BUF], data[select.PIPE_BUF :]
            await write_all(self._descriptor, piece)
            self._counter.note_written(len(piece))
        await write_all(self._descriptor, data)

    def _close_descriptor(self) -> None:
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_writer(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
            if self._keeper:
                self._keeper.close_input()
