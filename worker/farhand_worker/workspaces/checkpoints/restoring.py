"""Makes a fork, or a workspace that has moved here, for the first job that needs it."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from farhand_protocol.model.checkpoints import Checkpoint, Layer
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import SandboxSpec
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.status import format_time, from_milliseconds
from farhand_protocol.store.worker import WorkerStore, WorkspaceClaim
from farhand_worker.config.secret_files import read_secrets
from farhand_worker.job.attempt import Attempt
from farhand_worker.sandbox.machine import read_machine
from farhand_worker.sandbox.places import IMAGE
from farhand_worker.sandbox.tenant import Tenant
from farhand_worker.streams.masking import Masker
from farhand_worker.workspaces.checkpoints.cloning import Cloner, Model
from farhand_worker.workspaces.checkpoints.feeding import Feeder
from farhand_worker.workspaces.checkpoints.layer_files import LayerFiles
from farhand_worker.workspaces.checkpoints.parts import OF_SANDBOX, SAVED, UPPER
from farhand_worker.workspaces.copies import Copy
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.tools import CHECKPOINT_HELPER, Tools

_LOOK_EVERY = 0.5


class Restorer:
    def __init__(
        self,
        store: WorkerStore,
        tools: Tools,
        files: LayerFiles,
        secrets_folder: Path | None,
    ) -> None:
        self._store, self._tools, self._files = store, tools, files
        self._feeder = Feeder(store, tools, files)
        self.cloner = Cloner(tools, self._feeder, store.layers)
        self._secrets_folder = secrets_folder
        self._locks = WeakValueDictionary[Path, asyncio.Lock]()

    async def restore(
        self, attempt: Attempt, claim: WorkspaceClaim, home: Home, tenant: Tenant
    ) -> None:
        """Raises FarhandError or OSError."""
        async with self._locks.setdefault(home.root, asyncio.Lock()):
            if claim.checkpoint and not os.path.lexists(home.restored):
                checkpoint, lost, notes = await self._choose(attempt, claim, claim.checkpoint)
                sandbox = self._tools.sandboxes.choose(claim.asked_sandbox, None)
                sandbox = sandbox or (None if checkpoint.path else SandboxSpec())
                model = Model(checkpoint, sandbox, tenant)
                await self._restore(attempt, claim, home, model, lost, notes)

    def tell(self, attempt: Attempt, spec: Spec, claim: WorkspaceClaim, home: Home) -> None:
        """Says that it has moved, and what it lacks, until a job has heard that."""
        # Nobody reads the notices of a session's process, or of a command without a slot.
        is_read = spec.operation or not (claim.slotless or spec.hosting)
        notes = [self._tools.copies.all.get(home.root.name, Copy()).notice or claim.missing]
        if claim.restored_from:
            time = format_time(from_milliseconds(claim.restored_from))
            later = ", and lacks what was written later" * claim.moved_unsaved
            notes.insert(0, f"was restored here from its checkpoint of {time}{later}")
        elif notes[0]:
            notes[0] = f"is not an exact copy: {notes[0]}"
        if any(notes) and is_read and not os.path.lexists(home.reported):
            subject = "its copy of" if claim.is_throwaway else "workspace"
            attempt.warn(f"{subject} {claim.name} {'; '.join(filter(None, notes))}")
            if not spec.operation:  # The first job is told as well.
                home.reported.mkdir()
                attempt.restored = bool(claim.restored_from)

    async def _choose(
        self, attempt: Attempt, claim: WorkspaceClaim, latest: str
    ) -> tuple[Checkpoint, list[Layer], list[str]]:
        """The newest that can be restored, the layers that it must do without, and a note on it."""
        notes: list[str] = []
        for each in dict.fromkeys([latest, (claim.has_moved and claim.fallback) or latest]):
            checkpoint = await self._store.checkpoints.read(each)
            lost = await self._await_layers(attempt, claim, checkpoint.layers)
            if not lost or (claim.has_moved and all(it.is_extra for it in lost)):
                return checkpoint, lost, notes
            time = format_time(from_milliseconds(claim.fallback_at))
            notes = [f"it lacks what was written after {time}, which was never stored"]
        raise FarhandError(f"no worker that has {_name(lost)} is online")

    async def _restore(
        self,
        attempt: Attempt,
        claim: WorkspaceClaim,
        home: Home,
        model: Model,
        lost: list[Layer],
        notes: list[str],
    ) -> None:
        own, (layers, path) = home.root.name, (model.checkpoint.layers, model.checkpoint.path)
        if lost or notes:
            await self._store.checkpoints.note_loss(claim.name, own)
        await self.cloner.make_empty(home, model)
        why_elsewhere = path and await self._why_elsewhere(own, model)
        copy = Copy(path="" if why_elsewhere else path)
        self._tools.copies.write(own, copy)
        if lost:
            notes.append(f"it lacks, or has older versions of, {_name(lost)}")
        if why_elsewhere:
            notes.append(
                f"it was built afresh, without its ignored files, since its worker cannot give "
                f"it the path {path}/files ({why_elsewhere})"
                + "; they stay on the worker that it left"
                * claim.has_moved
            )
        if lost or why_elsewhere:
            left = replace(model.checkpoint, layers=[it for it in layers if it not in lost])
            old_path = f"{path}/{home.files.name}" if why_elsewhere else ""
            lacks_edits = any(each.has_edits for each in lost)
            model = model._replace(checkpoint=left)
            notes += await self._rebuild(attempt, claim, home, model, old_path, lacks_edits)
        else:
            is_fork = not claim.has_moved
            inexact = await self.cloner.fill(
                home, model, copy, is_fork=is_fork, is_shared=is_fork and claim.is_shared
            )
            notes += [f"its worker cannot keep the owner or attributes of {inexact}"] * bool(
                inexact
            )
        if notes:
            copy.notice = "; ".join(notes)
            self._tools.copies.write(own, copy)
            await self._store.checkpoints.note_missing(claim.name, own, copy.notice)
        home.restored.mkdir()

    async def _why_elsewhere(self, own: str, model: Model) -> str:
        if model.sandbox:
            return "it runs every job in a sandbox"
        user = self._tools.launcher.user
        return await self._tools.copies.why_no_view(own, model.checkpoint.path, user)

    async def _await_layers(
        self, attempt: Attempt, claim: WorkspaceClaim, layers: Sequence[Layer]
    ) -> list[Layer]:
        """Returns those that it must do without, since their workers have stayed away."""
        has_told = False
        while True:
            places = await self._store.layers.locate(each.id for each in layers)
            away = [
                it for it in layers if not (places[it.id].is_available or self._files.has(it.id))
            ]
            if all(places[each.id].away_for > claim.move_after for each in away):
                return away
            if not has_told:
                has_told = True
                attempt.warn(f"it waits for a worker that has {_name(away)}")
            await asyncio.sleep(_LOOK_EVERY)

    async def _rebuild(
        self,
        attempt: Attempt,
        claim: WorkspaceClaim,
        home: Home,
        model: Model,
        old_path: str,
        lacks_edits: bool,
    ) -> list[str]:
        """Returns what else its user should know. See rebuilding.py."""
        tools, layers, notes = self._tools, model.checkpoint.layers, []
        shown = tools.parts_of(home, writable=True)
        machine = read_machine(shown[UPPER].path.parent) if UPPER in shown else None
        folder = IMAGE + machine.folder if machine and machine.has_folder else ""
        await self._feeder.unpack(home, layers, shown, only=list(SAVED), stack=None)
        await tools.run_step("put_aside", home, drops_ignored=bool(old_path), images_folder=folder)
        try:
            if os.path.lexists(home.setup):
                await self._set_up(attempt, claim, home, model)
        except FarhandError as error:
            if not claim.has_moved:
                raise
            notes.append(str(error))  # Its edits matter more.
        finally:
            await tools.sandboxes.close(home.root.name, even_if_used=True)
        report = await tools.run_step("lay_over", home, old_path=old_path, lacks_edits=lacks_edits)
        if shown:
            await self._feeder.unpack(home, layers, shown, only=OF_SANDBOX, stack=None)
        return notes + [f"the old path is still in {report['stale']}"] * bool(report["stale"])

    async def _set_up(
        self, attempt: Attempt, claim: WorkspaceClaim, home: Home, model: Model
    ) -> None:
        tools, access = self._tools, None
        view, secrets = (
            tools.copies.view_of(home.root.name),
            read_secrets(self._secrets_folder, claim.secret_names),
        )
        async with AsyncExitStack() as stack:
            if model.sandbox:
                opening = tools.sandboxes.for_workspace(model.sandbox, home.files, 0, Tenant())
                access = await stack.enter_async_context(opening)
            folder = access.folder if access else home.seen_in(view)
            plain = Spec(["true"], inherited=attempt.spec.inherited if attempt.spec else None)
            like = tools.launcher.prepare(plain, attempt.id, (), folder, access)
            env = like.base_env | claim.variables | like.env | secrets
            order = {"step": "set_up", "home": "", "cwd": folder, "shell": os.fsdecode(like.shell)}
            # A job may have put a link or a pipe in its place.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(home.setup, flags), "rb") as text:
                try:
                    await tools.files.helpers.run(order, text, access, CHECKPOINT_HELPER, env, view)
                except FarhandError as error:
                    raise FarhandError(Masker(secrets.values()).hide(str(error))) from None


def _name(layers: Sequence[Layer]) -> str:
    return ", ".join(dict.fromkeys(each.holds for each in layers if each.holds)) or "its changes"
