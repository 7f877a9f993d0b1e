"""Lists the files and folders of a tree that git would not ignore, in a repository or not."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from farhand_protocol.archive.packing import Member
from farhand_protocol.changes.git import (
    ON_CLIENT,
    Git,
    GitMissing,
    as_records,
    callers_git,
    is_repository,
    scratch_git,
)
from farhand_protocol.model.errors import InvalidInput

IsExcluded = Callable[[str], bool]


def unignored(root: str, is_excluded: IsExcluded) -> Iterator[Member]:
    if ".git" in Path(root).parts:
        raise InvalidInput("nothing of .git is ever shipped")
    pending = [""]
    while pending:
        prefix = pending.pop()
        folder = os.path.join(root, prefix)
        listed = _ask_git(folder, is_top=not prefix)
        for name in os.listdir(folder) if listed is None else listed:
            if not is_excluded(prefix + name) and (found := look_at(folder, name)):
                yield Member(prefix + name, path := os.path.join(folder, name), found)
                if stat.S_ISDIR(found.st_mode) and (listed is None or is_repository(path)):
                    pending.append(f"{prefix}{name}/")


def look_at(folder: str, name: str) -> os.stat_result | None:
    """None for what is never shipped."""
    try:
        found = os.lstat(os.path.join(folder, name))
    except (FileNotFoundError, NotADirectoryError):
        return None  # Deleted, but still tracked.
    is_shipped = stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)
    return found if is_shipped and ".git" not in name.split("/") else None


def _ask_git(folder: str, is_top: bool) -> set[str] | None:
    """All below the folder but the contents of other repositories. None if it has no rules."""
    if is_repository(folder) or (is_top and _is_part_of_repository(folder)):
        return _list(callers_git(folder))
    if not os.path.isfile(rules := os.path.join(folder, ".gitignore")):
        return None
    try:
        with scratch_git(ON_CLIENT) as scratch:
            return _list(scratch.using(Path(folder), GIT_WORK_TREE=folder))
    except GitMissing:
        raise InvalidInput(
            f"git is needed to read {rules!r}: install it, or add it to PATH"
        ) from None


def _is_part_of_repository(folder: str) -> bool:
    """A folder that its repository ignores was asked for by name, so only its own rules apply."""
    path = Path(folder)
    return any(map(is_repository, path.parents)) and (
        bool(_files(callers_git(path)))
        or not callers_git(path.parent)("check-ignore", f"./{path.name}", fine=(0, 1))
    )


def _list(git: Git) -> set[str]:
    names = _files(git)
    # Git still lists what it tracked in a folder that has since become a link.
    real = os.path.realpath(git.folder)
    parents = {os.path.dirname(name) for name in names} - {""}
    linked = {each for each in parents if os.path.realpath(f"{real}/{each}") != f"{real}/{each}"}
    names = {name for name in names if os.path.dirname(name) not in linked}
    folders = {str(each) for parent in parents - linked for each in Path(parent, "-").parents}
    folders -= {"."}
    return names | folders | set(_folders_without_files(git, folders, names))


def _files(git: Git) -> set[str]:
    listing = git.records("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return {os.fsdecode(name).rstrip("/") for name in listing} - {"", "."}


def _folders_without_files(git: Git, folders: set[str], files: set[str]) -> Iterator[str]:
    """Git lists no folder, so it is asked about those that no listed file revealed."""
    level = {"", *folders}
    while level := {each for name in level for each in _subfolders(git, name)} - folders - files:
        asked = as_records(b"./" + os.fsencode(name) for name in level)
        options = ("--no-index", "-z", "--stdin")
        ignored = git.records("check-ignore", *options, stdin=asked, fine=(0, 1))
        level -= {os.fsdecode(name.removeprefix(b"./")) for name in ignored}
        yield from level


def _subfolders(git: Git, name: str) -> list[str]:
    with suppress(OSError), os.scandir(git.folder / name) as entries:  # It may have been deleted.
        found = (each.name for each in entries if each.is_dir(follow_symlinks=False))
        return [os.path.join(name, each) for each in found if each != ".git"]
    return []
