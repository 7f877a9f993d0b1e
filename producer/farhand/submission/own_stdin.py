"""This process's stdin: looking at it without taking anything, and reading it."""

import asyncio
import os
import select
import selectors
import socket
import stat
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from farhand_protocol.environment import unread_bytes
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.units import format_size

_STDIN = 0
# What one `write` sends in a single round trip.
_READ_AHEAD = 8 * 255 * 1024
_READ_SIZE = 255 * 1024
_SPLICE_F_NONBLOCK = 2
# These run one command as their child, and hold its stdin open without wanting any of it.
_WRAPPERS = {b"(flock)", b"(time)", b"(timeout)", b"(uv)"}


class Peeked(NamedTuple):
    data: bytes
    is_last: bool  # The end of file follows.


async def peek(most: int) -> Peeked | None:
    """Wait for input, and copy its start. None if this kind of stdin can only be read."""
    while True:
        try:
            await _until_readable()
            return _peek_now(most)
        except BlockingIOError:
            pass  # Another process has read it meanwhile.
        except OSError:
            return None


def skip(size: int) -> None:
    """Take bytes that `peek` has shown."""
    with suppress(OSError):
        while size > 0 and _is_readable() and (data := os.read(_STDIN, size)):
            size -= len(data)


def read_own_input(most: int, files: Iterable[str]) -> bytes:
    """All of a pipe or file that is meant for this process, and otherwise nothing.

    A pipe that the caller has open too is a loop's input, or may never be closed. A file that it
    has open is a loop's once it has been read from, and until then may be dash's `< file`.
    `files` are read for other purposes, and one of them may be `/dev/stdin`.
    """
    try:
        found = os.fstat(_STDIN)
        is_file = stat.S_ISREG(found.st_mode)
        if not (is_file or stat.S_ISFIFO(found.st_mode)) or _is_among(found, files):
            return b""
        if is_file and not os.lseek(_STDIN, 0, os.SEEK_CUR):
            data = os.pread(_STDIN, most + 1, 0)  # It stays there for whoever shares it.
        elif _is_among(found, _callers_files()):
            return b""
        else:
            data = None
    except OSError:
        return b""
    if data is None:
        os.set_blocking(_STDIN, True)
        with open(_STDIN, "rb", closefd=False) as file:
            data = file.read(most + 1)
    if len(data) > most:
        raise InvalidInput(
            f"the input is over {format_size(most)} (FARHAND_MAX_UNREAD), which is all that can "
            "wait for a job; stream it with `farhand run`, or ship it as a file with --sync"
        )
    return data


def _callers_files() -> list[str]:
    """The descriptors of the nearest ancestor that is no wrapper."""
    caller = Path(f"/proc/{os.getppid()}")
    # The line starts with the id, the name in brackets, the state and the parent's id.
    while (fields := (caller / "stat").read_bytes().split())[1] in _WRAPPERS:
        caller = caller.with_name(fields[3].decode())
    return [entry.path for entry in os.scandir(caller / "fd")]


def _is_among(found: os.stat_result, paths: Iterable[str]) -> bool:
    for path in paths:
        with suppress(FileNotFoundError):  # A descriptor that has just been closed.
            if os.path.samestat(found, os.stat(path)):
                return True
    return False


def _is_readable() -> bool:
    return bool(select.select([_STDIN], [], [], 0)[0])


async def _until_readable() -> None:
    if _is_readable():
        return
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    # Through a selector, since uvloop would make stdin non-blocking for all who share it.
    with selectors.DefaultSelector() as selector:
        selector.register(_STDIN, selectors.EVENT_READ)
        loop.add_reader(selector.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(selector.fileno())


def _peek_now(most: int) -> Peeked | None:
    mode = os.fstat(_STDIN).st_mode
    if stat.S_ISFIFO(mode):
        return _peek_at_pipe(most)
    if stat.S_ISSOCK(mode):
        with socket.socket(fileno=os.dup(_STDIN)) as connection:
            data = connection.recv(most, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    else:
        data = os.pread(_STDIN, most, os.lseek(_STDIN, 0, os.SEEK_CUR))
    return Peeked(data, is_last=not data)


def _peek_at_pipe(most: int) -> Peeked | None:
    """Linux's tee(2) copies from one pipe to another, and leaves the first as it is."""
    import ctypes

    if not (tee := getattr(ctypes.CDLL(None, use_errno=True), "tee", None)):
        return None
    hang_up = select.poll()
    hang_up.register(_STDIN, select.POLLHUP)
    has_no_writer = bool(hang_up.poll(0))
    reader, writer = os.pipe()
    try:
        if (size := tee(_STDIN, writer, ctypes.c_size_t(most), _SPLICE_F_NONBLOCK)) < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        # Our pipe may hold less than the other, so a short copy does not prove the end.
        is_all = has_no_writer and size == unread_bytes(_STDIN)
        return Peeked(os.read(reader, size), is_last=is_all or not size)
    finally:
        os.close(reader)
        os.close(writer)


class ReadAhead:
    """Reads stdin, and gathers what arrives while its caller sends the last piece."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        self._size = 0
        self._has_ended = self._is_stopped = False
        self._error: OSError | None = None
        self._taken = threading.Condition()
        self._has_news = asyncio.Event()
        # A thread, since a file cannot be polled and a shared pipe must not be made non-blocking.
        threading.Thread(target=self._read_all, daemon=True).start()

    async def take(self) -> bytes:
        """Empty at the end of the input."""
        while not (self._pieces or self._has_ended):
            await self._has_news.wait()
            self._has_news.clear()
        with self._taken:
            pieces, self._pieces, self._size = self._pieces, [], 0
            self._taken.notify()
        if self._error and not pieces:
            raise InvalidInput(f"cannot read the input: {self._error.strerror}")
        return b"".join(pieces)

    def stop(self) -> None:
        """Leave whatever arrives from now on to the next reader."""
        with self._taken:
            self._is_stopped = True
            self._taken.notify()

    def _read_all(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            try:
                while self._read_piece():
                    pass
            except OSError as error:
                self._error = error
            self._has_ended = True
            self._loop.call_soon_threadsafe(self._has_news.set)

    def _read_piece(self) -> bool:
        with self._taken:
            self._taken.wait_for(lambda: self._size < _READ_AHEAD or self._is_stopped)
        piece = self._read(min(_READ_AHEAD - self._size, _READ_SIZE))
        if piece:
            with self._taken:
                self._pieces.append(piece)
                self._size += len(piece)
                if len(self._pieces) == 1:
                    self._loop.call_soon_threadsafe(self._has_news.set)
        return bool(piece)

    def _read(self, most: int) -> bytes:
        while select.select([_STDIN], [], []) and not self._is_stopped:
            with suppress(BlockingIOError):  # Whoever shares it has made it non-blocking.
                return os.read(_STDIN, most)
        return b""
