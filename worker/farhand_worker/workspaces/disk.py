"""The folder in which a worker keeps its workspaces. Its id outlasts the worker."""

import fcntl
import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from farhand_protocol.model.names import new_id
from farhand_protocol.model.units import MIB
from farhand_worker.config.logs import log

_LEAST_ROOM, _LEAST_FILES = 256 * MIB, 1000  # Or a twentieth of a small disk.


class Disk(NamedTuple):
    id: str
    path: Path


def find_disk(data: Path, worker_name: str) -> Disk | None:
    try:
        return _take_disk(data, worker_name)
    except OSError as error:
        log.warning("it keeps no workspaces: --data %s: %s", data, error.strerror)
        return None


def is_full(disk: Disk) -> bool:
    """Whether it has too little room for another workspace. Some file systems give no figures."""
    with suppress(OSError):
        found = os.statvfs(disk.path)
        least = min(_LEAST_ROOM, found.f_blocks * found.f_frsize // 20)
        return found.f_bavail * found.f_frsize < least or found.f_favail < min(
            found.f_files // 20, _LEAST_FILES
        )
    return False


def _take_disk(data: Path, worker_name: str) -> Disk:
    """Workers may share `data`, so each locks a folder of its own there for as long as it lives.

    It prefers one that it made itself. Failing that it takes any that is free, since a container
    comes back under another name.
    """
    data.mkdir(0o711, parents=True, exist_ok=True)
    folders = sorted(path.parent for path in data.glob("*/id"))
    folders.sort(key=lambda folder: folder.name.rpartition(".")[0] != worker_name)
    for number in count(1):
        for folder in folders:
            if disk := _lock(folder):
                return disk
        folders = [data / f"{worker_name}.{number}"]
        folders[0].mkdir(0o711, exist_ok=True)
    raise AssertionError


def _lock(folder: Path) -> Disk | None:
    descriptor = os.open(folder / "id", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    if not (disk_id := os.read(descriptor, 64).decode(errors="replace").strip()):
        os.write(descriptor, (disk_id := new_id()).encode())
        os.fsync(descriptor)
    return Disk(disk_id, folder.resolve())


def take_from_jobs(data: Path, jobs_uid: int) -> None:
    """For `--run-as`, where `data` may come from workers that had the jobs' own user.

    A job could otherwise put links in place of the worker's folders, and have root follow them.
    The workspaces in those folders stay the jobs'.
    """
    disks = [path.parent for path in data.glob("*/id") if not path.parent.is_symlink()]
    own = [path for disk in disks for path in (disk, disk / "id", *disk.glob(".*"))]
    # Not if it has anything else, as a user's home does.
    if set(data.iterdir()) <= {*disks, data / "lost+found"}:
        own.insert(0, data)
    for path in own:
        with suppress(FileNotFoundError):  # Another worker's scratch folder.
            if path.lstat().st_uid == jobs_uid:
                os.chown(path, 0, 0, follow_symlinks=False)
