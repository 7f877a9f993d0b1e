"""Sends the `Work` that would be lost with a workspace."""

import shutil

from farhand_protocol.changes.export import Work
from farhand_worker.workspaces.baseline import read_manifest
from farhand_worker.workspaces.changes.comparison import (
    baseline_git,
    changed_without_git,
    find_changes,
)
from farhand_worker.workspaces.changes.receipts import read_applied
from farhand_worker.workspaces.changes.work import find_work
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home

ALONE = True


def run(home: Home, channel: Channel) -> None:
    manifest = read_manifest(home)
    if not shutil.which("git"):
        channel.send(Work(changed_without_git(home, manifest)))
        return
    with baseline_git(home) as git:
        changes = find_changes(git, home, manifest)
    channel.send(find_work(home, manifest, changes, read_applied(home, manifest)))
