"""The folder for a worker's cache and its jobs' copies. It goes when the worker does."""

import asyncio
import fcntl
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from farhand_protocol.store.archives import ArchiveStore
from farhand_worker.files.cache import Cache
from farhand_worker.process.keeper.folders import remove_folder
from farhand_worker.process.pool import KeeperPool

_PREFIX = "farhand-files-"
_TIME_TO_LOCK = 60


class Depot:
    def __init__(self, archives: ArchiveStore, pool: KeeperPool, cache_limit: int) -> None:
        self.root = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
        pool.take().guard(self.root)
        os.chmod(self.root, 0o711)
        # The lock also keeps systemd-tmpfiles away.
        fcntl.flock(os.open(self.root, os.O_RDONLY), fcntl.LOCK_EX)
        self.cache = Cache(archives, Path(self.root, "cache"), cache_limit)
        asyncio.get_running_loop().run_in_executor(None, _remove_abandoned)

    def make_folder(self) -> str:
        return tempfile.mkdtemp(prefix="job-", dir=self.root)


def _remove_abandoned() -> None:
    """Those of workers that died together with their keepers."""
    for path in Path(tempfile.gettempdir()).glob(_PREFIX + "*"):
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                found = os.fstat(descriptor)
                if found.st_uid == os.geteuid() and found.st_mtime < time.time() - _TIME_TO_LOCK:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_folder(str(path))
            finally:
                os.close(descriptor)
