"""A job's processes, as its keeper sees them."""

import os
import signal
import sys
from contextlib import suppress

from farhand_worker.keeper.linux import (
    Family,
    is_alive,
    never_used_privilege,
    thread_states,
)

# On macOS a continued child looks stopped to WCONTINUED.
_WAIT_FLAGS = os.WNOHANG | os.WUNTRACED | (os.WCONTINUED if sys.platform == "linux" else 0)
_AT_REST = {b"T", b"t", b"Z", b"X"}
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Tree:
    """The command's process group: all that a system without subreapers lets us know.

    sudo remembers a password for its parent and its session, and the keeper can be both. So
    `may_have_gained_rights` is true unless the job is known not to have run such a program as the
    keeper's child. A job whose `uid` is root's has nothing to gain.
    """

    status: int | None = None
    stopped_by: int | None = None  # The signal, while the command is stopped.
    cpu_seconds = 0.0
    max_rss = 0  # A child's peak starts at its parent's, so it is never below ours.

    def __init__(self, leader: int, uid: int) -> None:
        self.leader = leader
        self.may_have_gained_rights = uid != 0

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
            while self._take_report():
                pass
        except ChildProcessError:
            return False
        return True

    def _take_report(self) -> bool:
        """Note that one child has ended, stopped or continued. Return whether any had."""
        return self._wait(-1) is not None

    def _wait(self, child: int) -> bool | None:
        """Return whether the child has ended, or None if it has nothing to report."""
        pid, status, usage = os.wait4(child, _WAIT_FLAGS)
        if not pid:
            return None
        # It includes what the child has reaped. A child that has only stopped reports again later.
        if has_ended := os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self.cpu_seconds += usage.ru_utime + usage.ru_stime
            self.max_rss = max(self.max_rss, usage.ru_maxrss * _RSS_UNIT)
        if pid == self.leader and self.status is None:
            self.status = status if has_ended else None
            self.stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
        return has_ended


class SubreapedTree(Tree):
    """Every descendant, whatever its group or session."""

    def __init__(self, leader: int, uid: int) -> None:
        self.leader = leader
        self.may_have_gained_rights = False  # Each of the keeper's children is checked as it ends.
        self._uid = uid
        self._frozen: set[int] = set()

    def _take_report(self) -> bool:
        # Look first: even a wait4 that finds nothing would unshare memory pages in each keeper.
        child = os.waitid(os.P_ALL, 0, _WAIT_FLAGS | os.WEXITED | os.WNOWAIT)
        if child is None:
            return False
        is_settled = self._uid == 0 or self.may_have_gained_rights
        is_plain = is_settled or (
            child.si_code in (os.CLD_EXITED, os.CLD_KILLED, os.CLD_DUMPED)
            and child.si_uid == self._uid
            and never_used_privilege(child.si_pid)
        )
        has_ended = self._wait(child.si_pid)
        if has_ended and not is_plain:
            self.may_have_gained_rights = True
        return has_ended is not None

    def is_gone(self) -> bool:
        return not self._reap()

    def count(self) -> int:
        return sum(is_alive(process.pid) for process in Family().descendants(os.getpid()))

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
            send({-self.leader})  # It need not wait for the walk.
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
            pid, states = process.pid, thread_states(process.pid)
            # One that sleeps uninterruptibly (after vfork, say) stops before it runs again.
            resting = _AT_REST | {b"D"} if pid in self._frozen else _AT_REST
            # Of one that /proc hides we only know whether it has been sent the signal.
            if states <= resting and (states or pid in self._frozen):
                at_rest.add(pid)
                continue
            done = False
            if process.parent in at_rest:
                with suppress(OSError):
                    os.kill(pid, signal.SIGSTOP)
                    self._frozen.add(pid)
        self._reap()
        return done

    def thaw(self) -> None:
        """What had stopped before the freeze stays so, unless it is in the command's group."""
        for process in reversed(list(Family().descendants(os.getpid()))):
            if process.pid in self._frozen or process.group == self.leader:
                with suppress(OSError):
                    os.kill(process.pid, signal.SIGCONT)
        self._frozen.clear()
        self.stopped_by = None
