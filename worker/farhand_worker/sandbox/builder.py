"""Puts each kind of sandbox together, and opens it."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import NamedTuple

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import Mount, SandboxSpec
from farhand_worker.config.settings import Settings
from farhand_worker.keeper.channel import User
from farhand_worker.keeper.entering import Entrance
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.keeper.opening import Opening, Overlay
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox import environment, places
from farhand_worker.sandbox import folders as part
from farhand_worker.sandbox.access import Access
from farhand_worker.sandbox.features import Features
from farhand_worker.sandbox.folders import SandboxFolders
from farhand_worker.sandbox.gpus import driver_files
from farhand_worker.sandbox.limits.cgroups import Group
from farhand_worker.sandbox.machine import Machine
from farhand_worker.sandbox.namespaces.holder import Holder
from farhand_worker.sandbox.namespaces.keepers import SandboxKeepers
from farhand_worker.sandbox.namespaces.layout import Layout
from farhand_worker.sandbox.namespaces.outer import OuterNamespace
from farhand_worker.sandbox.places import FOLDER, HOME, WORKSPACES
from farhand_worker.sandbox.policy import check_mount, local_state, sandbox_user
from farhand_worker.sandbox.sandbox import Inside, Sandbox
from farhand_worker.sandbox.tenant import Notify, Tenant

_ROOT: User = 0, 0, [0]


class Shown(NamedTuple):
    """A folder that a tool needs beside its workspace's own."""

    path: Path
    is_writable: bool = False


class Site(NamedTuple):
    """Where a sandbox stands on the worker."""

    folder: Path  # Its own: see folders.py.
    files: Path  # The one that its jobs work in.
    outer: OuterNamespace
    machine: Machine | None = None
    image: Path | None = None


