"""Has a workspace's worker save it now, and finds what a copy is to be made from."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from farhand.aio.backend import Backend
from farhand.aio.workspaces.channel import operation
from farhand.submission.options import current_user
from farhand_protocol.model.errors import FarhandError, InvalidInput, RequestRefused
from farhand_protocol.model.names import check_identifier
from farhand_protocol.model.status import SnapshotStatus, WorkspaceStatus
from farhand_protocol.store.workspaces import Fork


async def checkpoint(backend: Backend, workspace: str) -> WorkspaceStatus:
    await _save(backend, workspace, "could not be saved")
    space = await backend.store.workspaces.find(workspace)
    if space.only_on_disk:
        raise RequestRefused(
            f"workspace {workspace} could not be saved whole: {space.only_on_disk}"
        )
    return space.status


@asynccontextmanager
async def copying(backend: Backend, name: str, *, lingers: bool = False) -> AsyncIterator[Fork]:
    """A snapshot, or a workspace as it is now. One that `lingers` lasts for a minute."""
    snapshots = backend.store.snapshots
    if snapshot := await snapshots.find(check_identifier(name, "source")):
        if (status := await snapshots.describe(snapshot)).state != "ready":
            raise RequestRefused(f"snapshot {name} cannot be copied: {status.message}")
        yield Fork(snapshot.source, "", is_shared=True)
        return
    if not (found := await backend.store.workspaces.read(name)):
        raise await _missing(backend, name)
    if found[0].status.state in ("creating", "failed"):
        raise RequestRefused(f"workspace {name} is not ready, so it cannot be copied")
    await _save(backend, name, "cannot be copied")
    source, disk, pin = await snapshots.pin(name)
    try:
        yield Fork(source, disk, is_shared=False)
    finally:
        with suppress(FarhandError):  # It runs out by itself.
            if not lingers:
                await snapshots.unpin(pin)


async def take_snapshot(backend: Backend, workspace: str, name: str) -> SnapshotStatus:
    snapshots = backend.store.snapshots
    await snapshots.require_free(check_identifier(name, "snapshot"))
    await backend.store.workspaces.find(check_identifier(workspace, "workspace"))
    async with copying(backend, workspace) as fork:
        return await snapshots.describe(await snapshots.create(name, fork.source, current_user()))


async def remove_snapshot(backend: Backend, name: str, *, force: bool) -> SnapshotStatus:
    snapshots = backend.store.snapshots
    if not (snapshot := await snapshots.find(check_identifier(name, "snapshot"))):
        raise InvalidInput(f"no such snapshot: {name} (`farhand snapshot ls` lists them)")
    if not force and snapshot.user != current_user():
        raise RequestRefused(
            f"snapshot {name} belongs to {snapshot.user}; "
            f"`farhand snapshot rm --force {name}` removes it all the same"
        )
    status = await snapshots.describe(snapshot)
    await snapshots.remove(snapshot)
    return status


async def _missing(backend: Backend, name: str) -> InvalidInput:
    from difflib import get_close_matches  # Slow to import.

    names = [each.status.name for each in await backend.store.workspaces.read()]
    nearest = get_close_matches(name, names + await backend.store.snapshots.names(), 1)
    return InvalidInput(
        f"no such workspace or snapshot: {name} (`farhand workspace ls` and `farhand snapshot ls` "
        "list them)" + (f". Did you mean {nearest[0]!r}?" if nearest else "")
    )


async def _save(backend: Backend, workspace: str, or_else: str) -> None:
    try:
        async with operation(backend, workspace, "checkpoint"):
            pass
    except RequestRefused as error:
        subject = f"workspace {workspace}"
        cause = str(error).removeprefix(f"{subject}: ").removeprefix(f"its {subject} ")
        cause = cause.removeprefix("has no whole checkpoint: ").removeprefix(f"{subject} ")
        cause = f"it {cause}" if cause.startswith(("has ", "could ", "cannot ", "is ")) else cause
        raise RequestRefused(f"{subject} {or_else}: {cause}") from None
