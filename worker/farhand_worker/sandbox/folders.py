"""The folders that are each sandbox's own, on the worker's disk.

No job sees such a folder itself, only its parts, so none can put a link in a part's place.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from farhand_protocol.model.names import new_id
from farhand_worker.keeper.channel import User
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.process.cancelling import in_thread
from farhand_worker.process.handle import Keeper
from farhand_worker.sandbox.namespaces.outer import OuterNamespace

FILES = "files"  # Where a job without a workspace runs.
HOME, TMP = "home", "tmp"
FROM_WORKER = "run"  # What the worker gives its jobs to read.
UPPER, WORK = "upper", "work"  # What has been written over its image, and overlayfs's own.
LOWER = "lower"  # For a fork, a link to what its source had written over the image.
IMAGE_KEY = "image"  # A file. The cache keeps the image that it names.
MACHINE = "machine.json"  # How the sandbox uses that image: see machine.py.
FILLED = "filled"  # A file. The workspace's folder has been given the image's files.
_LAST_IMAGE = "last-image"  # A file, for a session. A digest of the --image that it last had.


class SandboxFolders:
    outer: OuterNamespace | None = None  # It can delete whatever a job has written.

    def __init__(self, disk: Path, user: User | None) -> None:
        self.images = disk / ".images"
        # Only one worker at a time has a disk, so each cgroup of this name is that worker's own.
        self.cgroup_name = f"farhand-{hashlib.sha256((disk / 'id').read_bytes()).hexdigest()[:12]}"
        self._of_workspaces = disk / ".sandboxes"
        # A new name each time, since the keeper of an earlier worker may still be removing its own.
        self._of_jobs = disk / f".jobs-{new_id()}"
        self._user = user
        self._guard: Keeper | None = None

    def of_workspace(self, workspace_id: str) -> Path:
        return self._of_workspaces / workspace_id

    def make_for_workspace(self, workspace_id: str) -> Path:
        if not ((folder := self.of_workspace(workspace_id)) / FROM_WORKER).exists():
            self._of_workspaces.mkdir(0o700, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            self._fill(folder)
        return folder

    def make_for_session(self, name: str, image: str | None) -> tuple[Path, bool]:
        """With whether it last had another image. It is kept and deleted as a workspace's is."""
        self.make_part(folder := self.make_for_workspace(name), FILES)
        # What was written over one image does not fit another, so it is put aside until it does.
        wanted = hashlib.sha256((image or "").encode()).hexdigest()[:16]
        had = last.read_text() if (last := folder / _LAST_IMAGE).exists() else wanted
        if had != wanted:
            for part in (IMAGE_KEY, MACHINE, UPPER):
                with suppress(FileNotFoundError):
                    (folder / part).rename(folder / f"{part}.{had}")
                with suppress(FileNotFoundError):
                    (folder / f"{part}.{wanted}").rename(folder / part)
        last.write_text(wanted)
        return folder, had != wanted

    def guard(self, *others: Path) -> None:
        """Have the jobs' folders removed when the worker has gone, and these others too."""
        if self.outer and not (self._guard and self._guard.alive):
            self._guard = self.outer.new_overseer()
            self._guard.guard(*map(str, (self._of_jobs, *others)))

    def make_for_job(self) -> Path:
        self._of_jobs.mkdir(0o700, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self._of_jobs))
        self.make_part(folder, FILES)
        self._fill(folder)
        return folder

    def make_part(self, folder: Path, name: str, mode: int = 0o755) -> Path:
        with suppress(FileExistsError):
            (folder / name).mkdir()
            (folder / name).chmod(mode)
            if self._user:
                os.chown(folder / name, *self._user[:2])
        return folder / name

    def is_unused(self, folder: Path, files: Path) -> bool:
        """Whether no job has written anything yet."""
        with suppress(OSError):
            written = (
                it
                for it in (files, *(folder / it for it in (UPPER, LOWER, HOME, TMP)))
                if it.exists()
            )
            return not any(map(os.listdir, written))
        return False

    async def remove(self, folder: Path) -> bool:
        """Any folder of this disk. Returns whether it has gone."""
        if self.outer and os.path.lexists(folder):
            await self.outer.remove(folder)
        if os.path.lexists(folder):
            with suppress(RuntimeError):  # There may be no thread to be had.
                await in_thread(remove_folder, str(folder))
        return not os.path.lexists(folder)

    async def remove_of_workspace(self, workspace_id: str) -> bool:
        is_there = self._of_workspaces.exists() and workspace_id in os.listdir(self._of_workspaces)
        return not is_there or await self.remove(self.of_workspace(workspace_id))

    def image_keys(self) -> set[str]:
        keys = set()
        for parent in (self._of_workspaces, self._of_jobs):
            for path in parent.glob(f"*/{IMAGE_KEY}"):
                with suppress(FileNotFoundError):
                    keys.add(path.read_text())
        return keys

    async def remove_of_jobs(self) -> None:
        """Call while none runs. Also those of workers that died together with their keepers."""
        for folder in list(self._of_jobs.parent.glob(".jobs-*")):
            await self.remove(folder)

    def _fill(self, folder: Path) -> None:
        self.make_part(folder, HOME, 0o700)
        self.make_part(folder, TMP, 0o1777)
        (folder / FROM_WORKER).mkdir()
        (folder / FROM_WORKER).chmod(0o711)
