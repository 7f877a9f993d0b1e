"""Changes, copies and moves workspaces at random, and compares what their jobs see.

TEST_SEEDS=100:200 runs those seeds, each on a kind of fleet that the seed chooses.
"""

import itertools
import os
import random
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from farhand import RequestRefused, Workspace
from farhand_worker.keeper.folders import remove_folder
from tests.support.random_trees import NAMES, NOISE, differences
from tests.support.sandbox_workers import KINDS, start_worker
from tests.support.tree_jobs import PYTHON_FOLDERS, build_image, read_trees, tree_command
from tests.support.waiting import notices_of, until, wait_for_state

SLOTS, MOST_WORKSPACES = 2, 4
CHURN = (
    f"cd {NOISE}; while sleep 0.1; do mkdir -p a/b; echo $RANDOM > a/b/c; rm -rf d; mv a d; done"
)


@dataclass
class Known:
    """A workspace or a snapshot, and what it should have."""

    name: str
    tree: dict | None
    space: Workspace | None = None
    is_saved: bool = False  # It has not been changed since a whole checkpoint.
    was_killed: bool = False  # Its worker was, since its last job.


class Story:
    def __init__(self, cluster, folder, seed, kinds, place, data):
        self.cluster, self.fleet, self.chance = cluster, cluster.fleet, random.Random(seed)
        self.kinds, self.place, self.is_tight = kinds, place, data == "tight"
        self.names = (f"n{number}" for number in itertools.count())
        self.has_killed = False
        if data == "store":
            self.fleet.set_store(f"file://{_shared_folder(cluster)}")
        self.workers = [self.start(kinds[0])]
        self.roots = ["."] + ["~", "/tmp"] * (place != "open") + ["/data"] * (place == "image")
        options = {"sandbox": True, "mounts": PYTHON_FOLDERS} if place != "open" else {}
        if place == "image":
            options |= {"image": build_image(_shared_folder(cluster))}
        options |= {"sync": _repository(folder), "move_after": 0.1}
        space = self.fleet.workspace(next(self.names), **options)
        space.run(f"mkdir {NOISE}", check=True)
        self.spaces, self.snapshots = [Known(space.name, None, space)], []
        self.visit(self.spaces[0], 40)
        self.workers.append(self.start(kinds[-1]))

    def start(self, kind, data=None):
        options = "--slots", str(SLOTS), *["--max-data", "4M"] * self.is_tight
        script = ":" * (os.geteuid() == 0)
        worker = start_worker(self.cluster, kind, *options, data=data, script=script)
        worker.kind = kind
        return worker

    def play(self, steps):
        moves = [self.change] * 4 + [self.fork] * 4 + [self.snapshot, self.run_from] * 2
        moves += [self.checkpoint, self.many_checkpoints, self.churn]
        moves += [self.drain, self.drain, self.kill, self.restart]
        for _ in range(steps):
            known, move = self.chance.choice(self.spaces), self.chance.choice(moves)
            print(move.__name__, known.name)
            move(known)
        for known in self.spaces:
            self.visit(known, 0)

    def change(self, known):
        self.visit(known, self.chance.choice([3, 12]))

    def checkpoint(self, known):
        self.settle(known)
        try:
            known.space.checkpoint()
            known.is_saved = True
        except RequestRefused as error:
            if not (self.is_tight and "Redis has no room" in str(error)):
                raise

    def many_checkpoints(self, known):
        for _ in range(10):
            self.visit(known, 2)
            self.checkpoint(known)

    def churn(self, known):
        self.settle(known)
        known.space.run(["bash", "-c", f"({CHURN}) >/dev/null 2>&1 &"], check=True)

    def fork(self, known):
        if source := self.source(known):
            with self.filling(self.chance.choice(self.workers)):
                space = self.fleet.workspace(next(self.names), source=source.name)
            print(f"  {source.name} to {space.name} on {space.status().worker}")
            self.spaces.append(copy := Known(space.name, source.tree, space))
            self.change(copy)
        if len(self.spaces) > MOST_WORKSPACES:
            self.visit(old := self.spaces.pop(self.chance.randrange(MOST_WORKSPACES)), 0)
            old.space.remove(force=True)

    def snapshot(self, known):
        self.settle(known)
        known.space.snapshot(name := next(self.names))
        self.snapshots.append(Known(name, known.tree))

    def run_from(self, known):
        if source := self.source(known):
            jobs = [self.fleet.submit(self.command(5), source=source.name) for _ in range(3)]
            for job in jobs:
                self.compare(source, read_trees(job)[0], notices_of(job))

    def drain(self, known):
        seat, old = self.seat_of(known)
        self.workers[seat] = self.start(self.chance.choice(self.kinds))
        old.signal(signal.SIGTERM)
        assert old.process.wait() == 0

    def kill(self, known):
        if self.chance.random() < 0.6:
            self.checkpoint(known)
        seat, _ = self.lose(known)
        self.workers[seat] = self.start(self.chance.choice(self.kinds))
        self.has_killed = True

    def restart(self, known):
        seat, old = self.lose(known)
        self.workers[seat] = self.start(old.kind, old.data)

    @contextmanager
    def filling(self, worker):
        """Meanwhile it has no free slot, so that a fork goes to the other worker."""
        on = {"worker": worker.folder.name}
        jobs = [self.fleet.submit("exec sleep 600", on=on) for _ in range(SLOTS)]
        for job in jobs:
            wait_for_state(job, "running")
        yield
        for job in jobs:
            job.kill()

    def lose(self, known):
        seat, old = self.seat_of(known)
        for each in self.spaces:
            if each.space.status().worker == old.folder.name:
                each.was_killed = True
                until(lambda it=each: it.space.status().checkpointed_at, "a first checkpoint")
        self.cluster.lose(old)
        until(lambda: old.folder.name not in [it.name for it in self.fleet.workers()], "its end")
        return seat, old

    def seat_of(self, known):
        for each in self.spaces:  # So that each lies on a live worker.
            if each.was_killed or each.space.status().worker not in self.seats():
                self.visit(each, 0)
        seat = self.seats()[known.space.status().worker]
        return seat, self.workers[seat]

    def seats(self):
        return {worker.folder.name: seat for seat, worker in enumerate(self.workers)}

    def source(self, known):
        """None for a snapshot that says that its files have died with a worker."""
        if not self.snapshots or self.chance.random() < 0.6:
            self.settle(known)
            return known
        chosen = self.chance.choice(self.snapshots)
        [status] = [each for each in self.fleet.snapshots() if each.name == chosen.name]
        assert status.state == "ready" or (self.is_tight and self.has_killed and status.message)
        return chosen if status.state == "ready" else None

    def settle(self, known):
        """Find out what it has, if it may have lost something that it will name."""
        if known.was_killed or known.space.status().worker not in self.seats():
            self.visit(known, 0)

    def command(self, count):
        seed, large = self.chance.random(), 700_000 if self.is_tight else 70_000
        return tree_command(self.roots, seed, count, owners=True, large=large)

    def visit(self, known, count):
        before, after = read_trees(job := known.space.submit(self.command(count)))
        if known.tree:
            self.compare(known, before, notices_of(job))
        known.is_saved &= known.tree == after
        known.tree, known.was_killed = after, False

    def compare(self, known, found, notices):
        said, ignored = " ".join(notices), ()
        print(f"  {known.name}: {said}" if said else "", end="\n" * bool(said))
        if known.was_killed and not known.is_saved and "lacks" in said:
            return
        if self.is_tight and self.has_killed and "it lacks, or has older versions of" in said:
            return
        if "cannot keep the owner" in said:
            assert self.place == "open", said
            ignored = ("owner",)
        lines = differences(known.tree, found, ignored)
        assert not lines, "\n".join([f"{known.name} differs, and said {said!r}:", *lines[:20]])


