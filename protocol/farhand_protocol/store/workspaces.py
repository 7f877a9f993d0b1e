"""What a client can do with workspaces in Redis."""

import asyncio
import json
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.connection.transport import Argument
from farhand_protocol.keys import KEY
from farhand_protocol.model.checkpoints import Source
from farhand_protocol.model.errors import InvalidInput, RequestRefused
from farhand_protocol.model.sandbox import (
    SandboxSpec,
    abilities_for,
    add_abilities,
    decode_sandbox,
    encode_sandbox,
)
from farhand_protocol.model.spec import from_bytes, to_bytes
from farhand_protocol.model.status import WorkspaceStatus, from_milliseconds
from farhand_protocol.model.units import format_duration
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.scheduling.rules import SILENT_AFTER
from farhand_protocol.store.facts import read_owned, scan
from farhand_protocol.store.salvage import load, load_pairs
from farhand_protocol.store.snapshots import name_taken
from farhand_protocol.store.transactions import Step, expect, transact, write
from farhand_protocol.store.workspace_records import (
    copies_of,
    first_id,
    key_of,
    read_workspaces,
    removal,
    tell_scheduler,
    unchanged,
)

# Seconds. Until its set-up is submitted, a creation fails if `settle` is not called for so long.
CREATION_LEASE = 30
INTERRUPTED = "its creation was interrupted"  # The message that it then has.

# In seconds. That is time enough for a worker to take over from a scheduler that has died.
_PLACED_WITHIN = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
_SHOWN_LAG = 10_000  # In milliseconds.


class StoredWorkspace(NamedTuple):
    id: str  # Its folder's name. A later workspace of the same name has another.
    worker_id: str | None  # None while no live worker has it.
    status: WorkspaceStatus
    uses: int  # How many of its jobs have ended.
    saved_uses: int  # How many had when its worker last tried to make a checkpoint.
    checkpoint_problem: str
    settled_uses: int | None  # How many had when its creation ended.
    set_aside: str  # Says where a move left changes behind, if it did.
    only_on_disk: str = ""  # Names what its checkpoint lacks, with the cause.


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
    context: str = ""  # The archive of its --dockerfile.
    secrets: str = ""  # With spaces between them.
    tags: str = ""  # As JSON.
    needs_whole: int = 0  # Its jobs fail once a move may have lost any of its work.
    is_for_job: bool = False  # A job's --sync makes it. This is not stored.


class NoWorker(Exception):
    """No worker could keep the workspace."""


def encode_variables(env: Mapping[str, str]) -> str:
    """In hexadecimal, since Lua's JSON cannot hold bytes that are not UTF-8."""
    return json.dumps({to_bytes(k).hex(): to_bytes(v).hex() for k, v in env.items()})


class Fork(NamedTuple):
    source: Source
    near: str  # The disk that has the source, if that is a workspace.
    is_shared: bool  # Other copies of the same source are likely to follow.


class WorkspaceStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def create(
        self,
        name: str,
        token: str,
        wanted: NewWorkspace,
        fork: Fork | None = None,
        first_route: str = "",
    ) -> bool:
        """False if it exists. It is `creating` until `settle` says otherwise, with this token.

        Its first worker must also have the labels of `first_route`.
        """
        own_id, key = f"{name}-{token}", KEY["workspace"] + name
        (now, known), former, is_snapshot = await asyncio.gather(
            read_workspaces(self._pipeline, [name]),
            self._pipeline.call("GET", KEY["former_sandbox"] + name),
            self._pipeline.call("EXISTS", KEY["snapshot"] + name),
        )
        if is_snapshot:
            raise name_taken(name, "snapshot")
        if name in known:
            return False
        fields = msgspec.to_builtins(wanted) | {"first_route": first_route, "placing": 1}
        fields |= {"id": own_id, "state": "creating", "used_at": now}
        steps: list[Step] = [("SADD", KEY["workspaces"], name), *tell_scheduler(name)]
        if not fields.pop("is_for_job", False):
            steps.append(("DEL", KEY["former_sandbox"] + name))
        elif former and not wanted.sandbox:  # A job's --sync must not thereby leave its sandbox.
            fields |= _with_former_sandbox(wanted.route, from_bytes(former))
        guards = [expect("", "HGET", key, "id"), expect(0, "EXISTS", KEY["snapshot"] + name)]
        if fork:
            fields, checkpoint = _inherit(fork, fields, now), fork.source.checkpoint
            guards.append(expect(1, "EXISTS", KEY["checkpoint"] + checkpoint))
            steps += [("use_checkpoint", checkpoint)] * 2  # As its `latest` and its `checkpoint`.
        if context := fields.get("context"):
            if await self._pipeline.call("EXISTS", KEY["archive"] + context):
                steps.append(("use", context))
            else:  # A worker that has built it needs none.
                del fields["context"]
        creation = write(key, fields | {"creating_until": now + 1000 * CREATION_LEASE})
        await transact(self._pipeline, *guards, creation, *steps)
        if not (space := await self._await_worker(name)) or first_id(space.id) != own_id:
            if fork and not await self._pipeline.call("EXISTS", KEY["checkpoint"] + checkpoint):
                raise RequestRefused(f"{fork.source.name} has been removed meanwhile")
            return False
        if not space.disk:
            await transact(self._pipeline, *removal(space))
            raise NoWorker
        return True

    async def find_worker(self, name: str) -> WorkspaceFacts | None:
        """Ask the scheduler to move the workspace if its worker has gone, and return its record."""
        if (space := await self._read_one(name)) and not space.holder:
            await transact(self._pipeline, *unchanged(space), ("HSET", key_of(space), "placing", 1))
            return await self._await_worker(name)
        return space

    async def track(self, job_id: str, *, give_up: bool = False) -> str:
        """For a job that needs no slot. Returns an answer that lua/client/track.lua lists."""
        return from_bytes(await self._pipeline.run("track", job_id, int(give_up)))

    async def _await_worker(self, name: str) -> WorkspaceFacts | None:
        """Until the scheduler has answered. Each look asks again, in case another takes over."""
        pause, deadline = _FIRST_PAUSE, time.monotonic() + _PLACED_WITHIN
        fleet = ("EXISTS", KEY["scheduler"]), ("ZREVRANGE", KEY["leases"], 0, 0)
        while True:
            (*_, is_led, latest), (now, found) = await asyncio.gather(
                transact(self._pipeline, *tell_scheduler(name), *fleet),
                read_workspaces(self._pipeline, [name]),
            )
            space: WorkspaceFacts | None = found.get(name)
            if not (space and space.placing) or time.monotonic() > deadline:
                return space
            if not is_led:
                record = KEY["worker"] + from_bytes(b"".join(latest))
                renewed_at = await self._pipeline.call("HGET", record, "renewed_at")
                if now - int(renewed_at or 0) > SILENT_AFTER:
                    return space
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    async def _read_one(self, name: str) -> WorkspaceFacts | None:
        return (await self._read([name]))[1].get(name)

    async def _read(self, names: Sequence[str]) -> tuple[int, dict[str, WorkspaceFacts]]:
        reaping, reading = (
            transact(self._pipeline, ("reap",)),
            read_workspaces(self._pipeline, names),
        )
        now, found = (await asyncio.gather(reaping, reading))[1]
        return now, found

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
        while True:
            now, found = await read_workspaces(self._pipeline, [name])
            if not (space := found.get(name)) or space.id != f"{name}-{token}":
                return False
            fields: dict[str, Argument] = {"state": state, "settled_uses": space.uses}
            fields |= {"message": cause.encode(errors="replace")}
            fields |= {"creating_until": now + 1000 * CREATION_LEASE}
            fields |= {"ready_at": now} if state == "ready" and not space.ready_at else {}
            fields |= {"setup_job": setup_job} if setup_job else {}
            steps = *unchanged(space, "state", "uses"), write(key_of(space), fields)
            if space.state == "ready" or await transact(
                self._pipeline, *steps, *tell_scheduler(name)
            ):
                return True

    async def read(self, *names: str) -> list[StoredWorkspace]:
        """Those of them that exist, or with no name all, by name."""
        now, found = await self._read(names or await scan(self._pipeline, KEY["workspaces"]))
        workers = {each.worker_id for each in found.values() if each.worker_id}
        owned = await asyncio.gather(
            *(self._pipeline.call("HVALS", KEY["owned"] + it) for it in workers)
        )
        attempts = (read_owned(each) for of_worker in owned for each in of_worker)
        running = Counter(each.workspace for each in attempts if each.kind != "host")
        return [_stored(found[name], running[name], now) for name in sorted(found)]

    async def find(self, name: str) -> StoredWorkspace:
        if not (found := await self.read(name)):
            raise await self.missing(name)
        return found[0]

    async def missing(self, name: str) -> InvalidInput:
        """The error for a name that no workspace has. It suggests the nearest."""
        from difflib import get_close_matches  # Slow to import.

        if await self._pipeline.call("EXISTS", KEY["snapshot"] + name):
            return InvalidInput(f"{name} is a snapshot, and nothing runs in one; use --from {name}")
        names = {
            it.lower(): it for it in await scan(self._pipeline, KEY["workspaces"]) if it != name
        }
        nearest = get_close_matches(name.lower(), names, 1)
        return InvalidInput(
            f"no such workspace: {name} (`farhand workspace ls` lists them, and "
            f"`farhand workspace create {name}` makes it)"
            + (f". Did you mean {names[nearest[0]]!r}?" if nearest else "")
        )

    async def made_with(self, name: str) -> MadeWith:
        space = await self._read_one(name) or WorkspaceFacts()
        env = from_bytes(await self._pipeline.call("HGET", key_of(space), "env") or b"")
        setups = None if space.setups is None else space.setups.split()
        return MadeWith(load_pairs(env), space.route, space.idle_expiry, space.move_after, setups)

    async def has_unseen_copy(self, name: str) -> bool:
        """Whether it moved before all was saved, off a worker that has not been back since."""
        copies = await self._pipeline.call("HGET", KEY["workspace"] + name, "unsaved_copies")
        for disk, copy in copies_of(from_bytes(copies or b"")):
            if await self._pipeline.call("HEXISTS", KEY["left_behind"] + disk, copy):
                return True
        return False

    async def remove(self, space: StoredWorkspace, *, most_uses: int | None = None) -> bool:
        """False if it stays, because more than `most_uses` of its jobs have ended."""
        while (now := await self._read_one(space.status.name)) and first_id(now.id) == first_id(
            space.id
        ):
            if most_uses is not None and now.uses > most_uses:
                return False
            last_on_disk = expect(0, "EXISTS", KEY["on_disk"] + now.disk)
            removed, _ = await asyncio.gather(
                transact(self._pipeline, *removal(now)),
                transact(self._pipeline, last_on_disk, ("HDEL", KEY["disks_seen"], now.disk)),
            )
            if removed:
                break
        return True


