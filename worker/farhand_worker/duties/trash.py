"""Ends what runs in workspaces that have been removed, and then deletes their folders."""

import asyncio

from farhand_protocol.store.worker import Claim, WorkerStore
from farhand_worker.lifecycle.active_jobs import ActiveJobs
from farhand_worker.workspaces.workspaces import Workspaces

_EVERY = 0.5  # While there is any.


async def empty_trash(
    store: WorkerStore, wanted: asyncio.Event, active: ActiveJobs, workspaces: Workspaces
) -> None:
    deleted: list[str] = []
    while True:
        wanted.clear()
        trash, deleted = await store.trash(workspaces.disk.id, deleted), []
        await asyncio.gather(*map(workspaces.stop, trash))
        for workspace_id in trash:
            is_in_use = any(_uses(each.claim, workspace_id) for each in active.attempts.values())
            await workspaces.stop(workspace_id)  # A job may have opened its sandbox again.
            if not is_in_use and await workspaces.delete(workspace_id):
                deleted.append(workspace_id)
        await (asyncio.sleep(_EVERY) if trash else wanted.wait())


def _uses(claim: Claim, folder: str) -> bool:
    """The folders of sessions' sandboxes are deleted in the same way."""
    return folder in (claim.workspace and claim.workspace.id, claim.seat and claim.seat.folder)
