"""A user namespace that has a sandbox's users and the worker's own, and the work that needs both.

An unprivileged worker cannot by itself unpack, measure or delete the files of other users. Its
overseers can: they are keepers that are root in this namespace. No job ever runs in it.
"""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import chain
from pathlib import Path

from farhand_protocol.model.errors import FarhandError
from farhand_worker.keeper.syscalls import write_setting
from farhand_worker.process.cancelling import to_the_end
from farhand_worker.process.commands import STANDARD_PATH, CommandFailed, Look, run_command
from farhand_worker.process.handle import Done, Keeper
from farhand_worker.process.pool import KeeperPool
from farhand_worker.process.strays import Strays
from farhand_worker.sandbox.namespaces.users import Users, format_map, outer_map

_MOST_IDLE = 2


class OuterNamespace:
    def __init__(self, users: Users, pool: KeeperPool) -> None:
        self.users = users
        self._pool = pool
        self._maps = {
            "uid": outer_map("uid", users.uid, users.size),
            "gid": outer_map("gid", users.gid, users.size),
        }
        self._descriptor = -1
        self._idle: list[Keeper] = []
        self._env = {b"PATH": os.fsencode(os.pathsep.join([*os.get_exec_path(), STANDARD_PATH]))}

    @property
    def workers_id(self) -> int:
        """The worker's uid and gid in it, unless those are the sandbox's own."""
        return self.users.size

    async def open(self) -> None:
        """Raises FarhandError or OSError."""
        maker = self._pool.fork(Keeper)
        try:
            try:
                [self._descriptor] = (await maker.perform("make_user_namespace")).descriptors
            except OSError as error:
                raise FarhandError(f"it may not make a user namespace: {error.strerror}") from None
            for kind, extents in self._maps.items():
                if self.users.is_range and os.geteuid() != 0:
                    numbers = map(str, chain([maker.pid], *extents))
                    await run_command(self._pool, [f"new{kind}map", *numbers], self._env)
                else:
                    _write_map(maker, kind, format_map(extents))
        finally:
            self._pool.give_back(maker, reusable=False)

    def take(self) -> Keeper:
        self._idle = [each for each in self._idle if each.alive]
        return self._idle.pop() if self._idle else self.new_overseer()

    def give_back(self, keeper: Keeper, *, reusable: bool = True) -> None:
        if reusable and keeper.is_reusable and len(self._idle) < _MOST_IDLE:
            self._idle.append(keeper)
        else:
            self._pool.give_back(keeper, reusable=False)

    def strays_of(self, keeper: Keeper) -> Strays:
        return self._pool.strays_of(keeper)

    def dismiss_idle(self) -> None:
        while self._idle:
            self._pool.give_back(self._idle.pop(), reusable=False)

    def new_overseer(self, cgroups: Sequence[str] = ()) -> Keeper:
        """It exits if it cannot enter, so that nothing is done with the worker's own rights."""
        keeper = self._pool.fork(Keeper)
        keeper.oversee(self._descriptor, list(cgroups))
        return keeper

    @asynccontextmanager
    async def overseer(self, cgroups: Sequence[str] = ()) -> AsyncIterator[Keeper]:
        """For a step that changes its keeper for good."""
        keeper = self.new_overseer(cgroups)
        try:
            yield keeper
        finally:
            self._pool.give_back(keeper, reusable=False)

    async def perform(self, step: str, *arguments: object, descriptors: Sequence[int] = ()) -> Done:
        keeper = self.take()
        try:
            return await to_the_end(keeper.perform(step, *arguments, descriptors=descriptors))
        finally:
            self.give_back(keeper)

    async def run(
        self, *argv: str | Path, scratch: Path | None = None, look: Look | None = None
    ) -> bytes:
        """It runs in `scratch`, which is removed if the worker dies meanwhile."""
        return await run_command(
            self, argv, self._env, cwd=scratch or "/", is_scratch=bool(scratch), look=look
        )

    async def hand_over(self, folder: Path, uid: int, gid: int) -> None:
        """With all that it holds. The ids are the machine's."""
        inside = (
            next(
                it.inside + outside - it.outside
                for it in extents
                if 0 <= outside - it.outside < it.size
            )
            for outside, extents in zip((uid, gid), self._maps.values(), strict=True)
        )
        await self.run("chown", "-hR", "+{}:+{}".format(*inside), "--", folder)

    async def remove(self, *paths: Path) -> None:
        """As much as it can."""
        with suppress(FarhandError, OSError):
            await to_the_end(self.run("rm", "-rf", "--one-file-system", "--", *paths))

    async def measure(self, *paths: Path) -> int:
        """The bytes on disk of trees that may be changing, or missing."""
        try:
            printed = await self.run("du", "-0", "-scxB1", "--", *paths)
        except CommandFailed as failure:  # A file has gone meanwhile.
            printed = failure.output
        return int(printed.removesuffix(b"\0").rpartition(b"\0")[2].partition(b"\t")[0] or 0)


def _write_map(maker: Keeper, kind: str, text: str) -> None:
    try:
        if kind == "gid" and os.geteuid() != 0:
            write_setting(f"/proc/{maker.pid}/setgroups", "deny")
        write_setting(f"/proc/{maker.pid}/{kind}_map", text)
    except PermissionError:
        raise FarhandError("it may not map users into a user namespace") from None
