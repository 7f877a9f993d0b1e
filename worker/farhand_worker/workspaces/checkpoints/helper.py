"""Does the work on a checkpoint's files with the job's rights, as `files/helper.py` does."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from farhand_protocol.model.errors import FarhandError
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.streams.masking import Masker
from farhand_worker.workspaces.checkpoints.changes import adopt, compare, list_some, save, show_name
from farhand_worker.workspaces.checkpoints.conversations import (
    copy_newer,
    is_among_files,
    mark_unmasked,
)
from farhand_worker.workspaces.checkpoints.parts import HOME, SAVED, TMP, Parts, open_own_files
from farhand_worker.workspaces.checkpoints.rebuilding import lay_over, put_aside, set_up
from farhand_worker.workspaces.checkpoints.unpacking import Unpacker
from farhand_worker.workspaces.filling import copy_into
from farhand_worker.workspaces.home import Home

Report = dict[str, Any]


def _restore(home: Home, order: dict[str, Any]) -> Report:
    """Copies the base's parts that it is shown, and unpacks the layers on its stdin over them."""
    parts = Parts(order)
    for name, part in {"root": parts.root, **parts.of_sandbox}.items():
        if source := order["shown"].get(f"base-{name}"):
            if not parts.has_users:
                open_own_files()
            if names := [it for it in os.listdir(source) if name != "root" or it in SAVED]:
                copy_into(Path(part.path), Path(source), names if name == "root" else ["."])
            if name in (HOME, TMP):  # `cp` leaves a folder that exists with some of its old mode.
                shutil.copystat(source, part.path)
    (unpacker := Unpacker(parts, order["only"])).unpack(sys.stdin.buffer, order["layers"])
    if order["stack"]:
        adopt(home, order)
    inexact = list(map(show_name, unpacker.inexact))
    return {"inexact": list_some(inexact, len(inexact))}


def _keep_conversations(home: Home, order: dict[str, Any]) -> Report:
    """Its stdin has the secrets to mask, with a NUL between them."""
    os.nice(10)
    masker = Masker(sys.stdin.buffer.read().split(b"\0"))
    for folder, name in order["transcripts"]:
        if is_among_files(folder, home) and os.path.isdir(folder):
            mark_unmasked(folder)  # Again, since `git clean` may have deleted the mark.
        copy_newer(Path(folder), home.conversations / name, masker)
    return {}


def _bring_conversations(home: Home, order: dict[str, Any]) -> Report:
    try:
        for folder, name in order["transcripts"]:
            if is_among_files(folder, home):
                mark_unmasked(folder)
            copy_newer(home.conversations / name, Path(folder))
    except OSError as error:
        raise FarhandError(f"Claude's conversations cannot be copied: {error!s:.300}") from None
    return {}


def _make_folders(home: Home, order: dict[str, Any]) -> Report:
    for folder in order["folders"]:
        os.makedirs(folder, exist_ok=True)
    return {}


def _pass_conversations(home: Home, order: dict[str, Any]) -> Report:
    """In the jobs' own sandbox, from the folder in which `_bring_conversations` has left them."""
    try:
        for folder, name in order["transcripts"]:
            copy_newer(home.root / name, Path(folder))
    finally:
        remove_folder(str(home.root))
    return {}


_STEPS = {
    "save": save,
    "compare": compare,
    "restore": _restore,
    "put_aside": put_aside,
    "set_up": set_up,
    "lay_over": lay_over,
    "make_folders": _make_folders,
    "keep_conversations": _keep_conversations,
    "bring_conversations": _bring_conversations,
    "pass_conversations": _pass_conversations,
}


def work(order: dict[str, Any]) -> dict[str, Any]:
    return _STEPS[order["step"]](Home(Path(order["home"])), order)
