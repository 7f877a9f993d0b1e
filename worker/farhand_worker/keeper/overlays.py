"""Mounts the folders of forks over their base, for a root worker.

The mounts lie in the worker's own namespace, so that every process finds the files there. One
keeper makes them, and undoes them when the worker has gone.
"""

import fcntl
import os
import re
from contextlib import suppress

from farhand_worker.keeper import syscalls

_watched: list[str] = []


def watch_mounts(_: list[int], disk: str, lock: str) -> tuple[None, list[int]]:
    """Waits until the keeper of an earlier worker has undone its own."""
    fcntl.flock(os.open(lock, os.O_RDONLY), fcntl.LOCK_EX)
    _watched.append(disk)
    return None, []


def mount_overlay(
    _: list[int], target: str, folders: list[str], is_throwaway: bool
) -> tuple[None, list[int]]:
    """`folders` are the lower, the upper and the work folder. A throwaway is never synced."""
    # By descriptor, since a comma or a colon in a path would be read as a separator.
    opened = [os.open(each, os.O_PATH) for each in folders]
    try:
        options = "lowerdir={},upperdir={},workdir={}".format(
            *(f"/proc/self/fd/{each}" for each in opened)
        )
        # Without `redirect_dir`, a folder of the base could not be renamed.
        options += ",redirect_dir=on,index=off,metacopy=off" + ",volatile" * is_throwaway
        closed = syscalls.NO_SUID | syscalls.NO_DEVICES | syscalls.NO_EXEC
        syscalls.mount("overlay", target, os.statvfs(target).f_flag & closed, options)
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return None, []


def unmount_overlay(_: list[int], target: str) -> tuple[None, list[int]]:
    with suppress(OSError):  # It is not mounted.
        syscalls.unmount(target)
    return None, []


def unmount_watched() -> None:
    for disk in _watched:
        with open("/proc/self/mountinfo", "rb") as file:
            lines = [line.split() for line in file if b" - overlay " in line]
        for escaped in (fields[4] for fields in lines):
            target = os.fsdecode(re.sub(rb"\\(\d{3})", lambda it: b"%c" % int(it[1], 8), escaped))
            if target.startswith(disk + "/"):
                unmount_overlay([], target)
