"""What a client can do with sessions in Redis."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.answers import Answer
from farhand_protocol.model.resources import in_user_units, read_amounts
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.status import SessionStatus
from farhand_protocol.scheduling.rules import REMEMBERED_TURNS
from farhand_protocol.store.records import SessionDemand, session_status
from farhand_protocol.store.salvage import reader

_PAGE, _FEW_TURNS = 250, 40
_FIELDS = (
    *("turn", "turns", "dialect", "command", "home", "job"),
    *("agent_id", "used_at", "spent", "max_cost"),
)

_decode_answer = reader(Answer)


class BegunTurns(NamedTuple):
    total: int
    is_busy: bool  # Whether one runs or waits.
    ids: list[str]


class SessionStore:
    def __init__(self, control: Pipeline, bulk: Pipeline) -> None:
        self._control = control
        self._bulk = bulk

    async def read(self, key: str | None = None) -> list[SessionStatus]:
        """The one with this key if there is one, or all."""
        caught_up = self._control.run("status")  # It reaps expired leases and obeys timers.
        reading = self._read_keys([key]) if key else self._read_all()
        found: list[SessionStatus] = (await asyncio.gather(reading, caught_up))[0]
        return found

    async def _read_all(self) -> list[SessionStatus]:
        keys: list[bytes] = []
        while page := await self._control.call(
            "ZREVRANGE", KEY["sessions"], len(keys), len(keys) + _PAGE - 1
        ):
            keys += page
            if len(page) < _PAGE:
                break
        return await self._read_keys(dict.fromkeys(map(from_bytes, keys)))

    async def _read_keys(self, keys: Iterable[str]) -> list[SessionStatus]:
        return list(filter(None, await asyncio.gather(*map(self._status, keys))))

    async def _status(self, key: str) -> SessionStatus | None:
        if not (session := await self._snapshot(key)):
            return None
        if turn := session.get("turn"):
            names = ("tool", "question")
            session |= _present(
                names, await self._control.call("HMGET", KEY["turn"] + turn, *names)
            )
        return session_status(json.dumps(session | {"key": key}).encode())

    async def _snapshot(self, key: str) -> dict[str, str] | None:
        """Its fields, and how many turns are `waiting`, as they all were at one moment."""
        while True:
            before, waiting, after = await asyncio.gather(
                self._control.call("HMGET", KEY["session"] + key, "turn", "turns"),
                self._control.call("ZCARD", KEY["line"] + key),
                self._control.call("HMGET", KEY["session"] + key, *_FIELDS),
            )
            # Otherwise a turn has begun or ended meanwhile, and may be counted twice or never.
            if before == after[:2]:
                session = _present(_FIELDS, after) | {"waiting": str(waiting)}
                return session if "dialect" in session else None

    async def turns(self, key: str, after: int = 0) -> BegunTurns | None:
        """Those that it has begun since its first `after`. None if there is no such session."""
        if not (session := await self._snapshot(key)):
            return None
        total = int(count) if (count := session.get("turns", "")).isdecimal() else 0
        names = [f"turn {n + 1}" for n in range(max(after, total - REMEMBERED_TURNS), total)]
        ids = await self._control.call("HMGET", KEY["session"] + key, *names) if names else []
        is_busy = "turn" in session or session["waiting"] != "0"
        return BegunTurns(total, is_busy, [from_bytes(each) for each in ids if each])

    async def close(self, key: str) -> list[str] | None:
        """Return the jobs that have yet to end, or None if there is no such session."""
        # Newest first, so that none of them comes to the front of the line and starts.
        line, run = KEY["line"] + key, self._control.run
        while await self._control.call("ZCARD", line) > _FEW_TURNS:
            waiting = await self._control.call("ZREVRANGE", line, 0, _FEW_TURNS - 1)
            await asyncio.gather(*(run("kill", it, "session_closed", "", "") for it in waiting))
            await self._control.call("ZREM", line, *waiting or [""])
        ids = await run("close_session", key)
        return None if ids is None else list(map(from_bytes, ids))

    async def answer(self, job_id: str) -> Answer:
        stored = await self._bulk.call("HGET", KEY["turn"] + job_id, "answer", retry_for=FOREVER)
        return _decode_answer(stored or b"{}")

    async def demand(self, key: str, turn_id: str) -> SessionDemand:
        setup, own = await self._control.call("HMGET", KEY["job"] + turn_id, "setup", "needs")
        stored = await self._control.call("HMGET", KEY["session"] + key, "needs", "limits")
        needs, limits = (from_bytes(each or b"") for each in stored)
        resources = in_user_units(read_amounts(from_bytes(own or b"") if setup else needs))
        return SessionDemand(resources, limits.split(",") if limits else [])

    async def processes(self, ids: Sequence[str]) -> set[str]:
        """Those among these jobs that are a session's process, and not one of its turns."""
        replies = [self._control.call("HEXISTS", KEY["job"] + each, "hosts") for each in ids]
        found = await asyncio.gather(*replies)
        return {each for each, is_process in zip(ids, found, strict=True) if is_process}


def _present(names: Sequence[str], values: Sequence[bytes | None]) -> dict[str, str]:
    pairs = zip(names, values, strict=True)
    return {name: value.decode(errors="replace") for name, value in pairs if value is not None}