def _shared_folder(cluster):
    """One that workers of every kind can use."""
    folder = Path(tempfile.mkdtemp(prefix="farhand-shared-", dir="/var/tmp"))
    cluster.callback(remove_folder, str(folder))
    folder.chmod(0o777)
    return folder


def _repository(folder):
    (folder := folder / "repository").mkdir()
    script = f"""git init -q; echo {NAMES[0]} > .gitignore; echo '*.o' >> .gitignore
        mkdir -p a/b; echo one > a/b/c; echo two > d; git add .
        git -c user.name=Ann -c user.email=ann@example.com commit -qm first"""
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    return folder


def _stories():
    if "TEST_SEEDS" not in os.environ:
        return [
            (1, "root user", "open", "tight"),
            (2, "root user", "sandbox", "store"),
            (3, "root user", "image", "redis"),
        ]
    # A copy of an image with several users cannot go to a `bare` worker, so that comes first.
    fleets = ["root", "user", "root user", "user root", "bare", "bare root"]
    places, stories = ["open", "sandbox", "image", "image"], []
    for seed in range(*map(int, os.environ["TEST_SEEDS"].split(":"))):
        choose = random.Random(f"fleet {seed}").choice
        stories.append((seed, choose(fleets), choose(places), choose(["redis", "store", "tight"])))
    return stories


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("seed", "kinds", "place", "data"), _stories())
def test_promise_14_a_copy_is_whole_or_says_what_it_lacks(
    cluster, tmp_path, seed, kinds, place, data
):
    kinds = [each for each in kinds.split() if each in KINDS] or KINDS
    Story(cluster, tmp_path, seed, kinds, place, data).play(steps=16)
