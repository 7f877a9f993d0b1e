"""A user who changes, forks and snapshots workspaces while the faults strike, and compares them."""

import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from farhand import FarhandError
from farhand_protocol.keys import KEY
from tests.support.random_trees import differences
from tests.support.tree_jobs import PYTHON_FOLDERS, read_trees, tree_command
from tests.support.waiting import TIMEOUT, notices_of

_PREFIX, _TAGS = "copy-", {"by": "copier"}  # Of its workspaces, and of its jobs.
# Each kind has a line of snapshots, and these folders.
_ROOTS = {"open": ["."], "boxed": [".", "~", "/tmp"]}
_STORED = "checkpoint", "layer", "snapshot", "archive", "chunk"
_COUNTED = "layer_bytes", "chunks", "snapshots", "pins", "uploads"


class _Interrupted(Exception):
    """A fault has cost a job, or a workspace has said what it lacks."""


class Copier:
    def __init__(self, rig, seed):
        self._rig, self._chance = rig, random.Random(f"copies {seed}")
        self._client = rig.connect().client
        self._pool, self._round = ThreadPoolExecutor(1), None
        self._numbers, self._kinds = itertools.count(), itertools.cycle(_ROOTS)
        self._latest = {}  # By kind, a snapshot's name and its tree.
        self.tally, self.violations = Counter(), []
        for kind in _ROOTS:  # Before the faults: a workspace without a checkpoint could not move.
            options = {"sandbox": True, "mounts": PYTHON_FOLDERS} if kind == "boxed" else {}
            space = self._client.workspace(
                self._name(kind), queue="bait", move_after=0.5, **options
            )
            self._latest[kind] = space.snapshot(self._name(kind)).name, None
            space.remove(force=True)

    def begin_round(self):
        """Unless the last one is still going on."""
        if not self._round or self._round.done():
            self._await_round()
            self._round = self._pool.submit(self._play, next(self._kinds))

    def finish(self):
        """After the faults. Its last snapshots must still be whole."""
        try:
            self._await_round()
            self._pool.submit(self._check_snapshots).result(2 * TIMEOUT)
        except TimeoutError:
            yield "a copy got stuck", str([each.name for each in self._rig.fleet.workspaces()])
        self._pool.shutdown(wait=False)
        for each in self._rig.fleet.workspaces():  # Those whose creation or removal met a fault.
            if each.name.startswith(_PREFIX):
                self._rig.fleet.workspace(each.name).remove(force=True)
        yield from self.violations

    def _name(self, kind):
        return f"{_PREFIX}{kind}{next(self._numbers)}"

    def _await_round(self):
        if self._round:
            self._round.result(2 * TIMEOUT)

    def _play(self, kind):
        source, expected = self._latest[kind]
        first, second, snapshot = (self._name(kind) for _ in range(3))
        spaces = []
        try:
            spaces.append(space := self._client.workspace(first, source=source))
            before, tree = self._look(kind, 15, workspace=first)
            self._compare(first, expected, before)
            spaces.append(space.fork(second))
            space.snapshot(snapshot)
            in_fork, _ = self._look(kind, 5, workspace=second)
            # Before any comparison, since it may say that it had lost its changes by then.
            self._compare(first, tree, self._look(kind, 0, workspace=first)[0])
            self._compare(second, tree, in_fork)
            self._latest[kind] = snapshot, tree
            self._client.remove_snapshot(source, force=True)
        except (FarhandError, _Interrupted) as error:
            self.tally["named a loss" if "lacks" in str(error) else "interrupted"] += 1
        for space in spaces:
            with suppress(FarhandError):  # `finish` has another try.
                space.remove(force=True)

    def _check_snapshots(self):
        known = {each.name for each in self._rig.fleet.snapshots()}  # A failover may forget one.
        for kind, (name, tree) in self._latest.items():
            try:
                if name in known:
                    self._compare(name, tree, self._look(kind, 0, source=name)[0])
            except (FarhandError, _Interrupted) as error:
                self.violations.append(("a snapshot cannot be used", f"{name}: {error}"))

    def _look(self, kind, count, **place):
        command = tree_command(_ROOTS[kind], self._chance.random(), count, large=70_000)
        job = self._client.submit(command, tags=_TAGS, **place)
        status = job.wait(timeout=2 * TIMEOUT).status
        said = " ".join(notices_of(job))
        # If a failover forgets a job's start, the job makes its changes twice.
        if status.state != "succeeded" or "lacks" in said or self._rig.forgotten[job.id]:
            raise _Interrupted(f"{status.state}: {status.message} {said}")
        return read_trees(job)

    def _compare(self, name, expected, found):
        if lines := expected and differences(expected, found):
            self.violations.append(("a copy differs in silence", f"{name}: {lines[:5]}"))
        elif expected:
            self.tally["whole"] += 1


def is_copiers(status):
    """An operation removes its own job, but a failover may forget that."""
    return (status.workspace or "").startswith(_PREFIX)


def may_be_forgotten(rig, sandbox):
    """A worker keeps a workspace whose creation a failover forgot, and its sandbox until idle."""
    with suppress(psutil.Error):
        return any(rig.forgotten.values()) and any(f"/{_PREFIX}" in it for it in sandbox.cmdline())
    return False


def remove_all(fleet):
    for each in fleet.jobs(tags=_TAGS):  # A job keeps its source, so that it can be retried.
        fleet.job(each.id).remove()
    for each in fleet.workspaces():
        fleet.workspace(each.name).remove(force=True)
    for each in fleet.snapshots():
        fleet.remove_snapshot(each.name, force=True)


def find_stored(redis):
    """The keys of checkpoints and their data."""
    for name in ("uploads", "pins"):  # Those of a process that has died last for a minute.
        if left := redis.zrange(KEY[name], 0, -1):
            redis.zadd(KEY[name], dict.fromkeys(left, 1), xx=True)
    prefixes, names = tuple(KEY[it] for it in _STORED), {KEY[it] for it in _COUNTED}
    keys = (key.decode() for key in redis.scan_iter(count=10_000))
    return [key for key in keys if key in names or key.startswith(prefixes)]
