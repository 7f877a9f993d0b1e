"""What it means to wait on one of a process's open files."""

import ipaddress
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from farhand_worker.diagnosis.verdict import Kind, Wait

FileId = tuple[int, int]

_CONTROLLING_TERMINAL = os.makedev(5, 0)  # /dev/tty
_LISTENING = "0A"


def identify(found: os.stat_result) -> FileId:
    return found.st_dev, found.st_ino


class Streams(NamedTuple):
    """The job's own stdin and outputs, as opposed to whatever a process has in their place."""

    stdin: FileId | None = None
    outputs: frozenset[FileId] = frozenset()
    terminal: int | None = None  # Its device number.


class Sockets:
    """The tables of internet sockets, each read once for all processes that share it."""

    def __init__(self) -> None:
        self._tables: dict[tuple[str, str], dict[str, list[str]]] = {}

    def describe(self, pid: int, descriptor: int, inode: int) -> Wait:
        name = os.getxattr(f"/proc/{pid}/fd/{descriptor}", "system.sockprotoname")
        protocol = name.rstrip(b"\0").decode().lower().replace("v6", "6")
        if not protocol.startswith(("tcp", "udp")):
            return Wait(Kind.PEER, "a local socket")
        if not (row := self._table(pid, protocol).get(str(inode))):
            return Wait(Kind.CONNECTION, "a socket")
        if row[3] == _LISTENING or row[2].endswith(":0000"):
            return Wait(Kind.LISTENER, f"a client at {_endpoint(row[1])}")
        return Wait(Kind.CONNECTION, f"its connection to {_endpoint(row[2])}")

    def _table(self, pid: int, protocol: str) -> dict[str, list[str]]:
        key = os.readlink(f"/proc/{pid}/ns/net"), protocol
        if key not in self._tables:
            lines = Path(f"/proc/{pid}/net/{protocol}").read_text().splitlines()[1:]
            self._tables[key] = {row[9]: row for row in map(str.split, lines)}
        return self._tables[key]


class Files:
    def __init__(self, pid: int, streams: Streams, sockets: Sockets) -> None:
        self._pid = pid
        self._streams = streams
        self._sockets = sockets

    def wait_on(self, descriptor: int, *, writing: bool) -> Wait:
        found = os.stat(f"/proc/{self._pid}/fd/{descriptor}")
        identity, is_terminal = identify(found), self._is_jobs_terminal(found)
        if writing and (is_terminal or identity in self._streams.outputs):
            return Wait(Kind.OUTPUT, "the reader of the job's output")
        if is_terminal or identity == self._streams.stdin:
            return Wait(Kind.INPUT, "the job's terminal" if is_terminal else "the job's stdin")
        if stat.S_ISSOCK(found.st_mode):
            return self._sockets.describe(self._pid, descriptor, found.st_ino)
        if stat.S_ISFIFO(found.st_mode):
            return Wait(Kind.PEER, "a full pipe" if writing else "a pipe")
        path = self._path(descriptor)
        if path.startswith("anon_inode:"):
            return Wait(Kind.TIMER, "a timer") if "timerfd" in path else Wait(Kind.PEER, "an event")
        return Wait(Kind.DISK if stat.S_ISREG(found.st_mode) else Kind.PEER, path)

    def lock_on(self, descriptor: int) -> Wait:
        text = f"the lock on {self._path(descriptor)}"
        with suppress(OSError):
            inode = f":{os.stat(f'/proc/{self._pid}/fd/{descriptor}').st_ino}"
            for row in map(str.split, Path("/proc/locks").read_text().splitlines()):
                if row[1] != "->" and row[5].endswith(inode) and int(row[4]) > 0:
                    return Wait(Kind.LOCK, f"{text}, which pid {row[4]} took")
        return Wait(Kind.LOCK, text)

    def _path(self, descriptor: int) -> str:
        return os.readlink(f"/proc/{self._pid}/fd/{descriptor}")

    def _is_jobs_terminal(self, found: os.stat_result) -> bool:
        if not stat.S_ISCHR(found.st_mode):
            return False
        if found.st_rdev != _CONTROLLING_TERMINAL:
            return found.st_rdev == self._streams.terminal
        fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b") ")[2].split()
        return int(fields[4]) == self._streams.terminal


def _endpoint(text: str) -> str:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    words, _, port = text.partition(":")
    packed = b"".join(
        int(words[start : start + 8], 16).to_bytes(4, sys.byteorder)
        for start in range(0, len(words), 8)
    )
    address = ipaddress.ip_address(packed)
    return f"[{address}]:{int(port, 16)}" if address.version == 6 else f"{address}:{int(port, 16)}"
