"""Workspaces that save and unpack layers in the test's own process."""

import ast
import io
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from farhand_protocol.archive.chunks import END_OF_SPOOL
from farhand_worker.workspaces.checkpoints.changes import adopt, save
from farhand_worker.workspaces.checkpoints.parts import Parts
from farhand_worker.workspaces.checkpoints.unpacking import Unpacker
from farhand_worker.workspaces.home import Home
from tests.support.namespaces import in_namespace
from tests.support.random_trees import describe, differences
from tests.support.tree_jobs import tree_command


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


class OverImage(Folders):
    """One that has written over `folder/image`. A fork reads through to its `base`."""

    def __init__(self, folder, image, base=None):
        super().__init__(folder)
        for name in ("upper", "work", "merged"):
            (folder / name).mkdir()
        self._folder, self._lower = folder, [base._folder / "upper", image] if base else [image]
        shown = {"upper": str(folder / "upper")} | ({"lower": str(self._lower[0])} if base else {})
        self._order |= {"shown": shown, "image": str(image)}
        self.layers = list(base.layers) if base else []

    def run(self, *command):
        """In its root, which is mounted only meanwhile."""
        options = f"lowerdir={':'.join(map(str, self._lower))},upperdir=upper,workdir=work"
        mount = f"cd {self._folder}; mount -t overlay -o {options},userxattr overlay merged"
        inside = "env", "-C", self._folder / "merged"
        return subprocess.check_output([*in_namespace(mount), *inside, *command], text=True)

    def change(self, seed, count):
        output = self.run(*tree_command(["data"], seed, count, owners=True))
        return {"data": ast.literal_eval(output)[1]["data"]}

    def describe(self):
        return self.change(0, 0)


def assert_restores(source, copy):
    copy.catch_up(source.layers)
    lines = differences(source.describe(), copy.describe())
    assert not lines, "\n".join(lines)
