"""Keeps the local cluster's server and worker running until they are idle or told to stop.

The server's append-only file has all that was ever written, removed jobs' variables included. So
the supervisor has it rewritten after removals, and at every stop.

Arguments: the home, the server's program, a descriptor that holds the home's lock, and `serve`, or
`purge` to do only that rewrite.
"""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from farhand.local.home import Home, socket_url
from farhand.local.repair import ends_in_zeros, repair
from farhand.local.server import server_command
from farhand_protocol import __version__
from farhand_protocol.connection.address import Address
from farhand_protocol.connection.faults import DiskFull
from farhand_protocol.model.errors import FarhandError, RedisUnavailable, StoreFailed, WrongFormat
from farhand_protocol.model.units import parse_duration
from farhand_protocol.store.client import ClientStore
from farhand_protocol.store.own_server import OwnServer

_WORKER_NAME = "local"
_PR_SET_PDEATHSIG = 1
_LOOK_FOR_REMOVALS_EVERY = 2.0
# However often jobs are removed, rewriting takes no more than this share of the time.
_MOST_EFFORT = 0.01


class Supervisor:
    def __init__(self, home: Home, server_program: str, lock: int) -> None:
        self._home = home
        self._server_program = server_program
        self._lock = lock
        self._idle_after = parse_duration(
            os.environ.get("FARHAND_LOCAL_IDLE") or "10m", "FARHAND_LOCAL_IDLE"
        )
        self._store = ClientStore(Address(socket_url(home.server_socket)))
        self._server = OwnServer(home.server_socket)
        self._was_purged = home.is_purged()
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._facts: dict[str, Any] = {"worker_pid": home.read_facts().get("worker_pid")}
        self._is_recorded = True
        self._signals: set[int] = set()
        self._wake = asyncio.Event()

    async def run(self, *, only_purge: bool) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGCHLD):
            asyncio.get_running_loop().add_signal_handler(number, self._note_signal, number)
        self._home.socket_path.unlink(missing_ok=True)
        self._record(pid=os.getpid(), version=__version__, refusals=0)
        try:
            await (self._start_server() if only_purge else self._serve())
            await self._purge_for_good()
        finally:
            self._stop("server")

    async def _serve(self) -> None:
        try:
            await self._start_server()
            purged = await self._server.count_removed() if self._was_purged else None
            await self._start_what_is_missing()
            self._publish_socket()
            purging = asyncio.create_task(self._purge_after_removals(purged))
            await self._watch()
            purging.cancel()
        finally:
            self._home.socket_path.unlink(missing_ok=True)
            self._stop("worker")

    async def _purge_after_removals(self, purged: int | None) -> None:
        """`purged` is how many jobs had been removed at the last rewrite, if that is known."""
        while True:
            await asyncio.sleep(_LOOK_FOR_REMOVALS_EVERY)
            with suppress(RedisUnavailable):  # The server has died, and `_watch` starts it again.
                if (removed := await self._server.count_removed()) != purged:
                    began = time.monotonic()
                    if await self._server.rewrite():
                        purged = removed
                    await asyncio.sleep((time.monotonic() - began) / _MOST_EFFORT)

    async def _purge_for_good(self) -> None:
        """With the socket gone and every client disconnected, nothing is removed afterwards."""
        await self._server.disconnect_others()
        with suppress(WrongFormat):  # Such data has no store.
            if self._home.store.is_dir() and await self._store.archives.setting.is_own():
                await self._store.garbage.collect()
        if not await self._server.rewrite():
            raise FarhandError("its server could not rewrite its data; is the disk full?")
        self._record(is_purged=True)

    def _stop(self, name: str) -> None:
        if child := self._children.get(name):
            child.terminate()
            child.wait()

    async def _watch(self) -> None:
        last_count, idle_since = -1, time.monotonic()
        # A cleaner of /tmp, or `rm -r`, may take the socket; nobody could ever reach us again.
        while (
            not self._signals & {signal.SIGTERM, signal.SIGINT}
            and self._home.socket_path.is_symlink()
        ):
            if not self._is_recorded:
                self._record()
            with suppress(OSError):  # Without it the worker is unhealthy.
                self._home.workdir.mkdir(0o700, exist_ok=True)
            # On a full disk the server exits. The worker and its jobs wait with us for room.
            with suppress(RedisUnavailable):
                await self._start_what_is_missing()
                count, busy = await self._store.activity()
                workers = await self._store.workers()
                busy = busy or any(worker.background for worker in workers)
                if busy or count != last_count or len(workers) > 1:
                    last_count, idle_since = count, time.monotonic()
                asked = signal.SIGUSR1 in self._signals
                self._signals.discard(signal.SIGUSR1)
                due = (asked and not busy) or time.monotonic() - idle_since >= self._idle_after
                if due and await self._withdraw_socket_if_idle(count):
                    return
                if asked:
                    self._record(refusals=self._facts["refusals"] + 1)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), min(self._idle_after / 4, 2))
            self._wake.clear()

    async def _withdraw_socket_if_idle(self, count: int) -> bool:
        """With the socket gone and every client disconnected, no job can arrive after we check."""
        self._home.socket_path.unlink()
        idle = False
        try:
            await self._server.disconnect_others()
            idle = await self._store.activity() == (count, False)
        finally:
            if not idle:
                self._publish_socket()
        return idle

    def _publish_socket(self) -> None:
        self._home.socket_path.symlink_to(self._home.server_socket.name)

    async def _start_what_is_missing(self) -> None:
        if not self._is_running("server"):
            await self._start_server()
        if not self._is_running("worker"):
            for worker_id in await self._own_workers():
                await self._store.bury_worker(worker_id)
            await self._keep_own_store()
            command = self._worker_command()
            if not await self._start("worker", command, signal.SIGKILL, self._own_workers):
                self._give_up()

    async def _keep_own_store(self) -> None:
        """Before the worker starts, since queued jobs need the store where it is now."""
        try:
            if await self._store.archives.setting.keep_own(str(self._home.store)):
                self._home.leave_notice(
                    f"the local cluster's store, {self._home.store}, had gone with the files and "
                    "output of earlier jobs; it has a new one"
                )
        except StoreFailed as error:
            self._home.require_room()
            self._home.leave_notice(str(error))

    async def _start_server(self) -> None:
        home, program = self._home, self._server_program
        home.remove_unfinished_rewrites()
        home.require_room()
        command = server_command(program, home.server_socket)
        try:
            if ends_in_zeros(home):
                repair(home, program)
            while not await self._start("server", command, signal.SIGTERM, self._server.answers):
                if not repair(home, program):
                    self._give_up()
        except DiskFull:
            raise
        except OSError as error:
            home.require_room()
            raise FarhandError(str(error)) from None

    def _give_up(self) -> NoReturn:
        self._home.require_room()
        raise SystemExit(1)  # The child has said why, and that should stay the log's last line.

    def _worker_command(self) -> list[str]:
        return [
            *(sys.executable, "-m", "farhand", "worker", "--name", _WORKER_NAME),
            *("--url", socket_url(self._home.server_socket), "--drain-timeout", "0"),
            *("--slots", os.environ.get("FARHAND_LOCAL_SLOTS") or "32"),
            *("--workdir", str(self._home.workdir), "--data", str(self._home.root / "workspaces")),
        ]

    async def _start(
        self,
        name: str,
        command: list[str],
        if_we_die: int,
        is_ready: Callable[[], Awaitable[object]],
    ) -> bool:
        """Return whether it came up."""
        # The server holds the lock too, so that no second one ever opens the same file.
        self._children[name] = subprocess.Popen(
            command, pass_fds=[self._lock], preexec_fn=lambda: _follow_parent(if_we_die)
        )
        self._record(**{f"{name}_pid": self._children[name].pid})
        while self._is_running(name) and self._is_running("server"):
            with suppress(RedisUnavailable):
                if await is_ready():
                    return True
            await asyncio.sleep(0.01)
        return False

    async def _own_workers(self) -> list[str]:
        ours = _WORKER_NAME, self._facts["worker_pid"]
        return [each.id for each in await self._store.workers() if (each.name, each.pid) == ours]

    def _is_running(self, name: str) -> bool:
        return name in self._children and self._children[name].poll() is None

    def _record(self, **facts: object) -> None:
        self._facts |= facts
        self._is_recorded = False
        with suppress(OSError):  # The disk may be full.
            self._home.write_facts(self._facts)
            self._is_recorded = True

    def _note_signal(self, number: int) -> None:
        self._signals.add(number)
        self._wake.set()


def _follow_parent(number: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def main() -> None:
    if os.fork():  # The client that started us must not be left with a child to reap.
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        supervisor = Supervisor(Home(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
        asyncio.run(supervisor.run(only_purge=sys.argv[4] == "purge"))
    except FarhandError as error:
        sys.exit(f"farhand: {error}")


if __name__ == "__main__":
    main()
