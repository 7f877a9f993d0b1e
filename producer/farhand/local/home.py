"""The local cluster's files."""

import fcntl
import hashlib
import json
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from farhand_protocol.errors import FarhandError

# sockaddr_un holds 104 bytes on macOS and 108 on Linux.
_LONGEST_SOCKET_FOLDER = 85


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / "cluster"
        self.workdir = root / "work"  # For jobs that bring no directory: away from the data.
        self.log = self.folder / "cluster.log"
        self._facts = self.folder / "cluster.json"
        self._sockets = self.folder
        if len(os.fsencode(self.folder)) > _LONGEST_SOCKET_FOLDER:
            digest = hashlib.sha256(os.fsencode(self.folder.resolve())).hexdigest()[:16]
            self._sockets = Path(f"/tmp/farhand-{os.getuid()}-{digest}")
        self.server_socket = self._sockets / "server.sock"
        # A link to the server's socket, there only while the cluster takes work.
        self.door = self._sockets / "redis.sock"

    @classmethod
    def find(cls) -> "Home":
        if root := os.environ.get("FARHAND_HOME"):
            return cls(Path(root).expanduser().absolute())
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
        return socket_url(self.door)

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

    def try_lock(self) -> int | None:
        """The lock is held for as long as any supervisor or server uses this folder."""
        descriptor = os.open(self.folder / "cluster.lock", os.O_RDWR | os.O_CREAT, 0o600)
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
            return probe.connect_ex(str(self.door)) == 0

    def read_facts(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._facts.read_bytes()))
        return {}

    def write_facts(self, facts: dict[str, Any]) -> None:
        draft = self._facts.with_suffix(".new")
        draft.write_text(json.dumps(facts))
        draft.replace(self._facts)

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
