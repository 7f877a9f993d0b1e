"""Finds out whether a workspace holds any work, with the job's rights as `files/helper.py` does."""

import os
from pathlib import Path
from typing import Any

from farhand_protocol.changes.export import Work
from farhand_worker.workspaces.baseline import read_manifest
from farhand_worker.workspaces.changes.comparison import baseline_git, find_changes
from farhand_worker.workspaces.changes.receipts import Applied
from farhand_worker.workspaces.changes.work import find_work
from farhand_worker.workspaces.checkpoints.contents import list_edits
from farhand_worker.workspaces.checkpoints.index import Index
from farhand_worker.workspaces.checkpoints.parts import TMP, Parts
from farhand_worker.workspaces.checkpoints.scanning import Scan
from farhand_worker.workspaces.home import Home


def work(order: dict[str, Any]) -> dict[str, Any]:
    os.nice(10)
    manifest = read_manifest(home := Home(Path(order["home"])))
    if _was_written(home, Parts(order), order["ready_at"] * 10**6):
        return {"has_work": True}
    with baseline_git(home) as git:
        changes = find_changes(git, home, manifest)
    # Nobody asked for this workspace to go, so even work that has been applied keeps it.
    return {"has_work": find_work(home, manifest, changes, Applied()) != Work()}


def _was_written(home: Home, parts: Parts, ready_at: int) -> bool:
    """Whether it has gained files that `diff` cannot show, since its creation ended.

    Those are the ones that git ignores, and those of its sandbox's HOME and image.
    """
    parts.of_sandbox.pop(TMP, None)
    scan, shown = Scan(parts, Index()), list_edits(home)
    others = (each.found for each in scan.entries if each.name not in shown)
    return bool(scan.unreadable) or any(it and it.st_mtime_ns > ready_at for it in others)
