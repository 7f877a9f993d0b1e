"""A keeper's life: take a job, see it through until no process is left, take the next."""

import os
import select
import signal
import socket
import time
from contextlib import suppress
from math import inf

from farhand_worker.process.keeper.channel import Message, Receiver, pack
from farhand_worker.process.keeper.linux import become_subreaper
from farhand_worker.process.keeper.spawn import BadDirectory, spawn
from farhand_worker.process.keeper.tree import SubreapedTree, Tree

# How long the processes that a command left behind get to finish by themselves.
LINGER = 1.0
# A process in uninterruptible sleep, or one that sudo started, can outlive SIGKILL.
GIVE_UP_AFTER = 10.0
_RECHECK_EVERY = 0.02

_LEFT_AT_DEFAULT = {
    *(signal.SIGKILL, signal.SIGSTOP),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE),
}


class Worker:
    """The keeper's end of the socket, and its one place to wait."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.receiver = Receiver(connection)
        self.is_gone = False
        self._signalled, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._poll.register(self._signalled, select.POLLIN)

    def tell(self, *message: object) -> None:
        with suppress(OSError):  # The next wait notices that it has gone.
            self._connection.sendall(pack(message))

    def wait(self, until: float) -> None:
        """Return when a message or a signal has come, or at `until`."""
        seconds = min(max(until - time.monotonic(), 0), 3600)
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor == self._signalled:
                os.read(descriptor, 4096)
                continue
            try:
                self.receiver.read()
            except EOFError:
                self.is_gone = True
                self._poll.unregister(descriptor)


class Supervision:
    """One job, from its start until its last process has gone."""

    def __init__(self, worker: Worker, tree: Tree, grace: float, fence: float) -> None:
        self._worker = worker
        self._tree = tree
        self._grace = grace
        self._fence_at = fence
        self._term_at = self._kill_at = inf
        self._exited = self._terminated = False
        # Whether the command itself was ended by the worker's order, or by the fence.
        self._stopped = self._fenced = False
        self._leftovers = 0

    def see_through(self) -> bool:
        """Return whether every process has gone."""
        survivors = 0
        while not self._tree.is_gone():
            self._notice_exit()
            for message in self._worker.receiver.messages():
                self._obey(message)
            if time.monotonic() > self._kill_at + GIVE_UP_AFTER:
                survivors = self._tree.count() or 1
                break
            self._worker.wait(self._enforce_deadlines())
        self._worker.tell(
            "ended", self._tree.status, self._stopped, self._fenced, self._leftovers, survivors
        )
        return not survivors

    def _notice_exit(self) -> None:
        if self._tree.status is not None and not self._exited:
            self._exited = True
            self._term_at = min(self._term_at, time.monotonic() + LINGER)
            self._worker.tell("exited")

    def _obey(self, message: Message) -> None:
        match message:
            case ("signal", number):
                self._worker.tell("signalled", not self._exited and self._tree.signal_group(number))
            case ("stop", grace):
                self._stopped |= not self._exited
                self._term_at = time.monotonic()
                self._kill_at = min(self._kill_at, self._term_at + grace)
            case ("fence", deadline):
                self._fence_at = deadline

    def _enforce_deadlines(self) -> float:
        """Return when to look again."""
        now = time.monotonic()
        if now >= self._fence_at or self._worker.is_gone:
            self._fenced |= not self._exited and now < self._kill_at
            self._kill_at = min(self._kill_at, now)
        if now >= self._kill_at:
            self._tree.signal_all(signal.SIGKILL)
            return now + _RECHECK_EVERY
        if now >= self._term_at and not self._terminated:
            self._terminated = True
            self._leftovers = self._tree.count() if self._exited else 0
            self._kill_at = min(self._kill_at, now + self._grace) if self._exited else self._kill_at
            self._tree.signal_all(signal.SIGTERM)
            self._tree.signal_all(signal.SIGCONT)  # A stopped process would not see the TERM.
        # Only a subreaper gets SIGCHLD for what the command left behind.
        unheard = self._exited and not isinstance(self._tree, SubreapedTree)
        return min(
            self._fence_at,
            self._kill_at,
            inf if self._terminated else self._term_at,
            now + _RECHECK_EVERY if unheard else inf,
        )


def serve(connection: socket.socket, *, portable: bool) -> None:
    # The kernel discards SIGTSTP for a command that leads its own session, so the keeper leads it.
    os.setsid()
    _survive_signals()
    make_tree = Tree if portable or not become_subreaper() else SubreapedTree
    worker = Worker(connection)
    worker.tell("hello", os.getpid())
    while not worker.is_gone:
        for message in worker.receiver.messages():
            if message[0] == "signal":
                worker.tell("signalled", False)
            elif message[0] == "run" and not _run(worker, make_tree, message):
                return  # Survivors would count as the next job's.
        if not worker.is_gone:
            worker.wait(inf)


def _run(worker: Worker, make_tree: type[Tree], order: Message) -> bool:
    _, argv, env, cwd, umask, user, shell, grace, fence = order
    descriptors, worker.receiver.descriptors = worker.receiver.descriptors, []
    try:
        if time.monotonic() >= fence:
            worker.tell("ended", None, False, True, 0, 0)
            return True
        leader = spawn(argv, env, cwd, umask, user, shell, descriptors)
    except OSError as error:
        culprit = "cwd" if isinstance(error, BadDirectory) else "program"
        worker.tell("unstartable", culprit, error.errno)
        return True
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return Supervision(worker, make_tree(leader), grace, fence).see_through()


def _survive_signals() -> None:
    # A child inherits ignored and blocked signals, but exec resets a handled one.
    for number in signal.valid_signals():
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL if number in _LEFT_AT_DEFAULT else _do_nothing)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _do_nothing(number: int, frame: object) -> None:
    pass
