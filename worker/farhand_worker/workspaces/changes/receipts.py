"""Remembers what `apply` has brought back.

A file's receipts let the next merge start from what was applied. Against the baseline alone, a line
that was applied and then edited again would be a conflict.
"""

import os
from collections.abc import Iterable

import msgspec

from farhand_protocol.changes.export import Change, Receipt
from farhand_protocol.changes.git import Git, as_lines
from farhand_worker.workspaces.baseline import Manifest
from farhand_worker.workspaces.changes.comparison import old_version
from farhand_worker.workspaces.home import Home

# For each file. There is more than one since a workspace can be applied to several folders.
_KEPT = 4


class Applied(msgspec.Struct):
    changes: list[Change] = []  # With their receipts, which are stored before the apply writes.
    pack: bytes = b""  # The blobs of what was merged.
    # These two are stored only once an apply has succeeded.
    delivered: list[Change] = []
    tips: list[str] = []


def read_applied(home: Home, manifest: Manifest) -> Applied:
    """Without the files that a sync has replaced since."""
    try:
        applied = msgspec.msgpack.decode(home.applied.read_bytes(), type=Applied)
    except (FileNotFoundError, msgspec.DecodeError):  # Without it a merge is only more wary.
        return Applied()
    for changes in (applied.changes, applied.delivered):
        changes[:] = [each for each in changes if each.old == old_version(manifest, each.path)]
    return applied


def write_applied(home: Home, applied: Applied) -> None:
    (draft := home.root / "applied.new").write_bytes(msgspec.msgpack.encode(applied))
    os.replace(draft, home.applied)


def add_receipts(git: Git, applied: Applied, changes: dict[bytes, Change]) -> None:
    if applied.pack:
        git("index-pack", "--stdin", stdin=applied.pack)
    for each in applied.changes:
        new = changes[each.path].new if each.path in changes else each.old
        changes[each.path] = Change(each.path, each.old, new, each.receipts)


def note_receipts(
    git: Git, applied: Applied, changes: Iterable[Change], latest: dict[bytes, Receipt]
) -> None:
    applied.changes = []
    for change in changes:
        receipts = change.receipts
        if new := latest.get(change.path):
            receipts = (new, *(each for each in receipts if each.result != new.result))
        if receipts:
            applied.changes.append(Change(change.path, change.old, None, receipts[:_KEPT]))
    blobs = {r.merged.blob for change in applied.changes for r in change.receipts if r.merged}
    applied.pack = git("pack-objects", "--stdout", "--window=0", stdin=as_lines(blobs))
