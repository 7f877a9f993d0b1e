"""The folder through which a shell gets its commands, and the file in which it leaves its state."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from farhand_worker.job.launch import Launcher
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.sandbox import folders, places
from farhand_worker.sandbox.access import Access


class Scratch:
    """`folder` is its path for the worker. `seen_folder` and `seen_state` are for the shell."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.give_to_job = launcher.give_to_job
        self.folder = self.seen_folder = launcher.make_scratch()
        self._state = Path(self.folder, "state")
        self.seen_state = str(self._state)
        self._make_state_file()

    def has_state(self) -> bool:
        with suppress(OSError):
            return self._state.lstat().st_size > 0
        return False

    def restore(self) -> bool:
        """systemd empties /dev/shm of a user's files when that user logs out."""
        with suppress(FileExistsError, FileNotFoundError, PermissionError):
            if self._launcher.restore_scratch(self.folder):
                self._make_state_file()
                return True
        return False

    def remove(self) -> None:
        remove_folder(self.folder)

    def _make_state_file(self) -> None:
        if not os.path.lexists(self._state):
            self._state.touch(0o600, exist_ok=False)
            self.give_to_job(str(self._state))


class SandboxScratch(Scratch):
    """The shell cannot write in the folder, or it could have the worker follow a link."""

    def __init__(self, access: Access) -> None:
        self.give_to_job, sandbox = access.give_to_job, access.sandbox
        self.folder = tempfile.mkdtemp(prefix="shell-", dir=sandbox.folder / folders.FROM_WORKER)
        os.chmod(self.folder, 0o711)
        name = os.path.basename(self.folder)
        self.seen_folder = f"{places.FROM_WORKER}/{name}"
        self._state = sandbox.folder / folders.TMP / f".farhand-{name}"
        self.seen_state = f"{places.SHARED}/{self._state.name}"

    def restore(self) -> bool:
        return True

    def remove(self) -> None:
        super().remove()
        with suppress(OSError):
            self._state.unlink()
