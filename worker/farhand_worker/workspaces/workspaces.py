"""The workspaces on this worker's disk: their folders, their processes and their checkpoints."""

import asyncio
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError, InvalidInput
from farhand_protocol.model.states import State
from farhand_protocol.store.worker import WorkerStore, WorkspaceClaim
from farhand_worker.config.settings import Settings
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.sandbox.folders import FILLED
from farhand_worker.sandbox.machine import read_machine
from farhand_worker.sandbox.places import IMAGE
from farhand_worker.workspaces.background import Background
from farhand_worker.workspaces.checkpoints.restoring import Restorer
from farhand_worker.workspaces.checkpoints.saving import Saver
from farhand_worker.workspaces.disk import Disk
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.tools import Tools

_FILLING = "farhand_worker.workspaces.filling"


class Workspaces:
    def __init__(
        self, store: WorkerStore, settings: Settings, disk: Disk | None, tools: Tools
    ) -> None:
        self.disk, self.tools = disk, tools
        self._user = settings.run_as and settings.run_as[:3]
        self._sandboxes = tools.sandboxes
        self._filling = WeakValueDictionary[Path, asyncio.Lock]()
        self.background = Background()
        self.saver = Saver(store, tools, disk, settings, self.stop)
        self.restorer = Restorer(tools, self.saver.conversations)

    def enter(self, claim: WorkspaceClaim) -> Home:
        """Raises NotRun."""
        if claim.problem or not (claim.id and self.disk):
            raise _unusable(claim, claim.problem or "is not on this worker")
        home = _home_in(self.disk, claim.id)
        try:
            if claim.is_new:
                user = self._user
                if self._sandboxes.choose(claim.asked_sandbox, claim.id):
                    self._sandboxes.mark(claim.id)
                    user = self._sandboxes.user
                for folder in (home.root, home.files):
                    with suppress(FileExistsError):  # It may be an image's users' by now.
                        folder.mkdir(0o700 if folder == home.root else 0o777)
                        if folder == home.files and claim.asked_sandbox:
                            folder.chmod(0o755)  # For an image's other users, whatever the umask.
                        if user:
                            os.chown(folder, *user[:2], follow_symlinks=False)
            os.stat(home.files)
        except InvalidInput as error:
            raise _unusable(claim, f"has a sandbox that cannot be read: {error}") from None
        except OSError as error:
            raise _unusable(claim, f"has no folder: {home.files}: {error.strerror}") from None
        return home

    async def fill_from_image(self, attempt: Attempt, claim: WorkspaceClaim, home: Home) -> None:
        """Once, so that its folder hides nothing that its image has there. Raises NotRun."""
        sandbox = claim.asked_sandbox
        if sandbox and sandbox.has_image and not self._sandboxes.is_filled(home.root.name):
            try:
                await attempt.prepare(self._fill(home, is_synced=not sandbox.in_workdir))
            except (FarhandError, OSError) as error:
                raise _unusable(claim, f"cannot get its image's files: {error}") from None

    async def _fill(self, home: Home, *, is_synced: bool) -> None:
        assert self._sandboxes.folders
        folder = self._sandboxes.folders.of_workspace(home.root.name)
        async with self._filling.setdefault(folder, asyncio.Lock()):
            if not (folder / FILLED).exists():
                if (machine := read_machine(folder)) and machine.has_folder:
                    source = IMAGE + machine.folder
                    await self.tools.run(_FILLING, home, folder=source, is_synced=is_synced)
                (folder / FILLED).touch()

    async def stop(self, workspace_id: str, *, operations_too: bool = True) -> Outcome:
        """End all that runs in it, and close its sandbox."""
        outcome = await self.background.stop(workspace_id, operations_too=operations_too)
        await self._sandboxes.close(workspace_id)
        return outcome

    async def delete(self, workspace_id: str) -> bool:
        """Returns whether the folder has gone."""
        if not (self.disk and (folders := self._sandboxes.folders)):
            return True
        if workspace_id in os.listdir(self.disk.path) and not await folders.remove(
            self.disk.path / workspace_id
        ):
            return False
        # Last, since that folder is what keeps a checkpoint of this one inside a sandbox.
        return await folders.remove_of_workspace(workspace_id)


@lru_cache(maxsize=64)  # Building its paths would take a fifth of a short job's time.
def _home_in(disk: Disk, workspace_id: str) -> Home:
    return Home(disk.path / workspace_id)


def _unusable(claim: WorkspaceClaim, problem: str) -> outcomes.NotRun:
    message = f"its workspace {claim.name} {problem}"
    return outcomes.NotRun(Outcome(State.FAILED, "bad_workspace", message))
