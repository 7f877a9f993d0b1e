"""Gives a workspace's folder the files that its image has there, as `files/helper.py` is run.

They become its baseline, so that `diff` shows what has changed since.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from farhand_protocol.model.errors import FarhandError
from farhand_worker.workspaces.baseline import FROM_IMAGE, Entry, Manifest
from farhand_worker.workspaces.changes.comparison import baseline_git
from farhand_worker.workspaces.changes.listing import list_paths, open_repository
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.syncing.blobs import store_file
from farhand_worker.workspaces.syncing.journal import lock_whole


def work(order: dict[str, Any]) -> dict[str, Any]:
    home, source = Home(Path(order["home"])), Path(order["folder"])
    lock_whole(home, fcntl.LOCK_EX)
    before = home.files.stat()
    copy_into(home.files, source, ["."])
    _make_baseline(home)
    if order["is_synced"]:  # The folder of a synced tree is its user's, whoever has the image's.
        _set_owner(home.files, before)
    return {}


def copy_into(target: Path, source: Path, names: Sequence[str]) -> None:
    """Where the file system can, GNU cp shares the blocks until either side writes."""
    command = [
        "cp",
        "-a",
        *["--reflink=auto"] * (sys.platform == "linux"),
        "--",
        *names,
        f"{target}/",
    ]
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


def _set_owner(path: Path, like: os.stat_result) -> None:
    if ((own := path.lstat()).st_uid, own.st_gid) != (like.st_uid, like.st_gid):
        os.chown(path, like.st_uid, like.st_gid, follow_symlinks=False)
