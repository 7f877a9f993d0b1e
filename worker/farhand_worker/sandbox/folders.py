"""The folders that are each sandbox's own, on the worker's disk.

No job sees such a folder itself, only its parts, so none can put a link in a part's place.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from farhand_protocol.model.names import new_id
from farhand_worker.keeper.channel import User
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.process.handle import Keeper
from farhand_worker.process.pool import KeeperPool

FILES = "files"  # Where a job without a workspace runs.
HOME, TMP = "home", "tmp"
FROM_WORKER = "run"  # What the worker gives its jobs to read.
UPPER, WORK = "upper", "work"  # What has been written over its image, and overlayfs's own.
IMAGE_KEY = "image"  # A file. The cache keeps the image that it names.
_LAST_IMAGE = "last-image"  # A file, for a session. A digest of the --image that it last had.


class SandboxFolders:
    def __init__(self, disk: Path, pool: KeeperPool, user: User | None) -> None:
        self.images = disk / ".images"
        self._of_workspaces = disk / ".sandboxes"
        # A new name each time, since the keeper of an earlier worker may still be removing its own.
        self._of_jobs = disk / f".jobs-{new_id()}"
        self._pool = pool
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

    def make_for_session(self, name: str, image: str | None) -> Path:
        """It lies among those of workspaces, and is deleted in the same way."""
        self.make_part(folder := self.make_for_workspace(name), FILES)
        # What was written over one image does not fit another, so it is put aside until it does.
        wanted = hashlib.sha256((image or "").encode()).hexdigest()[:16]
        if (last := folder / _LAST_IMAGE).exists() and (had := last.read_text()) != wanted:
            for part in (IMAGE_KEY, UPPER):
                with suppress(FileNotFoundError):
                    (folder / part).rename(folder / f"{part}.{had}")
                with suppress(FileNotFoundError):
                    (folder / f"{part}.{wanted}").rename(folder / part)
        last.write_text(wanted)
        return folder

    def make_for_job(self) -> Path:
        if not (self._guard and self._guard.alive):
            self._guard = self._pool.take()
            self._guard.guard(str(self._of_jobs))
        return self._make_for_job()

    @contextmanager
    def for_trial(self) -> Iterator[Path]:
        """Without a guard, so that a worker that gets no such job has no keeper for them."""
        try:
            yield self._make_for_job()
        finally:
            remove_folder(str(self._of_jobs))

    def make_part(self, folder: Path, name: str, mode: int = 0o755) -> Path:
        (part := folder / name).mkdir(exist_ok=True)
        part.chmod(mode)
        if self._user:
            os.chown(part, *self._user[:2])
        return part

    def delete(self, workspace_id: str) -> bool:
        if not (self._of_workspaces.exists() and workspace_id in os.listdir(self._of_workspaces)):
            return True
        remove_folder(str(folder := self.of_workspace(workspace_id)))
        return not folder.exists()

    def image_keys(self) -> set[str]:
        keys = set()
        for parent in (self._of_workspaces, self._of_jobs):
            for path in parent.glob(f"*/{IMAGE_KEY}"):
                with suppress(FileNotFoundError):
                    keys.add(path.read_text())
        return keys

    def remove_abandoned(self) -> None:
        """Of workers that died together with their keepers. It blocks."""
        for folder in self._of_jobs.parent.glob(".jobs-*"):
            if folder != self._of_jobs:
                remove_folder(str(folder))

    def _make_for_job(self) -> Path:
        self._of_jobs.mkdir(0o700, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self._of_jobs))
        self.make_part(folder, FILES)
        self._fill(folder)
        return folder

    def _fill(self, folder: Path) -> None:
        self.make_part(folder, HOME, 0o700)
        self.make_part(folder, TMP, 0o1777)
        (folder / FROM_WORKER).mkdir()
        (folder / FROM_WORKER).chmod(0o711)
