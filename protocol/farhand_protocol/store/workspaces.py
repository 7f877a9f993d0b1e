"""What a client can do with workspaces in Redis."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import msgspec

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.errors import InvalidInput, RequestRefused
from farhand_protocol.model.spec import from_bytes, to_bytes
from farhand_protocol.model.status import WorkspaceStatus, from_milliseconds
from farhand_protocol.store.salvage import load, reader

# Seconds. Until its set-up is submitted, a creation fails if `settle` is not called for so long.
CREATION_LEASE = 30
INTERRUPTED = "its creation was interrupted"  # The message that it then has.
_IDLE_EXPIRY, _MOVE_AFTER = 3_600_000, 120_000
_PAGE = 500

_Time = Annotated[int, msgspec.Meta(ge=0, le=10**14)]


class _Workspace(msgspec.Struct):
    name: str = ""
    id: str = ""
    state: str = "failed"
    message: str | None = None
    queue: str = ""
    user: str | None = None
    worker: str | None = None
    worker_id: str | None = None
    data: str = ""
    running: int = 0
    used_at: _Time = 0
    checkpointed_at: _Time = 0
    checkpoint_problem: str = ""
    set_aside: str = ""
    sandbox: str = ""
    secrets: str = ""
    uses: int = 0
    saved_uses: int = 0
    settled_uses: int | None = None


class StoredWorkspace(NamedTuple):
    id: str  # Its folder's name. A later workspace of the same name has another.
    worker_id: str | None  # None while no live worker has it.
    status: WorkspaceStatus
    uses: int  # How many of its jobs have ended.
    saved_uses: int  # How many had when its worker last tried to make a checkpoint.
    checkpoint_problem: str
    settled_uses: int | None  # How many had when its creation ended.
    set_aside: str  # Says where a move left changes behind, if it did.


class MadeWith(NamedTuple):
    """The options of a workspace that its status does not show."""

    env: dict[str, str]  # See `encode_variables`.
    route: str
    idle_expiry: int  # In milliseconds, as is the next.
    move_after: int
    setups: list[str] | None  # None if they were never recorded.


class NewWorkspace(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields that a workspace's record starts with."""

    queue: str
    user: str
    env: str  # See `encode_variables`.
    setups: str  # Digests of its set-up's text, and of its source's, with spaces between them.
    route: str = ""
    needs: str = ""
    idle_expiry: int | None = None  # In milliseconds, as is the next.
    move_after: int | None = None
    sandbox: str = ""  # As JSON.
    secrets: str = ""  # With spaces between them.
    is_for_job: bool = False  # A job's --sync makes it. This is not stored.


class NoWorker(Exception):
    """No worker could keep the workspace."""


def encode_variables(env: Mapping[str, str]) -> str:
    """In hexadecimal, since Lua's JSON cannot hold bytes that are not UTF-8."""
    return json.dumps({to_bytes(k).hex(): to_bytes(v).hex() for k, v in env.items()})


class Created(NamedTuple):
    source_id: str | None  # For a fork.


_decode = reader(_Workspace)


class WorkspaceStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def create(
        self,
        name: str,
        token: str,
        wanted: NewWorkspace,
        source: str | None = None,
        first_route: str = "",
    ) -> Created | None:
        """None if it exists. It is `creating` until `settle` says otherwise, with this token.

        Its first worker must also have the labels of `first_route`.
        """
        fields, lease = msgspec.json.encode(wanted), 1000 * CREATION_LEASE
        arguments = (name, token, fields, source or "", lease, first_route)
        match await self._pipeline.run("create_workspace", *arguments):
            case [b"created", *ids]:
                return Created(ids[0].decode() if ids and ids[0] else None)
            case [b"no_worker"]:
                raise NoWorker
            case [b"no_source"]:
                raise await self.missing(source or "")
            case [b"source_unready"]:
                raise RequestRefused(f"workspace {source} is not ready, so it cannot be forked")
            case [b"source_away"]:
                raise RequestRefused(f"the worker that has workspace {source} is not online")
        return None

    async def settle(
        self,
        name: str,
        token: str,
        state: Literal["creating", "ready", "failed"],
        cause: str = "",
        *,
        setup_job: str = "",
    ) -> bool:
        """False if it has been removed. Once `setup_job` exists, its end settles the workspace."""
        arguments = (name, token, state, cause.encode(errors="replace"), 1000 * CREATION_LEASE)
        return bool(await self._pipeline.run("settle_workspace", *arguments, setup_job))

    async def read(self, *names: str) -> list[StoredWorkspace]:
        """Those of them that exist, or with no name all, by name."""
        names = names or tuple(await self._pipeline.call("SMEMBERS", KEY["workspaces"]))
        found = list[StoredWorkspace]()
        for start in range(0, len(names), _PAGE):
            page = await self._pipeline.run("workspaces", *names[start : start + _PAGE])
            found += map(_stored, page)
        return sorted(found, key=lambda each: each.status.name)

    async def find(self, name: str) -> StoredWorkspace:
        if not (found := await self.read(name)):
            raise await self.missing(name)
        return found[0]

    async def missing(self, name: str) -> InvalidInput:
        """The error for a name that no workspace has. It suggests the nearest."""
        from difflib import get_close_matches  # Slow to import.

        stored = await self._pipeline.call("SMEMBERS", KEY["workspaces"])
        names = {each.lower(): each for each in map(from_bytes, stored) if each != name}
        nearest = get_close_matches(name.lower(), names, 1)
        return InvalidInput(
            f"no such workspace: {name} (`farhand workspace ls` lists them, and "
            f"`farhand workspace create {name}` makes it)"
            + (f". Did you mean {names[nearest[0]]!r}?" if nearest else "")
        )

    async def made_with(self, name: str) -> MadeWith:
        env, route, idle_expiry, move_after, setups = await self._pipeline.call(
            "HMGET", KEY["workspace"] + name, *MadeWith._fields
        )
        return MadeWith(
            json.loads(env or "{}"),
            from_bytes(route or b""),
            int(idle_expiry or _IDLE_EXPIRY),
            int(move_after or _MOVE_AFTER),
            None if setups is None else from_bytes(setups).split(),
        )

    async def has_unseen_copy(self, name: str) -> bool:
        """Whether it moved before all was saved, off a worker that has not been back since."""
        copies = await self._pipeline.call("HGET", KEY["workspace"] + name, "unsaved_copies")
        for disk, copy in map(str.split, from_bytes(copies or b"").splitlines()):
            if await self._pipeline.call("HEXISTS", KEY["left_behind"] + disk, copy):
                return True
        return False

    async def remove(self, space: StoredWorkspace, *, most_uses: int | None = None) -> bool:
        """False if it stays, because more than `most_uses` of its jobs have ended."""
        arguments = space.status.name, space.id, "" if most_uses is None else most_uses
        return bool(await self._pipeline.run("remove_workspace", *arguments))


def other_queue(name: str, queue: str, asked: str) -> RequestRefused:
    return RequestRefused(
        f"workspace {name} runs all its jobs in the queue {queue}; leave out -q {asked}, "
        f"or make another with `farhand workspace create NAME -q {asked}`"
    )


def _stored(record: bytes) -> StoredWorkspace:
    space = _decode(record)
    data = load(space.data)
    unsaved = space.checkpoint_problem and f"its work is not saved: {space.checkpoint_problem}"
    status = WorkspaceStatus(
        name=space.name,
        state=space.state,
        message="; ".join(filter(None, (space.message, unsaved, space.set_aside))) or None,
        worker=space.worker,
        path=os.path.join(data, space.id, "files") if isinstance(data, str) else None,
        queue=space.queue,
        running=space.running,
        used_at=from_milliseconds(space.used_at),
        checkpointed_at=from_milliseconds(saved) if (saved := space.checkpointed_at) else None,
        sandbox=sandbox if isinstance(sandbox := load(space.sandbox), dict) else None,
        secrets=space.secrets.split(),
        user=space.user,
    )
    return StoredWorkspace(
        space.id,
        space.worker_id,
        status,
        space.uses,
        space.saved_uses,
        space.checkpoint_problem,
        space.settled_uses,
        space.set_aside,
    )
