"""The worker's side of `apply`.

It sends an `Export`, a pack of its blobs and, for a branch, one of commits. The client answers with
its receipts.
"""

from tempfile import TemporaryFile

import msgspec

from farhand_protocol.changes.export import Change, Export, Receipt
from farhand_protocol.changes.git import Git, as_lines
from farhand_protocol.changes.trees import versions_in
from farhand_protocol.model.errors import FarhandError
from farhand_worker.workspaces.baseline import Manifest, read_manifest
from farhand_worker.workspaces.changes.commits import add_commits, choose_other, lfs_contents
from farhand_worker.workspaces.changes.comparison import baseline_git, find_changes, old_version
from farhand_worker.workspaces.changes.listing import open_repository
from farhand_worker.workspaces.changes.receipts import (
    add_receipts,
    note_receipts,
    read_applied,
    write_applied,
)
from farhand_worker.workspaces.changes.work import synced_commits
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home

ALONE = True

_LANDMARKS = 32


def run(home: Home, channel: Channel, branch: str | None, source: str | None) -> None:
    manifest = read_manifest(home)
    applied, synced = read_applied(home, manifest), synced_commits(manifest)
    export = Export(home.lasting_id, [], manifest.prefix, manifest.head, bool(manifest.repository))
    repository = open_repository(home.files)
    tip = repository.find_commit("HEAD") if repository else None
    if branch and repository:
        other = choose_other(repository, [*synced, *filter(None, [tip])], branch, source)
        tip, export.is_other = other or tip, bool(other)
    own = add_commits(export, repository, tip, synced) if branch and repository and tip else []
    if source and not own:
        raise FarhandError(f"it has made no commit on {source!r}; apply without --from")
    with baseline_git(home) as git:
        found = find_changes(git, home, manifest)
        changes = {} if export.is_other else dict(found)
        if own and repository:
            committed = versions_in(repository, own)
            for pointer, file in lfs_contents(repository, {b for _, b in committed if b}):
                export.large[pointer] = git.line("hash-object", "-w", "--no-filters", file)
            # A stash must stay on the commit that it was made on, or git cannot apply it.
            if "stash" not in (source or "").partition("@")[0].split("/"):
                for path in {path for path, _ in committed} - changes.keys():
                    old = old_version(manifest, path)
                    changes[path] = Change(path, old, old)
        if not branch:
            add_receipts(git, applied, changes)
        export.changes, export.landmarks = list(changes.values()), _landmarks(manifest, found)
        export.folder, export.synced, export.position = manifest.folder, synced, tip
        channel.send(export)
        _send_pack(channel, git, sorted(export.blobs()), "--window=0")
        if own and repository:
            _send_pack(channel, repository, [*own, *(f"^{c}" for c in export.bases)], "--revs")
        if latest := msgspec.convert(channel.receive(), dict[bytes, Receipt]):
            note_receipts(git, applied, changes.values(), latest)
            write_applied(home, applied)


def _landmarks(manifest: Manifest, changes: dict[bytes, Change]) -> list[bytes]:
    """Without the deleted files, which an earlier apply may have removed from the caller's too."""
    deleted = {path for path, each in changes.items() if not each.new}
    paths = sorted(manifest.files.keys() - deleted)
    return paths[:: len(paths) // _LANDMARKS + 1]


def _send_pack(channel: Channel, git: Git, wanted: list[str], option: str) -> None:
    with TemporaryFile() as pack:
        git("pack-objects", "--stdout", "--quiet", option, stdin=as_lines(wanted), stdout=pack)
        pack.seek(0)
        channel.send_file(pack)
