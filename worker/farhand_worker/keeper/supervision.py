"""One job under its keeper, from its start until its last process has gone."""

import os
import signal
import time
from math import inf

from farhand_worker.keeper.channel import Launch, Message
from farhand_worker.keeper.pausing import Pausing
from farhand_worker.keeper.tree import SubreapedTree, Tree
from farhand_worker.keeper.waiting import Worker

# How long the processes that a command left behind get to finish by themselves.
LINGER = 1.0
# The same where they may stay: enough for the `tee` of `> >(tee log)` to pass on its last output.
_LINGER_BEFORE_LEAVING = 0.05
# A process in uninterruptible sleep, or one that sudo started, can outlive SIGKILL.
GIVE_UP_AFTER = 10.0
_RECHECK_EVERY = 0.02
_RECHECK_BACKGROUND_EVERY = 1.0


class Supervision:
    _term_at = _kill_at = inf
    _exited = _terminated = _has_left = False
    # Whether the command itself was ended by the worker's order, or by the fence.
    _stopped = _fenced = False
    _leftovers = 0

    def __init__(self, worker: Worker, tree: Tree, launch: Launch, fence: float) -> None:
        self._worker = worker
        self._tree = tree
        self._grace = launch.grace
        self._may_leave = launch.background
        self._fence_at = fence

    def supervise(self) -> bool:
        """Return whether the keeper may take another job."""
        worker, tree, survivors = self._worker, self._tree, 0
        messages, pausing = worker.receiver.messages, None
        if not (messages or worker.is_gone):
            worker.wait(self._fence_at)  # Most often this ends with the command's SIGCHLD.
        while not tree.is_gone():
            pausing = pausing or Pausing(tree, worker.tell)
            pausing.look()
            self._notice_exit()
            while messages:
                self._obey(messages.popleft(), pausing)
            if time.monotonic() > self._kill_at + GIVE_UP_AFTER:
                survivors = tree.count() or 1
                break
            worker.wait(self._enforce_deadlines())
        # The next job would inherit this one's survivors, or the password that sudo remembers.
        reusable = not (survivors or tree.may_have_gained_rights or self._has_left)
        self._report("ended", survivors, reusable)
        return reusable

    def _report(self, verb: str, survivors: int, reusable: bool) -> None:
        tree = self._tree
        how = tree.status, self._stopped, self._fenced, self._leftovers, survivors, reusable
        self._worker.tell(verb, (*how, tree.cpu_seconds, tree.max_rss))  # The fields of an Ended.

    def _notice_exit(self) -> None:
        if self._tree.status is not None and not self._exited:
            self._exited = True
            self._may_leave &= os.WIFEXITED(self._tree.status)  # Not after Ctrl-C, say.
            linger = _LINGER_BEFORE_LEAVING if self._may_leave else LINGER
            self._term_at = min(self._term_at, time.monotonic() + linger)
            self._worker.tell("exited")

    def _obey(self, message: Message, pausing: Pausing) -> None:
        match message:
            case ("signal" | "pause" | "resume", *_) if self._exited:
                self._worker.tell("answer", "ended")
            case ("signal", number):
                delivered = self._tree.signal_group(number)
                pausing.note_signal(number)
                self._worker.tell("answer", "applied" if delivered else "forbidden")
            case ("pause",):
                paused = pausing.pause(min(self._fence_at, self._kill_at))
                self._worker.tell("answer", "applied" if paused else "forbidden")
            case ("resume",):
                pausing.resume()
                self._worker.tell("answer", "applied")
            case ("stop", grace):
                self._stopped |= not self._exited
                self._term_at = time.monotonic()
                self._kill_at = min(self._kill_at, self._term_at + grace)
            case ("fence", deadline) if not self._has_left:
                self._fence_at = deadline
            case ("hold_input",):
                self._worker.hold_input()
            case ("close_input",):
                self._worker.close_input()
            case ("discard", count):
                self._worker.discard(count)

    def _enforce_deadlines(self) -> float:
        """Return when to look again."""
        now = time.monotonic()
        if now >= self._fence_at or self._worker.is_gone:
            self._fenced |= not self._exited and now < self._kill_at
            self._kill_at = min(self._kill_at, now)
        if now >= self._kill_at:
            self._tree.signal_all(signal.SIGKILL)
            return now + _RECHECK_EVERY
        if now >= self._term_at and self._may_leave and self._kill_at == inf:
            self._has_left, self._term_at, self._fence_at = True, inf, inf
            self._report("left", survivors=0, reusable=False)
        if now >= self._term_at and not self._terminated:
            self._terminated = True
            self._leftovers = self._tree.count() if self._exited else 0
            self._kill_at = min(self._kill_at, now + self._grace) if self._exited else self._kill_at
            self._tree.signal_all(signal.SIGTERM)
            self._tree.signal_all(signal.SIGCONT)  # A stopped process would not see the TERM.
        # Only a subreaper gets SIGCHLD for what the command left behind.
        unheard = self._exited and not isinstance(self._tree, SubreapedTree)
        is_at_ease = self._has_left and not self._terminated
        recheck = _RECHECK_BACKGROUND_EVERY if is_at_ease else _RECHECK_EVERY
        return min(
            self._fence_at,
            self._kill_at,
            inf if self._terminated else self._term_at,
            now + recheck if unheard else inf,
        )
