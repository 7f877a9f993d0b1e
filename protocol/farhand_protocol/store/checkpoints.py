"""What a worker does in Redis about its workspaces' checkpoints."""

import asyncio
from functools import partial
from typing import NamedTuple

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.connection.transport import Argument
from farhand_protocol.keys import KEY
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.store.facts import scan
from farhand_protocol.store.transactions import Step, expect, transact, write
from farhand_protocol.store.workspace_records import key_of, read_workspaces, unchanged


class Unsaved(NamedTuple):
    """A workspace that may have changed since its checkpoint, which has this digest."""

    name: str
    id: str
    digest: str
    uses: int
    time: int
    restoring: bool  # It has moved here, and has had no checkpoint since.


class LeftBehind(NamedTuple):
    """A copy of a workspace that has moved, with the digest of what it moved with."""

    name: str
    id: str
    digest: str


class CheckpointStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._transact = pipeline, partial(transact, pipeline)

    async def due(self, disk: str, *touched: str) -> tuple[list[Unsaved], list[LeftBehind]]:
        """`touched` names those that may have changed without a job."""
        for name in touched:
            await self._transact(
                expect(disk, "HGET", KEY["workspace"] + name, "disk"),
                ("HINCRBY", KEY["workspace"] + name, "uses", 1),
                ("SADD", KEY["unsaved"] + disk, name),
            )
        (now, spaces), flat = await asyncio.gather(
            self._on_disk("unsaved", disk),
            self._pipeline.call("HGETALL", KEY["left_behind"] + disk),
        )
        copies = zip(
            map(from_bytes, flat[::2]),
            (from_bytes(it).partition(" ") for it in flat[1::2]),
            strict=True,
        )
        return (
            [Unsaved(it.name, it.id, it.digest, it.uses, now, bool(it.restoring)) for it in spaces],
            [LeftBehind(name, copy, digest) for copy, (name, _, digest) in copies],
        )

    async def record(
        self, space: Unsaved, *, upload: str = "", digest: str = "", problem: str = ""
    ) -> None:
        """Without a digest nothing was looked at, and without an upload nothing had changed.

        After a move, a checkpoint from the old worker is rejected.
        """
        archive = upload.partition(":")[0]
        ending: list[Step] = [("end_upload", upload)] if upload else []
        while True:
            (_, found), is_stored = await asyncio.gather(
                read_workspaces(self._pipeline, [space.name]),
                self._pipeline.call("EXISTS", KEY["archive"] + archive),
            )
            if not (stored := found.get(space.name)) or stored.id != space.id:
                if ending:
                    await self._transact(*ending)
                return
            if digest and archive and not is_stored:
                digest, problem = "", "Redis lost its files during the upload"
            guards = (
                *unchanged(stored, "checkpoint"),
                expect(is_stored, "EXISTS", KEY["archive"] + archive),
            )
            saving = _saving(stored, space, archive, digest, problem)
            if await self._transact(*guards, *saving, *ending):
                # After a change it is looked at once more, for what a process was still writing.
                if not upload:
                    unused = expect(space.uses or "", "HGET", key_of(stored), "uses")
                    await self._transact(unused, ("SREM", KEY["unsaved"] + stored.disk, space.name))
                return

    async def set_aside(self, disk: str, copy: LeftBehind, message: str) -> None:
        """The copy has been looked at. The message says where its unsaved changes are, if any."""
        copies = KEY["left_behind"] + disk
        note: Step = (
            "HSET",
            KEY["workspace"] + copy.name,
            "set_aside",
            message.encode(errors="replace"),
        )
        await self._transact(
            expect(1, "HEXISTS", copies, copy.id),
            ("HDEL", copies, copy.id),
            *[note] * bool(message),
        )

    async def let_go(self, disk: str) -> None:
        """After a drain, its workspaces may move at once if all their work is saved."""
        _, spaces = await self._on_disk("on_disk", disk)
        await asyncio.gather(
            *(
                self._transact(*unchanged(each, "uses"), ("HSET", key_of(each), "drained", 1))
                for each in spaces
                if each.is_saved
            )
        )

    async def _on_disk(self, index: str, disk: str) -> tuple[int, list[WorkspaceFacts]]:
        names = await scan(self._pipeline, KEY[index] + disk)
        now, found = await read_workspaces(self._pipeline, names) if names else (0, {})
        return now, [each for each in found.values() if each.disk == disk]


def _saving(
    stored: WorkspaceFacts, seen: Unsaved, archive: str, digest: str, problem: str
) -> list[Step]:
    fields: dict[str, Argument] = {"saved_uses": seen.uses}
    fields["checkpoint_problem"] = problem.encode(errors="replace")
    steps: list[Step] = []
    if digest and archive:
        fields |= {"checkpoint": archive, "digest": digest}
        if archive != stored.checkpoint:
            steps = [("use", archive), *[("release", stored.checkpoint)] * bool(stored.checkpoint)]
    if digest and not problem:
        fields["checkpointed_at"] = seen.time
        steps.append(("HDEL", key_of(stored), "restoring"))
    return [write(key_of(stored), fields), *steps]
