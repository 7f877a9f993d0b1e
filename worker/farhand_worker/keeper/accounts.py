"""Finds a user of an image as Docker does: in its two files, and without its libraries."""

import errno
import os
from contextlib import suppress

from farhand_worker.keeper.channel import User

_LARGEST_FILE = 16 * 1024 * 1024
_HIGHEST_ID = 65535


def find_user(asked: str) -> tuple[User, str]:
    """The user and their home. `asked` is USER[:GROUP], by names or numbers."""
    user, _, group = asked.partition(":")
    user = user or "0"
    accounts, groups = _entries("/etc/passwd", 6), _entries("/etc/group", 4)
    account = next((it for it in accounts if user in (it[0], it[2]) and _is_id(it[3])), None)
    if not (account or user.isdecimal() or user == "root"):
        raise OSError(errno.ENOENT, f"its image has no user {user!r}")
    name, _, uid, gid, _, home, *_ = account or ["", "", user.replace("root", "0"), "0", "", "/"]
    if group:
        gid = next((it[2] for it in groups if it[0] == group), group)
        if not gid.isdecimal():
            raise OSError(errno.ENOENT, f"its image has no group {group!r}")
    if not (_is_id(uid) and _is_id(gid)):
        raise OSError(errno.EINVAL, f"{asked!r} has an id over {_HIGHEST_ID}, a sandbox's highest")
    others = [it[2] for it in groups if name and not group and name in it[3].split(",")]
    return (int(uid), int(gid), sorted({*map(int, filter(_is_id, [gid, *others]))})), home or "/"


def _is_id(text: str) -> bool:
    return text.isdecimal() and len(text) < 20 and int(text) <= _HIGHEST_ID


def _entries(path: str, width: int) -> list[list[str]]:
    """The lines that have at least `width` fields, of which the third is a number."""
    text = b""
    # A job may have put a named pipe in its place.
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
        text = file.read(min(os.fstat(file.fileno()).st_size, _LARGEST_FILE)) or b""
    lines = (line.split(":") for line in os.fsdecode(text.replace(b"\0", b"")).split("\n"))
    return [fields for fields in lines if len(fields) >= width and fields[2].isdecimal()]
