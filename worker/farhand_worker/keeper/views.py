"""Shows a copy of a workspace at its source's path, in a mount namespace and without a sandbox.

Virtual environments and build folders have that path in their files. Rewriting it is unsafe.
"""

import errno
import os
import sys
from contextlib import suppress

from farhand_worker.keeper import syscalls

# Pairs of a real folder and the path at which it is shown. The first is the workspace's own.
View = list[tuple[str, str]]


def enter_view(view: View) -> None:
    """For good. The process must have one thread. Raises OSError."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "it has no mount namespaces")
    (root, shown), *others = view
    # Linux undoes a mount whose folder is removed. The source's may be, but not the one above it.
    with suppress(OSError):
        os.makedirs(above := os.path.dirname(shown), 0o755, exist_ok=True)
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
        for folder, target in others:
            _attach(syscalls.clone_mount(folder), target)
    finally:
        os.umask(umask)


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
