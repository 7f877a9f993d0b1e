"""A job's processes, as its keeper sees them."""

import os
import signal
import sys
from contextlib import suppress

from farhand_worker.process.keeper.linux import Family, thread_states

# On macOS a continued child looks stopped to WCONTINUED.
_WAIT_FLAGS = os.WNOHANG | os.WUNTRACED | (os.WCONTINUED if sys.platform == "linux" else 0)
_AT_REST = {b"T", b"t", b"Z", b"X"}


class Tree:
    """The command's process group: all that a system without subreapers lets us know."""

    def __init__(self, leader: int) -> None:
        self.leader = leader
        self.status: int | None = None
        self.stopped_by: int | None = None  # The signal, while the command is stopped.

    def is_gone(self) -> bool:
        self._reap()
        return self.status is not None and not self.count()

    def count(self) -> int:
        """How many processes are alive. Of a bare group we only know whether any is."""
        return int(self.signal_group(0))

    def signal_group(self, number: int) -> bool:
        # The group's id goes to nobody else while its leader is unreaped or it has members.
        try:
            os.killpg(self.leader, number)
        except OSError:
            return False
        return True

    def signal_all(self, number: int) -> None:
        self.signal_group(number)

    def freeze(self) -> bool:
        """One step towards stopping every process. Return whether all have stopped."""
        self.signal_group(signal.SIGSTOP)
        self._reap()
        return self.stopped_by is not None or self.status is not None

    def thaw(self) -> None:
        self.signal_group(signal.SIGCONT)
        self.stopped_by = None

    def _reap(self) -> bool:
        """Return whether any child is left."""
        try:
            while (report := os.waitpid(-1, _WAIT_FLAGS))[0]:
                if report[0] == self.leader and self.status is None:
                    status = report[1]
                    self.stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
                    if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                        self.status = status
        except ChildProcessError:
            return False
        return True


class SubreapedTree(Tree):
    """Every descendant, whatever its group or session."""

    def __init__(self, leader: int) -> None:
        super().__init__(leader)
        self._frozen: set[tuple[int, int]] = set()

    def is_gone(self) -> bool:
        return not self._reap()

    def count(self) -> int:
        return sum(process.alive for process in Family().descendants(os.getpid()))

    def signal_all(self, number: int) -> None:
        # By group, so that a child forked during the walk gets it too, and nobody gets it twice.
        # Each of these groups lies in the keeper's session or in one that the job made.
        own_group, signalled = os.getpgrp(), set[int]()

        def send(targets: set[int]) -> None:
            for target in targets - signalled:
                if abs(target) > 1:  # 0 and -1 would mean far more than one group.
                    with suppress(OSError):
                        os.kill(target, number)
            signalled.update(targets)

        if self.status is None:
            send({-self.leader})  # It need not wait for the walk, and /proc may hide it (hidepid).
            os.sched_yield()  # The kernel tends to wake it on this core, behind the walks.
        # Twice, since an orphan can move to a part of the tree that one walk has passed.
        for _ in range(2):
            found = Family().descendants(os.getpid())
            send({each.pid if each.group == own_group else -each.group for each in found})

    # Parents stop before their children and continue after them. Otherwise a shell with job
    # control would see its child stop, and take the terminal away from it.
    def freeze(self) -> bool:
        at_rest, done = {os.getpid()}, True
        for process in Family().descendants(os.getpid()):
            identity = process.pid, process.started
            # One that sleeps uninterruptibly (after vfork, say) stops before it runs again.
            resting = _AT_REST | {b"D"} if identity in self._frozen else _AT_REST
            if thread_states(process.pid) <= resting:
                at_rest.add(process.pid)
                continue
            done = False
            if process.parent in at_rest:
                self._frozen.add(identity)
                with suppress(OSError):
                    os.kill(process.pid, signal.SIGSTOP)
        self._reap()
        return done

    def thaw(self) -> None:
        """What had stopped before the freeze stays so, unless it is in the command's group."""
        for process in reversed(list(Family().descendants(os.getpid()))):
            if (process.pid, process.started) in self._frozen or process.group == self.leader:
                with suppress(OSError):
                    os.kill(process.pid, signal.SIGCONT)
        self._frozen.clear()
        self.stopped_by = None
