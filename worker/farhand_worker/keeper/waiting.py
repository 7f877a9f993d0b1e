"""The keeper's end of its socket, and its one place to wait."""

import os
import select
import signal
import socket
import time
from contextlib import suppress
from math import inf

from farhand_worker.keeper.channel import Message, Receiver, pack


class Worker:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.receiver = Receiver(connection)
        self.is_gone = False
        self._input: int | None = None
        self._signalled, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._poll.register(self._signalled, select.POLLIN)

    def tell(self, *message: object) -> None:
        try:
            self._connection.sendall(pack(message))
        except OSError:
            return  # The next wait notices that it has gone.

    def hand_over(self, message: Message, descriptors: list[int]) -> None:
        with suppress(OSError):
            socket.send_fds(self._connection, [pack(message)], descriptors)

    def hold_input(self) -> None:
        """Keep a job's stdin open, so that the worker's death does not look like its end."""
        self._input = self.receiver.descriptors.pop(0)

    def close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None

    def discard(self, count: int) -> None:
        """Read and drop whatever comes from the first `count` descriptors that were just sent."""
        for descriptor in self.receiver.descriptors[:count]:
            self._poll.register(descriptor, select.POLLIN)

    def wait(self, until: float) -> None:
        """Return when a message or a signal has come, or at `until`."""
        timeout = None if until == inf else 1000 * min(max(until - time.monotonic(), 0), 3600)
        for descriptor, _ in self._poll.poll(timeout):
            if descriptor == self._signalled:
                os.read(descriptor, 64)
                continue
            if descriptor != self._connection.fileno():
                self._drop_output(descriptor)
                continue
            try:
                self.receiver.read()
            except EOFError:
                self.is_gone = True
                self._poll.unregister(descriptor)

    def _drop_output(self, descriptor: int) -> None:
        try:
            if os.read(descriptor, 65536):
                return
        except BlockingIOError:
            return
        except OSError:
            pass  # A terminal's end of file is EIO.
        self._poll.unregister(descriptor)
