"""What the cache of images keeps and drops."""

import re
import shutil
import signal
from contextlib import suppress

import psutil
import pytest

from farhand_protocol.model.errors import FarhandError
from tests.sandbox.image_rig import (
    MIB,
    eventually,
    in_worker,
    marker_of,
    one_mib,
    pull_in_a_process,
)
from tests.support.images import build_layout, entry, folder_entry


@in_worker
async def test_an_image_that_somebody_removed_is_pulled_again(cache, layout):
    await cache.get(layout)
    shutil.rmtree(cache.folder)
    assert marker_of(await cache.get(layout)) == "one"


@pytest.mark.parametrize("keepers_too", [False, True])
@in_worker
async def test_a_killed_worker_leaves_nothing_half_made(cache, held, layout, keepers_too):
    with pull_in_a_process(cache, held.ref) as worker:
        try:
            await eventually(held.holding.is_set)
            if keepers_too:
                family = psutil.Process(worker.pid).children(recursive=True)
                for end in (psutil.Process.suspend, psutil.Process.kill):
                    for each in family:
                        with suppress(psutil.NoSuchProcess):
                            end(each)
                    worker.send_signal(signal.SIGSTOP)
        finally:
            worker.kill()
    await eventually(lambda: not cache.tools() and bool(cache.on_disk()) == keepers_too)
    await cache.get(layout)
    assert cache.on_disk() == cache.keys(layout)


@in_worker
async def test_the_longest_unused_image_goes_first_also_after_a_restart(cache, tmp_path):
    a, b, c, d = (one_mib(tmp_path, name) for name in "abcd")
    cache.restart(5 * MIB)
    for ref in (a, b, a, c):
        await cache.get(ref)
    assert cache.on_disk() == cache.keys(a, c)
    await cache.get(a)
    cache.restart(5 * MIB)
    await cache.get(d)
    assert cache.on_disk() == cache.keys(a, d)
    cache.restart(3 * MIB)
    await cache.get(a)
    assert cache.on_disk() == cache.keys(a)


@in_worker
async def test_an_image_in_use_is_never_dropped(cache, tmp_path):
    a, b, c = (one_mib(tmp_path, name) for name in "abc")
    cache.restart(5 * MIB)
    for ref in (a, b, c):
        await cache.get(ref)
        cache.in_use = cache.keys(a)
    assert cache.on_disk() == cache.keys(a, c)
    cache.in_use = cache.keys(a, b, c)
    with pytest.raises(FarhandError, match=r"images in use take .*worker --image-cache"):
        await cache.get(b)
    cache.restart(1)
    assert marker_of(await cache.get(c)) == "c"
    assert cache.on_disk() == cache.keys(a, c)


@in_worker
async def test_an_image_that_cannot_fit_is_refused_before_it_is_fetched(cache, held):
    cache.restart(MIB)
    with pytest.raises(FarhandError, match=r"holds 1 MiB; raise `worker --image-cache`"):
        await cache.get(held.ref)
    assert (held.large_layers, cache.on_disk()) == (0, set())


@pytest.mark.slow
def test_an_unpack_that_balloons_is_stopped_even_in_a_closed_folder(cache, tmp_path):
    closed = [folder_entry("/closed", 0), entry("/closed/small", b"small")]
    ref = build_layout(tmp_path / "layout", programs=(), extra=closed)
    with pull_in_a_process(cache, ref) as worker:
        assert worker.wait() == 0, worker.stderr.read()
    [small] = cache.folder.glob("*/root/closed/small")
    assert small.parent.stat().st_mode & 0o777 == 0o700
    kept = cache.on_disk()

    many = (entry(f"/closed/{number}", b"x") for number in range(20_000))
    ref = build_layout(tmp_path / "layout", programs=(), extra=[*closed, *many])
    with pull_in_a_process(cache, ref, MIB) as worker:
        reached = re.search(r"at least ([\d.]+) MiB.*--image-cache", worker.stderr.read())
    assert float(reached[1]) < 70  # Of 78.
    assert cache.on_disk() == kept
