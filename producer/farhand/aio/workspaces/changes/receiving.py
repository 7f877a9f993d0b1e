"""Takes in what a workspace sends, and checks it."""

import os
import re
from collections.abc import Iterable
from io import BytesIO
from typing import IO

from farhand.aio.workspaces.channel import Channel
from farhand_protocol.changes.export import EXECUTABLE, FILE, LINK, Export, is_safe
from farhand_protocol.changes.git import Git, as_lines
from farhand_protocol.model.errors import RequestRefused
from farhand_protocol.model.units import format_size

_NAMES_SHOWN = 50


def show_paths(paths: Iterable[bytes], most: int = _NAMES_SHOWN) -> str:
    names = sorted({repr(os.fsdecode(path)) for path in paths})
    if (more := len(names) - most) > 0:
        names[most:] = [f"and {more} more"]
    return ", ".join(names)


def refusal(reason: str, paths: Iterable[bytes] = (), advice: str = "") -> RequestRefused:
    message = ": ".join(filter(None, ["nothing was applied", reason, show_paths(paths)]))
    return RequestRefused(f"{message} ({advice})" if advice else message)


async def receive_file(channel: Channel, file: IO[bytes], limit: int) -> None:
    while isinstance(piece := await channel.receive(), bytes):
        _check_size(file.tell() + len(piece), limit)
        file.write(piece)
    file.seek(0)


def check_export(export: Export) -> None:
    paths = [each.path for each in export.changes]
    unsafe = [each for each in paths if not is_safe(each)]
    # A prefix is empty or ends with a slash, so a name can follow it.
    if (prefix := export.prefix) and not (prefix.endswith(b"/") and is_safe(prefix[:-1])):
        unsafe.append(prefix)
    if unsafe:
        raise refusal("these paths lead out of the folder or into .git", unsafe)
    files = {each.path for each in export.changes if each.new}
    modes = {v.mode for each in export.changes for v in (each.old, each.new) if v}
    if (
        len(set(paths)) < len(paths)
        or modes - {FILE, EXECUTABLE, LINK}
        or any(parent in files for path in files for parent in parents(path))
    ):
        raise refusal("the workspace's answer describes no possible folder")


def parents(path: bytes) -> list[bytes]:
    """The outermost comes first."""
    return [path[: slash.start()] for slash in re.finditer(b"/", path)]


def read_blobs(scratch: Git, pack: IO[bytes], export: Export, limit: int) -> dict[str, bytes]:
    """Git works out each blob's id anew, so none can pass for another."""
    scratch("index-pack", "--stdin", "--strict", stdin=pack)
    wanted = as_lines(export.blobs())
    found = [
        each.split() for each in scratch("cat-file", "--batch-check", stdin=wanted).split(b"\n")
    ]
    found.pop()
    if any(each[1] != b"blob" for each in found):
        raise refusal("the workspace's answer lacks some files")
    _check_size(sum(int(each[2]) for each in found), limit)
    blobs, stream = {}, BytesIO(scratch("cat-file", "--batch", stdin=wanted))
    for blob, _, size in found:
        stream.readline()
        blobs[blob.decode()] = stream.read(int(size))
        stream.readline()
    return blobs


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestRefused(
            f"the workspace's changes are larger than {format_size(limit)}: raise"
            " FARHAND_MAX_COLLECT, or add what it built to its .gitignore"
        )
