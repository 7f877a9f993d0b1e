"""What a client can do in Redis with snapshots, and with a workspace as the source of a copy."""

import asyncio

import msgspec

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.checkpoints import Source
from farhand_protocol.model.errors import FarhandError, RequestRefused
from farhand_protocol.model.names import new_id
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.status import SnapshotStatus, from_milliseconds
from farhand_protocol.scheduling.rules import UPLOAD_EXPIRY
from farhand_protocol.store.checkpoints import read_checkpoint
from farhand_protocol.store.facts import scan
from farhand_protocol.store.layers import LayerStore
from farhand_protocol.store.transactions import Step, expect, milliseconds, transact
from farhand_protocol.store.workspace_records import read_workspaces, unchanged


class Snapshot(msgspec.Struct, frozen=True):
    source: Source
    workspace: str
    user: str
    created_at: int


class SnapshotStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._layers = pipeline, LayerStore(pipeline)

    async def pin(self, name: str) -> tuple[Source, str, str]:
        """A workspace's latest checkpoint, its disk, and a pin that keeps it for a minute."""
        while True:
            (now, found), env = await asyncio.gather(
                read_workspaces(self._pipeline, [name]),
                self._pipeline.call("HGET", KEY["workspace"] + name, "env"),
            )
            if not ((space := found.get(name)) and space.latest):
                raise RequestRefused(f"workspace {name} has been removed meanwhile")
            own = {"checkpoint": space.latest, "env": from_bytes(env or b"{}")}
            source = msgspec.convert(msgspec.structs.asdict(space) | own, Source)
            pin = f"{space.latest}:{new_id()}"
            steps = (
                ("use_checkpoint", space.latest),
                ("ZADD", KEY["pins"], now + UPLOAD_EXPIRY, pin),
            )
            if await transact(self._pipeline, *unchanged(space, "latest"), *steps):
                return source, space.disk, pin

    async def unpin(self, pin: str) -> None:
        await transact(self._pipeline, ("unpin", pin))

    async def create(self, name: str, source: Source, user: str) -> Snapshot:
        now, key = milliseconds(await self._pipeline.call("TIME")), KEY["snapshot"] + name
        own = msgspec.structs.replace(source, name=name)
        record = msgspec.json.encode(snapshot := Snapshot(own, source.name, user, now))
        steps = [*using(source), ("SET", key, record), ("SADD", KEY["snapshots"], name)]
        is_free = expect(0, "EXISTS", key, KEY["workspace"] + name)
        # After a lost reply it exists, as this very record.
        if not await transact(self._pipeline, is_free, *steps) and (
            await self._pipeline.call("GET", key) != record
        ):
            await self.require_free(name)
            raise RequestRefused(f"workspace {source.name} has been removed meanwhile")
        return snapshot

    async def names(self) -> list[str]:
        return sorted(await scan(self._pipeline, KEY["snapshots"]))

    async def require_free(self, name: str) -> None:
        for kind in ("snapshot", "workspace"):
            if await self._pipeline.call("EXISTS", KEY[kind] + name):
                raise name_taken(name, kind)

    async def find(self, name: str) -> Snapshot | None:
        stored = await self._pipeline.call("GET", KEY["snapshot"] + name)
        try:
            return msgspec.json.decode(stored, type=Snapshot) if stored else None
        except msgspec.MsgspecError:
            raise FarhandError(f"the record of snapshot {name} is damaged") from None

    async def read(self) -> list[SnapshotStatus]:
        found = await asyncio.gather(*map(self.find, await self.names()))
        return await asyncio.gather(*(self.describe(each) for each in found if each))

    async def describe(self, snapshot: Snapshot) -> SnapshotStatus:
        source = snapshot.source
        layers = (await read_checkpoint(self._pipeline, source.checkpoint)).layers
        places = await self._layers.locate(each.id for each in layers)
        held = [each for each in layers if not places[each.id].is_stored]
        away = [each for each in held if not places[each.id].is_available]
        names = "; ".join(dict.fromkeys(each.holds for each in away or held if each.holds))
        has_store = await self._pipeline.call("HEXISTS", KEY["store"], "url")
        advice = "until the store takes it" if has_store else "for want of a store"
        where = "a worker that is not online" if away else f"workers' disks, {advice}"
        return SnapshotStatus(
            name=source.name,
            workspace=snapshot.workspace,
            user=snapshot.user,
            queue=source.queue,
            created_at=from_milliseconds(snapshot.created_at),
            size=sum(each.size for each in layers),
            state="unreachable" if away else "ready",
            message=f"some of it is only on {where}: {names}" if held else None,
        )

    async def remove(self, snapshot: Snapshot) -> None:
        source = snapshot.source
        key = KEY["snapshot"] + source.name
        await transact(
            self._pipeline,
            expect(msgspec.json.encode(snapshot), "GET", key),
            *(("DEL", key), ("SREM", KEY["snapshots"], source.name)),
            ("release_checkpoint", source.checkpoint),
            *[("release", source.context)] * bool(source.context),
        )


def using(source: Source) -> list[Step]:
    """A guard that it still exists, and one use each of its checkpoint and its Dockerfile."""
    exists = expect(1, "EXISTS", KEY["checkpoint"] + source.checkpoint)
    steps: list[Step] = [exists, ("use_checkpoint", source.checkpoint)]
    return steps + [("use", source.context)] * bool(source.context)


def name_taken(name: str, kind: str) -> RequestRefused:
    return RequestRefused(
        f"{kind} {name} exists already, and workspaces and snapshots share one set of names; "
        f"choose another, or remove it with `farhand {kind} rm {name}`"
    )
