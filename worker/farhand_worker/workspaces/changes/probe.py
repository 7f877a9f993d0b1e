"""Finds out whether a workspace holds any work, with the job's rights as `files/helper.py` does."""

import os
from pathlib import Path
from typing import Any

from farhand_protocol.changes.export import Work
from farhand_worker.workspaces.baseline import read_manifest
from farhand_worker.workspaces.changes.comparison import baseline_git, find_changes
from farhand_worker.workspaces.changes.receipts import Applied
from farhand_worker.workspaces.changes.work import find_work
from farhand_worker.workspaces.home import Home


def work(order: dict[str, Any]) -> dict[str, Any]:
    os.nice(10)
    manifest = read_manifest(home := Home(Path(order["home"])))
    with baseline_git(home) as git:
        changes = find_changes(git, home, manifest)
    # Nobody asked for this workspace to go, so even work that has been applied keeps it.
    return {"has_work": find_work(home, manifest, changes, Applied()) != Work()}
