"""The pipes that carry a job's output to the worker."""

import asyncio
import os
from collections.abc import Callable

from farhand_protocol.requests import Stream
from farhand_protocol.units import KIB, MIB

_READ_SIZE = 64 * KIB
# The most that a pipe can hold. Anything more comes from outside the job.
_LARGEST_PIPE = 1 * MIB


class Pipes:
    def __init__(self, on_output: Callable[[Stream, bytes], None]) -> None:
        self._on_output = on_output
        self._loop = asyncio.get_running_loop()
        self._readers: dict[Stream, int] = {}
        self.flowing = True

    def adopt(self, stream: Stream, reader: int) -> None:
        """Take over a pipe's read end, or a terminal's master."""
        self._readers[stream] = reader
        os.set_blocking(reader, False)
        self._loop.add_reader(reader, self._read, stream)

    def set_flowing(self, flowing: bool) -> None:
        """While the pipes are not read they fill, and the job's writes block."""
        if flowing != self.flowing:
            self.flowing = flowing
            for stream, reader in self._readers.items():
                if flowing:
                    self._loop.add_reader(reader, self._read, stream)
                else:
                    self._loop.remove_reader(reader)

    def read_now(self) -> None:
        """Read what the job has written so far, unless it is being held back."""
        for stream in tuple(self._readers):
            left = _LARGEST_PIPE
            while self.flowing and left > 0 and (size := self._read(stream)):
                left -= size

    def close_stream(self, stream: Stream) -> None:
        if (reader := self._readers.pop(stream, None)) is not None:
            self._loop.remove_reader(reader)
            os.close(reader)

    def drain_and_close(self) -> None:
        for stream in tuple(self._readers):
            left = _LARGEST_PIPE
            while left > 0 and (size := self._read(stream)):
                left -= size
            self.close_stream(stream)

    def _read(self, stream: Stream) -> int:
        try:
            data = os.read(self._readers[stream], _READ_SIZE)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""  # A terminal's end of file is EIO.
        if data:
            self._on_output(stream, data)
        else:
            self.close_stream(stream)
        return len(data)
