"""Messages between the worker and a keeper: tuples, marshalled, each behind its length.

Worker to keeper:
    ("run", fields of a Launch, fence), with descriptors; a `base_env` of None means the last one
    ("signal", number), ("pause",), ("resume",)     each gets an ("answer", text), in order
    ("stop", grace)         TERM now, KILL after `grace` seconds
    ("fence", time)         kill the job when time.monotonic() passes this
    ("hold_input",)         with the write end of a job's stdin: keep it open until "close_input"
    ("discard", count)      after "left", with descriptors: keep them open, read the first `count`
    ("guard", folders)      in place of a job: remove these when the worker has gone
    ("enter", fields of an Entrance)    before any job: move into this sandbox
    ("oversee", cgroups), with a user namespace     before any job: become root in that
    ("step", name, arguments), with descriptors     in place of a job: see steps.py
    ("dismiss",)            exit, and leave the last job's scratch folder to the worker

Keeper to worker:
    ("hello", pid)
    ("entered", pid)        its new pid, as the worker sees it
    ("done", result), with descriptors, or ("failed", errno, text)      for each step
    ("started", pid)        only for a command that has a stdin
    ("unstartable", "cwd", "program", "interpreter" or "sandbox", errno)
    ("paused", signal, whether the worker asked for it), ("resumed",)
    ("exited",)             the command has gone, but has left processes behind
    ("left", fields of an Ended)    the job is over, but its processes go on in the background
    ("ended", fields of an Ended)
"""

import marshal
import socket
from collections import deque
from typing import Any, Literal, NamedTuple

Message = tuple[Any, ...]
User = tuple[int, int, list[int]]  # Its uid, gid and groups.

_HEADER = 4
_READ_SIZE = 16384
_ROOM_FOR_DESCRIPTORS = socket.CMSG_LEN(4 * 128)  # A sandbox has one for each of its mounts.
# macOS lacks this flag, but there `subprocess` starts every command, and closes descriptors itself.
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_MARSHAL_VERSION = 2  # Later ones take time to look for objects that occur twice.


class Launch(NamedTuple):
    argv: list[bytes]
    base_env: dict[bytes, bytes]  # Sent to a keeper only when it is another object than before.
    env: dict[bytes, bytes]  # Added to `base_env`.
    cwd: bytes = b"/"
    umask: int | None = None
    user: User | None = None
    shell: bytes = b""  # Runs a script that has no #! line.
    stdin: Literal["null", "pipe", "tty"] = "null"
    grace: float = 0  # Seconds between TERM and KILL for what the command leaves behind.
    scratch: str | None = None  # A folder for the keeper to remove if the worker dies.
    background: bool = False  # What the command leaves behind may go on, if it exits by itself.
    view: list[tuple[str, str]] | None = None  # See views.py. Its keeper takes no other job.


class Ended(NamedTuple):
    status: int | None = None  # The command's, as waitpid gives it.
    stopped: bool = False  # The command was still running when it was told to stop.
    fenced: bool = False  # It was killed, or never started, since the lease may have run out.
    leftovers: int = 0  # Processes that outlived the command and had to be ended.
    survivors: int = 0  # Processes that outlived SIGKILL.
    reusable: bool = True  # Whether the keeper may have another job.
    cpu_seconds: float | None = None  # Of all the processes that have ended.
    max_rss: int = 0  # Of the largest of them, in bytes.


def pack(message: Message) -> bytes:
    body = marshal.dumps(message, _MARSHAL_VERSION)
    return len(body).to_bytes(_HEADER) + body


class Receiver:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()
        self.messages: deque[Message] = deque()  # Those that have arrived whole, to be taken.
        self.descriptors: list[int] = []

    def read(self) -> None:
        """Read once. Raises EOFError if the other side has gone."""
        try:
            data, attached, _, _ = self._connection.recvmsg(
                _READ_SIZE, _ROOM_FOR_DESCRIPTORS, _CLOSE_ON_EXEC
            )
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        for _, _, descriptors in attached:
            self.descriptors += memoryview(descriptors).cast("i")
        buffer = self._buffer
        buffer += data
        while buffer and len(buffer) >= (end := _HEADER + int.from_bytes(buffer[:_HEADER])):
            self.messages.append(marshal.loads(buffer[_HEADER:end]))
            del buffer[:end]
