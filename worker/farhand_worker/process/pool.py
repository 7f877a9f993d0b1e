"""Keepers on demand, reused between jobs."""

import os
import resource
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Protocol, TypeVar

from farhand_worker import keeper as keeper_package
from farhand_worker.keeper.linux import become_subreaper
from farhand_worker.process.handle import Keeper
from farhand_worker.process.strays import Orphans, SeenProcesses, Strays, own_children

_MOST_IDLE = 32


K = TypeVar("K", bound=Keeper)


class Keepers(Protocol):
    """Where a job gets its keeper: the pool, or its sandbox."""

    def take(self) -> Keeper: ...

    def give_back(self, keeper: Keeper, *, reusable: bool = True) -> None: ...

    def strays_of(self, keeper: Keeper) -> Strays: ...


class KeeperPool:
    def __init__(self, environment: dict[bytes, bytes]) -> None:
        self._environment = environment
        portable = bool(os.environ.get("FARHAND_PORTABLE_PROCESSES"))
        self.is_portable = portable or not become_subreaper()
        self._open_files = _raise_open_file_limit()
        self._keepers: set[Keeper] = set()
        self._idle: list[Keeper] = []
        self._spare: socket.socket | None = None  # To the keeper that `fork` gives next.
        self.holders: set[int] = set()  # The pids of the processes that hold sandboxes open.
        self.first_processes: set[int] = set()  # Of those, the one inside each open sandbox.
        self._inherited = set() if self.is_portable else own_children()
        # The kernel then reaps whatever re-parents to the worker, also as PID 1.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        self._start_fork_server()

    def take(self) -> Keeper:
        if self._idle:
            return self._idle.pop()
        self._keepers.add(keeper := Keeper(self._connect(), self._forget))
        return keeper

    def fork(self, make: Callable[[socket.socket, Callable[[Keeper], None]], K]) -> K:
        """An unused keeper. The next one is forked now, so that its taker need not wait."""
        if self._spare and _has_hung_up(self._spare):
            self._drop_spare()
        connection, self._spare = self._spare or self._connect(), None
        self._keepers.add(keeper := make(connection, self._forget))
        with suppress(OSError):
            self._spare = self._connect()
        return keeper

    def give_back(self, keeper: Keeper, *, reusable: bool = True) -> None:
        if reusable and keeper.is_reusable and len(self._idle) < _MOST_IDLE:
            self._idle.append(keeper)
        else:
            keeper.dismiss()
            self._forget(keeper)

    def dismiss_idle(self) -> None:
        self._drop_spare()
        while self._idle:
            self.give_back(self._idle.pop(), reusable=False)

    def strays_of(self, keeper: Keeper) -> Strays:
        """Call before the job starts."""
        if self.is_portable:
            return SeenProcesses(keeper)
        return Orphans(self._own_pids, self._inherited)

    def close(self) -> None:
        for keeper in self._keepers:
            keeper.close()
        self._drop_spare()
        self._fork_server_socket.close()

    def _connect(self) -> socket.socket:
        """To a new keeper."""
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            self._ask_for_keeper(theirs)
            on_failure.pop_all()
        return ours

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.close()
            self._spare = None

    def _forget(self, keeper: Keeper) -> None:
        self._keepers.discard(keeper)
        with suppress(ValueError):
            self._idle.remove(keeper)

    def _own_pids(self) -> set[int | None]:
        """Called from a thread. None stands for a child whose pid is not known yet."""
        keepers = (each.pid for each in tuple(self._keepers) if each.pid or each.is_workers_child)
        return {self._fork_server.pid, *keepers, *tuple(self.holders)}

    def _ask_for_keeper(self, connection: socket.socket) -> None:
        try:
            socket.send_fds(self._fork_server_socket, [b"k"], [connection.fileno()])
        except ConnectionError:
            # Close the old socket last: if the start fails, the next call must come here again.
            dead = self._fork_server_socket
            self._start_fork_server()
            dead.close()
            socket.send_fds(self._fork_server_socket, [b"k"], [connection.fileno()])

    def _start_fork_server(self) -> None:
        ours, theirs = socket.socketpair()
        program = os.path.join(os.path.dirname(keeper_package.__file__), "__main__.py")
        mode = "portable" if self.is_portable else "linux"
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            arguments = [str(theirs.fileno()), str(self._open_files), mode]
            self._fork_server = subprocess.Popen(
                [sys.executable, "-I", "-S", program, *arguments],
                env=self._environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            on_failure.pop_all()
        self._fork_server_socket = ours
        self._fork_server.returncode = 0  # Nobody waits for it: SIGCHLD is ignored.


def _has_hung_up(connection: socket.socket) -> bool:
    (poll := select.poll()).register(connection, select.POLLHUP)
    return bool(poll.poll(0))


def _raise_open_file_limit() -> int:
    """Each job costs the worker three descriptors. Return the limit as it was, for the jobs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 65536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return soft
