"""Chooses and packs the files that `sync` ships."""

import logging
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from farhand.submission.half_applied import repair, repair_inside
from farhand.submission.listing import look_at, unignored
from farhand_protocol.archive.chunks import Spool
from farhand_protocol.archive.links import target_inside
from farhand_protocol.archive.notes import ORIGIN, Note, digest_at
from farhand_protocol.archive.packing import Limit, Member, pack
from farhand_protocol.changes.git import GitFailed, GitMissing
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
    more: Callable[[list[Member]], list[Member]] | None = None,
) -> Tree:
    """Its notes say what is needed to tell who changed a file that comes back."""
    members = list_members(folder, include, exclude)
    with explained(folder):
        members += more(members) if more else []
        root = os.path.realpath(folder)
        targets = link_targets(root, members)

        def notes() -> Iterator[Note]:
            yield Note(ORIGIN, link=root)
            for name, path, found in members:
                yield Note(name, found.st_mtime_ns, digest_at(path), targets.get(name))

        most = Limit(limit, "FARHAND_MAX_SYNC")
        return Tree(file, pack(members, file, most, notes=notes(), targets=targets))


def list_members(
    folder: str, include: Sequence[str] = (), exclude: Sequence[str] = (), *, quiet: bool = False
) -> list[Member]:
    """What `sync` ships, by name. `include` adds ignored files, and `exclude` has the last word."""
    with explained(folder):
        if not os.path.isdir(folder):
            raise InvalidInput("it is not a directory")
        root = os.path.realpath(folder)
        repair(root)
        members = _choose(root, include, exclude, quiet)
        if not (members or exclude) and {*os.listdir(root)} - {".git", ".gitignore"}:
            raise InvalidInput("git ignores all of its files; to ship them, add --include '*'")
        is_outdated = repair_inside(root, (member.name for member in members))
        return _choose(root, include, exclude, quiet) if is_outdated else members


def link_targets(root: str, members: Iterable[Member]) -> dict[str, str]:
    """A link into the tree must lead into the copy, also if it is spelled as an absolute path."""
    return {
        name: target_inside(root, name) or os.readlink(path)
        for name, path, found in members
        if stat.S_ISLNK(found.st_mode)
    }


def _choose(root: str, include: Sequence[str], exclude: Sequence[str], quiet: bool) -> list[Member]:
    if not (include or exclude):
        return sorted(unignored(root, lambda _: False))
    added, is_excluded = _apply_patterns(root, include, exclude, quiet)
    members = {member.name: member for member in unignored(root, is_excluded)}
    for name in added - members.keys():
        if found := look_at(root, name):
            members[name] = Member(name, os.path.join(root, name), found)
    return sorted(members.values())


def _apply_patterns(
    root: str, include: Sequence[str], exclude: Sequence[str], quiet: bool
) -> tuple[set[str], Callable[[str], bool]]:
    """The names to add, with their folders, and a test for those to leave out."""
    from farhand_protocol.archive.patterns import Finder, is_within  # Slow to import.

    for pattern in (*include, *exclude):
        if not pattern or pattern[0] == "/" or "\0" in pattern or ".." in pattern.split("/"):
            raise InvalidInput(f"{pattern!r:.80} is not a relative pattern inside the tree")
    finder = Finder(root)
    excluded: set[str] = set()
    for pattern in exclude:
        excluded |= (matched := finder.exclude([pattern]))
        if not (matched or quiet):
            log.warning("--exclude: no file matches %r", pattern)
    chosen, unwanted = finder.select(include)
    added = finder.contents(chosen, unwanted | excluded)
    for warning in dict.fromkeys([] if quiet else finder.warnings):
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
