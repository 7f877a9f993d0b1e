"""The jobs that a model may see and control: the fleet's, or from a sandbox only its own."""

from contextlib import suppress

from farhand import AsyncJob, InvalidInput, JobNotFound, JobStatus, State
from farhand.mcp.place import Place

_SHORTEST_PREFIX = 4


async def list_jobs(place: Place, states: list[State], limit: int | None) -> list[JobStatus]:
    if not place.is_confined:
        return await place.fleet.jobs(states=states, limit=limit)
    return await place.fleet.jobs(
        states=states, limit=limit, workspace=place.workspace, tags=place.tags
    )


async def find_job(place: Place, reference: str) -> AsyncJob:
    """By id, name or prefix. To a confined model, any other job is one that does not exist."""
    if not place.is_confined:
        return await place.fleet.job(reference)
    with suppress(JobNotFound, InvalidInput):  # Their messages may name other jobs.
        status = await (job := await place.fleet.job(reference)).status()
        if status.workspace == place.workspace and place.tags.items() <= status.tags.items():
            return job
    # Its names are stored behind a prefix, and another job may share the start of an id.
    own = await list_jobs(place, list(State), None)
    found = [each for each in own if each.name in (reference, place.stored_name(reference))][:1]
    if not found and len(reference) >= _SHORTEST_PREFIX:
        found = [each for each in own if each.id.startswith(reference)]
    if len(found) != 1:
        raise JobNotFound(f"{reference!r:.60} names no single job of this server")
    return await place.fleet.job(found[0].id)
