"""One sandbox, and the jobs that use it."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from farhand_protocol.model.sandbox import HostRule, SandboxSpec
from farhand_worker.keeper.channel import User
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox import folders, places
from farhand_worker.sandbox.environment import base_variables, find_shell
from farhand_worker.sandbox.holder import Holder
from farhand_worker.sandbox.images.cache import Image
from farhand_worker.sandbox.keepers import SandboxKeepers
from farhand_worker.sandbox.layout import Layout

if TYPE_CHECKING:
    from farhand_worker.sandbox.proxy.server import Proxy

Notify = Callable[[str], None]

_PROXY_PORT = 3128
_MOST_NOTICES = 20


class Sandbox:
    """`folder` has what is the sandbox's own: see folders.py."""

    def __init__(
        self, spec: SandboxSpec, folder: Path, pool: KeeperPool, user: User | None
    ) -> None:
        self.spec = spec
        self.folder = folder
        self.holder = Holder(pool, user)
        self.keepers = SandboxKeepers(self.holder, pool)
        self.variables: dict[bytes, bytes] = {}
        self.shell = b""
        self.terminals = -1  # A descriptor of its /dev/pts.
        self.began_empty = False  # For a session's: no earlier process has used its folder.
        self.on_unused: Callable[[], Awaitable[None]] = self.close
        self._proxy: Proxy | None = None
        self._users = 0
        self._listeners: dict[object, tuple[Notify, set[str]]] = {}  # With what each was told.

    @property
    def is_used(self) -> bool:
        return bool(self._users)

    async def open(self, program: str, layout: Layout, image: Image | None) -> None:
        try:
            await self.holder.open(program, layout)
            self.terminals = self.holder.open_folder("/dev/pts")
            self.variables = base_variables(self.spec, image, await self._start_proxy())
            self.shell = find_shell(image)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        if self._proxy:
            self._proxy.close()
            self._proxy = None
        await self.holder.close()

    @asynccontextmanager
    async def used_by(self, notify: Notify) -> AsyncIterator["Sandbox"]:
        self._users += 1
        try:
            with self.telling(notify):
                yield self
        finally:
            self._users -= 1
            if not self._users:
                await self.on_unused()

    @contextmanager
    def telling(self, notify: Notify) -> Iterator[None]:
        """`notify` is told what the proxy refuses meanwhile, whichever job has asked."""
        self._listeners[key := object()] = notify, set()
        try:
            yield
        finally:
            del self._listeners[key]

    def give_to_job(self, path: str | Path) -> None:
        if user := self.holder.user:
            os.chown(path, *user[:2], follow_symlinks=False)

    def offer_program(self, name: str, text: str) -> bytes:
        """Returns its path inside."""
        if not (path := self.folder / folders.FROM_WORKER / name).exists():
            path.write_text(text)
            path.chmod(0o755)
        return f"{places.FROM_WORKER}/{name}".encode()

    async def _start_proxy(self) -> dict[str, str]:
        if not self.spec.allow_hosts:
            return {}
        from farhand_worker.sandbox.proxy.allowed_hosts import proxy_variables
        from farhand_worker.sandbox.proxy.server import Proxy  # Slow to import.

        rules = [HostRule.read(each) for each in self.spec.allow_hosts]
        self._proxy = Proxy(await self.keepers.listen(_PROXY_PORT), rules, self._tell_users)
        return proxy_variables(_PROXY_PORT, rules)

    def _tell_users(self, refusal: str) -> None:
        for notify, told in self._listeners.values():
            if refusal not in told and len(told) < _MOST_NOTICES:
                told.add(refusal)
                notify(refusal)
