"""Finds the files to collect. Unlike `glob`, it never enters a folder through a link."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from farhand_protocol.archive.packing import Member

_MOST_WARNINGS = 10


def find_members(root: str, patterns: Sequence[str]) -> tuple[list[Member], list[str]]:
    """Return them, and warnings."""
    root = os.path.realpath(root)
    warnings: list[str] = []
    names: set[str] = set()
    for pattern in patterns:
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        if not (matched := set(_match(root, "", parts, warnings))):
            warnings.append(f"no file matches {pattern!r}")
        names |= matched
    members = []
    for name in sorted(names):
        path = os.path.realpath(os.path.join(root, name))
        with suppress(OSError):
            if os.path.commonpath([root, path]) == root and stat.S_ISREG(
                (found := os.lstat(path)).st_mode
            ):
                if os.access(path, os.R_OK):
                    members.append(Member(name, path, found))
                else:
                    warnings.append(f"left out {name!r}, which cannot be read")
                continue
        warnings.append(f"left out {name!r}, which is not a file inside the job's directory")
    if (more := len(warnings := list(dict.fromkeys(warnings))) - _MOST_WARNINGS) > 0:
        warnings[_MOST_WARNINGS:] = [f"and {more} more like these"]
    return members, warnings


def _match(root: str, folder: str, parts: list[str], warnings: list[str]) -> Iterator[str]:
    """A folder that matches stands for everything in it."""
    try:
        with os.scandir(os.path.join(root, folder)) as listing:
            entries = list(listing)
    except OSError as error:
        warnings.append(f"cannot look into {folder or '.'!r}: {error.strerror}")
        return
    if parts[:1] == ["**"]:
        yield from _match(root, folder, parts[1:], warnings)
    for entry in entries:
        if parts and not _fits(entry.name, parts[0]):
            continue
        name, rest = os.path.join(folder, entry.name), parts if parts[:1] == ["**"] else parts[1:]
        if entry.is_dir(follow_symlinks=False):
            yield from _match(root, name, rest, warnings)
        elif not rest:
            yield name
        elif entry.is_dir() and parts[0] != "**":
            warnings.append(f"did not enter {name!r}, which is a link")


def _fits(name: str, part: str) -> bool:
    is_hidden = name.startswith(".") and not part.startswith(".")
    return name == part or (fnmatchcase(name, part) and not is_hidden)
