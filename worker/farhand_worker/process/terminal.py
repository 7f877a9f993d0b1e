"""A job's pseudo-terminal."""

import os
import select
import signal
import termios
from collections.abc import Callable
from contextlib import suppress

from farhand_protocol.spec import LONGEST_LINE

_IUTF8 = 0x4000  # On Linux and macOS alike. Python names it only from 3.13.
_INPUT_FLAGS, _LOCAL_FLAGS, _CHARACTERS = 0, 3, 6


class Terminal:
    """The worker keeps the job's end open too, to see its mode and what is unread."""

    def __init__(self, rows: int, columns: int, list_processes: Callable[[], set[int]]) -> None:
        self._list_processes = list_processes
        self.master, self.slave = os.openpty()
        os.set_blocking(self.master, False)
        termios.tcsetwinsize(self.master, (rows, columns))
        mode = termios.tcgetattr(self.slave)
        mode[_INPUT_FLAGS] |= _IUTF8  # So that backspace erases a whole character.
        termios.tcsetattr(self.slave, termios.TCSANOW, mode)
        self._line_length = 0
        self._told_in_raw_mode: set[int] | None = None

    @property
    def is_canonical(self) -> bool:
        return bool(termios.tcgetattr(self.master)[_LOCAL_FLAGS] & termios.ICANON)

    def resize(self, rows: int, columns: int) -> None:
        if termios.tcgetwinsize(self.master) != (rows, columns):
            termios.tcsetwinsize(self.master, (rows, columns))
            return
        # The kernel signals only a change, but a client that has just come needs a redraw.
        with suppress(OSError):
            if (group := os.tcgetpgrp(self.master)) > 1:
                os.killpg(group, signal.SIGWINCH)

    def cuts_a_line_of(self, data: bytes) -> bool:
        """Call with all input in turn. True once for each line that the kernel will cut."""
        lengths = [len(line) for line in data.replace(b"\r", b"\n").split(b"\n")]
        before, lengths[0] = self._line_length, lengths[0] + self._line_length
        canonical = self.is_canonical
        self._line_length = lengths[-1] if canonical else 0
        return canonical and max(lengths[before > LONGEST_LINE :], default=0) > LONGEST_LINE

    def offer_end_of_file(self) -> None:
        """A terminal has no lasting end of file: each read needs a Ctrl-D of its own."""
        unread = select.poll()
        unread.register(self.slave, select.POLLIN)
        if unread.poll(0):
            return
        # Outside canonical mode it is just a key, which a pager would obey again and again. So it
        # is typed anew only when a process has gone, and another may be reading.
        told, present = (
            self._told_in_raw_mode,
            None if self.is_canonical else self._list_processes(),
        )
        if told is None or present is None or told - present:
            self._told_in_raw_mode = present
            with suppress(OSError):
                key = termios.tcgetattr(self.master)[_CHARACTERS][termios.VEOF]
                os.write(self.master, key if isinstance(key, bytes) else b"\x04")

    def close(self) -> None:
        os.close(self.slave)
        os.close(self.master)
