"""Does the work on a checkpoint's files with the job's rights, as `files/helper.py` does."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from farhand_protocol.archive.notes import Note
from farhand_protocol.archive.packing import Limit, pack
from farhand_protocol.archive.unpacking import unpack
from farhand_protocol.model.errors import FarhandError
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.streams.masking import Masker
from farhand_worker.workspaces.checkpoints.contents import digest_of, list_contents
from farhand_worker.workspaces.checkpoints.conversations import (
    copy_newer,
    is_among_files,
    mark_unmasked,
)
from farhand_worker.workspaces.checkpoints.owners import record_owners, restore_owners
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.syncing.journal import lock_whole

Report = dict[str, Any]

_OUTPUT_SHOWN = 300


def _save(home: Home, order: dict[str, Any]) -> Report:
    """Packs it to stdout, unless it has the digest that is given or there is no limit."""
    os.nice(10)
    lock_whole(home, fcntl.LOCK_SH)
    members = list_contents(home)
    if order["has_users"]:
        members.append(record_owners(home, members))
    digest = digest_of(members)
    if digest != order["digest"] and order["limit"]:
        notes = (Note(name, found.st_mtime_ns) for name, _, found in members)
        pack(members, sys.stdout.buffer, Limit(order["limit"], "worker --max-data"), notes=notes)
    return {"digest": digest}


def _restore(home: Home, order: dict[str, Any]) -> Report:
    for part in (home.files, home.baseline, home.conversations):  # Of an interrupted restore.
        remove_folder(str(part))
    try:
        unpack(sys.stdin.buffer, str(home.root), exact=True)
    finally:
        home.files.mkdir(exist_ok=True)
    if order["has_users"] and home.owners.exists():
        restore_owners(home)
    home.restored.touch()
    return {}


def _set_up(home: Home, order: dict[str, Any]) -> Report:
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


def _pass_conversations(home: Home, order: dict[str, Any]) -> Report:
    """In the jobs' own sandbox, from the folder in which `_bring_conversations` has left them."""
    try:
        for folder, name in order["transcripts"]:
            copy_newer(home.root / name, Path(folder))
    finally:
        remove_folder(str(home.root))
    return {}


_STEPS = {
    "save": _save,
    "restore": _restore,
    "set_up": _set_up,
    "keep_conversations": _keep_conversations,
    "bring_conversations": _bring_conversations,
    "pass_conversations": _pass_conversations,
}


def work(order: dict[str, Any]) -> dict[str, Any]:
    return _STEPS[order["step"]](Home(Path(order["home"])), order)