def _with_former_sandbox(route: str, stored: str) -> dict[str, str]:
    """The fields that a workspace gets from an earlier one of its name. This one is synced."""
    sandbox = msgspec.structs.replace(decode_sandbox(stored) or SandboxSpec(), in_workdir=False)
    route = add_abilities(route, abilities_for(sandbox, ()))
    return {"sandbox": encode_sandbox(sandbox), "route": route, "context": sandbox.dockerfile or ""}


def _inherit(fork: Fork, own: dict[str, Any], now: int) -> dict[str, Any]:
    """The first fields of a fork's record."""
    source, fields = fork.source, msgspec.structs.asdict(fork.source)
    del fields["name"]
    fields |= {name: own[name] for name in own if name != "queue"}
    fields["env"] = json.dumps(load_pairs(source.env) | load_pairs(own["env"]))
    fields["setups"] = None if source.setups is None else f"{source.setups} {own['setups']}"
    fields |= dict.fromkeys(("latest", "restoring"), source.checkpoint)
    fields |= {"checkpointed_at": now, "near": fork.near, "shares_source": +fork.is_shared}
    if own["setups"]:
        del fields["ready_at"]
    return {name: value for name, value in fields.items() if value}


def other_queue(name: str, queue: str, asked: str) -> RequestRefused:
    return RequestRefused(
        f"workspace {name} runs all its jobs in the queue {queue}; leave out -q {asked}, "
        f"or make another with `farhand workspace create NAME -q {asked}`"
    )


def _stored(space: WorkspaceFacts, running: int, now: int) -> StoredWorkspace:
    is_away = space.made and space.state == "ready" and not space.worker_id
    data, sandbox = load(space.data), load(space.sandbox)
    if isinstance(sandbox, dict):
        sandbox.pop("in_workdir", None)  # It follows from the options, and is none itself.
    notes = space.message, _unsaved(space, now), space.missing, space.set_aside
    status = WorkspaceStatus(
        name=space.name,
        state="unreachable" if is_away else space.state,
        message="; ".join(filter(None, notes)) or None,
        worker=space.worker,
        path=os.path.join(data, space.id, "files") if isinstance(data, str) else None,
        queue=space.queue,
        running=running,
        used_at=from_milliseconds(space.used_at),
        checkpointed_at=from_milliseconds(saved) if (saved := space.checkpointed_at) else None,
        sandbox=sandbox if isinstance(sandbox, dict) else None,
        image_digest=space.image_digest or None,
        secrets=space.secrets.split(),
        user=space.user,
        missing=space.missing or None,
        tags=load_pairs(space.tags),
    )
    return StoredWorkspace(
        space.id,
        space.worker_id,
        status,
        space.uses,
        space.saved_uses,
        space.checkpoint_problem or "",
        space.settled_uses,
        space.set_aside,
        space.only_on_disk,
    )


def _unsaved(space: WorkspaceFacts, now: int) -> str:
    if space.checkpoint_problem:
        return f"its work is not saved: {space.checkpoint_problem}"
    if space.only_on_disk:
        return f"some of its work is not saved: {space.only_on_disk}"
    lag = now - space.used_at
    if space.worker_id and space.made and space.saved_uses < space.uses and lag > _SHOWN_LAG:
        return f"its checkpoint is still due, {format_duration(lag // 1000)} after its last job"
    return ""
