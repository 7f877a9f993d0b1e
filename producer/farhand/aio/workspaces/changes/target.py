"""Finds the caller's folder that corresponds to the top of a workspace."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from farhand.aio.workspaces.changes.receiving import parents, refusal
from farhand.submission.synced import folder_id
from farhand_protocol.changes.export import Export, is_safe
from farhand_protocol.changes.git import Git, as_records, callers_git, is_repository


class Target(NamedTuple):
    folder: Path
    repository: Git | None  # It runs at the top of the working tree.

    @property
    def prefix(self) -> bytes:
        """The folder inside the repository, with a final slash."""
        top = self.repository.folder if self.repository else self.folder
        return b"".join(os.fsencode(part) + b"/" for part in self.folder.relative_to(top).parts)


def find_target(start: Path, export: Export) -> Target:
    repositories = list(_repositories_around(start))
    target = _choose(start, repositories, export)
    for git in repositories:
        _check_private_folders(git, target.folder, export)
    return target


def ignored_here(target: Target, export: Export) -> set[bytes]:
    """The changed paths that the synced repository ignores, and does not track."""
    if not (target.repository and (export.head or export.prefix or export.is_checkout)):
        return set()
    git = target.repository.using(target.folder)
    paths = {each.path for each in export.changes} - set(git.records("ls-files", "-z"))
    # Git fails for a path behind a link. With `./` none is taken for a pattern.
    asked = as_records(
        b"./" + path
        for path in paths
        if not any((target.folder / os.fsdecode(each)).is_symlink() for each in parents(path))
    )
    answer = git.records("check-ignore", "--no-index", "-z", "--stdin", stdin=asked, fine=(0, 1))
    return {each.removeprefix(b"./") for each in answer}


def _choose(start: Path, repositories: list[Git], export: Export) -> Target:
    # The nearest may be a submodule of what was synced.
    git = next((g for g in repositories if export.head and g.find_commit(export.head)), None)
    is_unborn = not export.head and (export.is_checkout or export.prefix)
    if is_unborn and repositories and not repositories[0].find_commit("HEAD"):
        git = repositories[0]
    if git:
        for parent in parents(export.prefix):
            if (path := git.folder / os.fsdecode(parent)).is_symlink() or not path.is_dir():
                raise refusal("the synced folder has gone, or has become a link", [parent])
        return Target(git.folder / os.fsdecode(export.prefix), git)
    folder = _recognise(start, export)
    return Target(folder, next((g for g in repositories if folder.is_relative_to(g.folder)), None))


def _recognise(start: Path, export: Export) -> Path:
    """Without a commit to go by: the synced folder itself, a copy of it, or an empty folder."""
    for folder in (start, *start.parents):
        if folder_id(str(folder)) == export.folder:
            return folder
    if not (names := [os.fsdecode(path) for path in export.landmarks if is_safe(path)]):
        return start

    def share(folder: Path) -> float:
        return sum(os.path.lexists(folder / name) for name in names) / len(names)

    best = max((start, *start.parents), key=share)
    if share(best) > 0.5:
        if best == start:
            return start
        advice = f"if that is {best}, apply there"
    elif os.listdir(start):
        advice = "apply in that folder, in a copy of it, or in an empty one"
    else:
        return start
    raise refusal(f"{start} is not the folder that was synced", advice=advice)


def _repositories_around(start: Path) -> Iterator[Git]:
    """The nearest comes first. An error in that one is raised: ignoring it would misplace files."""
    is_nearest = True
    for folder in (start, *start.parents):
        if is_repository(folder):
            git = callers_git(folder)
            if is_nearest:
                git("rev-parse", "--git-dir")
            if is_nearest or not git.run("rev-parse", "--git-dir").returncode:
                yield git
            is_nearest = False


def _check_private_folders(git: Git, folder: Path, export: Export) -> None:
    """A repository's own folder need not be called `.git`."""
    for option in ("--git-dir", "--git-common-dir"):
        private = bytes((git.folder / git.line("rev-parse", option)).resolve()).lower() + b"/"
        top = os.path.join(bytes(folder), b"")
        paths = [each.path for each in export.changes]
        if inside := [path for path in paths if (top + path + b"/").lower().startswith(private)]:
            raise refusal("these paths lead into the repository's own folder", inside)
