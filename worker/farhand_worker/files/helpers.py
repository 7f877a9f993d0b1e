"""Has a module's `work` function handle files in another process, with a job's rights.

That process can be killed, and takes no time from the worker's loop. `serving.py` is its program.
"""

import asyncio
import json
import socket
import tempfile
from contextlib import suppress
from math import inf
from typing import IO, Any

from farhand_protocol.model.errors import FarhandError
from farhand_worker.files.serving import NOTHING_LEFT
from farhand_worker.job.launch import Launcher
from farhand_worker.keeper.channel import pack
from farhand_worker.keeper.views import View
from farhand_worker.process.handle import Unstartable
from farhand_worker.process.pool import KeeperPool
from farhand_worker.process.rights import launch_server
from farhand_worker.sandbox.access import Access

# This one starts no other program, and so never leaves a process behind.
ARCHIVES = "farhand_worker.files.helper"
_IDLE_FOR = 5.0


class _Server:
    def __init__(self, launcher: Launcher, pool: KeeperPool, module: str, errors: int) -> None:
        self.module = module
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._socket.setblocking(False)
            try:
                self._keeper = pool.take()
            except OSError:
                self._socket.close()
                raise
            launch = launch_server(module, launcher.environment)
            descriptors = [errors, errors, theirs.fileno()]
            self.ending = self._keeper.run(launch, descriptors, inf, None)
        self.ending.add_done_callback(lambda _: pool.give_back(self._keeper))

    async def perform(self, order: bytes, descriptors: list[int]) -> bool:
        """Return whether it can take another order."""
        loop = asyncio.get_running_loop()
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [b"."], descriptors)
            await loop.sock_sendall(self._socket, order)
            reply = await loop.sock_recv(self._socket, 1)
            return reply == NOTHING_LEFT or (bool(reply) and self.module == ARCHIVES)
        return False

    def stop(self) -> None:
        if not self.ending.done():  # Afterwards the keeper may have another job.
            self._keeper.stop(0)
        self._socket.close()


class Helpers:
    def __init__(self, launcher: Launcher, pool: KeeperPool) -> None:
        self._launcher, self._pool = launcher, pool
        self._idle: dict[_Server, asyncio.TimerHandle] = {}

    async def run(
        self,
        order: dict[str, Any],
        file: IO[bytes],
        sandbox: Access | None,
        module: str = ARCHIVES,
        env: dict[bytes, bytes] | None = None,
        view: View | None = None,
    ) -> dict[str, Any]:
        """Return its report. `file` is its stdin and its stdout. `env` replaces a job's usual."""
        rights = self._launcher.helper(module, [], sandbox, env, view).env
        message = pack((json.dumps(order), rights))
        with tempfile.TemporaryFile() as errors:
            server, is_reusable = self._take(module, errors.fileno()), False
            try:
                is_well = await server.perform(message, [file.fileno(), errors.fileno()])
                # What it leaves in a job's sandbox is hidden from it, and only a stop ends that.
                is_reusable = is_well and not (sandbox and env)
            finally:
                if is_reusable:
                    loop = asyncio.get_running_loop()
                    self._idle[server] = loop.call_later(_IDLE_FOR, self._expire, server)
                else:
                    server.stop()
                    # Or after a cancellation it would write into a folder that is being removed.
                    await asyncio.shield(server.ending)
            if not is_reusable and isinstance(failure := server.ending.result(), Unstartable):
                raise failure.error
            errors.seek(0)
            last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        if not last_line.startswith("{"):
            raise FarhandError(last_line or "the process that handles them was killed")
        report: dict[str, Any] = json.loads(last_line)
        if "error" in report:
            raise FarhandError(report["error"])
        return report

    def _take(self, module: str, errors: int) -> _Server:
        for server in [each for each in reversed(self._idle) if each.module == module]:
            self._idle.pop(server).cancel()
            if not server.ending.done():
                return server
            server.stop()
        return _Server(self._launcher, self._pool, module, errors)

    def _expire(self, server: _Server) -> None:
        del self._idle[server]
        server.stop()
