"""Removes a workspace."""

from contextlib import suppress

from farhand.aio.backend import Backend
from farhand.aio.operations.select import Selection, job_pages
from farhand.aio.operations.wait import wait_until_ended
from farhand.aio.workspaces.ownership import other_owner
from farhand.aio.workspaces.stop import stop
from farhand_protocol.model.errors import RequestRefused
from farhand_protocol.model.states import State


async def remove(backend: Backend, name: str, *, force: bool) -> None:
    space = await backend.store.workspaces.find(name)
    if not force and (owner := other_owner(space.status)):
        raise RequestRefused(
            f"workspace {name} belongs to {owner}; "
            f"`farhand workspace rm --force {name}` removes it all the same"
        )
    # Again and again, since the end of one job can start another, such as a session's process.
    while await _kill_jobs(backend, name):
        pass
    # Its worker may be away, or its folder gone. Deleting it then ends the background processes.
    with suppress(RequestRefused):
        await stop(backend, name)
    await backend.store.workspaces.remove(space)


async def _kill_jobs(backend: Backend, name: str) -> bool:
    unfinished = Selection([state for state in State if not state.final], workspace=name)
    found, dying = False, []
    async for page in job_pages(backend, unfinished):
        found = True
        dying += await backend.store.kill_tagged([job.id for job in page], None)
    await wait_until_ended(backend, dying)
    return found
