"""Pulling and unpacking an image."""

import asyncio
import os
import socket
import subprocess

import pytest

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import parse_image
from farhand_worker.sandbox.images import sources
from farhand_worker.sandbox.images.refs import read_ref
from farhand_worker.sandbox.namespaces.users import find_range
from tests.sandbox.image_rig import (
    ONE_USER,
    eventually,
    in_worker,
    marker_of,
    one_mib,
)
from tests.support.images import (
    ENV,
    WHITED_OUT,
    Registry,
    build_layout,
    entry,
    link_entry,
    make_multi_platform,
)


@in_worker
async def test_a_layout_is_unpacked_with_its_variables(cache, layout):
    image = await cache.get(layout)
    assert cache.record.env == ENV
    assert marker_of(image) == "one"
    assert not (image / WHITED_OUT[1:]).exists()
    assert subprocess.check_output([image / "bin/sh", "-c", "echo hi"]) == b"hi\n"
    assert cache.folder.stat().st_mode & 0o777 == 0o700
    steps = [line.removeprefix(f"image {layout}: ") for line in cache.lines]
    assert steps[1].startswith("fetching 2 layers, ")
    assert steps[-2] == "unpacking"


@in_worker
async def test_a_rebuilt_layout_is_read_again_and_an_old_digest_keeps_its_image(cache, tmp_path):
    ref = build_layout(tmp_path / "layout", programs=(), marker="old")
    old = await cache.resolve(ref)
    await cache.get(ref)
    build_layout(tmp_path / "layout", programs=(), marker="new")
    assert marker_of(await cache.get(ref)) == "new"
    assert marker_of(await cache.get(ref, digest=old)) == "old"


@in_worker
async def test_a_tag_means_the_last_image_while_its_registry_is_away(cache, tmp_path, layout):
    with Registry(tmp_path / "registry") as registry:
        image = await cache.get(ref := registry.push(layout, "app"))
    cache.restart()
    assert await cache.get(ref, lines := []) == image
    assert ["using the one that was pulled last" in each for each in lines] == [True]


@pytest.mark.parametrize("flag", ["--format=v2s2", "--dest-compress-format=zstd", "--all"])
@in_worker
async def test_other_forms_of_an_image_are_read(cache, registry, tmp_path, flag):
    layout = build_layout(tmp_path / "layout", programs=(), marker=flag)
    make_multi_platform(tmp_path / "layout")
    ref = registry.push(layout, f"{flag[2:5]}:1", flag, f"--digestfile={tmp_path}/digest")
    for each in (f"{ref}@{(tmp_path / 'digest').read_text()}", layout):
        assert marker_of(await cache.get(each)) == flag
    assert "fetching 2 layers" in cache.lines[1]


@in_worker
async def test_a_private_registry_takes_the_workers_login(cache, tmp_path, layout):
    with Registry(tmp_path / "registry", private=True) as registry:
        ref = registry.push(layout, "app")
        wrong = registry.write_login(tmp_path / "wrong.json", "not-the-password")
        for variables in ({}, {"REGISTRY_AUTH_FILE": wrong}):
            cache.restart(**variables)
            with pytest.raises(FarhandError, match="refused access") as refusal:
                await cache.get(ref)
            assert "not-the-password" not in str(refusal.value)
            assert cache.on_disk() == set()
        cache.restart(REGISTRY_AUTH_FILE=registry.write_login(tmp_path / "right.json"))
        assert marker_of(await cache.get(ref)) == "one"
        registry.write_login(cache.home / ".docker/config.json")
        cache.restart()
        assert marker_of(await cache.get(f"{ref}:latest")) == "one"


@in_worker
async def test_a_failed_pull_names_its_cause_and_leaves_nothing(cache, registry, tmp_path):
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe/index.json")
    damaged = one_mib(tmp_path, "damaged")
    layer = max((tmp_path / "damaged/blobs/sha256").iterdir(), key=os.path.getsize)
    layer.write_bytes(layer.read_bytes()[:-1] + b"!")
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        for ref, cause in {
            f"{registry.host}/team/app:2": "no such image or tag",
            f"{registry.host}/UPPER": "must be lowercase",
            f"127.0.0.1:{dead.getsockname()[1]}/app": "cannot be reached.*refused",
            f"oci:{tmp_path}/absent": "is no OCI layout.*No such file",
            f"oci:{tmp_path}/pipe": "is no OCI layout.*Not a regular file",
            f"{damaged}-not": "no such image or tag",
            damaged: "(?i:digest did not match)",
        }.items():
            with pytest.raises(FarhandError, match=f"cannot pull the image {ref}: .*{cause}"):
                await cache.get(ref)
            assert cache.on_disk() == set()


