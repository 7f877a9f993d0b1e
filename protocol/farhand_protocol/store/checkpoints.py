"""What a worker does in Redis about its workspaces' checkpoints.

A workspace has two. Its `latest` is whole, but some of its layers may lie only on workers' disks.
Its `checkpoint` is the last one that can be restored after those workers have died.
"""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.connection.transport import Argument
from farhand_protocol.keys import KEY
from farhand_protocol.model.checkpoints import Checkpoint, stack_id
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import abilities_in, add_abilities
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.store.facts import scan
from farhand_protocol.store.layers import Upload, holding, storing
from farhand_protocol.store.transactions import Step, expect, transact, write
from farhand_protocol.store.workspace_records import (
    copies_of,
    key_of,
    read_workspaces,
    switching,
    unchanged,
)


class LeftBehind(NamedTuple):
    """A copy of a workspace that has moved, with the `stack_id` of what it moved with."""

    name: str
    id: str
    stack: str


class Saved(NamedTuple):
    """A workspace's new checkpoint, and where its layers are."""

    checkpoint: Checkpoint
    abilities: Sequence[str]  # What a worker needs in order to restore it.
    uploads: Sequence[Upload]
    held: Sequence[str]  # The layers that this worker has on its disk.
    is_restorable: bool  # Every layer is stored, but for extra ones.
    only_on_disk: str  # Names what is not stored, with the cause.
    was_busy: bool  # Processes ran there, and may have written more.


async def read_checkpoint(pipeline: Pipeline, checkpoint_id: str) -> Checkpoint:
    about = await pipeline.call("HGET", KEY["checkpoint"] + checkpoint_id, "about")
    try:
        return msgspec.json.decode(about or b"", type=Checkpoint)
    except msgspec.MsgspecError:
        raise FarhandError("its checkpoint is gone from Redis, or is damaged there") from None


def adding(checkpoint: Checkpoint) -> Step:
    """The step that stores it, and uses it once."""
    layers = " ".join(each.id for each in checkpoint.layers)
    return "add_checkpoint", checkpoint.id, msgspec.json.encode(checkpoint), layers


class CheckpointStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._transact = pipeline, partial(transact, pipeline)
        self.read = partial(read_checkpoint, pipeline)

    async def unsaved(self, disk: str) -> list[str]:
        return await scan(self._pipeline, KEY["unsaved"] + disk)

    async def find(self, disk: str, name: str) -> tuple[int, WorkspaceFacts | None]:
        """Redis's time, and the workspace if it is still on this disk."""
        now, found = await read_workspaces(self._pipeline, [name])
        if (space := found.get(name)) and space.disk == disk:
            return now, space
        elsewhere = expect(space.disk if space else "", "HGET", KEY["workspace"] + name, "disk")
        await self._transact(elsewhere, ("SREM", KEY["unsaved"] + disk, name))
        return now, None

    async def on_disk(self, disk: str) -> list[WorkspaceFacts]:
        names = await scan(self._pipeline, KEY["on_disk"] + disk)
        _, found = await read_workspaces(self._pipeline, names) if names else (0, {})
        return [each for each in found.values() if each.disk == disk]

    async def left_behind(self, disk: str) -> list[LeftBehind]:
        flat = list(
            map(from_bytes, await self._pipeline.call("HGETALL", KEY["left_behind"] + disk))
        )
        copies = zip(flat[::2], (it.partition(" ") for it in flat[1::2]), strict=True)
        return [LeftBehind(name, copy, stack) for copy, (name, _, stack) in copies]

    async def record(
        self, space: WorkspaceFacts, time: int, saved: Saved | None, problem: str = ""
    ) -> bool:
        """`space` is as it was before its files were looked at, at this `time`.

        Returns whether Redis has it. After a move, a checkpoint from the old worker is rejected.
        """
        fields: dict[str, Argument] = {"saved_uses": space.uses}
        fields["checkpoint_problem"] = problem.encode(errors="replace")
        uploads = saved.uploads if saved else ()
        # The upload of a layer keeps its archive, but no longer than a minute.
        guards = [expect(1, "EXISTS", KEY["archive"] + each.layer) for each in uploads]
        guards += unchanged(space, "latest", "checkpoint")
        steps = _saving(space, time, saved, fields) if saved else [write(key_of(space), fields)]
        steps.append(("SADD", KEY["unsaved"] + space.disk, space.name))  # If a job has ended since.
        is_taken, *_ = await asyncio.gather(
            self._transact(*guards, *steps),
            self.note_saved(space),
            *(self._transact(("end_upload", each.id)) for each in uploads),
        )
        if is_taken or not saved:
            return bool(is_taken)
        # If the reply was lost, the transaction was sent again, and its own change then failed it.
        stored = await self._pipeline.call("HMGET", key_of(space), "id", "latest", "latest_at")
        return [it and from_bytes(it) for it in stored] == [
            space.id,
            saved.checkpoint.id,
            str(time),
        ]

    def note_saved(self, space: WorkspaceFacts) -> asyncio.Future[object]:
        """It needs no further checkpoint, unless a job has ended since it was read."""
        return self._transact(
            *unchanged(space, "uses"),
            expect(space.uses, "HGET", key_of(space), "saved_uses"),
            ("SREM", KEY["unsaved"] + space.disk, space.name),
        )

    async def note_missing(self, name: str, workspace_id: str, missing: str) -> None:
        key = KEY["workspace"] + name
        await self._append(key, "missing", missing, expect(workspace_id, "HGET", key, "id"))

    async def note_loss(self, name: str, workspace_id: str) -> None:
        """It has moved without some of what it had, which the copy that it left may still have."""
        _, found = await read_workspaces(self._pipeline, [name])
        if (space := found.get(name)) and space.id == workspace_id and space.copies:
            disk, copy = copies_of(space.copies)[-1]
            await self._transact(
                *unchanged(space),
                ("HSET", key_of(space), "unsaved_copies", f"{space.unsaved_copies}{disk} {copy}\n"),
                ("HSET", KEY["left_behind"] + disk, copy, f"{name} "),
                ("chores", disk),
            )

    async def set_aside(self, disk: str, copy: LeftBehind, message: str) -> None:
        """The copy has been looked at. The message says where its unsaved changes are, if any."""
        copies = KEY["left_behind"] + disk
        if message:
            is_known = expect(1, "HEXISTS", copies, copy.id)
            await self._append(KEY["workspace"] + copy.name, "set_aside", message, is_known)
        await self._transact(("HDEL", copies, copy.id))

    async def let_go(self, space: WorkspaceFacts) -> None:
        """After a drain, it may move at once. Other workers must be able to get all its layers."""
        await self._transact(
            *unchanged(space, "uses", "latest"), ("HSET", key_of(space), "drained", 1)
        )

    async def _append(self, key: str, field: str, text: str, guard: Step) -> None:
        earlier, new = await self._pipeline.call("HGET", key, field), text.encode(errors="replace")
        if new not in (earlier or b""):
            await self._transact(
                guard, ("HSET", key, field, b"; ".join(filter(None, (earlier, new))))
            )


def _saving(
    space: WorkspaceFacts, time: int, saved: Saved, given: Mapping[str, Argument]
) -> list[Step]:
    checkpoint, fields = saved.checkpoint, dict(given)
    lacking = [it for it in saved.abilities if it not in abilities_in(space.route)]
    fields["route"] = add_abilities(space.route, lacking)
    fields["latest_at"] = time
    fields |= {"made": 1, "was_busy": +saved.was_busy}  # Its first job may still be running.
    fields["stack"] = stack_id(each.id for each in checkpoint.layers)
    fields["only_on_disk"] = saved.only_on_disk.encode(errors="replace")
    steps = [adding(checkpoint), *map(storing, saved.uploads)]
    steps += (holding(each, space.disk) for each in saved.held)
    steps += switching(space, "latest", checkpoint.id)
    if saved.is_restorable:
        fields["checkpointed_at"] = time
        steps += switching(space, "checkpoint", checkpoint.id)
    steps += ("release_checkpoint", checkpoint.id), ("HDEL", key_of(space), "restoring")
    return [*steps, write(key_of(space), fields)]
