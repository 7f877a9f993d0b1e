"""The workspaces on this worker's disk: their folders, their processes and their checkpoints."""

import asyncio
import os
from collections.abc import Coroutine
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

from farhand_protocol.model.checkpoints import Source
from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError, InvalidInput
from farhand_protocol.model.names import new_id
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.states import State
from farhand_protocol.scheduling.fit import KEEPS_PATHS
from farhand_protocol.store.worker import WorkerStore, WorkspaceClaim
from farhand_worker.config.settings import Settings
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.keeper.channel import Launch
from farhand_worker.sandbox.folders import FILLED
from farhand_worker.sandbox.machine import read_machine
from farhand_worker.sandbox.places import IMAGE
from farhand_worker.sandbox.tenant import Tenant
from farhand_worker.workspaces.background import Background
from farhand_worker.workspaces.checkpoints.conversation_keeper import ConversationKeeper
from farhand_worker.workspaces.checkpoints.conversations import (
    find_transcripts,
    view_transcripts,
)
from farhand_worker.workspaces.checkpoints.layer_files import LayerFiles
from farhand_worker.workspaces.checkpoints.restoring import Restorer
from farhand_worker.workspaces.checkpoints.saving import Saver
from farhand_worker.workspaces.checkpoints.schedule import Schedule
from farhand_worker.workspaces.disk import Disk
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.launching import needs_tools, operation_name
from farhand_worker.workspaces.tools import Tools

_FILLING = "farhand_worker.workspaces.filling"
_THROWAWAY = "+job-"  # No workspace's id begins so.
# Operations that run git each take a few processes, and tens of MB.
_MOST_OPERATIONS = max(8, 2 * (os.cpu_count() or 1))


