"""The worker's check of whether it can start jobs, and what it last found."""

import asyncio
import os
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from farhand_protocol.model.units import KIB
from farhand_worker.config.logs import log
from farhand_worker.job.launch import Launcher
from farhand_worker.job.outcomes import SHORTAGES
from farhand_worker.keeper.channel import Ended, Launch
from farhand_worker.process.handle import Unstartable
from farhand_worker.process.pool import KeeperPool
from farhand_worker.process.proc_reader import ProcReader

# No job's start takes more.
_DESCRIPTORS = 12
_LEAST_ROOM = 256 * KIB
# It forks, since a worker with room for just one more process would fail most commands.
_TRIAL = [b"/bin/sh", b"-c", b": | :"]
_TIMEOUT = 5.0
# A job may itself cause the fault, and would then come back after each recovery.
_MOST_HAND_BACKS, _REMEMBERED_JOBS = 5, 10_000


class Health:
    """`problem` says why the worker cannot start jobs. `free_disk` drops what it can do without."""

    def __init__(
        self,
        workdir: str,
        launcher: Launcher,
        pool: KeeperPool,
        free_disk: Callable[[], Awaitable[None]],
    ) -> None:
        self._workdir = workdir
        self._launcher = launcher
        self._pool = pool
        self._free_disk = free_disk
        self._reader = ProcReader()  # A folder on a dead file server hangs whoever looks at it.
        self._lock = asyncio.Lock()
        self._hand_backs = Counter[str]()
        self.problem: str | None = None
        self.on_change: Callable[[], None] = lambda: None

    async def confirm_fault(self) -> str | None:
        """After a start has failed. The problem, if the worker has one."""
        async with self._lock:
            return self.problem or await self._check()

    def may_hand_back(self, job: str) -> bool:
        self._hand_backs[job] += 1
        if len(self._hand_backs) > _REMEMBERED_JOBS:
            del self._hand_backs[next(iter(self._hand_backs))]
        return self._hand_backs[job] <= _MOST_HAND_BACKS

    async def watch_health(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self._review()

    async def _review(self) -> None:
        """A healthy worker only glances at its folders, which takes no process."""
        if self.problem:
            self._pool.dismiss_idle()  # They may hold the processes or descriptors that it lacks.
            with suppress(TimeoutError, RuntimeError):  # There may be no thread to be had.
                async with asyncio.timeout(_TIMEOUT):
                    await self._free_disk()
        elif not await self._in_thread(self._glance_at_folders):
            return
        async with self._lock:
            await self._check()

    async def _check(self) -> str | None:
        problem = (
            _check_descriptors()
            or await self._try_command("/")
            or await self._in_thread(self._check_folders)
            # Only a process of the jobs' user shows whether they may enter it.
            or (await self._try_command(self._workdir) if self._launcher.user else None)
        )
        if problem != self.problem:
            self.problem = problem
            if problem:
                log.error("unhealthy, and takes no jobs: %s", problem)
            else:
                log.info("healthy again")
            self.on_change()
        return problem

    async def _try_command(self, folder: str) -> str | None:
        launch = Launch(_TRIAL, {}, {}, os.fsencode(folder), user=self._launcher.user)
        try:
            with ExitStack() as parts:
                parts.callback(self._pool.give_back, keeper := self._pool.take())
                # Not /dev/null itself: a keeper gives a command's streams to the jobs' user.
                reader, writer = os.pipe()
                parts.callback(os.close, reader)
                parts.callback(os.close, writer)
                running = keeper.run(launch, [writer], time.monotonic() + _TIMEOUT, None)
                async with asyncio.timeout(2 * _TIMEOUT):
                    ending = await running
        except OSError as error:  # TimeoutError is one.
            return f"it cannot start processes: {error.strerror or 'a trial command hangs'}"
        match ending:
            case Unstartable("cwd", number):
                return f"its --workdir {folder!r} cannot be entered: {os.strerror(number)}"
            case Unstartable(_, number) if number in SHORTAGES:
                return f"it cannot start processes: {os.strerror(number)}"
            case Unstartable() | Ended(status=0):  # A system may have no shell.
                return None
        return "it cannot start processes: a trial command could not fork"

    async def _in_thread(self, check: Callable[[], str | None]) -> str | None:
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await self._reader.read(None, check)
        except TimeoutError:
            return "its --workdir or its temporary folder does not answer"

    def _glance_at_folders(self) -> str | None:
        if not os.path.isdir(self._workdir):
            return f"its --workdir {self._workdir!r} is gone"
        if not os.access(self._workdir, os.X_OK):
            return f"its --workdir {self._workdir!r} cannot be entered"
        if (folder := self._launcher.temporary_folder) and _is_full(folder):
            return f"its temporary folder {folder!r} is full"
        return None

    def _check_folders(self) -> str | None:
        folder = self._launcher.temporary_folder
        if (problem := self._glance_at_folders()) or not folder:
            return problem
        try:
            self._launcher.restore_temporary_folder()
            with tempfile.TemporaryFile() as file:
                file.write(bytes(_LEAST_ROOM))  # A quota shows only now.
        except OSError as error:
            return f"it cannot write in its temporary folder {folder!r}: {error.strerror}"
        return None


def _check_descriptors() -> str | None:
    try:
        with ExitStack() as opened:
            for _ in range(_DESCRIPTORS):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return f"it cannot open files: {error.strerror}"
    return None


def _is_full(folder: str) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False  # If it has gone, it is made again when it is needed.
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    # A file system that has no limit shows a total of 0.
    has_no_room = disk.f_blocks > 0 and blocks * disk.f_frsize < _LEAST_ROOM
    return has_no_room or (disk.f_files > 0 and disk.f_ffree == 0)
