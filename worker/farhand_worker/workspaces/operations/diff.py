"""Sends a git patch of what a workspace has changed since its baseline."""

import heapq
import os
import posixpath
from collections.abc import Iterable, Mapping
from contextlib import suppress
from stat import S_ISREG
from tempfile import TemporaryFile

from farhand_protocol.changes.export import FILE, Change, Version
from farhand_protocol.changes.git import Git
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import LARGEST, format_size
from farhand_worker.workspaces.baseline import Manifest, read_manifest
from farhand_worker.workspaces.changes.comparison import baseline_git, find_changes, old_version
from farhand_worker.workspaces.changes.listing import list_paths
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home

ALONE = True
_FILES_NAMED = 5


def run(home: Home, channel: Channel, stat: bool, limit: int) -> None:
    paths, manifest = channel.receive(), read_manifest(home)
    with baseline_git(home) as git, TemporaryFile() as patch:
        if limit < LARGEST and not stat:
            _check_new_files(git, home, manifest, paths, limit)
        changes = find_changes(git, home, manifest)
        old = _write_tree(git, "old", {path: each.old for path, each in changes.items()})
        new = _write_tree(git, "new", {path: each.new for path, each in changes.items()})
        _check_paths(git, home, manifest, changes, paths)
        form = ["--stat", "--summary"] if stat else ["--patch", "--binary"]
        git("diff-tree", "-r", *form, old, new, "--", *paths, stdout=patch)
        if patch.seek(0, os.SEEK_END) > limit:
            raise _too_large(_matching(git, _sizes(home, changes), paths), limit)
        patch.seek(0)
        channel.send_file(patch)


def _check_new_files(
    git: Git, home: Home, manifest: Manifest, paths: list[bytes], limit: int
) -> None:
    """By their sizes alone, since git takes a minute to make a patch of a gigabyte."""
    listed = list_paths(git, home.files, manifest.ignored)
    sizes = _sizes(home, (each for each in listed if each not in manifest.files))
    if (
        sum(sizes.values()) > limit
        and sum((sizes := _matching(git, sizes, paths)).values()) > limit
    ):
        raise _too_large(sizes, limit)


def _sizes(home: Home, paths: Iterable[bytes]) -> dict[bytes, int]:
    sizes = {}
    for path in paths:
        with suppress(OSError):
            if S_ISREG((found := os.lstat(bytes(home.files) + b"/" + path)).st_mode):
                sizes[path] = found.st_size
    return sizes


def _matching(git: Git, sizes: dict[bytes, int], paths: list[bytes]) -> dict[bytes, int]:
    if not paths:
        return sizes
    git = git.using(GIT_INDEX_FILE=git.folder / "sized")
    git.set_entries(dict.fromkeys(sizes, Version.of(FILE, b"")))
    return {it: sizes[it] for it in git.records("ls-files", "-z", "--", *paths) if it in sizes}


def _too_large(sizes: Mapping[bytes, int], limit: int) -> FarhandError:
    largest = heapq.nlargest(_FILES_NAMED, sizes, key=sizes.__getitem__)
    named = ", ".join(f"{os.fsdecode(it)!r:.200} ({format_size(sizes[it])})" for it in largest)
    return FarhandError(
        f"the workspace's changes are larger than {format_size(limit)} (FARHAND_MAX_COLLECT)"
        f"{named and f'; the largest are {named}'}. Name the paths that you want, add what it built"
        " to its .gitignore, or raise the limit (with `farhand store set` there is none)"
    )


def _check_paths(
    git: Git, home: Home, manifest: Manifest, changes: Mapping[bytes, Change], paths: list[bytes]
) -> None:
    """An empty patch must mean that nothing has changed, and never that a path was mistyped."""
    unknown = [
        path
        for path in paths
        if path not in manifest.files and path not in changes and posixpath.normpath(path) != b"."
        if not path.startswith((b":!", b":^", b":(exclude"))
    ]
    if not unknown:
        return
    # Two indexes, since a file in one may be a folder in the other.
    synced, new = (git.using(GIT_INDEX_FILE=git.folder / name) for name in ("synced", "new"))
    synced.set_entries({path: old_version(manifest, path) for path in manifest.files})
    for path in unknown:
        if synced("ls-files", "--", path) or new("ls-files", "--", path):
            continue
        name = os.fsdecode(path)
        if os.path.lexists(home.files / name):
            raise FarhandError(
                f"the path {name!r} matches nothing that is compared, since it is ignored or holds"
                " no file; `farhand cp` fetches it"
            )
        raise FarhandError(
            f"the path {name!r} matches nothing there; `farhand diff NAME --stat` lists the paths"
            " that have changed since the workspace was synced"
        )


def _write_tree(git: Git, name: str, versions: Mapping[bytes, Version | None]) -> str:
    git = git.using(GIT_INDEX_FILE=git.folder / name)
    git.set_entries(versions)
    return git.line("write-tree")
