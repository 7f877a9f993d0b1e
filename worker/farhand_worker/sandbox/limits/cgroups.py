"""The cgroups that a worker makes below its own, in version 2 or 1."""

import asyncio
import errno
import os
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from farhand_worker.config.machine import own_cgroups
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.keeper.linux import Family
from farhand_worker.keeper.syscalls import write_setting

_PERIOD, _LEAST_QUOTA = 100_000, 1000  # In microseconds.
_REMOVALS, _REMOVE_AGAIN_AFTER = 200, 0.05
_numbers = count(1)


class Controller(NamedTuple):
    version: int
    folder: Path
    mount: Path  # Where programs look for it.


class Group:
    """Processes join only a group that has none below it, as version 2 demands."""

    def __init__(self, controllers: dict[str, Controller]) -> None:
        self.controllers = controllers  # By the names `memory` and `cpu`. Either may be missing.

    @property
    def folders(self) -> list[Path]:
        return list({each.folder: None for each in self.controllers.values()})

    @property
    def entrances(self) -> list[str]:
        """In version 1 a thread that moves itself through `tasks` waits for no global lock."""
        files = {
            it.folder / ("tasks", "cgroup.procs")[it.version - 1]
            for it in self.controllers.values()
        }
        return sorted(map(str, files))

    def below(self, name: str) -> "Group":
        """It is not made yet."""
        return Group(
            {key: it._replace(folder=it.folder / name) for key, it in self.controllers.items()}
        )

    def make(self) -> None:
        for name, (version, folder, _) in self.controllers.items():
            if version == 2:
                _write(folder.parent / "cgroup.subtree_control", f"+{name}")
            folder.mkdir(exist_ok=True)

    def make_child(self, memory: int | None, cpus: float | None) -> "Group":
        child = self.below(str(next(_numbers)))
        try:
            child.make()
            if memory and "memory" in self.controllers:
                child._limit_memory(memory)
            if cpus and "cpu" in self.controllers:
                child._limit_cpus(cpus)
        except OSError as error:
            child.remove_now()
            raise OSError(error.errno, f"its cgroup cannot be made: {error.strerror}") from None
        return child

    def count_kills(self) -> int:
        """How many of its processes the kernel has killed for want of memory."""
        version = self.controllers["memory"].version
        return self._read_memory(
            "memory.events" if version == 2 else "memory.oom_control", "oom_kill"
        )

    def shared_memory(self) -> int:
        """What killing its processes may not free, such as the files of /dev/shm."""
        return self._read_memory("memory.stat", "shmem")

    def remove_now(self) -> bool:
        """With those below it. Returns whether it has gone."""
        for folder in self.folders:
            try:
                folder.rmdir()
            except OSError:
                remove_folder(str(folder))
        return not any(map(os.path.exists, self.folders))

    async def remove(self) -> None:
        """Its last processes may still be exiting."""
        for _ in range(_REMOVALS):
            if self.remove_now():
                return
            await asyncio.sleep(_REMOVE_AGAIN_AFTER)

    def _limit_memory(self, size: int) -> None:
        version, folder, _ = self.controllers["memory"]
        _write(folder / ("memory.max" if version == 2 else "memory.limit_in_bytes"), size)
        with suppress(FileNotFoundError):  # The kernel does not count swap.
            if version == 2:
                _write(folder / "memory.swap.max", 0)
            else:
                _write(folder / "memory.memsw.limit_in_bytes", size)

    def _limit_cpus(self, cores: float) -> None:
        version, folder, _ = self.controllers["cpu"]
        quota = max(round(cores * _PERIOD), _LEAST_QUOTA)
        if version == 2:
            _write(folder / "cpu.max", f"{quota} {_PERIOD}")
            return
        try:
            _write(folder / "cpu.cfs_quota_us", quota)
        except OSError as error:
            if error.errno != errno.EINVAL:  # A group above it has a lower quota, which holds.
                raise

    def _read_memory(self, file: str, field: str) -> int:
        with suppress(FileNotFoundError):
            text = (self.controllers["memory"].folder / file).read_text()
            if found := re.search(rf"(?m)^{field} ([0-9]+)$", text):
                return int(found[1])
        return 0


def find_group(name: str) -> Group:
    """The one for all of this worker's sandboxes, with each controller that it may use.

    It is not made yet. Whatever an earlier worker left under that name is removed.
    """
    usable: dict[str, Controller] = {}
    for controller in ("memory", "cpu"):
        for version, mount, inner in list(own_cgroups(controller)):
            own = mount / inner
            own = own.parent if own.name == f"{name}-worker" else own
            group = Group({controller: Controller(version, own / name, mount)})
            with suppress(OSError):
                if version == 2:
                    _vacate(own, controller, f"{name}-worker")
                try:
                    group.make()
                    group.make_child(1 << 30, 1)
                finally:
                    group.remove_now()
                usable |= group.controllers
    return Group(usable)


def _vacate(own: Path, controller: str, leaf: str) -> None:
    """Move the worker into a leaf, since a group with processes cannot delegate controllers."""
    if controller not in (own / "cgroup.controllers").read_text().split():
        raise OSError(errno.ENOENT, "it has not been delegated")
    if not (own / "cgroup.type").exists():  # The machine's root may.
        return
    members = set(map(int, (own / "cgroup.procs").read_text().split()))
    if not members <= {os.getpid(), *(each.pid for each in Family().descendants(os.getpid()))}:
        raise OSError(errno.EBUSY, "it has other programs")
    (own / leaf).mkdir(exist_ok=True)
    for pid in members:
        with suppress(ProcessLookupError):
            _write(own / leaf / "cgroup.procs", pid)


def _write(path: Path, value: object) -> None:
    write_setting(str(path), str(value))
