"""One sandbox: its processes, its proxy and its limits."""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.sandbox import HostRule, SandboxSpec
from farhand_protocol.model.spec import to_bytes
from farhand_worker.faults.owner import NOBODY
from farhand_worker.keeper.entering import Entrance
from farhand_worker.sandbox.limits.cgroups import Group
from farhand_worker.sandbox.limits.disk import DiskLimit
from farhand_worker.sandbox.limits.memory import CgroupMemory, MemoryLimit, PolledMemory
from farhand_worker.sandbox.limits.watch import Limit, Watch
from farhand_worker.sandbox.namespaces.holder import Holder
from farhand_worker.sandbox.namespaces.keepers import SandboxKeepers
from farhand_worker.sandbox.namespaces.outer import OuterNamespace
from farhand_worker.sandbox.tenant import Notify

if TYPE_CHECKING:
    from farhand_worker.sandbox.network.proxy import Proxy

# Is told that a limit was passed, and whether that ends every job.
OnLimit = Callable[[Outcome, bool], None]

_PROXY_PORT = 3128
_MOST_NOTICES = 20


class Inside(NamedTuple):
    """What jobs find in a sandbox."""

    variables: dict[str, str]
    shell: str
    folder: str  # Where they run.
    files: Path  # On the worker's disk, what they write there lies below this.
    user: str | None = None  # With an image, the one that it names, or "".
    why_one_user: str = ""
    older_than: int = 0  # A change time in nanoseconds that no file of its image has reached.
    is_home_written: bool = False  # HOME is among the writes over an image.


class Sandbox:
    """`folder` has what is the sandbox's own: see folders.py."""

    entrance: Entrance
    keepers: SandboxKeepers

    def __init__(
        self, spec: SandboxSpec, folder: Path, inside: Inside, holder: Holder, outer: OuterNamespace
    ) -> None:
        self.spec = spec
        self.folder = folder
        self.inside = inside
        self.holder = holder
        self.outer = outer
        self.is_shared = False  # It is a workspace's, and outlasts a process that is killed.
        self.began_empty = False  # For a session's: no earlier process has used its folder.
        self.on_unused: Callable[[], Awaitable[None]] = self.close
        self.group: Group | None = None  # It has one below it for the processes.
        self.watch = Watch(lambda: self.is_busy, self.on_passed)
        self.users: dict[object, OnLimit] = {}
        self.untold: list[str] = []  # For the next job, since none was there to hear it.
        self._proxy: Proxy | None = None
        self._listeners: dict[object, tuple[Notify, set[str]]] = {}  # With what each was told.
        self._variables: dict[str | None, dict[bytes, bytes]] = {}  # By the user's home.
        self._devices = Counter[str]()
        self._changing_devices = asyncio.Lock()

    @property
    def is_used(self) -> bool:
        return bool(self.users)

    @property
    def is_busy(self) -> bool:
        return bool(self.users or self.keepers.busy)

    def variables_for(self, home: str | None) -> dict[bytes, bytes]:
        """The same object each time, so that a keeper is sent them only once."""
        if home not in self._variables:
            variables = ({"HOME": home} if home else {}) | self.inside.variables
            self._variables[home] = {to_bytes(name): to_bytes(it) for name, it in variables.items()}
        return self._variables[home]

    def keeper_pids(self) -> list[int]:
        return [each.pid for each in self.keepers.busy if each.pid and each.alive]

    def memory_limit(
        self, size: int, group: Group | None, keepers: Callable[[], list[int]]
    ) -> MemoryLimit:
        if group and "memory" in group.controllers:
            return CgroupMemory(size, group)
        return PolledMemory(size, keepers, [self.holder.devices, self.holder.shared_memory])

    def disk_limit(self, size: int, files: Path, given: int) -> DiskLimit:
        """`given` is how many bytes of `files` do not count."""

        async def measure() -> int:
            in_memory = os.fstat(self.holder.shared_memory).st_dev
            unlinked = await self.outer.perform("measure_unlinked", self.keeper_pids(), in_memory)
            return int(unlinked.result) + await self.outer.measure(self.folder, files) - given

        return DiskLimit(size, self.folder, measure)

    async def start_proxy(self) -> None:
        from farhand_worker.sandbox.network.allowed_hosts import proxy_variables
        from farhand_worker.sandbox.network.proxy import Proxy  # Slow to import.

        rules = [HostRule.read(each) for each in self.spec.allow_hosts]
        self._proxy = Proxy(await self.keepers.listen(_PROXY_PORT), rules, self._tell_once)
        self.inside.variables.update(proxy_variables(_PROXY_PORT, rules))

    async def close(self) -> None:
        self.watch.end()
        if self._proxy:
            self._proxy.close()
            self._proxy = None
        await self.holder.close()
        group, self.group = self.group, None
        if group:
            NOBODY.start_task(group.remove())

    @contextmanager
    def telling(self, notify: Notify) -> Iterator[None]:
        """`notify` hears what the proxy refuses and what a limit kills, for any job here."""
        self._listeners[key := object()] = notify, set()
        try:
            yield
        finally:
            del self._listeners[key]

    async def change_devices(self, devices: Sequence[str], change: int) -> None:
        """Each is there for as long as any job that has booked it."""
        async with self._changing_devices:
            before = set(self._devices)
            self._devices += Counter(dict.fromkeys(devices, change))
            if (after := set(self._devices)) != before:
                await self.holder.change_devices(sorted(after - before), sorted(before - after))

    async def on_passed(self, limit: Limit) -> None:
        outcome = limit.outcome("its workspace" if self.is_shared else "it")
        is_stuck = isinstance(limit, MemoryLimit) and (limit.is_stuck or not self.holder.is_open)
        ends_all = is_stuck or isinstance(limit, DiskLimit) or not self.is_shared
        if self.is_shared:
            victims = "all that ran there" if ends_all else "its largest process"
            self.tell(f"{outcome.message}, so {victims} was killed")
        for on_limit in self.users.values():
            on_limit(outcome, ends_all)
        if is_stuck and self.is_shared:
            await self.close()  # Only that frees /dev/shm.
        elif isinstance(limit, DiskLimit):
            await self._end_processes()
            await limit.accept_present_use()

    async def _end_processes(self) -> None:
        ending = set(self.keepers.busy)
        for keeper in ending:
            keeper.stop(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                while ending & self.keepers.busy:
                    await asyncio.sleep(0.005)

    def tell(self, message: str) -> None:
        for notify, _ in self._listeners.values():
            notify(message)
        if not self._listeners and message not in self.untold:
            self.untold.append(message)

    def _tell_once(self, refusal: str) -> None:
        for notify, told in self._listeners.values():
            if refusal not in told and len(told) < _MOST_NOTICES:
                told.add(refusal)
                notify(refusal)
