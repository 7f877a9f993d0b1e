"""Gives a workspace's folder the files that its image has there, as `files/helper.py` is run.

They become its baseline, so that `diff` shows what has changed since.
"""

import fcntl
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sequences import pages
from farhand_worker.workspaces.baseline import FROM_IMAGE, Entry, Manifest, read_manifest
from farhand_worker.workspaces.changes.comparison import baseline_git
from farhand_worker.workspaces.changes.listing import list_paths, open_repository
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.syncing.blobs import store_file
from farhand_worker.workspaces.syncing.journal import lock_whole

_PATHS_AT_ONCE = 200


def work(order: dict[str, Any]) -> dict[str, Any]:
    home, source = Home(Path(order["home"])), Path(order["folder"])
    lock_whole(home, fcntl.LOCK_EX)
    before = home.files.stat()
    if home.restored.exists():
        for page in pages(list(_compare_restored(source, home)), _PATHS_AT_ONCE):
            _copy(source, page, home.files)
    else:
        _copy(source, ["."], home.files)
        _make_baseline(home)
    if order["is_synced"]:  # The folder of a synced tree is its user's, whoever has the image's.
        _set_owner(home.files, before)
    return {}


def _copy(source: Path, names: Sequence[str], target: Path) -> None:
    command = ["cp", "-a", "--reflink=auto", "--parents", "-t", str(target), "--", *names]
    done = subprocess.run(command, cwd=source, stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:
        raise FarhandError(done.stderr.strip().partition("\n")[0])


def _make_baseline(home: Home) -> None:
    manifest = Manifest()
    (home.baseline / "objects").mkdir(parents=True, exist_ok=True)
    for path in _unignored(home):
        if stored := store_file(home, bytes(home.files) + b"/" + path):
            manifest.files[path] = Entry(*stored, FROM_IMAGE)
    if shutil.which("git") and (repository := open_repository(home.files)):
        manifest.head, manifest.tips = repository.find_commit("HEAD"), repository.refs()
    (draft := home.baseline / "manifest.new").write_bytes(msgspec.msgpack.encode(manifest))
    draft.rename(home.baseline / "manifest")


def _unignored(home: Home) -> list[bytes]:
    if not shutil.which("git"):
        return [bytes(each.relative_to(home.files)) for each in home.files.rglob("*")]
    with baseline_git(home) as git:
        return list(list_paths(git, home.files, b""))


def _compare_restored(source: Path, home: Home) -> Iterator[str]:
    """Names the image's files that git ignores, and that a checkpoint therefore lacks.

    What is in the baseline and not in the checkpoint has been deleted. A checkpoint from a sandbox
    with one user has no owners, so its files get those that they have in the image.
    """
    has_owners = home.owners.exists()
    known = set(map(os.fsdecode, read_manifest(home).files))
    holders = {str(parent) for name in known for parent in Path(name).parents}
    pending = ["."]
    while pending:
        name = os.path.normpath(pending.pop())
        found = os.lstat(source / name)
        if os.path.lexists(own := home.files / name):
            if stat.S_IFMT(own.lstat().st_mode) == stat.S_IFMT(found.st_mode):
                if not has_owners:
                    _set_owner(own, found)
                if stat.S_ISDIR(found.st_mode):
                    pending += (f"{name}/{child}" for child in os.listdir(source / name))
        elif name not in known and name not in holders and ".git" not in name.split("/"):
            yield name


def _set_owner(path: Path, like: os.stat_result) -> None:
    if ((own := path.lstat()).st_uid, own.st_gid) != (like.st_uid, like.st_gid):
        os.chown(path, like.st_uid, like.st_gid, follow_symlinks=False)