@pytest.mark.parametrize(
    ("ref", "address", "is_on_loopback"),
    [
        ("python:3.13", "docker://python:3.13", False),
        ("dir:/etc", "docker://dir:/etc", False),
        ("docker-daemon:app", "docker://docker-daemon:app", False),
        ("localhost:5000", "docker://localhost:5000", False),
        ("localhost:5000/app:1@sha256:ab", "docker://localhost:5000/app@sha256:ab", True),
        ("127.0.0.2/app", "docker://127.0.0.2/app", True),
        ("127.0.0.1.example.com/app", "docker://127.0.0.1.example.com/app", False),
    ],
)
def test_a_name_is_a_registrys_and_only_loopback_goes_without_tls(ref, address, is_on_loopback):
    source = read_ref(parse_image(ref, "image"))
    assert (source.address, source.is_on_loopback) == (address, is_on_loopback)


@in_worker
async def test_a_pull_is_shared_and_outlives_the_job_that_started_it(cache, held):
    first = asyncio.create_task(cache.get(held.ref))
    await eventually(lambda: any("fetched" in line for line in cache.lines))
    heard = [[], []]
    others = [asyncio.create_task(cache.get(held.ref, lines)) for lines in heard]
    await eventually(lambda: all(heard))
    first.cancel()
    await asyncio.wait([first])
    held.released.set()
    one, other = await asyncio.gather(*others)
    assert one == other
    assert held.large_layers == 1
    assert heard[0] == heard[1]
    assert heard[0][: len(cache.lines)] == cache.lines
    assert "ready" in heard[0][-1]


@in_worker
async def test_a_pull_is_killed_with_its_last_waiter(cache, held):
    waiters = [asyncio.create_task(cache.get(held.ref)) for _ in range(2)]
    await eventually(held.holding.is_set)
    assert cache.tools()
    for waiter in waiters:
        waiter.cancel()
    await asyncio.wait(waiters)
    assert all(waiter.cancelled() for waiter in waiters)
    assert (cache.tools(), cache.on_disk()) == ([], set())
    held.released.set()
    assert marker_of(await cache.get(held.ref)) == "one"


@in_worker
async def test_a_silent_registry_is_given_up(cache, held, monkeypatch):
    stalled = asyncio.create_task(cache.get(held.ref))
    await eventually(held.holding.is_set)
    monkeypatch.setattr(sources, "LONGEST_SILENCE", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        for pull in (stalled, cache.get(f"127.0.0.1:{mute.getsockname()[1]}/app")):
            with pytest.raises(FarhandError, match="nothing came from the registry"):
                await pull
    assert (cache.tools(), cache.on_disk()) == ([], set())


@pytest.mark.parametrize("kind", ["manifests", "blobs"])
@in_worker
async def test_a_pull_outlasts_a_registrys_hiccup(cache, held, kind):
    held.released.set()
    held.failures[kind] = 1
    assert marker_of(await cache.get(held.ref)) == "one"
    assert held.failures[kind] == 0


@in_worker
async def test_a_base_that_images_share_is_fetched_once(cache, registry, held, tmp_path):
    held.released.set()
    for name in "ab":
        registry.push(build_layout(tmp_path / name, marker=name), f"team/app:{name}")
    roots = await asyncio.gather(*(cache.get(held.ref[:-1] + tag) for tag in "1ab"))
    assert ([*map(marker_of, roots)], held.large_layers) == (["one", "a", "b"], 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can look at the files of other users")
@in_worker
async def test_owners_are_shifted_and_nothing_is_written_behind_a_link(cache, tmp_path):
    (decoy := tmp_path / "decoy").mkdir()
    (decoy / "file").touch()
    links = [link_entry("/to-folder", decoy), link_entry("/to-file", decoy / "file")]
    extra = [*links, entry("/to-folder/planted"), entry("/owned", mode=0o4755, uid=7, gid=8)]
    ref = build_layout(tmp_path / "layout", programs=(), extra=extra)
    root = await cache.get(ref)
    assert {path.lstat().st_uid for path in (root, *root.rglob("*"))} == {ONE_USER.uid}
    await cache.start(users := find_range())
    owned = (await cache.get(ref) / "owned").stat()
    assert (owned.st_uid - users.uid, owned.st_gid - users.gid) == (7, 8)
    assert owned.st_mode & 0o7777 == 0o4755
    assert [path.stat().st_uid for path in (decoy, *decoy.iterdir())] == [0, 0]
