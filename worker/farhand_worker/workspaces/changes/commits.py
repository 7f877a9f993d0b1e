"""Chooses the commits that `apply --branch` fetches, and what must travel with them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from farhand_protocol.changes.export import Export
from farhand_protocol.changes.git import Git, as_lines
from farhand_protocol.changes.trees import clean_commands
from farhand_protocol.model.errors import FarhandError
from farhand_worker.workspaces.changes.work import other_tips

_POINTER = re.compile(rb"version https://git-lfs\S+\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\n")
_LARGEST_POINTER = 1024


def choose_other(repository: Git, known: list[str], branch: str, source: str | None) -> str | None:
    """The commit to fetch in place of HEAD: `source`, or else a branch called like the caller's."""
    if source is None:
        commit = repository.find_commit(f"refs/heads/{branch}")
        return commit if commit in other_tips(repository, known).values() else None
    if commit := repository.find_commit(source):
        return commit
    names = ", ".join(repr(os.fsdecode(name)) for name in other_tips(repository, known))
    raise FarhandError(f"it has no branch, tag or stash {source!r}; --from takes {names or 'HEAD'}")


def add_commits(export: Export, repository: Git, tip: str, synced: list[str]) -> list[str]:
    """Returns those of the workspace's own commits that lead to `tip`."""
    wanted = as_lines([tip, *(f"^{commit}" for commit in synced)])
    listed = repository.line("rev-list", "--boundary", "--ignore-missing", "--stdin", stdin=wanted)
    own = [each for each in listed.split() if not each.startswith("-")]
    if own:
        export.tip = tip
        export.bases = [each[1:] for each in listed.split() if each.startswith("-")]
        export.filters = clean_commands(repository)
    return own


def lfs_contents(repository: Git, blobs: set[str]) -> Iterator[tuple[str, Path]]:
    """The LFS pointers among these blobs whose content is here, each with that file."""
    if not (store := repository.folder / ".git/lfs/objects").is_dir():
        return
    for line in repository.line("cat-file", "--batch-check", stdin=as_lines(blobs)).splitlines():
        match line.split():
            case [blob, "blob", size] if int(size) <= _LARGEST_POINTER:
                if pointer := _POINTER.match(repository("cat-file", "blob", blob)):
                    name = pointer[1].decode()
                    if (file := store / name[:2] / name[2:4] / name).is_file():
                        yield blob, file
