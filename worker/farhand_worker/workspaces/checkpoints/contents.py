"""What a checkpoint holds: a workspace's folder without the ignored files that no sync brought."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from farhand_protocol.archive.packing import Member
from farhand_protocol.changes.git import ON_WORKER, GitFailed, GitMissing, repository_git
from farhand_protocol.model.errors import FarhandError
from farhand_worker.workspaces.baseline import read_manifest
from farhand_worker.workspaces.changes.listing import is_real_folder
from farhand_worker.workspaces.checkpoints.conversations import DRAFT, is_unmasked
from farhand_worker.workspaces.home import Home

_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)
# Where Claude keeps its transcripts, if its own folder lies among the files.
_TRANSCRIPTS = re.compile(r".*/projects/-[^/]*/")


def list_contents(home: Home) -> list[Member]:
    root, members, is_marked = str(home.root), [], cache(is_unmasked)
    parts = (home.files, home.baseline, home.applied, home.setup, home.conversations)
    for name in {name for part in parts for name in _walk(root, part.name)} | _synced(home):
        with suppress(FileNotFoundError, NotADirectoryError):  # Deleted, but still tracked.
            if (folder := _TRANSCRIPTS.match(name)) and is_marked(f"{root}/{folder[0]}"):
                continue
            found = os.lstat(path := f"{root}/{name}")
            # A lock would be stale wherever it arrived.
            is_lock = "/.git/" in name and name.endswith(".lock")
            is_draft = name.startswith(f"{home.conversations.name}/") and f"/{DRAFT}" in name
            if stat.S_IFMT(found.st_mode) in _KINDS and not (is_lock or is_draft):
                members.append(Member(name, path, found))
    return sorted(members, key=lambda member: member.name)


def digest_of(members: list[Member]) -> str:
    """It changes when a file does. A folder's time also changes with its ignored files."""
    digest = hashlib.sha256()
    for name, _, found in members:
        stamp = () if stat.S_ISDIR(found.st_mode) else (found.st_size, found.st_mtime_ns)
        # A job can set a file's time back. Not so its change time, which elsewhere moves whenever
        # a fork links to the baseline.
        changed = found.st_ctime_ns if stamp and name.startswith("files/") else 0
        digest.update(os.fsencode(f"{name}\0{found.st_mode} {stamp} {changed}\0"))
    return digest.hexdigest()


def _synced(home: Home) -> set[str]:
    """Even if git ignores them: one that did not move would count as deleted."""
    paths = read_manifest(home).files.keys()
    parents = {os.path.dirname(path) for path in paths} - {b""}
    real = {b"", *(each for each in parents if is_real_folder(home.files, each))}
    return {
        f"{home.files.name}/{os.fsdecode(path)}" for path in paths if os.path.dirname(path) in real
    }


def _walk(root: str, name: str) -> Iterator[str]:
    yield name
    if os.path.islink(path := f"{root}/{name}") or not os.path.isdir(path):
        return
    children = _listed_by_git(path) if os.path.isfile(f"{path}/.git/HEAD") else None
    for child in os.listdir(path) if children is None else [".git", *children]:
        yield from _walk(root, f"{name}/{child}")


def _listed_by_git(folder: str) -> list[str] | None:
    """None if git cannot tell, and so everything must be kept."""
    try:
        listing = repository_git(Path(folder), ON_WORKER)(
            "ls-files", "-z", "-co", "--exclude-standard"
        )
    except (GitMissing, GitFailed):
        return None
    names = {name.rstrip("/") for name in os.fsdecode(listing).split("\0")} - {""}
    if any(name.startswith("/") or ".." in name.split("/") for name in names):
        raise FarhandError("its git index names a file outside it")
    # Git still lists what it tracked in a folder that has since become a link.
    real = os.path.realpath(folder)
    parents = {os.path.dirname(name) for name in names} - {""}
    linked = {each for each in parents if os.path.realpath(f"{real}/{each}") != f"{real}/{each}"}
    return [name for name in names if os.path.dirname(name) not in linked]
