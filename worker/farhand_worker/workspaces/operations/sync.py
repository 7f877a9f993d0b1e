"""Brings in all of the caller's changes, or none. `model/syncing.py` has the messages."""

import os
from functools import partial

import msgspec

from farhand_protocol.changes.git import ON_WORKER
from farhand_protocol.changes.transaction import Transaction
from farhand_protocol.checkout.builder import Checkout, Earlier
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.syncing import (
    DEFAULT_DEPTH,
    Answer,
    Commits,
    Offer,
    Origin,
    Remembered,
    Request,
    is_inside,
    is_reliable,
)
from farhand_worker.workspaces.baseline import FROM_IMAGE, Manifest, read_manifest, write_manifest
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.syncing.applied import read_applied
from farhand_worker.workspaces.syncing.blobs import (
    copy_object,
    drop_objects,
    large_objects,
    receive_files,
    store_objects,
)
from farhand_worker.workspaces.syncing.journal import transaction
from farhand_worker.workspaces.syncing.merge import Merge, name_files
from farhand_worker.workspaces.syncing.times import set_times

ALONE = True


def run(home: Home, channel: Channel, title: str, force: bool = False) -> None:
    """`title` is the workspace's name, for the commands that a refusal suggests."""
    base, root = read_manifest(home), bytes(home.files)
    channel.send(_remembered(base))
    offer = msgspec.convert(channel.receive(), Offer)
    wanted = {
        path: stamp
        for path, stamp in offer.files.items()
        if not ((entry := base.files.get(path)) and entry.stamp == stamp and is_reliable(stamp))
    }
    missing = {
        path for path, it in base.files.items() if it.stamp != FROM_IMAGE
    } - offer.files.keys()
    _check(home, base, offer, [*wanted, *(offer.folders.keys() - base.folders)], title, force)
    manifest = _without_files(base, offer)
    checkout = _stale_checkout(root, base, manifest, set(wanted))
    history = checkout.ask(manifest.git_depth or 0) if checkout else None
    channel.send(request := Request(list(wanted), list(missing), history, base == Manifest()))
    with transaction(home) as changes:
        answer = Answer() if request.is_empty else msgspec.convert(channel.receive(), Answer)
        deleted = missing.intersection(answer.deleted)
        arrivals = receive_files(channel, wanted, changes) if wanted else {}
        applied = read_applied(home, base) if arrivals or deleted else {}
        merge = Merge(root, base, offer, arrivals, deleted, applied)
        if not force:
            merge.refuse_conflicts(title)
            _refuse_changing(answer.waiting, merge, checkout, title)
        manifest.files = {path: each for path, each in base.files.items() if path not in deleted}
        manifest.files |= {path: arrival.entry for path, arrival in arrivals.items()}
        store_objects(home, arrivals.values(), changes)
        if checkout:
            commits, pack = _receive_history(channel, changes) if history else (Commits(), None)
            find = partial(copy_object, home, manifest.files, changes)
            large = large_objects(home, arrivals.values())
            checkout.prepare(changes, commits, pack, find, arrivals.keys(), large)
        set_times(root, base.files, merge.writes)
        merge.carry_out(changes)
        if checkout:
            checkout.write_index(changes, refresh=True)
            checkout.move_refs(changes)
            manifest.skipped, manifest.tips = checkout.skipped, checkout.tips
        if manifest != base:
            write_manifest(home, manifest, changes)
    merge.remove_empty_folders()
    if replaced := {base.files[path].blob for path in base.files.keys() & {*deleted, *arrivals}}:
        drop_objects(home, replaced - {entry.blob for entry in manifest.files.values()})
    channel.send(checkout.notices if checkout else [])


def _remembered(base: Manifest) -> Remembered:
    commits = {*base.ancestors, *base.tips.values(), base.head} if base.head else set()
    origin = Origin(base.folder, base.remotes, sorted(commits))
    return Remembered(origin, base.include, base.exclude)


def _without_files(base: Manifest, offer: Offer) -> Manifest:
    """The next manifest, but for its files and for what the checkout changes."""
    depths = (offer.git_depth, base.git_depth, DEFAULT_DEPTH)
    depth = next(each for each in depths if each is not None)
    manifest = Manifest(
        folders=list(offer.folders),
        git_depth=depth,
        tips=base.tips,
        skipped=base.skipped,
        include=offer.include,
        exclude=offer.exclude,
        folder=offer.origin.folder,
        remotes=offer.origin.remotes,
        ancestors=offer.origin.commits,
    )
    if repository := offer.repository:
        manifest.head, manifest.prefix = repository.head, repository.prefix
        manifest.ignored = repository.ignored
        if depth and not repository.prefix:
            manifest.repository = repository
    return manifest


def _stale_checkout(
    root: bytes, base: Manifest, manifest: Manifest, touched: set[bytes]
) -> Checkout | None:
    if not (repository := manifest.repository):
        return None
    earlier = Earlier(base.repository, base.head, base.tips, base.skipped, base.files.keys())
    checkout = Checkout(root, ON_WORKER, repository, earlier)
    checkout.check()
    is_stale = (
        checkout.differs
        or (manifest.git_depth, manifest.exclude) != (base.git_depth, base.exclude)
        or not touched.isdisjoint([*base.skipped, *repository.filtered])
    )
    return checkout if is_stale else None


def _receive_history(channel: Channel, changes: Transaction) -> tuple[Commits, bytes]:
    commits = msgspec.convert(channel.receive(), Commits)
    with open(pack := changes.draft(), "xb") as file:
        channel.receive_file(file)
    return commits, pack


def _refuse_changing(job: str | None, merge: Merge, checkout: Checkout | None, name: str) -> None:
    if job and (merge.changed or (checkout and checkout.moves)):
        raise FarhandError(
            f"nothing was synced, since job {job} still waits to run, or to be retried, on the "
            f"tree that it was submitted with; go on after `farhand wait {job}`, or in another "
            f"workspace, or let it see the new tree with `farhand workspace sync {name} --force`. "
            f"The sync would change {name_files(merge.changed) or 'HEAD'}"
        )


def _check(
    home: Home, base: Manifest, offer: Offer, paths: list[bytes], name: str, force: bool
) -> None:
    if outside := [path for path in paths if not is_inside(path)]:
        raise FarhandError(f"a sync cannot write {name_files(outside)}")
    if home.files.is_symlink():
        raise FarhandError("a job has replaced its folder with a link")
    if base.head and offer.repository and offer.repository.prefix != base.prefix and not force:
        then, now = (os.fsdecode(each or b"./") for each in (base.prefix, offer.repository.prefix))
        raise FarhandError(
            f"it holds the repository's folder {then!r}, not {now!r}; "
            f"`farhand workspace sync {name} --force` replaces the one with the other"
        )