class Builder:
    def __init__(
        self,
        settings: Settings,
        pool: KeeperPool,
        folders: SandboxFolders,
        features: Features,
        hidden: Sequence[str],
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._folders = folders
        self._features = features
        self._hidden = [*hidden, *local_state(settings)]
        self._user = sandbox_user(settings) or (os.geteuid(), os.getegid(), [])
        self._opened = 0

    async def open_for_jobs(self, spec: SandboxSpec, site: Site, *, is_throwaway: bool) -> Sandbox:
        """`spec` has the limits that it gets."""
        group = None
        if (spec.memory or spec.cpus) and self._features.cgroups.controllers:
            self._features.cgroups.make()
            group = self._features.cgroups.make_child(spec.memory, spec.cpus)
        try:
            # The leaf has the limits too, since it is the one that programs in the sandbox see.
            leaf = group and group.make_child(spec.memory, spec.cpus)
            with closing(Layout(self._hidden, spec.network)) as layout:
                inside = await self._lay_out_for_jobs(spec, site, layout, leaf, is_throwaway)
                sandbox = await self._open(spec, site, layout, inside, leaf)
        except BaseException:
            if group:
                await asyncio.shield(group.remove())
            raise
        sandbox.group = group
        if spec.memory:
            sandbox.watch.limits.append(
                sandbox.memory_limit(spec.memory, leaf, sandbox.keeper_pids)
            )
        return sandbox

    async def open_for_tools(self, site: Site, shown: Mapping[str, Shown]) -> Sandbox:
        """Where git and cp work on a workspace. An image may lack them. It has no network."""
        folder, root, machine = site.folder, site.files.parent, site.machine
        ids = machine.ids if machine and site.outer.users.is_range else self._user[:2]
        with closing(Layout(self._hidden)) as layout:
            layout.use_workers_programs(*ids)
            layout.bind(folder / part.TMP, "/tmp")
            layout.bind(folder / part.HOME, HOME)
            layout.bind(root, str(WORKSPACES / root.name))
            layout.arguments += ["--symlink", str(WORKSPACES / root.name / "files"), FOLDER]
            if site.image:
                layout.bind(site.image, places.IMAGE, writable=False)
                layout.bind(await self._make_upper(site), places.WRITTEN, writable=False)
            for name, (path, is_writable) in shown.items():
                layout.bind(path, str(places.SHOWN / name), writable=is_writable)
            inside = self._plain(SandboxSpec(), site)._replace(
                folder=machine.folder if machine else FOLDER
            )
            sandbox = await self._open(SandboxSpec(), site, layout, inside, None)
        if sandbox.entrance.has_root:
            sandbox.entrance = sandbox.entrance._replace(
                user=(ids[0], ids[1], [ids[1]]), keeps_root=True
            )
        return sandbox

    @asynccontextmanager
    async def for_build(
        self,
        spec: SandboxSpec,
        writable: Mapping[str, Path],
        shown: Mapping[str, Path],
        notify: Notify,
    ) -> AsyncIterator[Access]:
        """With the worker's programs, and real root. The folders are given by their targets."""
        assert self._features.all_users
        folder = writable[next(iter(writable))]
        with closing(Layout(self._hidden, spec.network)) as layout:
            layout.use_workers_programs(0, 0)
            layout.is_root_writable = True  # buildah keeps locks and caches in /run and /var.
            for target in ("/sys", "/tmp", "/run", "/var", "/var/tmp", "/var/lib"):
                layout.arguments += ["--dir", target]
            if not spec.network:
                layout.add_text("/etc/resolv.conf", "")
            for target, source in (*writable.items(), *shown.items()):
                layout.bind(source, target, writable=target in writable)
            layout.suid_mounts += writable
            site = Site(folder, folder, self._features.all_users)
            sandbox = await self._open(spec, site, layout, self._plain(spec, site), None)
        async with Access.to(sandbox, Tenant(notify)) as access:
            yield access

    async def _lay_out_for_jobs(
        self, spec: SandboxSpec, site: Site, layout: Layout, leaf: Group | None, is_throwaway: bool
    ) -> Inside:
        folder, machine = site.folder, site.machine
        for stale in (folder / part.FROM_WORKER).iterdir():
            remove_folder(str(stale)) if stale.is_dir() else stale.unlink()
        if machine:
            inside = await self._use_image(spec, site, machine, layout, leaf, is_throwaway)
        else:
            inside = self._plain(spec, site)
            layout.use_workers_programs(*self._user[:2])
            layout.bind(folder / part.TMP, "/var/tmp")
        layout.bind(folder / part.FROM_WORKER, places.FROM_WORKER, writable=False)
        layout.bind(folder / part.TMP, places.SHARED)
        if not inside.is_home_written:
            layout.bind(folder / part.TMP, "/tmp")
            layout.bind(folder / part.HOME, HOME)
        if inside.files == site.files:
            layout.bind_jobs_folder(site.files, inside.folder)
        for mount in sorted(map(Mount.read, spec.mounts)):  # Each before those that lie in it.
            check_mount(mount, real := layout.mount(mount), self._settings)
            if mount.is_writable:
                layout.check_holds_nothing_hidden(mount, real)
        return inside

    async def _use_image(
        self,
        spec: SandboxSpec,
        site: Site,
        machine: Machine,
        layout: Layout,
        leaf: Group | None,
        is_throwaway: bool,
    ) -> Inside:
        upper, work = await self._make_upper(site), self._folders.make_part(site.folder, part.WORK)
        cgroups = {
            str(it.mount) if it.version == 1 else "/sys/fs/cgroup": it.folder
            for it in (leaf.controllers.values() if leaf else ())
        }
        lower = [site.folder / part.LOWER] if (site.folder / part.LOWER).is_symlink() else []
        layers = [str(each) for each in (*lower, site.image)]
        layout.use_image(Overlay(layers, str(upper), str(work), is_throwaway), cgroups)
        for target, source in driver_files().items() if self._settings.gpus else ():
            layout.bind(Path(source).resolve(), target, writable=False)
        has_root = site.outer.users.is_range
        texts = {"image.json": json.dumps(machine.start)}
        for name, text in (texts if has_root else texts | environment.APT_SETTINGS).items():
            (path := site.folder / part.FROM_WORKER / name).write_text(text)
            path.chmod(0o644)
        # Only a workspace needs its folder apart from the image, to compare it and to save it.
        is_in_place = machine.has_folder and site.files.parent == site.folder
        return Inside(
            environment.image_variables(spec, machine.env, has_root=has_root),
            machine.shell,
            machine.folder,
            upper if is_in_place else site.files,
            machine.user,
            machine.why_one_user,
            older_than=work.stat().st_ctime_ns if is_in_place else 0,
            is_home_written=not machine.binds_home,
        )

    async def _make_upper(self, site: Site) -> Path:
        """Its owner and mode are those of `/`."""
        upper = self._folders.make_part(site.folder, part.UPPER)
        if site.outer.users.is_range and upper.stat().st_uid == self._user[0]:
            await site.outer.perform("give", [(str(upper), 0, 0)])
        return upper

    def _plain(self, spec: SandboxSpec, site: Site) -> Inside:
        return Inside(
            environment.plain_variables(spec), environment.workers_shell(), FOLDER, site.files
        )

    async def _open(
        self, spec: SandboxSpec, site: Site, layout: Layout, inside: Inside, leaf: Group | None
    ) -> Sandbox:
        layout.finish()
        sandbox = Sandbox(
            spec, site.folder, inside, holder := Holder(self._pool, site.outer), site.outer
        )
        has_root, cgroups = site.outer.users.is_range, leaf.entrances if leaf else []
        user = _ROOT if has_root else (0, 0, self._user[2]) if layout.overlay else self._user
        try:
            await holder.open(self._describe(layout, site.outer, user), layout.descriptors, cgroups)
            has_own_network = layout.network != "host"
            sandbox.entrance = Entrance(
                holder.pid, holder.namespace, has_own_network, has_root, user, cgroups, spec.disk
            )
            sandbox.keepers = SandboxKeepers(holder, sandbox.entrance, self._pool)
            if spec.allow_hosts:
                await sandbox.start_proxy()
        except BaseException as error:
            await sandbox.close()
            if (
                isinstance(error, OSError)
                and leaf
                and "memory" in leaf.controllers
                and leaf.count_kills()
            ):
                raise FarhandError("its --memory is too small for a sandbox to start") from None
            raise
        return sandbox

    def _describe(self, layout: Layout, outer: OuterNamespace, user: User) -> Opening:
        count, self._opened = outer.users.size, self._opened + 1
        uid_map, gid_map = (f"{inner} 0 {count}\n" for inner in user[:2])
        if os.geteuid() == 0 and count == 1 and all(user[:2]):
            # Or the worker's programs would seem to be `nobody`'s, which is also the jobs' user.
            uid_map, gid_map = (f"{each}0 {outer.workers_id} 1\n" for each in (uid_map, gid_map))
        public = self._features.public_network if layout.network == "public" else None
        if layout.network == "public" and not public:
            raise FarhandError("this worker offers no public network (see `farhand doctor`)")
        return Opening(
            program=self._features.bubblewrap,
            arguments=layout.arguments,
            uid_map=uid_map,
            gid_map=gid_map,
            owner=1 + self._opened % (count - 1) if count > 1 else 0,
            hides_cgroups=outer.users.uid == os.geteuid()
            and bool(self._features.cgroups.controllers),
            has_own_network=layout.network != "host",
            overlay=layout.overlay and tuple(layout.overlay),  # type: ignore[arg-type]
            suid_mounts=layout.suid_mounts if count > 1 else [],
            gateway=public and public.gateway(),
            firewall=public and public.firewall(),
        )
