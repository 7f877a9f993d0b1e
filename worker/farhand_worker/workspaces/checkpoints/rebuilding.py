"""Builds a workspace's folder afresh, where its checkpoint cannot simply be unpacked.

The checkpoint's files are put aside, the set-up runs on the tree as it was synced, and then those
files are laid over the result. So the set-up meets what it met the first time, and loses no edit.
"""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import MIB
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.workspaces.baseline import EXECUTABLE, LINK, Entry, read_manifest
from farhand_worker.workspaces.changes.listing import is_real_folder
from farhand_worker.workspaces.checkpoints.changes import list_some, show_name
from farhand_worker.workspaces.checkpoints.contents import list_edits
from farhand_worker.workspaces.checkpoints.parts import read_attributes
from farhand_worker.workspaces.filling import copy_into
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.syncing.blobs import identify, inflate_object, object_of, store_file

_OUTPUT_SHOWN = 300


def put_aside(home: Home, order: dict[str, Any]) -> dict[str, Any]:
    home.files.mkdir(exist_ok=True)
    if order["drops_ignored"]:
        _keep_only(list_edits(home), home)
    manifest, like = read_manifest(home), home.files.lstat()
    home.files.rename(home.aside)
    home.files.mkdir()
    if folder := order["images_folder"]:
        copy_into(home.files, Path(folder), ["."])
    for path, entry in list(manifest.files.items()):
        if not (os.path.exists(object_of(home, entry.blob)) or _store_again(home, path, entry)):
            del manifest.files[path]  # Or `apply` would take the missing file for a deleted one.
        else:
            _write_synced(home, path, entry)
    if home.baseline.exists():
        (home.baseline / "manifest").write_bytes(msgspec.msgpack.encode(manifest))
    for folder in manifest.folders:
        with suppress(OSError):
            os.makedirs(bytes(home.files) + b"/" + folder)
    if manifest.repository and (home.aside / ".git").is_dir():
        copy_into(home.files, home.aside, [".git"])
    _take_over(home.files, like)
    return {}


def set_up(home: Home, order: dict[str, Any]) -> dict[str, Any]:
    """Its text is stdin, since the sandbox of its jobs does not show the file."""
    with tempfile.NamedTemporaryFile() as script, tempfile.TemporaryFile() as output:
        shutil.copyfileobj(sys.stdin.buffer, script)
        script.flush()
        command = [order["shell"], script.name]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        if code := subprocess.run(command, cwd=order["cwd"], **streams).returncode:
            output.seek(max(output.tell() - _OUTPUT_SHOWN, 0))
            ending = " ".join(output.read().decode(errors="replace").split())
            raise FarhandError(f"its set-up failed with status {code}: {ending}")
    return {}


def lay_over(home: Home, order: dict[str, Any]) -> dict[str, Any]:
    """Reports the files that still name the `old_path`, if it has another one now."""
    aside, files, old_path = bytes(home.aside), bytes(home.files), os.fsencode(order["old_path"])
    # If edits are missing, a synced file that the checkpoint lacks need not have been deleted.
    for path in () if order["lacks_edits"] else read_manifest(home).files:
        is_reachable = b"/" not in path or is_real_folder(home.files, os.path.dirname(path))
        if is_reachable and not os.path.lexists(b"%s/%s" % (aside, path)):
            _remove(b"%s/%s" % (files, path))
    if (home.aside / ".git").is_dir():
        _remove(files + b"/.git")
    pending, folders, stale = [b""], [], []
    while pending:
        folders.append((folder := pending.pop(), os.lstat(aside + folder)))
        os.chmod(aside + folder, 0o700)
        os.chmod(files + folder, 0o700)
        for name in (b"%s/%s" % (folder, each) for each in os.listdir(aside + folder)):
            if _is_folder(aside + name):
                if not _is_folder(files + name):
                    _remove(files + name)
                    os.mkdir(files + name)
                pending.append(name)
                continue
            if old_path and _names(aside + name, old_path):
                if os.path.lexists(files + name):  # The set-up has made it for the new path.
                    continue
                stale.append(show_name(home.files.name + os.fsdecode(name)))
            _remove(files + name)
            os.rename(aside + name, files + name)
    for folder, found in reversed(folders):
        for attribute, value in read_attributes(os.fsdecode(aside + folder)).items():
            with suppress(OSError):
                os.setxattr(files + folder, attribute, value)
        _take_over(Path(os.fsdecode(files + folder)), found)
    remove_folder(str(home.aside))
    return {"stale": list_some(stale, len(stale))}


def _keep_only(names: set[str], home: Home) -> None:
    for folder, inner, files in os.walk(home.files):
        prefix = os.path.relpath(folder, home.root)
        for name in (*inner, *files):
            if f"{prefix}/{name}" not in names:
                _remove(os.fsencode(f"{folder}/{name}"))


def _store_again(home: Home, path: bytes, entry: Entry) -> bool:
    """The baseline's copy is missing, but the file itself may be as it was synced."""
    with suppress(OSError):
        own = bytes(home.aside) + b"/" + path
        return identify(own, os.lstat(own))[1] == entry.blob and bool(store_file(home, own))
    return False


def _write_synced(home: Home, path: bytes, entry: Entry) -> None:
    target = bytes(home.files) + b"/" + path
    if os.path.isfile(target) and identify(target, os.lstat(target)) == (entry.mode, entry.blob):
        return  # The image has it so, with its owner.
    os.makedirs(os.path.dirname(target), 0o755, exist_ok=True)
    _remove(target)
    try:
        if entry.mode == LINK:
            os.symlink(b"".join(inflate_object(home, entry.blob)), target)
            return
        with open(target, "xb") as file:
            file.writelines(inflate_object(home, entry.blob))
            os.fchmod(file.fileno(), 0o755 if entry.mode == EXECUTABLE else 0o644)
    except zlib.error:
        raise FarhandError(f"the synced version of {os.fsdecode(path)!r} is damaged") from None


def _names(path: bytes, old_path: bytes) -> bool:
    found = os.lstat(path)
    if stat.S_ISLNK(found.st_mode):
        return os.readlink(path).startswith(old_path)
    with suppress(OSError):
        if stat.S_ISREG(found.st_mode) and found.st_size < MIB and not path.endswith(b".pyc"):
            return old_path in Path(os.fsdecode(path)).read_bytes()
    return False


def _take_over(folder: Path, like: os.stat_result) -> None:
    with suppress(PermissionError):
        os.chown(folder, like.st_uid, like.st_gid)
    folder.chmod(stat.S_IMODE(like.st_mode))
    os.utime(folder, ns=(like.st_atime_ns, like.st_mtime_ns))


def _is_folder(path: bytes) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: bytes) -> None:
    if _is_folder(path):
        remove_folder(os.fsdecode(path))
    elif os.path.lexists(path):
        os.unlink(path)
