"""A worker's sandboxes: one for each job or session that asks, and one for each workspace."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from farhand_protocol.model.errors import FarhandError, InvalidInput
from farhand_protocol.model.sandbox import CAN_PULL, CAN_SANDBOX, FEATURES, SandboxSpec
from farhand_worker.config.logs import log
from farhand_worker.config.settings import Settings
from farhand_worker.faults.owner import NOBODY
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.access import Access
from farhand_worker.sandbox.builder import Shown, Site
from farhand_worker.sandbox.folders import FILES, FILLED, UPPER, SandboxFolders
from farhand_worker.sandbox.images.building import Contexts
from farhand_worker.sandbox.machine import Machine, read_machine
from farhand_worker.sandbox.policy import check_allowed, sandbox_user
from farhand_worker.sandbox.sandbox import Sandbox
from farhand_worker.sandbox.startup import Parts, find_parts
from farhand_worker.sandbox.tenant import Tenant

_LOOK_AGAIN_AFTER = 1.0
# Tells Redis that every session here has a sandbox, whose folder must be deleted with it.
_ONLY_SANDBOXES = "~only_sandboxes"


class Sandboxes:
    """Its methods raise FarhandError or OSError if a sandbox cannot be had."""

    def __init__(self, settings: Settings, pool: KeeperPool, disk: Path | None) -> None:
        self._settings = settings
        self._pool = pool
        self.user = sandbox_user(settings)
        self.abilities: list[str] = []
        self.lacks: dict[str, str] = {}  # See `WorkerStatus`, also for the next.
        self.enforces: dict[str, str] = {}
        self.folders = SandboxFolders(disk, self.user) if disk else None
        self._found: Parts | None = None
        self.open: dict[str, Sandbox] = {}  # By the workspace's id.
        self._of_sessions = WeakValueDictionary[str, Sandbox]()  # By the name of the folder.
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._idle_timers: dict[str, asyncio.TimerHandle] = {}

    async def try_out(
        self, redis_socket: str | None, env: dict[bytes, bytes], contexts: Contexts
    ) -> None:
        """Call once, before the worker offers anything. `env` is the worker's own."""
        try:
            self._found = await find_parts(
                self._settings, self._pool, self.folders, redis_socket, env, contexts
            )
        except (FarhandError, OSError) as error:
            if self._settings.require_sandbox:
                raise InvalidInput(f"--require-sandbox: {error}") from None
            self.lacks = {FEATURES[CAN_SANDBOX]: str(error)}
            log.info("it offers no sandboxes: %s", error)
            return
        features = self._found.features
        self.abilities = features.abilities + [_ONLY_SANDBOXES] * self._settings.require_sandbox
        self.lacks, self.enforces = features.lacks, features.enforces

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
        if self.folders:
            self.folders.make_for_workspace(workspace_id)

    def make_upper(self, workspace_id: str) -> None:
        """The folder for its writes over its image."""
        if self.folders:
            self.folders.make_part(self.folders.of_workspace(workspace_id), UPPER)

    def is_filled(self, workspace_id: str) -> bool:
        """Whether its folder has been given the files that its image has there."""
        return bool(self.folders and (self.folders.of_workspace(workspace_id) / FILLED).exists())

    async def prepare_image(
        self, spec: SandboxSpec, files: Path, tenant: Tenant, like: Machine | None = None
    ) -> Machine:
        """For a workspace, before anything writes its folder. A copy is `like` its source."""
        parts = self._parts(spec)
        folder = parts.folders.make_for_workspace(files.parent.name)
        return await parts.machines.prepare(spec, folder, files, tenant, like)

    @asynccontextmanager
    async def for_job(self, spec: SandboxSpec, tenant: Tenant) -> AsyncIterator[Access]:
        parts = self._parts(spec)
        parts.folders.guard(*parts.features.cgroups.folders)
        folder = parts.folders.make_for_job()
        try:
            sandbox = await self._open(
                _with_limits(spec, tenant), folder, folder / FILES, tenant, is_throwaway=True
            )
        except BaseException:
            await parts.folders.remove(folder)
            raise

        async def close_and_remove() -> None:
            await sandbox.close()
            await parts.folders.remove(folder)

        sandbox.on_unused = close_and_remove
        async with Access.to(sandbox, tenant) as access:
            await access.own_folder()
            yield access

    @asynccontextmanager
    async def for_session(
        self, spec: SandboxSpec, name: str, tenant: Tenant
    ) -> AsyncIterator[Access]:
        """For the process of a session without a workspace. Its files stay for the next one."""
        parts = self._parts(spec)
        # An `exec` may have kept the last one open, and an overlay must not be mounted twice.
        if last := self._of_sessions.pop(name, None):
            await last.close()
        is_new = not self._has_folder(name)
        folder, has_changed = parts.folders.make_for_session(name, spec.image or spec.dockerfile)
        sandbox = await self._open(_with_limits(spec, tenant), folder, folder / FILES, tenant)
        self._of_sessions[name], sandbox.began_empty = sandbox, is_new
        async with Access.to(sandbox, tenant) as access:
            if has_changed:  # Its files stay, and the new image has another user.
                owner = parts.machines.owner_of(read_machine(folder))
                await parts.features.widest.hand_over(folder / FILES, *owner)
            await access.own_folder()
            yield access

    @asynccontextmanager
    async def for_workspace(
        self, spec: SandboxSpec, files: Path, idle_expiry: float, tenant: Tenant
    ) -> AsyncIterator[Access]:
        folders, workspace_id = self._parts(spec).folders, files.parent.name
        if not (sandbox := self._find_open(workspace_id)):
            async with self._lock(workspace_id):
                if not (sandbox := self._find_open(workspace_id)):
                    if dead := self.open.get(workspace_id):
                        await dead.watch.look()  # A limit may be what has ended it.
                        await dead.close()
                    sandbox = await self._open(
                        spec, folders.make_for_workspace(workspace_id), files, tenant
                    )
                    sandbox.is_shared, sandbox.untold = True, dead.untold if dead else []
                    sandbox.on_unused = partial(self._close_later, workspace_id, idle_expiry)
                    self.open[workspace_id] = sandbox
        async with self.join(sandbox, tenant) as access:
            yield access

    def join(self, sandbox: Sandbox, tenant: Tenant) -> AbstractAsyncContextManager[Access]:
        """For a job that shares it with others, and so has its own limits within the sandbox's."""
        parts = self._parts(sandbox.spec)
        if tenant.memory or tenant.cpus:
            parts.folders.guard(*parts.features.cgroups.folders)
            parts.features.cgroups.make()
        return Access.to(sandbox, tenant, parts.features.cgroups)

    @asynccontextmanager
    async def for_tools(
        self, root: Path, shown: Mapping[str, Shown] = {}
    ) -> AsyncIterator[Access | None]:
        """For the workspace with this folder, or None if that has no sandbox."""
        if self.choose(None, root.name) is None:
            yield None
            return
        parts = self._parts(SandboxSpec())
        root.stat()  # A removed workspace must not get a folder again.
        folder = parts.folders.make_for_workspace(root.name)
        site = _site(parts, folder, root / "files", read_machine(folder))
        sandbox = await parts.builder.open_for_tools(site, shown)
        async with Access.to(sandbox, Tenant()) as access:
            yield access

    async def close(self, workspace_id: str, *, even_if_used: bool = False) -> None:
        """Its files stay."""
        # Under the lock, since an overlay must not be mounted twice.
        async with self._lock(workspace_id):
            if (sandbox := self.open.get(workspace_id)) and (even_if_used or not sandbox.is_used):
                if timer := self._idle_timers.pop(workspace_id, None):
                    timer.cancel()
                await self.open.pop(workspace_id).close()

    async def _open(
        self,
        spec: SandboxSpec,
        folder: Path,
        files: Path,
        tenant: Tenant,
        *,
        is_throwaway: bool = False,
    ) -> Sandbox:
        parts = self._parts(spec)
        machine = (
            await parts.machines.prepare(spec, folder, files, tenant) if spec.has_image else None
        )
        if spec.memory or spec.cpus:
            parts.folders.guard(*parts.features.cgroups.folders)
        site = _site(parts, folder, files, machine)
        is_empty = is_throwaway or parts.folders.is_unused(folder, files)
        sandbox = await parts.builder.open_for_jobs(spec, site, is_throwaway=is_throwaway)
        try:
            if spec.disk:
                given = await _measure_given(site)
                sandbox.watch.limits.append(limit := sandbox.disk_limit(spec.disk, files, given))
                if not is_empty:
                    await limit.accept_present_use()
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    def _parts(self, spec: SandboxSpec) -> Parts:
        check_allowed(spec, self._settings)
        needed = CAN_PULL if self._found and spec.has_image else CAN_SANDBOX
        if not self._found or needed not in self.abilities:
            lacking = FEATURES[needed]
            raise FarhandError(
                f"worker {self._settings.name} offers no {lacking}: {self.lacks.get(lacking)}"
            )
        return self._found

    def _has_folder(self, workspace_id: str | None) -> bool:
        folders = self.folders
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


def _with_limits(spec: SandboxSpec, tenant: Tenant) -> SandboxSpec:
    """For a sandbox that is one job's own."""
    return replace(spec, memory=tenant.memory, cpus=tenant.cpus)


async def _measure_given(site: Site) -> int:
    """The size of the image's files that a workspace's folder began with. No job wrote those."""
    if not (site.image and site.machine and site.machine.has_folder):
        return 0
    is_copied = site.files.parent != site.folder
    return await site.outer.measure(site.image / site.machine.folder[1:]) if is_copied else 0


def _site(parts: Parts, folder: Path, files: Path, machine: Machine | None) -> Site:
    image = machine and parts.images.root_of(machine.key)
    return Site(
        folder,
        files,
        parts.machines.outer_of(machine),
        machine,
        image if image and image.exists() else None,
    )
