"""Compares a workspace that exists with the one that a caller asks for."""

import json

from farhand.aio.backend import Backend
from farhand_protocol.model.errors import RequestRefused
from farhand_protocol.model.names import parse_route
from farhand_protocol.model.sandbox import decode_sandbox, why_not_in_workspace
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.store.workspaces import NewWorkspace, StoredWorkspace, other_queue


async def refuse_other_options(
    backend: Backend, space: StoredWorkspace, wanted: NewWorkspace, *, has_queue: bool
) -> None:
    """An option that is given must have the workspace's value. One left out is not compared."""
    status = space.status
    has = None if status.sandbox is None else decode_sandbox(json.dumps(status.sandbox))
    if problem := why_not_in_workspace(decode_sandbox(wanted.sandbox), has):
        raise RequestRefused(f"workspace {status.name} {problem}")
    if has_queue and wanted.queue != status.queue:
        raise other_queue(status.name, status.queue, wanted.queue)
    # A job's --on, variables and secrets are its own, and it gets them in any workspace.
    if not wanted.is_for_job and (option := await _first_difference(backend, space, wanted)):
        for_jobs = "give it to each job, " if option.startswith(("-e ", "--secret ")) else ""
        raise RequestRefused(
            f"workspace {status.name} exists already, and was not made with this {option}; "
            f"{for_jobs}leave it out, or begin again after `farhand workspace rm {status.name}`"
        )


async def _first_difference(
    backend: Backend, space: StoredWorkspace, wanted: NewWorkspace
) -> str | None:
    """It names no variable's value, which may be secret."""
    if secrets := set(wanted.secrets.split()) - set(space.status.secrets):
        return f"--secret {min(secrets)}"
    if tags := json.loads(wanted.tags or "{}").items() - space.status.tags.items():
        return "--tag {}={}".format(*min(tags))
    env, labels = json.loads(wanted.env), parse_route(wanted.route)
    if not (env or labels or wanted.setups or wanted.idle_expiry or wanted.move_after):
        return None
    made = await backend.store.workspaces.made_with(space.status.name)
    if wanted.setups and made.setups is not None and wanted.setups not in made.setups:
        return "--setup"
    if variables := env.items() - made.env.items():
        return f"-e {from_bytes(bytes.fromhex(min(variables)[0]))!r}"
    if wanted.idle_expiry not in (None, made.idle_expiry):
        return "--idle-expiry"
    if wanted.move_after not in (None, made.move_after):
        return "--move-after"
    lacking = labels.items() - parse_route(made.route).items()
    for worker in await backend.store.workers() if lacking else ():
        if worker.id == space.worker_id:
            lacking -= worker.labels.items()
    return "--on {}={}".format(*min(lacking)) if lacking else None
