"""Reads the repository that a synced folder is in. It writes nothing there."""

import os
from collections.abc import Iterator, Set
from pathlib import Path

from farhand_protocol.changes.git import callers_git, is_repository
from farhand_protocol.model.syncing import Repository

# All that travels of the configuration: the identity, and what decides whether a file has changed.
_SETTINGS = r"^(user\.(name|email)|core\.(autocrlf|eol|filemode|symlinks))$"
_MOST_NAMED = 3


def read_repository(folder: str) -> Repository | None:
    root = Path(folder).resolve()
    if not any(map(is_repository, (root, *root.parents))):
        return None
    place = callers_git(folder)("rev-parse", "--show-object-format", "--show-prefix")
    object_format, _, prefix = place.removesuffix(b"\n").partition(b"\n")
    if prefix and callers_git(root.parent)("check-ignore", f"./{root.name}", fine=(0, 1)):
        return None
    head = (
        callers_git(folder)("rev-parse", "--quiet", "--verify", "HEAD", fine=(0, 1))
        .decode()
        .strip()
    )
    if prefix:
        return Repository(head or None, prefix=prefix)
    branch = callers_git(folder)("symbolic-ref", "--quiet", "HEAD", fine=(0, 1)).rstrip(b"\n")
    tags, settings = _tags(folder), _settings(folder)
    return Repository(head or None, branch or None, b"", object_format.decode(), tags, settings)


def left_out(folder: str, offered: Set[bytes]) -> list[bytes]:
    """The tracked files that are excluded, or outside a sparse checkout."""
    root = os.fsencode(folder)
    return [
        name
        for line in callers_git(folder)("ls-files", "-z", "-t").split(b"\0")[:-1]
        if (name := line[2:]) not in offered
        and (line[:1] == b"S" or _is_file(os.path.join(root, name)))
    ]


def caveats(folder: str, repository: Repository, depth: int) -> Iterator[str]:
    """Where a new checkout differs from the caller's."""
    entries = callers_git(folder)("ls-files", "-z", "--stage").split(b"\0")
    if modules := [each.partition(b"\t")[2] for each in entries if each.startswith(b"160000")]:
        yield f"submodules arrive as plain files, without their history: {_some(modules)}"
    if large := callers_git(folder)("ls-files", "-z", ":(attr:filter=lfs)").split(b"\0")[:-1]:
        yield (
            "Git LFS files arrive as they are on this disk, without LFS's objects; unless the "
            f"worker has git-lfs, git there takes their content for a change: {_some(large)}"
        )
    if repository.head and repository.tags:
        described = callers_git(folder)("describe", "--tags", "--long", fine=(0, 128))
        tag, *numbers = os.fsdecode(described).rsplit("-", 2)
        if numbers and (distance := int(numbers[0])) >= depth:
            yield (
                f"the nearest tag, {tag!r}, is {distance} commits back, so `git describe` "
                f"may need --git-depth {distance + 1}"
            )


def _tags(folder: str) -> dict[bytes, tuple[str, str]]:
    lines = callers_git(folder)("show-ref", "--tags", "--dereference", fine=(0, 1)).splitlines()
    ids = {name: oid.decode() for oid, name in (line.split(b" ", 1) for line in lines)}
    names = (name for name in ids if not name.endswith(b"^{}"))
    return {name: (ids[name], ids.get(name + b"^{}", ids[name])) for name in names}


def _settings(folder: str) -> dict[str, bytes]:
    listing = callers_git(folder)("config", "-z", "--get-regexp", _SETTINGS, fine=(0, 1))
    entries = (each.partition(b"\n") for each in listing.split(b"\0")[:-1])
    return {name.decode(): value if has_value else b"true" for name, has_value, value in entries}


def _is_file(path: bytes) -> bool:
    return os.path.islink(path) or os.path.isfile(path)


def _some(names: list[bytes]) -> str:
    shown = ", ".join(repr(os.fsdecode(name)) for name in names[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")
