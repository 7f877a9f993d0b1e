"""Makes one checkpoint of a workspace: packs its changes, stores what it can, and records that."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from farhand_protocol.model.checkpoints import Checkpoint, Layer
from farhand_protocol.model.errors import FarhandError, RedisUnavailable
from farhand_protocol.model.sandbox import CAN_SANDBOX, HAS_USERS
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.store.checkpoints import LeftBehind, Saved
from farhand_protocol.store.layers import Room, Upload
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.process.cancelling import in_thread
from farhand_worker.sandbox.machine import read_machine
from farhand_worker.workspaces.background import Background
from farhand_worker.workspaces.checkpoints.conversation_keeper import ConversationKeeper
from farhand_worker.workspaces.checkpoints.layer_files import LayerFiles
from farhand_worker.workspaces.checkpoints.parts import UPPER
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.tools import Tools

_NO_ROOM = "Redis has no room (see `farhand store set`, and `worker --max-data`)"
# While processes run, a file can move past a scan. So one that is asked for looks again this often.
_MOST_LOOKS = 3


class Saver:
    def __init__(
        self,
        store: WorkerStore,
        tools: Tools,
        files: LayerFiles,
        background: Background,
        conversations: ConversationKeeper,
    ) -> None:
        self._store, self._tools, self._files = store, tools, files
        self._background, self._conversations = background, conversations
        self._reserved: list[int] = []

    async def save(
        self, space: WorkspaceFacts, time: int, *, is_asked: bool, looks: bool
    ) -> tuple[str, bool]:
        """Returns why it has no whole checkpoint or "", and whether all of that is stored.

        Unless it `looks`, nothing has changed.
        """
        home, record = Home(self._tools.disk.path / space.id), self._store.checkpoints.record
        # What has not been restored in full must never replace its checkpoint.
        if not home.files.exists() or (space.restoring and not home.restored.exists()):
            problem = "" if space.restoring or not space.made else f"it has no folder: {home.files}"
            await record(space, time, None, problem)
            return problem, True
        saved = None
        was_busy = self._background.is_busy(space.id)
        try:
            with ExitStack() as held:
                layers, problem = await self._layers_of(space), ""
                for _ in range(_MOST_LOOKS if is_asked and was_busy else looks or not layers):
                    before = layers
                    layers, problem = await self._pack(home, layers, held, is_asked)
                    if layers == before:
                        break
                saved = await self._store_layers(home, layers, was_busy, held)
                if not await record(space, time, saved, problem):
                    raise FarhandError("Redis has not taken its checkpoint; it may have moved")
        except RedisUnavailable:
            raise
        except (FarhandError, OSError) as error:
            if not await record(space, time, None, problem := str(error)):
                return problem, False  # It has moved, or has been removed.
        if problem and problem != space.checkpoint_problem:
            log.warning("workspace %s has no whole checkpoint: %s", space.name, problem)
        return problem, bool(saved and not saved.held)

    async def differs(self, copy: LeftBehind) -> bool:
        """Whether it may have changes that did not move."""
        if not (home := Home(self._tools.disk.path / copy.id)).files.exists():
            return False
        try:
            await self._conversations.copy(home)
            details = {"stack": copy.stack, "hidden": self._conversations.unmasked(home)}
            shown = self._tools.parts_of(home)
            return bool(
                (await self._tools.run_step("compare", home, None, shown, **details))["differs"]
            )
        except (FarhandError, OSError):
            return True

    async def _layers_of(self, space: WorkspaceFacts) -> list[Layer]:
        """Those that the next one can build on: none, unless this worker could restore them all."""
        try:
            layers = (await self._store.checkpoints.read(space.latest)).layers
        except RedisUnavailable:
            raise
        except FarhandError:
            return []
        places = await self._store.layers.locate(each.id for each in layers)
        return layers if all(places[it].is_sound or self._files.has(it) for it in places) else []

    async def _pack(
        self, home: Home, layers: list[Layer], held: ExitStack, is_asked: bool
    ) -> tuple[list[Layer], str]:
        await self._conversations.copy(home)
        details: dict[str, Any] = {
            "layers": [each.id for each in layers],
            "hidden": self._conversations.unmasked(home),
            "mapped": await self._background.mapped_files(home.root.name),
            "room": None if await self._store.archives.has_store() else await self._room(layers),
            "nice": 0 if is_asked else 10,
        }
        with self._files.draft() as draft:
            shown = self._tools.parts_of(home)
            report = await self._tools.run_step("save", home, draft, shown, **details)
            held.enter_context(self._files.using([each["id"] for each in report["layers"]]))
            for each in sorted(report["layers"], key=lambda it: -it["offset"]):
                new = _as_layer(each)  # Its id names a file.
                each["size"] = await in_thread(self._files.keep, draft, new.id, each["offset"])
        unreadable = report["unreadable"] and f"it cannot read {report['unreadable']}"
        return layers[: report["keep"]] + list(map(_as_layer, report["layers"])), unreadable

    async def _room(self, layers: Sequence[Layer]) -> list[tuple[int, int]]:
        """For edits and for other files, by how many of these layers stay."""
        room, places = await asyncio.gather(
            self._store.layers.room(), self._store.layers.locate(each.id for each in layers)
        )
        sizes = [each.size * places[each.id].is_stored for each in layers]
        kept = (sum(sizes[:count]) for count in range(len(layers) + 1))
        return [(room.left(it, for_edits=True), room.left(it, for_edits=False)) for it in kept]

    async def _store_layers(
        self, home: Home, layers: list[Layer], was_busy: bool, held: ExitStack
    ) -> Saved:
        places = await self._store.layers.locate(each.id for each in layers)
        has_store = await self._store.archives.has_store()
        own = sum(each.size for each in layers if places[each.id].is_stored)
        uploads, unstored, cause = list[Upload](), list[Layer](), ""
        waiting = {each.id: each for each in layers if not places[each.id].is_sound}
        for layer in sorted(waiting.values(), key=lambda each: each.is_extra):
            try:
                if has_store and cause:
                    raise FarhandError(cause)
                if not has_store:
                    self._reserve(await self._store.layers.room(), layer, own, held)
                upload = await self._files.upload(layer.id, has_store=has_store)
            except RedisUnavailable:
                raise
            except FarhandError as error:
                unstored.append(layer)
                cause = str(error) if has_store else _NO_ROOM
                continue
            own += layer.size
            if places[layer.id].exists:
                await self._store.layers.note_stored(upload)
            else:
                uploads.append(upload)
                # The later layers may take longer than an upload lasts by itself.
                held.callback(
                    asyncio.create_task(self._store.archives.keep_renewing(upload.id)).cancel
                )
        checkpoint, abilities = self._describe(home, layers)
        largest = max(unstored, key=lambda each: each.size, default=None)
        names = (largest and largest.holds) or "its latest changes"
        return Saved(
            checkpoint,
            abilities,
            uploads,
            held=[each.id for each in unstored],
            is_restorable=all(each.is_extra for each in unstored),
            only_on_disk=cause and f"{names} could not be stored: {cause}",
            was_busy=was_busy,
        )

    def _reserve(self, room: Room, layer: Layer, own: int, held: ExitStack) -> None:
        """Until Redis counts it, so that checkpoints side by side do not take the same room."""
        room = room._replace(used_by_all=room.used_by_all + sum(self._reserved))
        if layer.size > room.left(own, for_edits=layer.has_edits or not layer.is_extra):
            raise FarhandError(_NO_ROOM)
        self._reserved.append(layer.size)
        held.callback(self._reserved.remove, layer.size)

    def _describe(self, home: Home, layers: list[Layer]) -> tuple[Checkpoint, list[str]]:
        own, copies = home.root.name, self._tools.copies
        if not self._tools.sandbox_parts(own):
            return Checkpoint(layers, path=_path_of(home.root, copies.view_of(own))), []
        if not (machine := read_machine(copies.folder_of(own, UPPER).parent)):
            return Checkpoint(layers), [CAN_SANDBOX]
        abilities = [HAS_USERS] * (machine.first_uid is not None)
        return Checkpoint(layers, machine=msgspec.json.encode(machine).decode()), abilities


def _path_of(root: Path, view: list[tuple[str, str]] | None) -> str:
    return view[0][1] if view else str(root)


def _as_layer(report: dict[str, Any]) -> Layer:
    try:
        return msgspec.convert(report, Layer)
    except msgspec.ValidationError as error:
        raise FarhandError(f"the process that packs it gave a wrong answer: {error}") from None
