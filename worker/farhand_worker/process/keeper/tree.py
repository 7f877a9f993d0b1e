"""A job's processes, as its keeper sees them."""

import os
from contextlib import suppress

from farhand_worker.process.keeper.linux import Family


class Tree:
    """The command's process group: all that a system without subreapers lets us know."""

    def __init__(self, leader: int) -> None:
        self.leader = leader
        self.status: int | None = None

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

    def _reap(self) -> bool:
        """Return whether any child is left."""
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == self.leader and self.status is None:
                    self.status = reaped[1]
        except ChildProcessError:
            return False
        return True


class SubreapedTree(Tree):
    """Every descendant, whatever its group or session."""

    def is_gone(self) -> bool:
        return not self._reap()

    def count(self) -> int:
        return sum(process.alive for process in Family().descendants(os.getpid()))

    def signal_all(self, number: int) -> None:
        # By group, so that a child forked during the walk gets it too, and nobody gets it twice.
        # Each of these groups lies in the keeper's session or in one that the job made.
        own_group = os.getpgrp()
        targets = {
            process.pid if process.group == own_group else -process.group
            for process in Family().descendants(os.getpid())
        }
        if self.status is None and self.leader not in targets:
            targets.add(-self.leader)  # /proc may hide it (hidepid).
        for target in targets:
            if abs(target) > 1:  # 0 and -1 would mean far more than one group.
                with suppress(OSError):
                    os.kill(target, number)
