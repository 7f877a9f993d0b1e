"""Replaces a workspace's file so that no job, diff or checkpoint meets it half written."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from farhand_protocol.archive.copying import replacing, take_over_rights
from farhand_worker.workspaces.home import Home


@contextmanager
def replacing_unseen(home: Home, path: str, mode: int) -> Iterator[IO[bytes]]:
    """A sandbox has no folder for drafts, so there the file has no name until it is whole."""
    if not home.drafts and _cannot_be_replaced(path):
        with tempfile.TemporaryFile(dir=home.root) as draft:
            yield draft
            draft.seek(0)
            with open(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), "wb") as target:
                shutil.copyfileobj(draft, target)
        return
    if home.drafts or (nameless := _open_nameless(path, mode)) is None:
        with replacing(path, mode, home.drafts) as file:
            yield file
        return
    try:
        with open(nameless, "wb") as file:
            yield file
            file.flush()
            _give_name(nameless, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _cannot_be_replaced(path: str) -> bool:
    """It is a mount, as /etc/hosts is, or its folder is closed, or it would lose its owner."""
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    found, folder = os.stat(path), os.path.dirname(path) or "."
    is_own = found.st_uid == os.geteuid() and found.st_gid in (os.getegid(), *os.getgroups())
    return (
        found.st_dev != os.stat(folder).st_dev
        or not os.access(folder, os.W_OK)
        or not (is_own or os.geteuid() == 0)
    )


def _open_nameless(path: str, mode: int) -> int | None:
    """None if the file system cannot, or if there is a fault for `replacing` to name."""
    with suppress(OSError):
        if not os.path.isdir(path):
            os.makedirs(folder := os.path.dirname(path) or ".", exist_ok=True)
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def _give_name(descriptor: int, path: str) -> None:
    take_over_rights(descriptor, path)
    # A link cannot replace a file, so the whole file has another name for a moment.
    draft = os.path.join(os.path.dirname(path), f".farhand-{os.urandom(6).hex()}")
    # Only with a `dir_fd`, unused here, does Python ask Linux to follow the link in /proc.
    os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
    try:
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
