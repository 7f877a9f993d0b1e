"""Scans, packs and unpacks random changes over many layers, without a fleet."""

import io
import os
import random
import sys
from types import SimpleNamespace

import pytest

from farhand_protocol.archive.chunks import END_OF_SPOOL
from farhand_worker.workspaces.checkpoints.changes import adopt, save
from farhand_worker.workspaces.checkpoints.parts import Parts
from farhand_worker.workspaces.checkpoints.unpacking import Unpacker
from farhand_worker.workspaces.home import Home
from tests.support.random_trees import CLOSED_MODES, OPEN_MODES, Changer, describe, differences

IS_ROOT = os.geteuid() == 0
SEEDS = range(*map(int, os.environ.get("TEST_SEEDS", "0:4").split(":")))


class Folders:
    """A workspace with a HOME and a /tmp, and the layers that it has saved or unpacked."""

    def __init__(self, folder):
        self.home, self.layers = Home(folder / "root"), []
        self.roots = {"files": self.home.files, "home": folder / "home", "tmp": folder / "tmp"}
        for each in self.roots.values():
            each.mkdir(parents=True)
        shown = {name: str(self.roots[name]) for name in ("home", "tmp")}
        self._order = {"home": str(self.home.root), "shown": shown, "has_users": False}

    def describe(self):
        return {name: describe(path) for name, path in self.roots.items()}

    def save(self, room=None):
        order = {"nice": 0, "hidden": [], "mapped": [], "layers": [it for it, _ in self.layers]}
        order["room"] = room and [room] * (len(self.layers) + 1)
        with open(self.home.root / "spool", "w+b") as spool, pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdout", SimpleNamespace(buffer=spool))
            report = save(self.home, self._order | order)
            del self.layers[report["keep"] :]
            for each in report["layers"]:
                spool.seek(each["offset"])
                self.layers.append((each["id"], spool.read(each["size"])))
        assert not report["unreadable"]

    def catch_up(self, layers):
        """Its own layers must be the first of these."""
        new, umask = layers[len(self.layers) :], os.umask(0)
        stream = io.BytesIO(b"".join(content + END_OF_SPOOL for _, content in new))
        try:
            (unpacker := Unpacker(Parts(self._order))).unpack(stream, [it for it, _ in new])
        finally:
            os.umask(umask)
        assert not unpacker.inexact
        self.layers = list(layers)
        adopt(self.home, self._order | {"stack": [it for it, _ in layers], "base_stack": "none"})


@pytest.fixture
def make(tmp_path):
    return lambda: Folders(tmp_path / str(len(os.listdir(tmp_path))))


def assert_restores(source, copy):
    copy.catch_up(source.layers)
    lines = differences(source.describe(), copy.describe())
    assert not lines, "\n".join(lines)


@pytest.mark.parametrize("seed", SEEDS)
def test_promise_14_layers_restore_random_changes(make, seed):
    chance, source, copy = random.Random(seed), make(), make()
    # To read a closed file, another user would have to take this process into a namespace.
    options = {"owners": IS_ROOT, "modes": OPEN_MODES + CLOSED_MODES * IS_ROOT, "large": 20_000}
    for turn in range(24):
        for root in source.roots.values():
            Changer(str(root), chance, **options).change(chance.choice([0, 2, 8]) if turn else 30)
        source.save(chance.choice([None, None, (50_000, 5000), (3000, 0)]))
        if source.layers[: len(copy.layers)] != copy.layers:
            copy = make()
        if chance.random() < 0.6:
            assert_restores(source, copy)
            if chance.random() < 0.1:
                source, copy = copy, source
    assert_restores(source, make())
