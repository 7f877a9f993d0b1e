"""Runs one of the worker's helpers on a whole workspace, in a sandbox if that has one."""

import os
import tempfile
from contextlib import ExitStack
from typing import IO, Any

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.states import State
from farhand_worker.config.logs import log
from farhand_worker.files.transfer import FileTransfer
from farhand_worker.job.outcomes import NotRun
from farhand_worker.sandbox.places import WORKSPACES
from farhand_worker.sandbox.sandboxes import Sandboxes
from farhand_worker.workspaces.disk import Disk
from farhand_worker.workspaces.home import Home

CHECKPOINT_HELPER = "farhand_worker.workspaces.checkpoints.helper"
_JOURNAL = "farhand_worker.workspaces.syncing.journal"


class Tools:
    def __init__(self, files: FileTransfer, sandboxes: Sandboxes) -> None:
        self.files = files
        self.sandboxes = sandboxes

    async def run(
        self, module: str, home: Home, file: IO[bytes] | None = None, **details: object
    ) -> dict[str, Any]:
        async with self.sandboxes.for_tools(home.root) as sandbox:
            order = {"home": str(WORKSPACES / home.root.name if sandbox else home.root), **details}
            order["has_users"] = bool(sandbox and sandbox.entrance.has_root)
            with ExitStack() as stack:
                file = file or stack.enter_context(tempfile.TemporaryFile())
                return await self.files.helpers.run(order, file, sandbox, module)

    async def roll_back_killed_sync(self, home: Home) -> None:
        """Raises NotRun, since no job may meet half of a sync."""
        try:
            if os.path.lexists(home.incoming):
                await self.run(_JOURNAL, home)
        except (FarhandError, OSError) as error:
            message = f"a sync of its workspace was killed: {error}"
            raise NotRun(Outcome(State.FAILED, "bad_workspace", message)) from None

    async def roll_back_killed_syncs(self, disk: Disk | None) -> None:
        for home in map(Home, disk.path.iterdir() if disk else ()):
            try:
                await self.roll_back_killed_sync(home)
            except NotRun as failure:
                log.warning("%s: %s", home.root, failure.outcome.message)

    async def run_step(
        self, step: str, home: Home, file: IO[bytes] | None = None, **details: object
    ) -> dict[str, Any]:
        """One of those in `checkpoints/helper.py`."""
        return await self.run(CHECKPOINT_HELPER, home, file, step=step, **details)
