"""Finds what a job has written in its own folder."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

# These are large, and a tool makes them again.
_REBUILT = {"__pycache__", "node_modules"}


def stamp(folder: str) -> int:
    """A time by the folder's own clock: after every change so far, and not after any later one."""
    os.utime(folder)
    before = os.stat(folder).st_ctime_ns
    for _ in range(2000):  # File systems count in ticks, of up to a second.
        os.utime(folder)
        if (now := os.stat(folder).st_ctime_ns) != before:
            return now
        time.sleep(0.001)
    return before


def new_files(root: str, since: int, *, closed_too: bool = False) -> Iterator[str]:
    """The files and links that were made or changed since that `stamp`. No link is followed.

    With `closed_too`, also the folders that this process may not look into.
    """
    folders = [""]
    while folders:
        below = folders.pop()
        if closed_too and not os.access(os.path.join(root, below), os.R_OK | os.X_OK):
            yield below
        with suppress(OSError), os.scandir(os.path.join(root, below)) as entries:
            for entry in entries:
                name = os.path.join(below, entry.name)
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        if name != ".git" and not _is_rebuilt(entry):
                            folders.append(name)
                    # Unlike the time of last change, no job can set ctime.
                    elif entry.stat(follow_symlinks=False).st_ctime_ns >= since and (
                        entry.is_symlink() or entry.is_file()
                    ):
                        yield name


def _is_rebuilt(folder: os.DirEntry[str]) -> bool:
    """A cache or a virtual environment. Cargo's `target` has a cache's tag, but has results."""
    marks = ["pyvenv.cfg", "CACHEDIR.TAG"] if folder.name.startswith(".") else ["pyvenv.cfg"]
    return folder.name in _REBUILT or any(os.path.lexists(f"{folder.path}/{it}") for it in marks)
