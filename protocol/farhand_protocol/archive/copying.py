"""Both ends of a copy between two machines, by the rules of `cp -r`.

A file travels as its bytes, and a folder as an archive of what is in it.
"""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO

from farhand_protocol.archive.live_folder import pack_live_folder
from farhand_protocol.archive.unpacking import unpack
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.frames import PIECE


def mode_to_send(path: str) -> int | None:
    """A file's permissions, or None for a folder."""
    mode = os.stat(path).st_mode
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise OSError(errno.EINVAL, "it is neither a file nor a folder", path)
    return mode & 0o777 if stat.S_ISREG(mode) else None


def read_pieces(path: str, missed: list[str], scratch: str | None = None) -> Iterator[bytes]:
    """The bytes of a file, or of a folder's archive, which is made in `scratch`.

    The files that the archive lacks are added to `missed`, each with the cause.
    """
    is_folder = mode_to_send(path) is None
    with tempfile.TemporaryFile(dir=scratch) if is_folder else open(path, "rb") as file:
        if is_folder:
            missed += pack_live_folder(path, file)
            file.seek(0)
        yield from iter(partial(file.read, PIECE), b"")


def name_of(source: str) -> str:
    """What its copy is called inside a folder. Empty for `DIR/.`, whose content goes there."""
    name = os.path.basename(source.rstrip("/"))
    return "" if name in (".", "..") else name


def choose_target(target: str, name: str, *, is_folder: bool) -> str:
    """A copy goes into a folder that exists, and otherwise gets the target's name."""
    goes_inside = os.path.isdir(target) or (target.endswith("/") and not is_folder)
    if not (goes_inside and name):
        return target
    if os.path.islink(inside := os.path.join(target, name)) and is_folder:
        raise InvalidInput(f"cannot copy a folder onto the link {inside!r}")
    return inside


def write_folder(archive: IO[bytes], target: str) -> list[str]:
    """Returns the files that could not be written, each with the cause."""
    if os.path.lexists(target) and not os.path.isdir(target):
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), target)
    archive.seek(0)
    missed: list[str] = []

    def note(name: str, error: OSError) -> None:
        missed.append(f"{name!r} (cannot be written: {error.strerror})")

    unpack(archive, target, exact=True, on_failure=note)
    return missed


@contextmanager
def replacing(path: str, mode: int, drafts: str | None = None) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all, and keeps the owner and mode of one that it replaces.

    Until then it lies in `drafts`, or beside its target. A link is replaced, not followed.
    """
    if os.path.isdir(path) and not os.path.islink(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    folder = os.path.dirname(path) or "."
    if not os.path.lexists(folder):
        os.makedirs(folder, exist_ok=True)
    draft = os.path.join(drafts or folder, f".farhand-{os.urandom(6).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            take_over_rights(file.fileno(), path)
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


def take_over_rights(descriptor: int, path: str) -> None:
    """Give a file the mode of the one at `path`, and its owner as far as that is allowed."""
    with suppress(FileNotFoundError):
        if stat.S_ISREG((earlier := os.lstat(path)).st_mode):
            os.fchmod(descriptor, earlier.st_mode & 0o777)
            with suppress(OSError):
                os.fchown(descriptor, earlier.st_uid, earlier.st_gid)
