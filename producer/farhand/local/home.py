"""The local cluster's files."""

import errno
import fcntl
import hashlib
import json
import os
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from farhand_protocol.connection.faults import DiskFull
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import MIB, format_size

# sockaddr_un holds 104 bytes on macOS and 108 on Linux.
_LONGEST_SOCKET_FOLDER = 85
# More than the server writes at once. With less it would start, only to fail at the same write.
_LEAST_ROOM = 4 * MIB


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / "cluster"
        self.workdir = root / "work"  # For jobs that bring no directory: away from the data.
        self.store = self.folder / "store"
        self.log = self.folder / "cluster.log"
        self._facts = self.folder / "cluster.json"
        self._notices = self.folder / "notices"
        self._sockets = self.folder
        if len(os.fsencode(self.folder)) > _LONGEST_SOCKET_FOLDER:
            digest = hashlib.sha256(os.fsencode(self.folder.resolve())).hexdigest()[:16]
            self._sockets = Path(f"/tmp/farhand-{os.getuid()}-{digest}")
        self.server_socket = self._sockets / "server.sock"
        # A link to the server's socket, there only while the cluster takes work.
        self.socket_path = self._sockets / "redis.sock"

    @classmethod
    def find(cls) -> "Home":
        if root := os.environ.get("FARHAND_HOME"):
            try:
                return cls(Path(root).expanduser().absolute())
            except (RuntimeError, OSError):  # An unknown ~user, or a deleted current directory.
                raise FarhandError(f"FARHAND_HOME: cannot find {root!r:.200}") from None
        if "FARHAND_JOB_ID" in os.environ:
            raise FarhandError(
                "this is a job on a fleet, where no local cluster is started; "
                "give it FARHAND_URL or FARHAND_HOME with -e"
            )
        state = os.environ.get("XDG_STATE_HOME", "")
        base = Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"))
        return cls(base.absolute() / "farhand")

    @property
    def url(self) -> str:
        return socket_url(self.socket_path)

    def prepare(self) -> None:
        """Make the folders. Jobs' variables are stored here, so nobody else may look in."""
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            self.workdir.mkdir(0o700, exist_ok=True)
            for folder in {self.folder, self._sockets}:
                folder.mkdir(0o700, exist_ok=True)
                found = folder.lstat()
                if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
                    raise FarhandError(f"{folder} is not a folder of this user; set FARHAND_HOME")
                if found.st_mode & 0o077:
                    folder.chmod(0o700)
        except OSError as error:
            raise FarhandError(
                f"cannot keep the local cluster in {self.root}: {error.strerror}; set FARHAND_HOME"
            ) from None

    def require_access(self) -> None:
        """For a folder that need not exist. One that is closed to us would look like none."""
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.listdir(self.folder)
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> FarhandError:
        return FarhandError(
            f"cannot use the local cluster in {self.root}: {error.strerror}; set FARHAND_HOME"
        )

    def require_room(self) -> None:
        """By writing, since the free space tells nothing of quotas, inodes or root's reserve."""
        try:
            with tempfile.TemporaryFile(dir=self.folder) as probe:
                probe.write(os.urandom(4096) * (_LEAST_ROOM // 4096))  # Zeros may take no room.
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFull(
                    f"the local cluster's disk is full ({error.strerror}): it goes on by itself "
                    f"once there are {format_size(_LEAST_ROOM)} free for {self.folder}"
                ) from None

    def leave_notice(self, message: str) -> None:
        """For the next client to show, since the supervisor has no terminal."""
        for path in (self._notices, self.log):
            with path.open("ab") as file:
                file.write(os.fsencode(message) + b"\n")

    def take_notices(self) -> list[str]:
        with suppress(OSError):
            text = self._notices.read_bytes()
            self._notices.unlink()  # Of simultaneous clients, this succeeds for one.
            return os.fsdecode(text).splitlines()
        return []

    def try_lock(self) -> int | None:
        """The lock is held for as long as any supervisor or server uses this folder."""
        try:
            descriptor = os.open(self.folder / "cluster.lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise self._unusable(error) from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def is_locked(self) -> bool:
        if not self.folder.is_dir():
            return False
        if (lock := self.try_lock()) is not None:
            os.close(lock)
        return lock is None

    def is_open(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket_path)) == 0

    def read_facts(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._facts.read_bytes()))
        return {}

    def write_facts(self, facts: dict[str, Any]) -> None:
        draft = self._facts.with_suffix(".new")
        draft.write_text(json.dumps(facts))
        draft.replace(self._facts)

    def is_purged(self) -> bool:
        """Whether its data was rewritten as it stopped, and so has nothing that was removed."""
        return bool(self.read_facts().get("is_purged")) or not any(self.folder.glob("appendonly*"))

    def remove_unfinished_rewrites(self) -> None:
        """While no server runs. Redis never reads these files, and leaves them after a crash."""
        for path in self.folder.glob("temp-rewriteaof-*"):
            path.unlink(missing_ok=True)

    def last_log_line(self) -> str:
        with suppress(OSError, IndexError), self.log.open("rb") as log:
            log.seek(max(self.log.stat().st_size - 2000, 0))
            lines = log.read().decode(errors="replace").strip().splitlines()
            # The server says goodbye after a worker that could not start has said why.
            ours = [
                line.removeprefix("farhand: ")
                for line in lines[-8:]
                if line.startswith("farhand: ")
            ]
            return (ours or lines)[-1]
        return "its log is empty"


def socket_url(path: Path) -> str:
    return "unix://" + quote(os.fsencode(path))
