"""Reaches into the running turn of an agent, and finds a session's turns."""

import asyncio
from collections.abc import AsyncGenerator

from farhand.aio.backend import Backend
from farhand.aio.operations.requests import ask
from farhand.aio.operations.select import Selection, job_pages
from farhand.submission.options import current_user
from farhand_protocol.model.errors import InvalidInput, RequestRefused
from farhand_protocol.model.requests import Permit, Steer
from farhand_protocol.model.status import Permission, SessionStatus
from farhand_protocol.model.units import KIB, format_size

# It travels with kills and signals, which must not wait behind it.
_LONGEST_STEERING = 64 * KIB
_LOOK_EVERY = 0.1


async def answer(
    backend: Backend, key: str, seen: Permission | None, *, allowed: bool
) -> Permission:
    if seen is not None and not (isinstance(seen, Permission) and seen.id):
        raise InvalidInput("give the `permission` of the session's status, or nothing")
    if not (status := await _find(backend, key)):
        raise _no_such_session(key)
    if not (status.turn and (asked := status.permission) and asked.id):
        raise RequestRefused(f"session {key!r} is not waiting for a permission")
    order = Permit(asked.id, allowed, current_user())
    verdict = None if seen and seen.id != asked.id else await ask(backend, status.turn, order)
    if verdict == "not_once":
        raise RequestRefused(
            f"the agent of session {key!r} offers no way to allow that just once, so it was "
            "denied; allow it in the agent's own settings"
        )
    if verdict != "applied":
        raise RequestRefused(f"session {key!r} no longer waits for that permission")
    return asked


async def steer(backend: Backend, key: str, text: str) -> str | None:
    """Returns the id of the turn that has taken the text, or None if none is running."""
    if len(encoded := text.encode(errors="replace")) > _LONGEST_STEERING:
        raise InvalidInput(f"--steer takes up to {format_size(_LONGEST_STEERING)} of text")
    if not ((status := await _find(backend, key)) and status.turn) or status.dialect == "shell":
        return None
    verdict = await ask(backend, status.turn, Steer(encoded.decode()))
    return status.turn if verdict == "applied" else None


async def turn_ids(backend: Backend, key: str, *, follow: bool) -> AsyncGenerator[str]:
    """In the order in which they began. With `follow`, until none runs or waits."""
    if not (begun := await backend.store.sessions.turns(key)):
        raise _no_such_session(key)
    last = None
    while begun:
        for job_id in begun.ids:
            if job_id != last:  # One that found its process gone has begun twice.
                yield (last := job_id)
        if not (follow and (begun.is_busy or begun.ids)):
            return
        if not begun.ids:
            await asyncio.sleep(_LOOK_EVERY)
        begun = await backend.store.sessions.turns(key, begun.total)


async def tagged_keys(backend: Backend, selection: Selection) -> list[str]:
    """Of the sessions that have such a turn. One that was closed may have had the same key."""
    turns: dict[str, dict[str, bool]] = {}
    async for page in job_pages(backend, selection):
        for job in page:
            if job.session is not None:
                turns.setdefault(job.session, {})[job.id] = job.state.final
    keys = []
    for key, has_ended in sorted(turns.items()):
        begun = await backend.store.sessions.turns(key)
        if begun and (has_ended.keys() & begun.ids or not all(has_ended.values())):
            keys.append(key)
    return keys


async def _find(backend: Backend, key: str) -> SessionStatus | None:
    return next(iter(await backend.store.sessions.read(key)), None)


def _no_such_session(key: str) -> InvalidInput:
    return InvalidInput(f"no such session: {key!r:.80} (see `farhand session ls`)")
