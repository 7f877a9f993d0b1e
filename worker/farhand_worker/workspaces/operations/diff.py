"""Sends a git patch of what a workspace has changed since its baseline."""

import os
import posixpath
from collections.abc import Mapping
from tempfile import TemporaryFile

from farhand_protocol.changes.export import Change, Version
from farhand_protocol.changes.git import Git
from farhand_protocol.model.errors import FarhandError
from farhand_worker.workspaces.baseline import Manifest, read_manifest
from farhand_worker.workspaces.changes.comparison import baseline_git, find_changes, old_version
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home

ALONE = True


def run(home: Home, channel: Channel, stat: bool) -> None:
    paths, manifest = channel.receive(), read_manifest(home)
    with baseline_git(home) as git, TemporaryFile() as patch:
        changes = find_changes(git, home, manifest)
        old = _write_tree(git, "old", {path: each.old for path, each in changes.items()})
        new = _write_tree(git, "new", {path: each.new for path, each in changes.items()})
        _check_paths(git, home, manifest, changes, paths)
        form = ["--stat", "--summary"] if stat else ["--patch", "--binary"]
        git("diff-tree", "-r", *form, old, new, "--", *paths, stdout=patch)
        patch.seek(0)
        channel.send_file(patch)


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
