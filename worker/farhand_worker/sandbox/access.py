"""One job's use of a sandbox: as which user, with which GPUs, and under which limits of its own."""

import copy
import errno
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.spec import to_bytes
from farhand_worker.faults.owner import NOBODY
from farhand_worker.keeper.channel import User
from farhand_worker.process.handle import Keeper
from farhand_worker.process.strays import Strays
from farhand_worker.sandbox import folders, gpus
from farhand_worker.sandbox.limits.cgroups import Group
from farhand_worker.sandbox.limits.watch import Limit, Watch
from farhand_worker.sandbox.places import DRIVER, FOLDER_VARIABLE, FROM_WORKER
from farhand_worker.sandbox.sandbox import Sandbox
from farhand_worker.sandbox.tenant import NoSuchUser, Tenant

# How a command ends if a limit has killed it, or one of its processes that a shell waited for.
_KILLED = {("SIGKILL", None), (None, 137)}
_TOO_LARGE = {("SIGXFSZ", None), (None, 153)}


class Access:
    """It is also where the job gets its keepers. It lasts until the last of them is given back."""

    variables: dict[bytes, bytes]
    visible_gpus: str | None = None

    def __init__(self, sandbox: Sandbox, tenant: Tenant) -> None:
        self.sandbox = sandbox
        self.tenant = tenant
        self.entrance = sandbox.entrance  # For its helpers.
        self.folder, self.shell = sandbox.inside.folder, to_bytes(sandbox.inside.shell)
        self._keepers: set[Keeper] = set()
        self._is_in_use = True
        self._group: Group | None = None
        self._watch = Watch(lambda: self._is_in_use or bool(self._keepers), self._on_passed)
        self._devices: list[str] = []
        self._passed: Outcome | None = None
        self._is_ended_by_limit = False

    @classmethod
    @asynccontextmanager
    async def to(
        cls, sandbox: Sandbox, tenant: Tenant, cgroups: Group | None = None
    ) -> AsyncIterator["Access"]:
        """With `cgroups`, the worker's, the tenant has limits of its own within the sandbox's."""
        access = cls(sandbox, tenant)
        sandbox.users[access] = access._note_limit
        try:
            with sandbox.telling(tenant.warn):
                await access._open(cgroups)
                yield access
        finally:
            del sandbox.users[access]
            access._is_in_use = False
            access._close_if_unused()
            if not sandbox.users:
                await sandbox.on_unused()

    @property
    def user(self) -> User | None:
        """For its commands, unless their keeper is that user already."""
        return None if self.entrance.user == self.sandbox.entrance.user else self.entrance.user

    @property
    def helper_variables(self) -> dict[bytes, bytes]:
        return self.variables | {FOLDER_VARIABLE.encode(): to_bytes(self.folder)}

    def with_root(self) -> "Access":
        """For a helper whose files are to be this user's, wherever it must write them."""
        (other := copy.copy(self)).entrance = self.entrance._replace(keeps_root=True)
        return other

    async def as_usual_user(self) -> "Access":
        """For a helper that does the workspace's work, and not this job's."""
        await (other := copy.copy(self))._choose_user(None)
        return other

    def take(self) -> Keeper:
        self._keepers.add(
            keeper := self.sandbox.keepers.take(self._group.entrances if self._group else None)
        )
        return keeper

    def give_back(self, keeper: Keeper, *, reusable: bool = True) -> None:
        self._keepers.discard(keeper)
        self.sandbox.keepers.give_back(keeper, reusable=reusable)
        self._close_if_unused()

    def strays_of(self, keeper: Keeper) -> Strays:
        return self.sandbox.keepers.strays_of(keeper)

    def give_to_job(self, path: str | Path) -> None:
        """For a file that has a secret name, in a folder that no job can list or write."""
        os.chmod(path, 0o666)

    async def give_terminal(self, slave: int) -> None:
        uid, gid, _ = self.entrance.user if self.entrance.has_root else (0, 0, ())
        await self.sandbox.outer.perform("give", [(None, uid, gid)], descriptors=[slave])

    async def own_folder(self) -> None:
        """Give its user the folder that was made for it, in a sandbox that is its alone."""
        files = self.sandbox.folder / folders.FILES
        if self.tenant.run_as and self.entrance.has_root:
            await self.sandbox.outer.perform("give", [(str(files), *self.entrance.user[:2])])

    def offer_program(self, name: str, text: str) -> bytes:
        """Returns its path inside."""
        if not (path := self.sandbox.folder / folders.FROM_WORKER / name).exists():
            path.write_text(text)
            path.chmod(0o755)
        return f"{FROM_WORKER}/{name}".encode()

    async def judge(self, outcome: Outcome) -> Outcome | None:
        """After its command has ended: the limit that it has passed, if that is why."""
        await self._watch.look()
        await self.sandbox.watch.look()
        ending, has_lost_keeper = (
            (outcome.signal, outcome.exit_code),
            outcome.reason == "keeper_died",
        )
        passed, self._passed = self._passed, None
        if passed and has_lost_keeper and not self._group:
            await (
                self.sandbox.close()
            )  # Its keeper was its largest process, so none holds the memory.
        if passed and (self._is_ended_by_limit or has_lost_keeper or ending in _KILLED):
            return passed
        for limit in self.sandbox.watch.limits if ending in _TOO_LARGE else ():
            if limit.reason == "max_disk":
                return replace(
                    passed := limit.outcome("it"), message=f"{passed.message} for one file"
                )
        return None

    async def _open(self, cgroups: Group | None) -> None:
        sandbox, tenant = self.sandbox, self.tenant
        await self._choose_user(tenant.run_as)
        if cgroups and (tenant.memory or tenant.cpus):
            self._set_limits(sandbox.group or cgroups)
        if tenant.gpus:
            await self._add_gpus()
        sandbox.watch.start()

    async def _choose_user(self, asked: str | None) -> None:
        inside, has_root, home = self.sandbox.inside, self.sandbox.entrance.has_root, None
        if inside.user is None and (asked or self.tenant.real_root):
            raise NoSuchUser(f"{'--run-as' if asked else '--real-root'} needs an image")
        if inside.user is not None:
            user, home = await self._find_user(asked or inside.user)
            if has_root:
                self.entrance = self.entrance._replace(user=user)
            elif user[:2] != (0, 0) or self.tenant.real_root:
                raise NoSuchUser(f"its image has only one user, since {inside.why_one_user}")
        self.variables = self.sandbox.variables_for(home)

    async def _find_user(self, asked: str) -> tuple[User, str]:
        """Each time, since a job may have added the account."""
        try:
            found: tuple[User, str] = (
                await self.sandbox.keepers.perform("find_user", asked)
            ).result
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EINVAL):
                raise NoSuchUser(error.strerror) from None
            if error.errno == errno.ESRCH:
                await self.sandbox.watch.look()
                if self._passed:  # Not even a keeper fits in its memory.
                    await self.sandbox.close()
                    if not self.sandbox.is_shared:
                        raise FarhandError(self._passed.message) from None
            raise
        return found

    def _set_limits(self, parent: Group) -> None:
        own, whole = self.tenant.memory, self.sandbox.spec.memory
        if parent.controllers:
            self._group = parent.make_child(own, self.tenant.cpus)
            self.entrance = self.entrance._replace(cgroups=self._group.entrances)
        # The kernel counts a kill for the group that had the process, whichever limit was passed.
        if own or (whole and "memory" in parent.controllers):
            size = min(filter(None, (own, whole)))
            self._watch.limits.append(
                self.sandbox.memory_limit(size, self._group, self._keeper_pids)
            )
            self._watch.start()

    def _keeper_pids(self) -> list[int]:
        return [each.pid for each in self._keepers if each.pid and each.alive]

    async def _add_gpus(self) -> None:
        self._devices, self.visible_gpus = gpus.grant(self.tenant.gpus)
        await self.sandbox.change_devices(self._devices, +1)
        if self.sandbox.inside.user is not None:
            for name, folder in ((b"LD_LIBRARY_PATH", "lib"), (b"PATH", "bin")):
                earlier = [self.variables[name]] if name in self.variables else []
                joined = b":".join([f"{DRIVER}/{folder}".encode(), *earlier])
                self.variables = self.variables | {name: joined}

    def _note_limit(self, outcome: Outcome, ends_job: bool) -> None:
        self._passed = self._passed if self._is_ended_by_limit else outcome
        if ends_job:
            self._is_ended_by_limit = True
            self.tenant.stop(outcome)

    async def _on_passed(self, limit: Limit) -> None:
        if limit.size != self.tenant.memory:
            return await self.sandbox.on_passed(limit)
        if self._is_in_use:
            return self._note_limit(limit.outcome("it"), True)
        self.sandbox.tell(
            f"{limit.outcome('the background processes of a job').message}, and were killed"
        )
        for keeper in self._keepers:
            keeper.stop(0)
        return None

    def _close_if_unused(self) -> None:
        if not (self._is_in_use or self._keepers) and (
            self._group or self._watch.limits or self._devices
        ):
            NOBODY.start_task(self._close())

    async def _close(self) -> None:
        group, devices, self._group, self._devices = self._group, self._devices, None, []
        await self._watch.look()
        self._watch.end()
        with suppress(OSError):  # The sandbox is closing.
            await self.sandbox.change_devices(devices, -1)
        if group:
            await group.remove()
