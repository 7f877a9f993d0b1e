"""Ends all that runs in a workspace."""

from farhand.aio.backend import Backend
from farhand.aio.workspaces.channel import operation


async def stop(backend: Backend, workspace: str) -> None:
    """Return when its jobs, its sessions' processes and its background processes have gone."""
    space = await backend.store.workspaces.find(workspace)
    if space.status.worker is not None:  # Otherwise nothing has ever run there.
        async with operation(backend, workspace, "stop"):
            pass
