"""Copies files that jobs may be changing, so that git can read them at rest."""

import errno
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import MIB

# What reading a file or a link gives once it has gone, or something of another kind has its name.
REPLACED = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO}


def open_file(path: bytes) -> IO[bytes]:
    """It may have become a link or a named pipe since it was listed."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    return open(path, "rb", 0, opener=lambda name, usual: os.open(name, usual | flags))


def copy_files(source: Path, paths: Iterable[bytes], target: Path) -> list[bytes]:
    """Returns the paths that were still files or links."""
    (target := target.resolve()).mkdir()
    copied = []
    for path in paths:
        try:
            if _copy(os.path.join(bytes(source), path), os.path.join(bytes(target), path)):
                copied.append(path)
        except OSError as error:
            if error.errno not in REPLACED:
                name = os.fsdecode(path)
                raise FarhandError(f"cannot record {name!r}: {error.strerror}") from None
    return copied


def _copy(source: bytes, target: bytes) -> bool:
    # A file or a link that was copied a moment ago may since have been replaced by this folder.
    folder = os.path.dirname(target)
    if os.path.realpath(folder) != folder or os.path.isfile(folder):
        return False
    os.makedirs(folder, exist_ok=True)
    if os.path.islink(source):
        os.symlink(os.readlink(source), target)
        return True
    with open_file(source) as file:
        if not stat.S_ISREG((found := os.fstat(file.fileno())).st_mode):
            return False
        with open(target, "xb") as copy:
            os.fchmod(copy.fileno(), found.st_mode & stat.S_IXUSR | stat.S_IRUSR)
            left = found.st_size  # A job can append faster than this reads.
            while piece := file.read(min(left, MIB)):
                left -= copy.write(piece)
    return True
