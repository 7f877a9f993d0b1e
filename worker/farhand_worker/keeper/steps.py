"""Short pieces of work that a keeper does for the worker, in place of a job.

Each gets the descriptors that came with its message, and returns a result and descriptors to send
back. An overseer is a keeper that has entered an outer user namespace, and is root there.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from farhand_worker.keeper import accounts, syscalls
from farhand_worker.keeper.channel import User
from farhand_worker.keeper.linux import Family
from farhand_worker.keeper.opening import open_sandbox
from farhand_worker.keeper.overlays import mount_overlay, unmount_overlay, watch_mounts
from farhand_worker.keeper.spawn import rights_of
from farhand_worker.keeper.views import View, enter_view

Reply = tuple[Any, list[int]]

_DONE: Reply = None, []
_SHELLS = "/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"


def make_user_namespace(_: list[int]) -> Reply:
    """The worker then writes this keeper's maps."""
    syscalls.unshare(syscalls.USERS)
    return None, [os.open("/proc/self/ns/user", os.O_RDONLY)]


def give(descriptors: list[int], owners: list[tuple[str | None, int, int]]) -> Reply:
    """For an overseer. None in place of a path stands for the descriptor."""
    for path, uid, gid in owners:
        if path is None:
            os.fchown(descriptors[0], uid, gid)
        else:
            os.chown(path, uid, gid, follow_symlinks=False)
    return _DONE


def inspect_image(_: list[int], root: str, user: str, folders: list[str]) -> Reply:
    """For an overseer that then exits. Its user's ids, its shell, and what these folders are."""
    os.chroot(root)
    os.chdir("/")
    ids = 0, 0
    with suppress(OSError):  # Its jobs will say what is wrong.
        ids = accounts.find_user(user)[0][:2]
    shell = next(filter(os.path.exists, _SHELLS), "/bin/sh")
    return (ids, shell, [(os.path.realpath(it), os.path.isdir(it)) for it in folders]), []


def measure_unlinked(_: list[int], keepers: list[int], device: int) -> Reply:
    """For an overseer. The bytes of deleted files that these keepers' processes have open."""
    sizes, family = {}, Family()
    for process in (each for keeper in keepers for each in family.descendants(keeper)):
        with suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as entries:
            for entry in entries:
                with suppress(OSError):
                    # An overlay's files are on a device of its own, so only memory is ruled out.
                    if (found := entry.stat()).st_nlink == 0 and found.st_dev != device:
                        is_memory = os.readlink(entry).startswith("/memfd:")
                        sizes[found.st_dev, found.st_ino] = 0 if is_memory else found.st_blocks
    return 512 * sum(sizes.values()), []


def change_devices(descriptors: list[int], added: list[str], removed: list[str]) -> Reply:
    """For an overseer that then exits. The descriptor is the pidfd of a sandbox's first process."""
    syscalls.unshare(syscalls.MOUNTS)
    clones = list(map(syscalls.clone_mount, added))
    syscalls.setns(descriptors[0], syscalls.MOUNTS)
    was_read_only = os.statvfs("/dev").f_flag & os.ST_RDONLY
    syscalls.change_mount("/dev", clear=syscalls.READ_ONLY)
    for path in removed:
        with suppress(OSError):
            syscalls.unmount(path)
            os.unlink(path)
    for path, clone in zip(added, clones, strict=True):
        os.close(os.open(path, os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK))
        syscalls.attach_mount(clone, path)
    if was_read_only:
        syscalls.change_mount("/dev", add=syscalls.READ_ONLY)
    return _DONE


def try_view(_: list[int], view: View, user: User | None) -> Reply:
    """For a keeper that then exits. Whether a job's user would find its folder in this view."""
    enter_view(view, user)
    with rights_of(user):
        os.chdir(view[0][1])
    return _DONE


def find_user(_: list[int], asked: str) -> Reply:
    """For a keeper in a sandbox."""
    return accounts.find_user(asked), []


def listen(_: list[int], port: int) -> Reply:
    """For a keeper in a sandbox. It sends a socket that listens on that one's loopback."""
    with socket.socket() as listener:
        listener.bind((b"127.0.0.1", port))  # As text it would need a codec.
        listener.listen(socket.SOMAXCONN)
        return None, [listener.detach()]


_ALL: list[Callable[..., Reply]] = [make_user_namespace, open_sandbox, give]
_ALL += [inspect_image, measure_unlinked, change_devices, find_user, listen]
_ALL += [try_view, watch_mounts, mount_overlay, unmount_overlay]
STEPS = {step.__name__: step for step in _ALL}
