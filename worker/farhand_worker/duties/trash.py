"""Ends what runs in workspaces that have been removed, and then deletes their folders."""

import asyncio

from farhand_protocol.store.worker import Claim, WorkerStore
from farhand_worker.active_jobs import ActiveJobs

_EVERY = 1.0


async def empty_trash(store: WorkerStore, active: ActiveJobs) -> None:
    folders, deleted = active.workspaces, list[str]()
    while folders.disk:
        trash, deleted = await store.trash(folders.disk.id, deleted), []
        await asyncio.gather(*(active.background.stop(each, operations_too=True) for each in trash))
        for workspace_id in trash:
            is_in_use = any(_uses(each.claim, workspace_id) for each in active.attempts.values())
            await folders.sandboxes.close(workspace_id)
            if not is_in_use and await asyncio.to_thread(folders.delete, workspace_id):
                deleted.append(workspace_id)
        await asyncio.sleep(_EVERY)


def _uses(claim: Claim, folder: str) -> bool:
    """The folders of sessions' sandboxes are deleted in the same way."""
    return folder in (claim.workspace and claim.workspace.id, claim.seat and claim.seat.folder)
