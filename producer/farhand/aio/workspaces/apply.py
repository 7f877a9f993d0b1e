"""Brings a workspace's changes into the caller's folder, or onto a branch."""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event
from typing import NamedTuple, TypeVar

from farhand.aio.backend import Backend
from farhand.aio.workspaces.changes.branch import check_branch_name, make_branch, quarantine
from farhand.aio.workspaces.changes.filters import Filters, plain_forms
from farhand.aio.workspaces.changes.merging import Plan, plan_merge
from farhand.aio.workspaces.changes.receiving import (
    check_export,
    read_blobs,
    receive_file,
    show_paths,
)
from farhand.aio.workspaces.changes.target import Target, find_target, ignored_here
from farhand.aio.workspaces.changes.writing import write_all
from farhand.aio.workspaces.channel import operation
from farhand.aio.workspaces.unapplied import describe
from farhand.submission.half_applied import repair
from farhand_protocol.changes.export import Change, Delivery, Export, Work
from farhand_protocol.changes.git import ON_CLIENT, Git, scratch_git
from farhand_protocol.model.errors import FarhandError, InvalidInput, RequestRefused
from farhand_protocol.model.names import check_text

T = TypeVar("T")

_log = logging.getLogger("farhand")


class Applied(NamedTuple):
    changed: list[str]  # From the top of the synced folder.
    others: list[str]  # The workspace's branches, tags and stashes that have not been fetched.
    is_all: bool  # The workspace holds no other work.


async def apply(
    backend: Backend, workspace: str, folder: str, *, branch: str | None, source: str | None
) -> Applied:
    try:
        start = await asyncio.to_thread(_check_arguments, folder, branch, source)
        await asyncio.to_thread(repair, start)
        changed, delivery = await _apply(backend, workspace, start, branch, source)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)!r}: " if error.filename else ""
        raise RequestRefused(f"nothing was applied: {place}{error.strerror}") from None
    rest = await _note(backend, workspace, delivery)
    others = list(map(os.fsdecode, rest.others)) if rest else []
    return Applied(sorted(map(os.fsdecode, changed)), others, rest == Work())


async def _apply(
    backend: Backend, workspace: str, start: Path, branch: str | None, source: str | None
) -> tuple[list[bytes], Delivery]:
    limit, cancelled = (await backend.file_limits()).collect, Event()

    async def in_thread(work: Callable[..., T], *arguments: object) -> T:
        """A cancelled apply waits for the thread, which may have files to roll back."""
        task = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            cancelled.set()
            [error] = await asyncio.gather(task, return_exceptions=True)
            if isinstance(error, FarhandError):
                _log.warning("%s", error)
            raise

    with scratch_git(ON_CLIENT) as scratch, TemporaryFile() as pack, TemporaryFile() as commits:
        async with operation(backend, workspace, "export", branch=branch, source=source) as channel:
            check_export(export := await channel.receive_as(Export))
            await receive_file(channel, pack, limit)
            if export.tip:
                await receive_file(channel, commits, limit)
            files = [Change(c.path, c.old, c.new) for c in export.changes if c.old != c.new]
            delivery = Delivery(export.id, None if export.is_other else files, export.position)
            blobs = await in_thread(read_blobs, scratch, pack, export, limit)
            target = await in_thread(find_target, start, export)
            await in_thread(repair, target.folder)
            ignored = await in_thread(_drop_ignored, target, export)
            plan = (
                Plan([], {}) if branch else await in_thread(_plan, scratch, target, export, blobs)
            )
            # A receipt counts only for a file that has its result, so it does no harm if the files
            # are never written. It would if they were, and the receipts were lost.
            await channel.send(plan.receipts)
        if branch is None:
            await in_thread(write_all, target.folder, plan.writes, cancelled.is_set)
            return [each.path for each in plan.writes], delivery
        changed, delivery.left_out = await in_thread(
            make_branch, target, workspace, branch, export, blobs, commits, ignored
        )
    if delivery.left_out:
        names = show_paths(delivery.left_out, 5)
        _log.warning("left off the branch, as your repository ignores them: %s", names)
    return changed, delivery


async def _note(backend: Backend, workspace: str, delivery: Delivery) -> Work | None:
    """Returns the work that remains. The apply stands even if this fails."""
    try:
        async with operation(backend, workspace, "note_applied") as channel:
            await channel.send(delivery)
            rest = await channel.receive_as(Work)
    except FarhandError as error:
        _log.warning(
            "applied, but the workspace has no note of it until you apply again: %s", error
        )
        return None
    if text := describe(rest, workspace):
        _log.warning("workspace %s also has %s", workspace, text)
    return rest


def _drop_ignored(target: Target, export: Export) -> set[bytes]:
    """Only a checkout has all of the caller's rules, so they are applied to other new files here.

    Returns the ignored paths that may not go onto a branch.
    """
    ignored = ignored_here(target, export)
    if export.is_checkout:
        if any(c.path.endswith(b".gitignore") and c.old != c.new for c in export.changes):
            ignored &= {each.path for each in export.changes if each.old}  # Its rules are newer.
        return ignored
    if new := ignored & {each.path for each in export.changes if each.new and not each.old}:
        export.changes = [each for each in export.changes if each.path not in new]
        _log.warning("left out, as your repository ignores them: %s", show_paths(new, 5))
    return ignored


def _plan(scratch: Git, target: Target, export: Export, blobs: Mapping[str, bytes]) -> Plan:
    plain = {}
    if git := target.repository:
        with quarantine(git) as history:
            plain = plain_forms(Filters(git, history, export), target.prefix, export, blobs)
    return plan_merge(scratch, target.folder, export.changes, blobs, plain)


def _check_arguments(folder: str, branch: str | None, source: str | None) -> Path:
    if not os.path.isdir(folder):
        raise InvalidInput(f"cannot apply to {folder!r}: it is not a directory")
    start = Path(folder).resolve()
    if branch is not None:
        check_branch_name(start, check_text(branch, "the branch"))
    if source is not None:
        if check_text(source, "the source (--from)").startswith(("-", "^")):
            raise InvalidInput(f"{source!r} is not the name of a branch, a tag or a stash")
        if branch is None:
            raise InvalidInput("a source (--from) arrives as a branch, so give --branch too")
    return start
