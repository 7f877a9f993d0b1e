"""The worker's side of `apply`.

It sends an `Export`, a pack of its blobs and, for a branch, one of commits. The client sends its
receipts before it writes, and the paths that it left out once it has succeeded. The answer to that
is the `Work` that remains.
"""

from tempfile import TemporaryFile

import msgspec

from farhand_protocol.changes.export import Change, Export, Receipt
from farhand_protocol.changes.git import Git, as_lines
from farhand_worker.workspaces.baseline import read_manifest
from farhand_worker.workspaces.changes.comparison import baseline_git, find_changes, old_version
from farhand_worker.workspaces.changes.listing import open_repository
from farhand_worker.workspaces.changes.receipts import (
    add_receipts,
    note_receipts,
    read_applied,
    write_applied,
)
from farhand_worker.workspaces.changes.work import find_work
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home

ALONE = True


def run(home: Home, channel: Channel, commits: bool) -> None:
    manifest = read_manifest(home)
    repository = open_repository(home.files)
    is_checkout = bool(repository and manifest.files)
    export = Export(home.lasting_id, [], manifest.prefix, manifest.head, is_checkout)
    with baseline_git(home) as git:
        applied, head = read_applied(home, manifest), repository and repository.find_commit("HEAD")
        changes = dict(found := find_changes(git, home, manifest))
        own = _own_commits(repository, manifest.head) if commits and repository else []
        if own and repository:
            export.tip, export.tip_prefix = own[0], manifest.prefix
            for path in _committed_paths(repository, own) - changes.keys():
                old = old_version(manifest, path)
                changes[path] = Change(path, old, old)
        if not commits:
            add_receipts(git, applied, changes)
        export.changes = list(changes.values())
        channel.send(export)
        blobs = {blob for each in export.changes for blob in each.blobs()}
        _send_pack(channel, git, sorted(blobs), "--window=0")
        if own and repository:
            _send_pack(channel, repository, own, "--revs")
        if latest := msgspec.convert(channel.receive(), dict[bytes, Receipt]):
            note_receipts(git, applied, changes.values(), latest)
            write_applied(home, applied)
    left_out = set(channel.receive())
    applied.delivered = [each for each in found.values() if each.path not in left_out]
    applied.tips = sorted({*applied.tips, *([head] if head else [])})
    write_applied(home, applied)
    channel.send(find_work(home, manifest, found, applied))


def _own_commits(repository: Git, synced: str | None) -> list[str]:
    """As a range for git: the newest, and what to leave out. Empty if there are none."""
    tip = repository.find_commit("HEAD")
    if tip and synced and repository.find_commit(synced):
        return [] if repository.is_ancestor(tip, synced) else [tip, f"^{synced}"]
    return [tip] if tip else []


def _committed_paths(repository: Git, own: list[str]) -> set[bytes]:
    options = "--stdin", "-r", "-m", "--root", "-z", "--name-only", "--no-commit-id"
    names = repository("diff-tree", *options, stdin=repository("rev-list", *own))
    return set(names.split(b"\0")) - {b""}


def _send_pack(channel: Channel, git: Git, wanted: list[str], option: str) -> None:
    with TemporaryFile() as pack:
        git("pack-objects", "--stdout", "--quiet", option, stdin=as_lines(wanted), stdout=pack)
        pack.seek(0)
        channel.send_file(pack)
