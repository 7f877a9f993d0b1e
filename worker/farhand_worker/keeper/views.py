"""Shows a copy of a workspace at its source's path, in a mount namespace and without a sandbox.

Virtual environments and build folders have that path in their files. Rewriting it is unsafe.
"""

import errno
import os
import re
import sys
from contextlib import suppress

from farhand_worker.keeper import syscalls
from farhand_worker.keeper.channel import User
from farhand_worker.keeper.spawn import rights_of

# Pairs of a real folder and the path at which it is shown. The first is the workspace's own.
View = list[tuple[str, str]]

# A disk's folder, and in it a workspace's id.
_WORKSPACE = re.compile(r"/[^/]+\.[0-9]+/[\w.-]+-[0-9a-z]{8}(\.[0-9]+)?$")


def enter_view(view: View, user: User | None) -> None:
    """For good. The process must have one thread. `user` is the job's. Raises OSError."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "it has no mount namespaces")
    (root, shown), *others = view
    above, name = os.path.split(shown)
    # The path comes from Redis, and a job must not get its files put where `sudo` would read them.
    if not _WORKSPACE.search(f"{os.path.realpath(above)}/{name}"):
        raise OSError(errno.EINVAL, "that is no workspace's path")
    # Linux undoes a mount whose folder is removed. The source's may be, but not the one above it.
    with suppress(OSError), rights_of(user):
        os.makedirs(above, 0o755, exist_ok=True)
    try:
        syscalls.unshare(syscalls.MOUNTS)
    except PermissionError:
        syscalls.become_sole_user(os.geteuid(), os.getegid())
        syscalls.unshare(syscalls.MOUNTS)
    syscalls.stop_sharing_mounts()
    umask = os.umask(0o022)
    try:
        clones = [(syscalls.clone_mount(root), each) for each in (root, shown)]
        _cover(above)
        for clone, target in clones:
            os.makedirs(target, exist_ok=True)
            _attach(clone, target)
        for pair in others:
            _bind_jobs_own(pair, user)
    finally:
        os.umask(umask)


def _bind_jobs_own(pair: tuple[str, str], user: User | None) -> None:
    """The job chooses these paths, so both must lead to folders of its own."""
    with rights_of(user):
        opened = [os.open(each, os.O_PATH | os.O_DIRECTORY) for each in pair]
    try:
        if user and any(os.fstat(each).st_uid != user[0] for each in opened):
            raise OSError(errno.EACCES, "the folder of its conversations is another user's")
        folder, target = (f"/proc/self/fd/{each}/." for each in opened)
        _attach(syscalls.clone_mount(folder), target)
    finally:
        for descriptor in opened:
            os.close(descriptor)


def _cover(folder: str) -> None:
    """With an empty folder. If it does not exist, put a writable copy over its parent."""
    parent = folder
    while not os.path.isdir(parent):
        parent = os.path.dirname(parent)
    if parent == "/":
        raise OSError(errno.EACCES, f"it may not make {folder}")
    names = os.listdir(parent) if parent != folder and os.access(parent, os.R_OK) else []
    paths = [os.path.join(parent, name) for name in names]
    links = {path: os.readlink(path) for path in paths if os.path.islink(path)}
    kept = [(it, os.path.isdir(it), syscalls.clone_mount(it)) for it in paths if it not in links]
    syscalls.mount("tmpfs", parent, options="mode=755,size=1m")
    for path, target in links.items():
        os.symlink(target, path)
    for path, is_folder, clone in kept:
        os.mkdir(path) if is_folder else os.mknod(path)
        _attach(clone, path)


def _attach(clone: int, target: str) -> None:
    syscalls.attach_mount(clone, target)
    os.close(clone)
