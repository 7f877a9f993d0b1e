"""The pipes that join a job to the worker."""

import asyncio
import os
from collections.abc import Callable

from farhand_protocol.model.requests import Stream
from farhand_protocol.model.units import KIB, MIB
from farhand_worker.faults.owner import current_owner

_READ_SIZE = 64 * KIB
# The most that a pipe can hold. Anything more comes from outside the job.
_LARGEST_PIPE = 1 * MIB
# A short job has ended by then, and its pipes are read once without ever waking the loop.
_WATCH_AFTER = 0.008


class Pipes:
    def __init__(self, on_output: Callable[[Stream, bytes], None]) -> None:
        self._on_output = on_output
        self.owner = current_owner()
        self._loop = asyncio.get_running_loop()
        self.readers: dict[int, Stream] = {}
        self._watched: set[int] = set()
        self._delay: asyncio.TimerHandle | None = None
        self.flowing = True

    def open(self, stream: Stream, jobs_ends: list[int]) -> None:
        """Make a pipe to read, and add its other end to `jobs_ends`."""
        reader, writer = os.pipe()
        jobs_ends.append(writer)
        self.adopt(stream, reader)

    def adopt(self, stream: Stream, reader: int, *, promptly: bool = False) -> None:
        """Take over a pipe's read end, or a terminal's master."""
        self.readers[reader] = stream
        os.set_blocking(reader, False)
        if promptly:
            self._watch()
        elif self._delay is None:
            self._delay = self._loop.call_later(_WATCH_AFTER, self._watch)

    def set_flowing(self, flowing: bool) -> None:
        """While the pipes are not read they fill, and the job's writes block."""
        if flowing != self.flowing:
            self.flowing = flowing
            self._watch()

    def _watch(self) -> None:
        self._stop_delay()
        wanted = set(self.readers if self.flowing else ())
        for reader in wanted - self._watched:
            self._loop.add_reader(reader, self._read, reader)
        for reader in self._watched - wanted:
            self._loop.remove_reader(reader)
        self._watched = wanted

    def _stop_delay(self) -> None:
        if self._delay:
            self._delay.cancel()
            self._delay = None

    def read_now(self) -> None:
        """Read what the job has written so far, unless it is being held back."""
        for reader in tuple(self.readers):
            left = _LARGEST_PIPE
            while self.flowing and left > 0 and (size := self._read(reader)):
                left -= size

    def close_stream(self, stream: Stream) -> None:
        for reader in [reader for reader, its in self.readers.items() if its == stream]:
            self._close(reader)

    def drain_and_close(self) -> bool:
        """Return whether every pipe had reached its end."""
        self._stop_delay()
        has_ended = True
        for reader in tuple(self.readers):
            left = _LARGEST_PIPE
            while left > 0 and (size := self._read(reader)):
                left -= size
            if reader in self.readers:
                has_ended = False
                self._close(reader)
        return has_ended

    def hand_over(self, copies: list[int]) -> None:
        """Read what is there and stop, but add a copy of each read end to `copies` first."""
        copies.extend(map(os.dup, self.readers))
        self.drain_and_close()

    def _close(self, reader: int) -> None:
        if self.readers.pop(reader, None):
            if reader in self._watched:
                self._watched.remove(reader)
                self._loop.remove_reader(reader)
            os.close(reader)

    def _read(self, reader: int) -> int:
        if reader not in self.readers:
            return 0
        try:
            data = os.read(reader, _READ_SIZE)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""  # A terminal's end of file is EIO.
        if data:
            self.owner.call(self._on_output, self.readers[reader], data)
        else:
            self._close(reader)
        return len(data)


def open_stdin(jobs_ends: list[int]) -> int:
    """Return the non-blocking write end of a pipe, and add its other end to `jobs_ends`."""
    reader, writer = os.pipe()
    jobs_ends.append(reader)
    os.set_blocking(writer, False)
    return writer


async def write_all(descriptor: int, data: bytes) -> None:
    """To a non-blocking descriptor. Whoever closes that meanwhile must call `remove_writer`."""
    loop, view = asyncio.get_running_loop(), memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            writable = asyncio.Event()
            loop.add_writer(descriptor, writable.set)
            await writable.wait()
            loop.remove_writer(descriptor)
