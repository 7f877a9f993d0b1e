"""Puts each kind of sandbox together, and opens it."""

import os
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import Mount, SandboxSpec
from farhand_worker.config.settings import Settings
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox import folders as part
from farhand_worker.sandbox.folders import SandboxFolders
from farhand_worker.sandbox.images.cache import Image, Images, missing_tools
from farhand_worker.sandbox.layout import Layout
from farhand_worker.sandbox.places import FOLDER, FROM_WORKER, HOME, WORKSPACES
from farhand_worker.sandbox.policy import check_mount, local_state, sandbox_user
from farhand_worker.sandbox.sandbox import Notify, Sandbox


class Builder:
    def __init__(
        self,
        program: str,
        settings: Settings,
        pool: KeeperPool,
        folders: SandboxFolders,
        hidden: Sequence[str],
        env: dict[bytes, bytes],
    ) -> None:
        self._program = program
        self._settings = settings
        self._pool = pool
        self._folders = folders
        self._hidden = [*hidden, *local_state(settings)]
        self._user = user = sandbox_user(settings)
        self._ids = user[:2] if user else (os.geteuid(), os.getegid())
        self._images = Images(
            folders.images, settings.image_cache, pool, env, user and user[:2], folders.image_keys
        )

    async def fetch_image(self, spec: SandboxSpec, folder: Path, notify: Notify) -> Image | None:
        if spec.image is None:
            return None
        if missing := missing_tools():
            raise FarhandError(f"--image needs {' and '.join(missing)} on the worker")
        # What a workspace has written fits only the image that it began with.
        if not (named := folder / part.IMAGE_KEY).exists():
            named.write_text(self._images.key_of(spec.image))
        return await self._images.get(spec.image, named.read_text(), notify)

    async def open_for_jobs(
        self, spec: SandboxSpec, folder: Path, files: Path, image: Image | None
    ) -> Sandbox:
        with closing(Layout(self._hidden, has_own_network=not spec.network)) as layout:
            if image:
                upper = self._folders.make_part(folder, part.UPPER)
                layout.use_image(image.root, upper, self._folders.make_part(folder, part.WORK))
            else:
                layout.use_workers_programs(*self._ids)
                layout.bind(folder / part.TMP, "/var/tmp")
            for stale in (folder / part.FROM_WORKER).iterdir():
                remove_folder(str(stale)) if stale.is_dir() else stale.unlink()
            layout.bind(folder / part.FROM_WORKER, FROM_WORKER, writable=False)
            layout.bind(folder / part.TMP, "/tmp")
            layout.bind(folder / part.HOME, HOME)
            layout.bind_jobs_folder(files)
            for mount in sorted(map(Mount.read, spec.mounts)):  # Each before those that lie in it.
                check_mount(mount, real := layout.mount(mount), self._settings)
                if mount.is_writable:
                    layout.check_holds_nothing_hidden(mount, real)
            return await self._open(spec, folder, layout, image)

    async def open_for_tools(self, root: Path, source_id: str | None) -> Sandbox:
        """Where git and cp work on a workspace. An image may lack them. It has no network."""
        folder = self._folders.make_for_workspace(root.name)
        with closing(Layout(self._hidden)) as layout:
            layout.use_workers_programs(*self._ids)
            layout.bind(folder / part.TMP, "/tmp")
            layout.bind(folder / part.HOME, HOME)
            layout.bind(root, str(WORKSPACES / root.name))
            layout.arguments += ["--symlink", str(WORKSPACES / root.name / "files"), FOLDER]
            if source_id and source_id in os.listdir(root.parent) and source_id[0] != ".":
                layout.bind(root.with_name(source_id), str(WORKSPACES / source_id), writable=False)
                self._prepare_fork(layout, folder, self._folders.of_workspace(source_id))
            return await self._open(SandboxSpec(), folder, layout, None)

    def _prepare_fork(self, layout: Layout, folder: Path, source: Path) -> None:
        if (source / part.IMAGE_KEY).exists():
            shutil.copyfile(source / part.IMAGE_KEY, folder / part.IMAGE_KEY)
            self._folders.make_part(folder, part.UPPER)
        for name in (part.HOME, part.UPPER):
            if (source / name).exists():
                layout.bind(source / name, f"{WORKSPACES / source.name}.{name}", writable=False)
                layout.bind(folder / name, f"{WORKSPACES / folder.name}.{name}")

    async def _open(
        self, spec: SandboxSpec, folder: Path, layout: Layout, image: Image | None
    ) -> Sandbox:
        layout.finish()
        sandbox = Sandbox(spec, folder, self._pool, self._user)
        await sandbox.open(self._program, layout, image)
        return sandbox
