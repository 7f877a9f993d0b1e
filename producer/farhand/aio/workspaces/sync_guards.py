"""Finds the reasons for which a sync would harm somebody else's work."""

import asyncio
from contextlib import aclosing

from farhand.aio.backend import Backend
from farhand.aio.operations.select import Selection, job_pages
from farhand.aio.workspaces.ownership import other_owner
from farhand_protocol.changes.git import callers_git
from farhand_protocol.model.errors import RequestRefused
from farhand_protocol.model.states import State
from farhand_protocol.model.syncing import Origin


async def refuse_other_user(backend: Backend, name: str) -> None:
    for space in await backend.store.workspaces.read(name):
        if owner := other_owner(space.status):
            raise _refusal(name, f"belongs to {owner}")


def refuse_other_origin(name: str, folder: str, then: Origin, now: Origin) -> None:
    """Another clone or worktree of the same repository is welcome."""
    # A workspace that has no record of its folder accepts any.
    is_same = then.folder in ("", now.folder)
    if then.commits and now.commits:
        git = callers_git(folder)
        is_same = bool(
            {*then.commits} & {*now.commits}
            or {*then.remotes} & {*now.remotes}
            or git.rev_list("--no-walk", of=then.commits)
            or (is_same and git.line("rev-parse", "--is-shallow-repository") == "true")
        )
    elif then.commits:
        is_same = then.folder == now.folder
    if not is_same:
        # Without a folder, its repository came with its image.
        how = "was synced from" if then.folder else "holds"
        raise _refusal(name, f"{how} another {'repository' if then.commits else 'folder'}")


async def find_waiting(backend: Backend, name: str) -> str | None:
    """A job there that was submitted with a tree, and has yet to start or may be retried."""
    unstarted = State.WAITING, State.QUEUED
    states = *unstarted, State.RUNNING, State.PAUSED
    async with aclosing(job_pages(backend, Selection(states, workspace=name))) as pages:
        async for found in pages:
            page = [job for job in found if job.state in unstarted or job.retries_left]
            stored = await asyncio.gather(*(backend.store.spec_and_sync(job.id) for job in page))
            for job, (_, synced) in zip(page, stored, strict=True):
                if synced:
                    return job.id
    return None


def _refusal(name: str, cause: str) -> RequestRefused:
    return RequestRefused(
        f"workspace {name} {cause}, so nothing was synced; choose another name, "
        f"or replace its files with `farhand workspace sync {name} --force`"
    )