class Workspaces:
    """Its steps for a job raise NotRun."""

    def __init__(
        self, store: WorkerStore, settings: Settings, tools: Tools, background: Background
    ) -> None:
        self.disk, self.tools, self.background = tools.disk, tools, background
        self._sandboxes, self._copies = tools.sandboxes, tools.copies
        self._filling = WeakValueDictionary[Path, asyncio.Lock]()
        self.operations = asyncio.Semaphore(_MOST_OPERATIONS)
        self.untidy = store.chores()  # Set when a layer or a base may no longer be needed.
        self.layers = LayerFiles(store, self.disk, self.untidy.set)
        self._conversations = ConversationKeeper(tools, settings.secrets)
        self.saver = Saver(store, tools, self.layers, background, self._conversations)
        self.schedule = Schedule(store, self.disk, self.saver, self.layers, background)
        self.restorer = Restorer(store, tools, self.layers, settings.secrets)
        background.on_leftovers_gone = self.schedule.note_end_of_leftovers

    async def take_over(self) -> None:
        """Call once, before any job. It clears away what an earlier worker left half done."""
        for name in os.listdir(self.disk.path):
            is_base = name in self._copies.all and self._copies.all[name].top_layer
            if name.startswith("+") and not is_base:
                await self._copies.remove(name)
        await self._copies.mount_all()
        await self.tools.roll_back_killed_syncs()
        self.layers.serve()
        user = self.tools.launcher.user
        if not self._sandboxes.choose(None, None) and await self._copies.can_keep_paths(user):
            self._sandboxes.abilities.append(KEEPS_PATHS)

    def find(self, claim: WorkspaceClaim) -> Home:
        if claim.problem or not claim.id:
            raise unusable(claim, claim.problem or "has been removed")
        return _home_in(self.disk, claim.id)

    def enter(self, claim: WorkspaceClaim, home: Home) -> None:
        """A copy gets its folder when it is restored."""
        try:
            if claim.is_new and not claim.checkpoint:
                is_sandboxed = bool(self._sandboxes.choose(claim.asked_sandbox, claim.id))
                self.tools.make_folders(home, is_sandboxed=is_sandboxed)
            os.stat(home.files)
        except InvalidInput as error:
            raise unusable(claim, f"has a sandbox that cannot be read: {error}") from None
        except OSError as error:
            cause = error.strerror
            if home.root.name in self._copies.all and self._copies.all[home.root.name].mounted:
                cause = "it is an overlay, which only a root worker can mount"
            raise unusable(claim, f"has no folder: {home.files}: {cause}") from None

    async def restore(
        self, attempt: Attempt, claim: WorkspaceClaim, home: Home, tenant: Tenant
    ) -> None:
        """For a fork, or after a move."""
        if not os.path.lexists(home.restored):
            work = self.restorer.restore(attempt, claim, home, tenant)
            await _prepare(attempt, claim, work, "could not be restored")

    def report_restore(
        self, attempt: Attempt, spec: Spec, claim: WorkspaceClaim, home: Home
    ) -> None:
        attempt.view = self._copies.view_of(home.root.name)
        if copy := self._copies.all.get(home.root.name):
            self.restorer.tell(attempt, spec, claim, home)
        lacks = claim.missing or (copy.notice if copy else "")
        lacks = lacks or "it lacks what was written after its checkpoint" * claim.may_lack_work
        # Its user can still fetch what is there, with `diff`, `apply` and `cp`.
        is_rescue = needs_tools(spec) or operation_name(spec) == "download"
        if claim.needs_whole and lacks and not is_rescue:
            raise unusable(claim, f"is not as it was before its worker died: {lacks}")

    async def fill_from_image(self, attempt: Attempt, claim: WorkspaceClaim, home: Home) -> None:
        """Once, so that its folder hides nothing that its image has there."""
        sandbox = claim.asked_sandbox
        if sandbox and sandbox.has_image and not self._sandboxes.is_filled(home.root.name):
            work = self._fill(home, is_synced=not sandbox.in_workdir)
            await _prepare(attempt, claim, work, "cannot get its image's files")

    async def bring_conversations(
        self, attempt: Attempt, claim: WorkspaceClaim, home: Home, launch: Launch
    ) -> Launch:
        """Call before Claude starts. From then on its conversations are saved too."""
        access = attempt.sandbox
        if launch.view:
            found, pair = view_transcripts(launch, home)
            if pair:
                work = self._make_folders(home, pair)
                await _prepare(attempt, claim, work, "cannot keep its conversations")
                launch = launch._replace(view=[*launch.view, pair])
        else:
            found = find_transcripts(launch, home, access.sandbox.inside if access else None)
        work = self._conversations.add(home, found, attempt.secrets, access)
        await _prepare(attempt, claim, work, "could not be restored")
        return launch

    async def checkpoint(self, attempt: Attempt, claim: WorkspaceClaim) -> Outcome:
        async def save() -> None:
            async with self.operations:
                if problem := await self.schedule.save_now(claim.name):
                    raise FarhandError(problem)

        await _prepare(attempt, claim, save(), "has no whole checkpoint")
        return Outcome(State.SUCCEEDED, exit_code=0)

    async def stop(self, workspace_id: str, *, operations_too: bool = True) -> Outcome:
        """End all that runs in it, and close its sandbox."""
        outcome = await self.background.stop(workspace_id, operations_too=operations_too)
        await self._sandboxes.close(workspace_id)
        return outcome

    async def delete(self, workspace_id: str) -> bool:
        """Returns whether the folder has gone."""
        if "/" in workspace_id or workspace_id[:1] in ("", "."):  # Redis may hold anything.
            return True
        await self._sandboxes.close(workspace_id, even_if_used=True)
        self.schedule.forget(workspace_id)
        is_gone = await self._copies.remove(workspace_id)
        self.untidy.set()  # Its base may be free to go.
        return is_gone

    async def _make_folders(self, home: Home, folders: tuple[str, str]) -> None:
        await self.tools.run_step("make_folders", home, folders=folders)

    async def _fill(self, home: Home, *, is_synced: bool) -> None:
        marker = self._copies.folder_of(home.root.name, FILLED)
        async with self._filling.setdefault(marker, asyncio.Lock()):
            if not marker.exists():
                if (machine := read_machine(marker.parent)) and machine.has_folder:
                    source = IMAGE + machine.folder
                    await self.tools.run(_FILLING, home, folder=source, is_synced=is_synced)
                marker.touch()


def throwaway_copy(source: Source) -> WorkspaceClaim:
    """The workspace of a job that has --from."""
    return WorkspaceClaim(
        source.name,
        _THROWAWAY + new_id(),
        checkpoint=source.checkpoint,
        is_shared=True,
        is_throwaway=True,
        missing=source.missing,
        move_after=source.move_after,
        env=source.env,
        sandbox=source.sandbox,
        secrets=source.secrets,
    )


@lru_cache(maxsize=64)  # Building its paths would take a fifth of a short job's time.
def _home_in(disk: Disk, workspace_id: str) -> Home:
    return Home(disk.path / workspace_id)


async def _prepare(
    attempt: Attempt, claim: WorkspaceClaim, work: Coroutine[None, None, None], or_else: str
) -> None:
    try:
        await attempt.prepare(work)
    except (FarhandError, OSError) as error:
        raise unusable(claim, f"{or_else}: {error}") from None


def unusable(claim: WorkspaceClaim, problem: str) -> outcomes.NotRun:
    """A job's own copy may well be made at a retry, on another worker."""
    subject, reason = "its workspace", "bad_workspace"
    if claim.is_throwaway:
        subject, reason = "its copy of", "sync_failed"
    return outcomes.NotRun(Outcome(State.FAILED, reason, f"{subject} {claim.name} {problem}"))
