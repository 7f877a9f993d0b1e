"""Chooses and packs the files that `sync` ships."""

import logging
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from farhand_protocol.archive.chunks import Spool
from farhand_protocol.archive.links import target_inside
from farhand_protocol.archive.notes import ORIGIN, Note, digest_at
from farhand_protocol.archive.packing import Limit, Member, pack
from farhand_protocol.changes.git import GitFailed, GitMissing, callers_git, is_repository
from farhand_protocol.model.errors import InvalidInput

log = logging.getLogger("farhand")


class Tree(Spool):
    def __init__(self, file: IO[bytes], content_id: str) -> None:
        super().__init__(file)
        self.content_id = content_id  # Unlike `id`, it does not change with the files' times.


def pack_tree(
    folder: str,
    file: IO[bytes],
    limit: int,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    *,
    collects: bool = False,
    more: Callable[[list[Member]], list[Member]] | None = None,
) -> Tree:
    """If the job `collects`, the notes also say what is needed to tell who changed a file."""
    members = list_members(folder, include, exclude)
    with explained(folder):
        members += more(members) if more else []
        root = os.path.realpath(folder)
        targets = {
            name: target_inside(root, name) or os.readlink(path)
            for name, path, found in members
            if stat.S_ISLNK(found.st_mode)
        }

        def notes() -> Iterator[Note]:
            if collects:
                yield Note(ORIGIN, link=root)
            for name, path, found in members:
                digest = digest_at(path) if collects else None
                yield Note(name, found.st_mtime_ns, digest, targets.get(name))

        most = Limit(limit, "FARHAND_MAX_SYNC")
        return Tree(file, pack(members, file, most, notes=notes(), targets=targets))


def list_members(
    folder: str, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> list[Member]:
    """What `sync` ships, by name. `include` adds ignored files, and `exclude` has the last word."""
    with explained(folder):
        if not os.path.isdir(folder):
            raise InvalidInput("it is not a directory")
        root = os.path.realpath(folder)
        if not (include or exclude):
            return sorted(_members(root, lambda _: False))
        added, is_excluded = _apply_patterns(root, include, exclude)
        members = {member.name: member for member in _members(root, is_excluded)}
        for name in added - members.keys():
            if found := _look_at(root, name):
                members[name] = Member(name, os.path.join(root, name), found)
        return sorted(members.values())


def _apply_patterns(
    root: str, include: Sequence[str], exclude: Sequence[str]
) -> tuple[set[str], Callable[[str], bool]]:
    """The names to add, with their folders, and a test for those to leave out."""
    from farhand_protocol.archive.patterns import Finder, is_within  # Slow to import.

    for pattern in (*include, *exclude):
        if not pattern or pattern[0] == "/" or "\0" in pattern or ".." in pattern.split("/"):
            raise InvalidInput(f"{pattern!r:.80} is not a relative pattern inside the tree")
    finder = Finder(root)
    excluded = finder.exclude(exclude)
    chosen, unwanted = finder.select(include)
    added = finder.contents(chosen, unwanted | excluded)
    for warning in dict.fromkeys(finder.warnings):
        log.warning("--include: %s", warning)
    added = {name for name in added if ".git" not in name.split("/")}
    folders = {str(each) for name in added for each in Path(name).parents[:-1]}
    return added | folders, lambda name: is_within(name, excluded)


@contextmanager
def explained(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename!r}: {error.strerror}" if error.filename else error.strerror
        raise InvalidInput(f"cannot sync {folder!r}: {cause}") from None
    except (InvalidInput, GitFailed, GitMissing) as error:
        raise InvalidInput(f"cannot sync {folder!r}: {error}") from None


def _members(root: str, is_excluded: Callable[[str], bool]) -> Iterator[Member]:
    if ".git" in Path(root).parts:
        raise InvalidInput("nothing of .git is ever shipped")
    # A folder that its repository ignores was asked for by name, so it goes whole.
    parent, name = os.path.split(root)
    is_listed = any(is_repository(each) for each in Path(root).parents) and (
        _listed_by_git(root) or not callers_git(parent)("check-ignore", f"./{name}", fine=(0, 1))
    )
    folders = [("", bool(is_listed))]
    while folders:
        prefix, ask_git = folders.pop()
        folder = os.path.join(root, prefix)
        ask_git = ask_git or is_repository(folder)
        for name in _listed_by_git(folder) if ask_git else os.listdir(folder):
            if not is_excluded(prefix + name) and (found := _look_at(folder, name)):
                yield Member(prefix + name, os.path.join(folder, name), found)
                if stat.S_ISDIR(found.st_mode) and (
                    not ask_git or is_repository(os.path.join(folder, name))
                ):
                    folders.append((f"{prefix}{name}/", False))


def _look_at(folder: str, name: str) -> os.stat_result | None:
    try:
        found = os.lstat(os.path.join(folder, name))
    except (FileNotFoundError, NotADirectoryError):
        return None  # Deleted, but still tracked.
    is_shipped = stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)
    return found if is_shipped and ".git" not in name.split("/") else None


def _listed_by_git(folder: str) -> list[str]:
    listing = callers_git(folder)("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    names = {name.rstrip("/") for name in os.fsdecode(listing).split("\0")} - {"", "."}
    # Git still lists what it tracked in a folder that has since become a link.
    real = os.path.realpath(folder)
    parents = {os.path.dirname(name) for name in names} - {""}
    linked = {each for each in parents if os.path.realpath(f"{real}/{each}") != f"{real}/{each}"}
    names = {name for name in names if os.path.dirname(name) not in linked}
    folders = {str(each) for parent in parents - linked for each in Path(parent, "-").parents}
    return list(names | folders - {"."})
