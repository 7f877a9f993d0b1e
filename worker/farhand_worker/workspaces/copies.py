"""What a worker knows of the copies on its disk, and the overlays that make them cheap."""

import asyncio
import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from farhand_worker.config.logs import log
from farhand_worker.keeper.channel import User
from farhand_worker.keeper.views import View
from farhand_worker.process.cancelling import to_the_end
from farhand_worker.process.handle import Keeper
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.folders import SandboxFolders
from farhand_worker.workspaces.checkpoints.parts import ROOT

_RECORD = "copy.json"


class Copy(msgspec.Struct, omit_defaults=True):
    base: str = ""  # The id of the base that it reads through.
    mounted: list[str] = []  # The parts that are overlays on that.
    path: str = ""  # Where its jobs see its own folder, if that is not where it lies.
    notice: str = ""  # What it lacks, for its first job.
    top_layer: str = ""  # For a base that is complete.


class Copies:
    """Each has a folder that no job can write, with its record and its overlays' upper folders."""

    def __init__(self, disk: Path, folders: SandboxFolders, pool: KeeperPool) -> None:
        self._disk, self._folders, self._pool = disk, folders, pool
        self._own = disk / ".copies"
        self._mounter: Keeper | None = None
        self._lock = asyncio.Lock()
        self.all: dict[str, Copy] = {}  # By id.
        self.can_mount = os.geteuid() == 0 and not pool.is_portable  # Until a mount has failed.
        for path in self._own.glob(f"*/{_RECORD}"):
            with suppress(OSError, msgspec.MsgspecError):
                self.all[path.parent.name] = msgspec.json.decode(path.read_bytes(), type=Copy)

    def write(self, copy_id: str, copy: Copy) -> None:
        (draft := self._make_folder(copy_id) / "draft").write_bytes(msgspec.json.encode(copy))
        draft.replace(draft.with_name(_RECORD))
        self.all[copy_id] = copy

    def folder_of(self, copy_id: str, part: str) -> Path:
        return self._disk / copy_id if part == ROOT else self._folders.of_workspace(copy_id) / part

    def changed(self, copy_id: str, part: str) -> Path:
        """The upper folder of its overlay."""
        return self._own / copy_id / part

    def view_of(self, copy_id: str) -> View | None:
        copy = self.all.get(copy_id)
        return [(str(self._disk / copy_id), copy.path)] if copy and copy.path else None

    async def can_keep_paths(self, user: User | None) -> bool:
        with suppress(OSError):
            self._own.mkdir(exist_ok=True)
            self._own.chmod(0o711)
        return not await self.why_no_view(self._own.name, f"{self._disk}/trial-00000000", user)

    async def why_no_view(self, copy_id: str, path: str, user: User | None) -> str:
        """Empty if this worker can show that folder at this path."""
        keeper = self._pool.fork(Keeper)
        try:
            await keeper.perform("try_view", [(str(self._disk / copy_id), path)], user)
        except OSError as error:
            return error.strerror or "its keeper has died"
        finally:
            self._pool.give_back(keeper, reusable=False)
        return ""

    async def mount(self, copy_id: str, part: str, *, is_throwaway: bool = False) -> None:
        """Over its empty folder, whose owner it keeps. Raises OSError."""
        target, upper = self.folder_of(copy_id, part), self.changed(copy_id, part)
        await self._find_mounter()  # An earlier worker's mount may be about to go.
        if os.path.ismount(target):
            return
        lower = self.folder_of(self.all[copy_id].base, part)
        if not upper.exists():
            like = target.stat()
            upper.with_suffix(".work").mkdir(0o700, exist_ok=True)
            upper.mkdir()
            os.chown(upper, like.st_uid, like.st_gid)
            # An overlay's root is its upper folder, and a job may have changed HOME's mode.
            shutil.copystat(target if part == ROOT else lower, upper)
        folders = lower, upper, upper.with_suffix(".work")
        await self._perform("mount_overlay", str(target), list(map(str, folders)), is_throwaway)

    async def mount_all(self) -> None:
        """Those that an earlier worker made."""
        for copy_id, copy in self.all.items():
            try:
                for part in copy.mounted:
                    await self.mount(copy_id, part)
            except OSError as error:
                log.warning("%s is an overlay that cannot be mounted: %s", copy_id, error.strerror)

    async def remove(self, copy_id: str) -> bool:
        """With all that it has written. Returns whether that has gone."""
        for part in copy.mounted if (copy := self.all.get(copy_id)) else ():
            with suppress(OSError):
                await self._perform("unmount_overlay", str(self.folder_of(copy_id, part)))
        # The sandbox's folder comes last, since it keeps a checkpoint of this one in a sandbox.
        for folder in (self._disk / copy_id, self._own / copy_id):
            if not await self._folders.remove(folder):
                return False
        self.all.pop(copy_id, None)
        return await self._folders.remove_of_workspace(copy_id)

    def _make_folder(self, copy_id: str) -> Path:
        """Without a sandbox, a helper with the jobs' rights must reach the upper folder by path."""
        is_sandboxed = self._folders.of_workspace(copy_id).exists()
        for folder, mode in (
            (self._own, 0o711),
            (self._own / copy_id, 0o700 if is_sandboxed else 0o711),
        ):
            folder.mkdir(exist_ok=True)
            folder.chmod(mode)
        return self._own / copy_id

    async def _find_mounter(self) -> Keeper:
        async with self._lock:
            if not (self._mounter and self._mounter.alive):
                self._mounter = self._pool.fork(Keeper)
                await to_the_end(
                    self._mounter.perform("watch_mounts", str(self._disk), str(self._own))
                )
            return self._mounter

    async def _perform(self, step: str, *arguments: object) -> None:
        await to_the_end((await self._find_mounter()).perform(step, *arguments))
