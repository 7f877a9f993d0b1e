"""Runs one of the worker's helpers on a whole workspace, in a sandbox if that has one."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import IO, Any

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.states import State
from farhand_worker.config.logs import log
from farhand_worker.files.transfer import FileTransfer
from farhand_worker.job.launch import Launcher
from farhand_worker.job.outcomes import NotRun
from farhand_worker.sandbox.builder import Shown
from farhand_worker.sandbox.folders import LOWER
from farhand_worker.sandbox.machine import read_machine
from farhand_worker.sandbox.places import IMAGE, SHOWN, WORKSPACES
from farhand_worker.sandbox.sandboxes import Sandboxes
from farhand_worker.workspaces.checkpoints.parts import HOME, TMP, UPPER
from farhand_worker.workspaces.copies import Copies
from farhand_worker.workspaces.disk import Disk
from farhand_worker.workspaces.home import Home

CHECKPOINT_HELPER = "farhand_worker.workspaces.checkpoints.helper"
_JOURNAL = "farhand_worker.workspaces.syncing.journal"


class Tools:
    def __init__(
        self,
        disk: Disk,
        files: FileTransfer,
        sandboxes: Sandboxes,
        copies: Copies,
        launcher: Launcher,
    ) -> None:
        self.disk = disk
        self.files = files
        self.sandboxes = sandboxes
        self.copies = copies
        self.launcher = launcher

    async def run(
        self,
        module: str,
        home: Home,
        file: IO[bytes] | None = None,
        shown: Mapping[str, Shown] = {},
        **details: object,
    ) -> dict[str, Any]:
        async with self.sandboxes.for_tools(home.root, shown) as sandbox:
            order = {"home": str(WORKSPACES / home.root.name if sandbox else home.root), **details}
            order["shown"] = {it: str(SHOWN / it if sandbox else shown[it].path) for it in shown}
            order |= {"has_users": bool(sandbox and sandbox.entrance.has_root), "image": IMAGE}
            with ExitStack() as stack:
                file = file or stack.enter_context(tempfile.TemporaryFile())
                return await self.files.helpers.run(order, file, sandbox, module)

    def sandbox_parts(self, workspace_id: str) -> list[str]:
        if not self.sandboxes.choose(None, workspace_id):
            return []
        machine = read_machine(self.copies.folder_of(workspace_id, UPPER).parent)
        if machine and not machine.binds_home:  # Its HOME and /tmp are among its image's files.
            return [UPPER]
        return [HOME, TMP, UPPER] if machine else [HOME, TMP]

    def parts_of(self, home: Home, *, writable: bool = False) -> dict[str, Shown]:
        """What a helper needs in order to see all of a workspace: see checkpoints/parts.py."""
        own, copies = home.root.name, self.copies
        shown = {it: Shown(copies.folder_of(own, it), writable) for it in self.sandbox_parts(own)}
        if UPPER in shown and (lower := copies.folder_of(own, LOWER)).is_symlink():
            shown["lower"] = Shown(lower.resolve())
        mounted = copies.all[own].mounted if own in copies.all else ()
        return shown | {f"changed-{it}": Shown(copies.changed(own, it)) for it in mounted}

    async def roll_back_killed_sync(self, home: Home) -> None:
        """Raises NotRun, since no job may meet half of a sync."""
        try:
            if os.path.lexists(home.incoming):
                await self.run(_JOURNAL, home)
        except (FarhandError, OSError) as error:
            message = f"a sync of its workspace was killed: {error}"
            raise NotRun(Outcome(State.FAILED, "bad_workspace", message)) from None

    async def roll_back_killed_syncs(self) -> None:
        for home in map(Home, self.disk.path.iterdir()):
            try:
                await self.roll_back_killed_sync(home)
            except NotRun as failure:
                log.warning("%s: %s", home.root, failure.outcome.message)

    async def run_step(
        self,
        step: str,
        home: Home,
        file: IO[bytes] | None = None,
        shown: Mapping[str, Shown] = {},
        **details: object,
    ) -> dict[str, Any]:
        """One of those in `checkpoints/helper.py`."""
        return await self.run(CHECKPOINT_HELPER, home, file, shown, step=step, **details)

    def make_folders(self, home: Home, *, is_sandboxed: bool) -> None:
        user = self.launcher.user
        if is_sandboxed:
            self.sandboxes.mark(home.root.name)
            user = self.sandboxes.user
        for folder in (home.root, home.files):
            try:
                folder.mkdir(0o700 if folder == home.root else 0o777)
            except FileExistsError:  # It may be an image's users' by now.
                continue
            if folder == home.files and is_sandboxed:
                folder.chmod(0o755)  # For an image's other users, whatever the umask.
            if user:
                os.chown(folder, *user[:2], follow_symlinks=False)
