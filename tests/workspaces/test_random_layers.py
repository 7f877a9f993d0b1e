"""Scans, packs and unpacks random changes over many layers, without a fleet.

TEST_SEEDS=100:200 runs those seeds.
"""

import os
import random

import pytest

from tests.support.namespaces import needs
from tests.support.random_trees import CLOSED_MODES, OPEN_MODES, Changer
from tests.workspaces.layers_support import Folders, OverImage, assert_restores

IS_ROOT = os.geteuid() == 0
SEEDS = range(*map(int, os.environ.get("TEST_SEEDS", "0:2").split(":")))


@pytest.fixture
def make(tmp_path):
    return lambda kind=Folders, *rest: kind(tmp_path / str(len(os.listdir(tmp_path))), *rest)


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


@pytest.mark.slow
@needs()
@pytest.mark.parametrize("seed", SEEDS)
def test_promise_14_layers_restore_random_changes_over_an_image(make, tmp_path, seed):
    chance, image = random.Random(seed), tmp_path / "image"
    for name in ("a/a/a", "a/b/c", "b/a", "c/d"):
        (image / "data" / name).mkdir(parents=True)
        (image / "data" / name / "../x.o").write_text(name)
    source, base = make(OverImage, image), None
    for _ in range(14):
        source.change(chance.random(), chance.choice([3, 10]))
        source.save(chance.choice([None, None, (9000, 3000)]))
        if not base or source.layers[: len(base.layers)] != base.layers or chance.random() < 0.3:
            assert_restores(source, base := make(OverImage, image))
        assert_restores(source, fork := make(OverImage, image, base))
        source = fork if chance.random() < 0.3 else source
    assert_restores(source, make(OverImage, image))
