"""Has a workspace's worker save it now."""

import asyncio

from farhand.aio.backend import Backend
from farhand.aio.workspaces.channel import run_unlisted, without_slot
from farhand_protocol.model.errors import RequestRefused
from farhand_protocol.model.states import State
from farhand_protocol.model.status import WorkspaceStatus

_LOOK_EVERY = 0.1


async def checkpoint(backend: Backend, workspace: str) -> WorkspaceStatus:
    # The end of any job has the worker look for changes.
    async with run_unlisted(backend, without_slot(backend, workspace, ":", {})) as job:
        status = (await job.wait()).status
    if status.state != State.SUCCEEDED and status.reason != "not_found":  # An image without sh.
        cause = status.message or status.reason or status.state
        raise RequestRefused(f"workspace {workspace} could not be saved: {cause}")
    uses = None
    while True:
        space = await backend.store.workspaces.find(workspace)
        uses = space.uses if uses is None else uses
        if space.saved_uses >= uses and not space.checkpoint_problem:
            return space.status
        if space.saved_uses >= uses or not space.worker_id:
            cause = space.checkpoint_problem or "its worker has gone"
            raise RequestRefused(f"workspace {workspace} could not be saved: {cause}")
        await asyncio.sleep(_LOOK_EVERY)
