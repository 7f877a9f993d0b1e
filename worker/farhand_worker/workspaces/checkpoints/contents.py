"""Tells a workspace's edits from its other files: those that git ignores, and its sandbox's."""

import os
from collections.abc import Iterator
from pathlib import Path

from farhand_protocol.changes.git import ON_WORKER, GitFailed, GitMissing, repository_git
from farhand_worker.workspaces.baseline import read_manifest
from farhand_worker.workspaces.checkpoints.parts import SAVED
from farhand_worker.workspaces.home import Home


def list_edits(home: Home) -> set[str]:
    """By their names in a layer, with their folders, the commits, and the workspace's records.

    A synced file counts even if git ignores it. Outside a repository everything does.
    """
    names = {name for top in SAVED for name in _walk(str(home.root), top)}
    names.update(f"{home.files.name}/{os.fsdecode(path)}" for path in read_manifest(home).files)
    for name in list(names):
        while (name := name.rpartition("/")[0]) and name not in names:
            names.add(name)
    return names


def _walk(root: str, top: str) -> Iterator[str]:
    pending = [top]
    while pending:
        yield (name := pending.pop())
        if os.path.islink(path := f"{root}/{name}") or not os.path.isdir(path):
            continue
        children = _listed_by_git(path) if os.path.isfile(f"{path}/.git/HEAD") else None
        try:
            pending += (f"{name}/{it}" for it in children or os.listdir(path))
        except OSError:  # It has gone, or the scan names it as unreadable.
            continue


def _listed_by_git(folder: str) -> list[str] | None:
    """None if git cannot tell, and so everything counts."""
    try:
        git = repository_git(Path(folder), ON_WORKER)
        listing = os.fsdecode(git("ls-files", "-z", "-co", "--exclude-standard"))
    except (GitMissing, GitFailed):
        return None
    names = {name.rstrip("/") for name in listing.split("\0")}
    return [".git", *(it for it in names if {"", ".", ".."}.isdisjoint(it.split("/")))]
