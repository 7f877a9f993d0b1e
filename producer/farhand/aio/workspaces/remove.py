"""Removes a workspace, unless that would lose work or it is another user's."""

from contextlib import suppress

from farhand.aio.backend import Backend
from farhand.aio.operations.select import Selection, job_pages
from farhand.aio.operations.wait import wait_until_ended
from farhand.aio.workspaces.ownership import other_owner
from farhand.aio.workspaces.stop import stop
from farhand.results.text import printable
from farhand_protocol.model.errors import RequestRefused
from farhand_protocol.model.states import State
from farhand_protocol.store.workspaces import INTERRUPTED, StoredWorkspace

_MOST_LOOKS = 3


async def remove(backend: Backend, name: str, *, force: bool) -> None:
    store = backend.store.workspaces
    space = await store.find(name)
    if not force and (owner := other_owner(space.status)):
        raise _refusal(name, f"belongs to {owner}")
    if force or _has_only_been_set_up(space):
        await _end_all(backend, name)
        await store.remove(space)
        return
    # Before anything is killed, so that a refusal changes nothing.
    if problem := await _why_work_would_be_lost(backend, space):
        raise _refusal(name, problem)
    # What runs there can write until it has gone, and another client can start more meanwhile.
    for _ in range(_MOST_LOOKS):
        await _end_all(backend, name)
        now = await store.find(name)
        if problem := await _why_work_would_be_lost(backend, now):
            raise _refusal(name, f"was stopped, and now {problem}")
        # The check above ran as one job. Any further job is another client's, and may have written.
        if await store.remove(space, most_uses=now.uses + 1):
            return
    raise _refusal(name, "was stopped, but another client keeps using it")


async def remove_if_abandoned(backend: Backend, space: StoredWorkspace) -> bool:
    """Remove one that the caller began to create, and never got as far as its set-up."""
    is_own = not other_owner(space.status)
    return is_own and _is_abandoned(space) and await backend.store.workspaces.remove(space)


def _is_abandoned(space: StoredWorkspace) -> bool:
    return space.status.state == "failed" and (space.status.message or "").startswith(INTERRUPTED)


def _refusal(name: str, problem: str) -> RequestRefused:
    return RequestRefused(
        f"workspace {name} {problem}; `farhand workspace rm --force {name}` removes it all the same"
    )


def _has_only_been_set_up(space: StoredWorkspace) -> bool:
    """It never became ready, and nobody has gone in with `exec` or `cp` since it failed."""
    state = space.status.state
    is_untouched = space.uses == space.settled_uses and not space.status.running
    return state == "creating" or _is_abandoned(space) or (state == "failed" and is_untouched)


async def _why_work_would_be_lost(backend: Backend, space: StoredWorkspace) -> str | None:
    from farhand.aio.workspaces.unapplied import unapplied_work  # Slow to import.

    status = space.status
    if not (space.uses or status.running or status.checkpointed_at):
        return None  # Nothing has ever run there.
    try:
        if work := await unapplied_work(backend, status.name):
            return f"has work that was never applied: {work}"
    except RequestRefused as error:
        cause = str(error).removeprefix(f"workspace {status.name}").lstrip(": ")
        return f"may have work that was never applied, and cannot be checked ({cause})"
    if space.set_aside:
        return f"has work in a copy: {printable(space.set_aside)}"
    if await backend.store.workspaces.has_unseen_copy(status.name):
        return (
            "moved before its latest changes were saved, and they may be on the worker that it "
            "left (start a worker with that --data to see)"
        )
    return None


async def _end_all(backend: Backend, name: str) -> None:
    # Again and again, since the end of one job can start another, such as a session's process.
    while await _kill_jobs(backend, name):
        pass
    # Its worker may be away, or its folder gone. Deleting it then ends the background processes.
    space = await backend.store.workspaces.find(name)
    if space.worker_id:
        with suppress(RequestRefused):
            await stop(backend, name)


async def _kill_jobs(backend: Backend, name: str) -> bool:
    unfinished = Selection([state for state in State if not state.final], workspace=name)
    found, dying = False, []
    async for page in job_pages(backend, unfinished):
        found = True
        dying += await backend.store.kill_tagged([job.id for job in page], None)
    await wait_until_ended(backend, dying)
    return found
