"""Random edits, commits, syncs, applies and kills lose no edit, and leak nothing.

Every edit writes a line of its own, a *mark*. `TEST_EDIT_SEEDS=200` makes a longer run.
"""

import os
import random
import shutil
from itertools import count
from pathlib import Path

import pytest

from farhand import RequestRefused
from farhand.aio.workspaces.unapplied import unapplied_work
from tests.support.cluster import Cluster
from tests.workspaces.changes_support import (
    LINES,
    all_objects,
    commit,
    encrypting,
    git,
    snapshot,
    synced,
    write,
)

KILLING = Path(__file__).parents[1] / "children/killing"
SYNCED = ["a", "b", "c.key", "d/e", "d/f.key", "g h"]
IGNORED = ["x.log", "d/y.log", ".env"]


def mark_for(name, label):
    """A mark says if it must never be in the caller's object store."""
    return f"mark {label} {'SECRET' if name.endswith('.key') else 'open'}"


def files_of(folder):
    return {name: file for name, file in snapshot(folder).items() if name not in IGNORED}


def marks_of(texts):
    return {line for text in texts for line in text.split("\n") if line.startswith("mark")}


def marks_in(folder):
    return marks_of(data.decode() for data, _ in files_of(folder).values())


def marks_on(folder, commit):
    names = git(folder, "ls-tree", "-rz", "--name-only", commit).split("\0")[:-1]
    return marks_of(git(folder, "cat-file", "--filters", f"{commit}:{name}") for name in names)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("random")) as cluster:
        cluster.order = cluster.folder / "kill-at"
        cluster.killing = {"PYTHONPATH": str(KILLING), "TEST_KILL_AT": str(cluster.order)}
        cluster.worker(env=cluster.killing)
        yield cluster


class Story:
    def __init__(self, rig, here, seed):
        self.rig, self.here, self.chance = rig, here, random.Random(seed)
        self.has_git, self.numbers = seed % 4 != 3, count()
        self.unwanted = set()  # Marks that an edit has destroyed on purpose.
        self.aside = set()  # Marks that are only on another branch, or in a stash.
        write(here, {name: f"{mark_for(name, name)}\n{LINES}" for name in SYNCED})
        if self.has_git:
            git(here, "init", "-qb", "main")
            write(encrypting(here), {".gitignore": "*.log\n", ".git/info/exclude": ".env\n"})
            commit(here, "First")
        else:
            write(here, {".gitignore": "*.log\n.env\n"})
        write(here, dict.fromkeys(IGNORED, "IGNORED here"))
        self.space, self.there = synced(rig.fleet, here)

    def edit(self, folder):
        name = self.chance.choice([*SYNCED, "new", "d/new.key"])
        kind = self.chance.choice(["line"] * 6 + ["delete", "binary", "folder"])
        path, before, label = folder / name, marks_in(folder), next(self.numbers)
        if path.is_dir():
            shutil.rmtree(path)
        elif kind in ("delete", "folder"):
            path.unlink(missing_ok=True)
        if kind == "line":
            lines = path.read_text().splitlines(keepends=True) if path.exists() else []
            lines.insert(self.chance.randint(0, len(lines)), f"{mark_for(name, label)}\n")
            write(folder, {name: "".join(lines)})
        elif kind != "delete":
            name += "/in" * (kind == "folder")
            write(folder, {name: f"\0\n{mark_for(name, label)}\n"})
        self.unwanted |= before - marks_in(folder)

    def use_git(self):
        there, number = self.there, next(self.numbers)
        name, kind = f"aside{number}.key", self.chance.choice("hhtttbs")
        if kind in "ht":
            git(folder := self.here if kind == "h" else there, "add", "-A")
            git(folder, "commit", "--allow-empty", "-m", f"Commit {number}")
            return
        git(write(there, {name: (mark := mark_for(name, number))}), "add", name)
        self.aside.add(mark)
        if kind == "s":
            git(there, "stash", "push", name)
        else:
            git(there, "checkout", "-b", f"side{number}"), git(there, "commit", "-m", "Side", name)
            git(there, "checkout", "-")

    def kill(self, verb):
        """If it gets as far as the chosen moment, the next call must repair what it left."""
        self.rig.order.write_text(f"{verb} {self.chance.randrange(10)}")
        before = files_of(self.here), files_of(self.there)
        if verb == "apply":
            self.rig.cli("apply", self.space.name, cwd=self.here, env=self.rig.killing)
        else:
            refusal_of(self.space.sync)
        if self.rig.order.exists():
            self.rig.order.unlink()
            return
        if verb == "apply":
            self.rig.cli("apply", "mistyped", cwd=self.here)
            assert (files_of(self.here), files_of(self.there)) == before
        else:
            self.space.diff()

    def carry(self, verb):
        here, there = self.here, self.there
        source, target = (here, there) if verb == "sync" else (there, here)
        wanted = (marks_in(here) | marks_in(there)) - self.unwanted
        if self.chance.random() < 0.4:
            self.kill(verb)
        before = {each: files_of(each) for each in (here, there)}
        if refusal := refusal_of(getattr(self.space, verb)):
            assert {each: files_of(each) for each in before} == before
            differing = {name for name, _ in before[here].items() ^ before[there].items()}
            assert any(f"'{name.removesuffix('/in')}" in refusal for name in differing), refusal
            self.unwanted |= marks_in(there) - marks_in(here)  # The caller's side prevails.
            for path in set(there.iterdir()) - {there / ".git"}:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            write(there, {name: data for name, (data, _) in before[here].items()})
            self.space.sync(force=True)
        else:
            assert files_of(source) == before[source]
            assert marks_in(target) >= wanted

    def branch(self, source=None):
        before, name = snapshot(self.here), f"fetched{next(self.numbers)}"
        self.space.apply(branch=name, source=source)
        assert snapshot(self.here) == before
        if source is None:
            new = marks_in(self.there) - marks_in(self.here) - self.unwanted
            assert marks_on(self.here, name) >= new

    def step(self):
        write(self.there, {self.chance.choice(IGNORED): "IGNORED there"})
        for folder in self.chance.choices([self.here, self.there], k=3):
            self.edit(folder)
            if self.has_git and self.chance.random() < 0.4:
                self.use_git()
        verb = self.chance.choice(["sync", "apply", "apply"] + ["branch"] * self.has_git)
        self.branch() if verb == "branch" else self.carry(verb)
        self.check_for_leaks()

    def check_for_leaks(self):
        assert {(self.here / name).read_text() for name in IGNORED} == {"IGNORED here"}
        assert all(b"IGNORED here" not in data for data, _ in snapshot(self.there).values())
        if self.has_git:
            objects = all_objects(self.here)
            assert (b"SECRET" in objects, b"IGNORED" in objects) == (False, False)

    def finish(self):
        """Once nothing is named as unapplied, the caller has every mark."""
        self.branch() if self.has_git else self.carry("apply")
        while left := self.space._call(lambda it: unapplied_work(it._backend, it.name)):
            assert left.startswith("commits on")
            self.branch(left.split("'")[1])
        if self.aside:
            history = git(self.here, "rev-list", "--all", "--not", "main").split()
            assert set().union(*(marks_on(self.here, each) for each in history)) >= self.aside
        self.check_for_leaks()
        self.space.remove()


def refusal_of(method):
    try:
        method()
    except RequestRefused as refused:
        return str(refused)
    return None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_EDIT_SEEDS", "4"))))
def test_no_edit_is_lost_and_nothing_leaks(rig, tmp_path, seed):
    story = Story(rig, tmp_path / "here", seed)
    for _ in range(6):
        story.step()
    story.finish()
