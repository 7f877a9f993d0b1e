"""Where the layers of checkpoints are, and how much of Redis they may take."""

import asyncio
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.rules import DEFAULT_MOST
from farhand_protocol.store.transactions import Step, expect, milliseconds, transact

_HOLDER = "disk "
# Without a store: the shares of the budget that one workspace's layers may take, and all layers.
_SHARE_OF_ONE, _SHARE_OF_ALL = 0.25, 0.5


class Upload(NamedTuple):
    layer: str
    id: str
    bytes_in_redis: int


class Whereabouts(NamedTuple):
    exists: bool
    is_stored: bool
    disks: list[str]  # Those that hold it.
    online: list[str]  # Those of them that have a worker.
    away_for: float  # Milliseconds since the last of them had one.
    is_damaged: bool = False  # The store has lost or spoilt a chunk of it.

    @property
    def is_sound(self) -> bool:
        return self.is_stored and not self.is_damaged

    @property
    def is_available(self) -> bool:
        return self.is_stored or bool(self.online)


class Room(NamedTuple):
    """In bytes of Redis."""

    of_one: int
    of_all: int
    used_by_all: int

    def left(self, own: int, *, for_edits: bool) -> int:
        """For a workspace that has stored `own` bytes. Half of each limit is kept for edits."""
        share = 1 if for_edits else 0.5
        return int(min(share * self.of_one - own, share * self.of_all - self.used_by_all))


def holding(layer: str, disk: str) -> Step:
    return "HSET", KEY["layer"] + layer, _HOLDER + disk, 1


def storing(upload: Upload) -> Step:
    return "store_layer", upload.layer, upload.bytes_in_redis


class LayerStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def locate(self, layers: Iterable[str]) -> dict[str, Whereabouts]:
        ids = list(layers)
        return dict(zip(ids, await asyncio.gather(*map(self._locate, ids)), strict=True))

    async def room(self) -> Room:
        budget, used = await transact(
            self._pipeline, ("HGET", KEY["upkeep"], "budget"), ("GET", KEY["layer_bytes"])
        )
        size = int(budget or DEFAULT_MOST)
        return Room(int(_SHARE_OF_ONE * size), int(_SHARE_OF_ALL * size), int(used or 0))

    async def note_held(self, layer: str, disk: str) -> None:
        exists = expect(1, "EXISTS", KEY["layer"] + layer)
        await transact(self._pipeline, exists, holding(layer, disk))

    async def note_damaged(self, layer: str) -> None:
        """A workspace that has it then packs all its files again."""
        key = KEY["layer"] + layer
        await transact(self._pipeline, expect(1, "EXISTS", key), ("HSET", key, "damaged", 1))

    async def note_stored(self, upload: Upload) -> None:
        await transact(self._pipeline, storing(upload), ("end_upload", upload.id))

    async def _locate(self, layer: str) -> Whereabouts:
        flat = await self._pipeline.call("HGETALL", KEY["layer"] + layer)
        fields = [from_bytes(name) for name, _ in pairs(flat)]
        disks = [each.removeprefix(_HOLDER) for each in fields if each.startswith(_HOLDER)]
        if "stored" in fields or not disks:
            return Whereabouts(
                bool(fields), "stored" in fields, disks, [], inf, "damaged" in fields
            )
        *_, workers, seen, time = await transact(
            self._pipeline,
            ("reap",),
            *(("HMGET", KEY[name], *disks) for name in ("disks", "disks_seen")),
            ("TIME",),
        )
        online = [disk for disk, worker in zip(disks, workers, strict=True) if worker]
        away_for = 0 if online else milliseconds(time) - max(int(it or 0) for it in seen)
        return Whereabouts(True, False, disks, online, away_for)
