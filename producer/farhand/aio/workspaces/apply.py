"""Brings a workspace's changes into the caller's folder, or onto a branch."""

import asyncio
import logging
import os
from pathlib import Path
from tempfile import TemporaryFile

from farhand.aio.backend import Backend
from farhand.aio.workspaces.changes.branch import check_branch_name, make_branch
from farhand.aio.workspaces.changes.merging import plan_merge
from farhand.aio.workspaces.changes.receiving import (
    check_export,
    read_blobs,
    receive_as,
    receive_file,
    show_paths,
)
from farhand.aio.workspaces.changes.target import SIDE, drop_ignored, find_target
from farhand.aio.workspaces.changes.writing import write_all
from farhand.aio.workspaces.channel import operation
from farhand.submission.half_applied import repair
from farhand_protocol.changes.export import Export, Work
from farhand_protocol.changes.git import scratch_git
from farhand_protocol.model.errors import InvalidInput, RequestRefused
from farhand_protocol.model.spec import Word

_log = logging.getLogger("farhand")


async def apply(
    backend: Backend,
    workspace: str,
    folder: Word = ".",
    *,
    branch: str | None = None,
) -> list[str]:
    """Returns the paths that it changed, from the top of the synced folder."""
    try:
        changed = await _apply(backend, workspace, os.fsdecode(folder), branch)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)!r}: " if error.filename else ""
        raise RequestRefused(f"nothing was applied: {place}{error.strerror}") from None
    return sorted(map(os.fsdecode, changed))


async def _apply(backend: Backend, workspace: str, folder: str, branch: str | None) -> list[bytes]:
    start = await asyncio.to_thread(_check_arguments, folder, branch)
    limit, for_branch = backend.limits.collect, branch is not None
    with scratch_git(SIDE) as scratch, TemporaryFile() as pack, TemporaryFile() as commits:
        async with operation(backend, workspace, "export", commits=for_branch) as channel:
            check_export(export := await receive_as(channel, Export))
            await receive_file(channel, pack, limit)
            if export.tip:
                await receive_file(channel, commits, limit)
            blobs = await asyncio.to_thread(read_blobs, scratch, pack, export, limit)
            target = await asyncio.to_thread(find_target, start, export)
            await asyncio.to_thread(repair, target.folder)
            if ignored := await asyncio.to_thread(drop_ignored, target, export):
                _log.warning(
                    "left out, as your repository ignores them: %s", show_paths(ignored, 5)
                )
            changes = [] if for_branch else export.changes
            plan = await asyncio.to_thread(plan_merge, scratch, target.folder, changes, blobs)
            # Sent first, so that nothing can fail once the files are written. A receipt counts
            # only for a file that has its result, so it does no harm if they never are.
            await channel.send(plan.receipts)
            if branch is None:
                await asyncio.to_thread(write_all, target.folder, plan.writes)
                changed = [each.path for each in plan.writes]
            else:
                changed = await asyncio.to_thread(
                    make_branch, target, workspace, branch, export, blobs, commits
                )
            await channel.send([])
            await receive_as(channel, Work)
    return changed


def _check_arguments(folder: str, branch: str | None) -> Path:
    if not os.path.isdir(folder):
        raise InvalidInput(f"cannot apply to {folder!r}: it is not a directory")
    start = Path(folder).resolve()
    if branch is not None:
        check_branch_name(start, branch)
    return start
