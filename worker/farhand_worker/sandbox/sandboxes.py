"""A worker's sandboxes: one for each job or session that asks, and one for each workspace."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from farhand_protocol.model.errors import FarhandError, InvalidInput
from farhand_protocol.model.sandbox import CAN_PULL, CAN_SANDBOX, SandboxSpec
from farhand_worker.config.logs import log
from farhand_worker.config.settings import Settings
from farhand_worker.faults.owner import NOBODY
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.builder import Builder
from farhand_worker.sandbox.folders import FILES, SandboxFolders
from farhand_worker.sandbox.images.cache import missing_tools
from farhand_worker.sandbox.policy import check_allowed, sandbox_user
from farhand_worker.sandbox.sandbox import Notify, Sandbox
from farhand_worker.sandbox.trial import explain_refusal, find_bubblewrap, try_command

_LOOK_AGAIN_AFTER = 1.0
# Tells Redis that every session here has a sandbox, whose folder must be deleted with it.
_ONLY_SANDBOXES = "~only_sandboxes"


class Sandboxes:
    """Its methods raise FarhandError or OSError if a sandbox cannot be had."""

    def __init__(
        self, settings: Settings, pool: KeeperPool, disk: Path | None, env: dict[bytes, bytes]
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._env = env
        self.user = sandbox_user(settings)
        self.abilities: list[str] = []
        self.problem: str | None = None  # Why it offers no sandbox, or no image.
        self._folders = SandboxFolders(disk, pool, self.user) if disk else None
        self._builder: Builder | None = None
        self.open: dict[str, Sandbox] = {}  # By the workspace's id.
        self._of_sessions = WeakValueDictionary[str, Sandbox]()  # By the name of the folder.
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._idle_timers: dict[str, asyncio.TimerHandle] = {}

    async def try_out(self, redis_socket: str | None) -> None:
        """Call once, before the worker offers anything."""
        try:
            self._builder = await self._find_builder(redis_socket)
        except (FarhandError, OSError, subprocess.SubprocessError) as error:
            if self._settings.require_sandbox:
                raise InvalidInput(f"--require-sandbox: {error}") from None
            self.problem = str(error)
            log.info("it offers no sandboxes: %s", self.problem)
            return
        self.abilities = [CAN_SANDBOX]
        if self._settings.require_sandbox:
            self.abilities.append(_ONLY_SANDBOXES)
        if missing := missing_tools():
            self.problem = f"install {' and '.join(missing)}, and start the worker again"
            log.info("it offers no images: %s", self.problem)
        else:
            self.abilities.append(CAN_PULL)

    def choose(self, asked: SandboxSpec | None, workspace_id: str | None) -> SandboxSpec | None:
        """The sandbox that a job or a workspace gets here."""
        if asked is None and (self._settings.require_sandbox or self._has_folder(workspace_id)):
            return SandboxSpec()
        return asked

    def count_open(self) -> int:
        """Of every kind. Any thread may call it."""
        return len(self._pool.first_processes)

    def check(self, spec: SandboxSpec) -> None:
        self._parts(spec)

    def mark(self, workspace_id: str) -> None:
        """From now on nothing touches this workspace from outside a sandbox."""
        if self._folders:
            self._folders.make_for_workspace(workspace_id)

    @asynccontextmanager
    async def for_job(self, spec: SandboxSpec, notify: Notify) -> AsyncIterator[Sandbox]:
        builder, folders = self._parts(spec)
        folder = folders.make_for_job()
        try:
            image = await builder.fetch_image(spec, folder, notify)
            sandbox = await builder.open_for_jobs(spec, folder, folder / FILES, image)
        except BaseException:
            remove_folder(str(folder))
            raise
        sandbox.on_unused = partial(_close_and_remove, sandbox)
        async with sandbox.used_by(notify):
            yield sandbox

    @asynccontextmanager
    async def for_session(
        self, spec: SandboxSpec, name: str, notify: Notify
    ) -> AsyncIterator[Sandbox]:
        """For the process of a session without a workspace. Its files stay for the next one."""
        builder, folders = self._parts(spec)
        # An `exec` may have kept the last one open, and an overlay must not be mounted twice.
        if last := self._of_sessions.pop(name, None):
            await last.close()
        is_new = not self._has_folder(name)
        folder = folders.make_for_session(name, spec.image)
        image = await builder.fetch_image(spec, folder, notify)
        sandbox = await builder.open_for_jobs(spec, folder, folder / FILES, image)
        self._of_sessions[name], sandbox.began_empty = sandbox, is_new
        async with sandbox.used_by(notify):
            yield sandbox

    @asynccontextmanager
    async def for_workspace(
        self, spec: SandboxSpec, files: Path, idle_expiry: float, notify: Notify
    ) -> AsyncIterator[Sandbox]:
        builder, folders = self._parts(spec)
        workspace_id = files.parent.name
        if not (sandbox := self._find_open(workspace_id)):
            folder = folders.make_for_workspace(workspace_id)
            image = await builder.fetch_image(spec, folder, notify)
            async with self._lock(workspace_id):
                if not (sandbox := self._find_open(workspace_id)):
                    if dead := self.open.pop(workspace_id, None):
                        await dead.close()
                    sandbox = await builder.open_for_jobs(spec, folder, files, image)
                    sandbox.on_unused = partial(self._close_later, workspace_id, idle_expiry)
                    self.open[workspace_id] = sandbox
        async with sandbox.used_by(notify):
            yield sandbox

    @asynccontextmanager
    async def for_tools(
        self, root: Path, source_id: str | None = None
    ) -> AsyncIterator[Sandbox | None]:
        """For the workspace with this folder, or None if that has no sandbox."""
        if self.choose(None, root.name) is None:
            yield None
            return
        builder, _ = self._parts(SandboxSpec())
        root.stat()  # A removed workspace must not get a folder again.
        sandbox = await builder.open_for_tools(root, source_id)
        async with sandbox.used_by(lambda _: None):
            yield sandbox

    async def close(self, workspace_id: str) -> None:
        """Unless it is in use. Its files stay."""
        # Under the lock, since an overlay must not be mounted twice.
        async with self._lock(workspace_id):
            if (sandbox := self.open.get(workspace_id)) and not sandbox.is_used:
                if timer := self._idle_timers.pop(workspace_id, None):
                    timer.cancel()
                await self.open.pop(workspace_id).close()

    def delete(self, workspace_id: str) -> bool:
        """It blocks. Returns whether its folder has gone."""
        return self._folders is None or self._folders.delete(workspace_id)

    async def _find_builder(self, redis_socket: str | None) -> Builder:
        program, settings = find_bubblewrap(), self._settings
        if self._pool.is_portable:
            raise FarhandError("sandboxes need /proc, and FARHAND_PORTABLE_PROCESSES unset")
        if not (folders := self._folders):
            raise FarhandError("sandboxes need a --data folder that the worker can write")
        await asyncio.to_thread(folders.remove_abandoned)
        own = [settings.data, settings.secrets]
        if redis_socket:  # The local cluster has a second one beside it.
            own += [Path(redis_socket), *Path(redis_socket).parent.glob("*.sock")]
        hidden = [os.path.realpath(each) for each in own if each]
        builder = Builder(program, settings, self._pool, folders, hidden, self._env)
        try:
            with folders.for_trial() as folder:
                sandbox = await builder.open_for_jobs(SandboxSpec(), folder, folder / FILES, None)
                async with sandbox.used_by(lambda _: None):
                    await try_command(sandbox)
        except FarhandError as error:
            raise FarhandError(explain_refusal(error)) from None
        return builder

    def _parts(self, spec: SandboxSpec) -> tuple[Builder, SandboxFolders]:
        check_allowed(spec, self._settings)
        if not (self._builder and self._folders):
            raise FarhandError(f"worker {self._settings.name} offers none: {self.problem}")
        return self._builder, self._folders

    def _has_folder(self, workspace_id: str | None) -> bool:
        folders = self._folders
        return bool(workspace_id and folders and folders.of_workspace(workspace_id).exists())

    def _find_open(self, workspace_id: str) -> Sandbox | None:
        sandbox = self.open.get(workspace_id)
        return sandbox if sandbox and sandbox.holder.is_open else None

    def _lock(self, workspace_id: str) -> asyncio.Lock:
        return self._locks.setdefault(workspace_id, asyncio.Lock())

    async def _close_later(self, workspace_id: str, seconds: float) -> None:
        def close_if_idle() -> None:
            del self._idle_timers[workspace_id]
            # Background processes end at the same time, and get their grace first.
            if (sandbox := self.open.get(workspace_id)) and not sandbox.is_used:
                is_busy = sandbox.keepers.busy
                later = self._close_later(workspace_id, _LOOK_AGAIN_AFTER) if is_busy else None
                NOBODY.start_task(later or self.close(workspace_id))

        if timer := self._idle_timers.get(workspace_id):
            timer.cancel()
        self._idle_timers[workspace_id] = asyncio.get_running_loop().call_later(
            seconds, NOBODY.call, close_if_idle
        )


async def _close_and_remove(sandbox: Sandbox) -> None:
    await sandbox.close()
    with suppress(RuntimeError):  # With no thread to be had, it goes when the worker does.
        await asyncio.to_thread(remove_folder, str(sandbox.folder))
