"""The cache of images, with real skopeo, umoci, keepers and registries."""

import asyncio
import ctypes
import functools
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import uvloop

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import parse_image
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.images import pulling
from farhand_worker.sandbox.images.cache import Images, missing_tools
from farhand_worker.sandbox.images.refs import read_ref
from tests.support.images import (
    ENV,
    MARKER,
    WHITED_OUT,
    Registry,
    build_layout,
    entry,
    folder_entry,
    link_entry,
    make_multi_platform,
)
from tests.support.waiting import is_alive, until

MIB = 1024 * 1024


class Cache:
    """What a worker does with `Images`."""

    def __init__(self, tmp_path):
        self.folder = tmp_path / "the:cache"  # Both tools take a colon for the start of a tag.
        self.home = tmp_path / "home"
        self.in_use = set()
        self.lines = []
        self.pool = None

    def restart(self, limit=100 * MIB, owner=None, **variables):
        own = {"PATH": os.environ["PATH"], "HOME": self.home, "XDG_RUNTIME_DIR": self.home}
        env = {os.fsencode(name): os.fsencode(value) for name, value in (own | variables).items()}
        self.images = Images(self.folder, limit, self.pool, env, owner, lambda: self.in_use)

    async def get(self, ref, lines=None):
        progress = (self.lines if lines is None else lines).append
        return await self.images.get(ref, self.images.key_of(ref), progress)

    def on_disk(self):
        return set(os.listdir(self.folder))

    def keys(self, *refs):
        return {self.images.key_of(ref) for ref in refs}

    def tools(self):
        """The processes that work in the cache."""
        return [
            each
            for each in psutil.process_iter(["cwd"])
            if (each.info["cwd"] or "").startswith(str(self.folder)) and is_alive(each)
        ]


class HeldRegistry(ThreadingHTTPServer):
    """Stands before a registry, and holds back the second half of each large layer."""

    def __init__(self, registry):
        self.holding, self.released = threading.Event(), threading.Event()
        self.large_layers = 0
        front = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                behind = HTTPConnection(registry.host)
                behind.request("GET", self.path, None, self.headers)
                body = (reply := behind.getresponse()).read()
                behind.close()
                self.send_response_only(reply.status)
                for header in reply.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body[: len(body) // 2])
                if len(body) > MIB:
                    front.large_layers += 1
                    front.holding.set()
                    front.released.wait()
                self.wfile.write(body[len(body) // 2 :])

        super().__init__(("127.0.0.1", 0), Handler)
        self.ref = f"127.0.0.1:{self.server_port}/team/app:1"

    def handle_error(self, *_):
        """Clients are killed."""


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path)


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    return build_layout(tmp_path_factory.mktemp("layout"))


@pytest.fixture(scope="module")
def registry(tmp_path_factory, layout):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        registry.ref = registry.push(layout, "team/app:1")
        yield registry


@pytest.fixture
def held(registry):
    with HeldRegistry(registry) as held:
        threading.Thread(target=held.serve_forever, args=[0.01]).start()
        yield held
        held.released.set()
        held.shutdown()


def in_worker(test):
    """Run it on uvloop with a pool of keepers, then undo what a pool does to its process."""

    async def main(fixtures):
        cache, earlier = fixtures["cache"], set(psutil.Process().children())
        cache.pool = KeeperPool(dict(os.environb))
        started = set(psutil.Process().children()) - earlier
        cache.restart()
        try:
            async with asyncio.timeout(60):
                await test(**fixtures)
        finally:
            started |= {each for server in started for each in server.children()}
            cache.pool.close()
            until(lambda: not any(map(is_alive, started)), "the keepers to end")

    @functools.wraps(test)
    def run(**fixtures):
        handler = signal.getsignal(signal.SIGCHLD)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)
        try:
            uvloop.run(main(fixtures))
        finally:
            ctypes.CDLL(None).prctl(36, 0, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
            signal.signal(signal.SIGCHLD, handler)
            resource.setrlimit(resource.RLIMIT_NOFILE, files)

    return run


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.02)


def marker_of(image):
    return (image.root / MARKER[1:]).read_text().strip()


def one_mib(tmp_path, name):
    data = entry("/data", random.Random(name).randbytes(MIB))
    return build_layout(tmp_path / name, marker=name, programs=(), extra=[data])


def pull_in_a_process(cache, ref, limit=100 * MIB, prefix=()):
    program = """if True:
        import os, pathlib, sys, uvloop
        from farhand_worker.process.pool import KeeperPool
        from farhand_worker.sandbox.images.cache import Images
        async def main(folder, ref, limit, env=dict(os.environb)):
            images = Images(pathlib.Path(folder), int(limit), KeeperPool(env), env, None, set)
            await images.get(ref, images.key_of(ref), print)
        uvloop.run(main(*sys.argv[1:]))
    """
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", program, cache.folder, ref, str(limit)],
        env={"PATH": os.environ["PATH"], "HOME": cache.home, "XDG_RUNTIME_DIR": cache.home},
        stderr=subprocess.PIPE,
        text=True,
    )


@in_worker
async def test_a_layout_is_unpacked_with_its_variables(cache, layout):
    image = await cache.get(layout)
    assert image.env == ENV
    assert marker_of(image) == "one"
    assert not (image.root / WHITED_OUT[1:]).exists()
    assert subprocess.check_output([image.root / "bin/sh", "-c", "echo hi"]) == b"hi\n"
    assert cache.folder.stat().st_mode & 0o777 == 0o700
    assert sorted(os.listdir(image.root.parent)) == ["image.json", "root"]
    steps = [line.removeprefix(f"image {layout}: ") for line in cache.lines]
    assert steps[1].startswith("fetching 2 layers, ")
    assert steps[-2] == "unpacking"


@in_worker
async def test_a_rebuilt_layout_is_read_again_and_an_old_key_keeps_its_image(cache, tmp_path):
    ref = build_layout(tmp_path / "layout", programs=(), marker="old")
    old_key = cache.images.key_of(ref)
    await cache.get(ref)
    build_layout(tmp_path / "layout", programs=(), marker="new")
    assert marker_of(await cache.get(ref)) == "new"
    assert marker_of(await cache.images.get(ref, old_key, print)) == "old"


@in_worker
async def test_a_tag_is_pulled_once_even_across_a_restart(cache, tmp_path, layout):
    with Registry(tmp_path / "registry") as registry:
        image = await cache.get(ref := registry.push(layout, "app"))
    cache.restart()
    assert await cache.get(ref, lines := []) == image
    assert lines == []


@in_worker
async def test_an_image_that_somebody_removed_is_pulled_again(cache, layout):
    await cache.get(layout)
    shutil.rmtree(cache.folder)
    assert marker_of(await cache.get(layout)) == "one"


@pytest.mark.parametrize("flag", ["--format=v2s2", "--dest-compress-format=zstd", "--all"])
@in_worker
async def test_other_forms_of_an_image_are_read(cache, registry, tmp_path, flag):
    layout = build_layout(tmp_path / "layout", programs=(), marker=flag)
    make_multi_platform(tmp_path / "layout")
    ref = registry.push(layout, f"{flag[2:5]}:1", flag, f"--digestfile={tmp_path}/digest")
    for each in (f"{ref}@{(tmp_path / 'digest').read_text()}", layout):
        assert marker_of(await cache.get(each, lines := [])) == flag
        assert "fetching 2 layers" in lines[1]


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


@in_worker
async def test_a_missing_tool_is_named(cache, layout, tmp_path, monkeypatch):
    assert missing_tools() == []
    (tmp_path / "skopeo").symlink_to(shutil.which("skopeo"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert missing_tools() == ["umoci"]
    cache.restart()
    with pytest.raises(FarhandError, match="umoci cannot be started"):
        await cache.get(layout)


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
    monkeypatch.setattr(pulling, "LONGEST_SILENCE", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        for pull in (stalled, cache.get(f"127.0.0.1:{mute.getsockname()[1]}/app")):
            with pytest.raises(FarhandError, match="nothing came from the registry"):
                await pull
    assert (cache.tools(), cache.on_disk()) == ([], set())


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
    cache.restart(5 * MIB // 2)
    for ref in (a, b, a, c):
        await cache.get(ref)
    assert cache.on_disk() == cache.keys(a, c)
    await cache.get(a)
    cache.restart(5 * MIB // 2)
    await cache.get(d)
    assert cache.on_disk() == cache.keys(a, d)
    cache.restart(3 * MIB // 2)
    await cache.get(a)
    assert cache.on_disk() == cache.keys(a)


@in_worker
async def test_an_image_in_use_is_never_dropped(cache, tmp_path):
    a, b, c = (one_mib(tmp_path, name) for name in "abc")
    cache.restart(5 * MIB // 2)
    cache.in_use = cache.keys(a)
    for ref in (a, b, c):
        await cache.get(ref)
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
    # Without these capabilities root cannot look into a closed folder, like any other user.
    plain = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    closed = [folder_entry("/closed", 0), entry("/closed/small", b"small")]
    ref = build_layout(tmp_path / "layout", programs=(), extra=closed)
    with pull_in_a_process(cache, ref, prefix=plain) as worker:
        assert worker.wait() == 0, worker.stderr.read()
    [small] = cache.folder.glob("*/root/closed/small")
    assert small.parent.stat().st_mode & 0o777 == 0o700
    kept = cache.on_disk()

    many = (entry(f"/closed/{number}", b"x") for number in range(20_000))
    ref = build_layout(tmp_path / "layout", programs=(), extra=[*closed, *many])
    with pull_in_a_process(cache, ref, MIB, plain) as worker:
        reached = re.search(r"at least ([\d.]+) MiB.*--image-cache", worker.stderr.read())
    assert float(reached[1]) < 70  # Of 78.
    assert cache.on_disk() == kept


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
@in_worker
async def test_the_owner_gets_every_file_and_nothing_behind_a_link(cache, tmp_path):
    (decoy := tmp_path / "decoy").mkdir()
    (decoy / "file").touch()
    links = [link_entry("/to-folder", decoy), link_entry("/to-file", decoy / "file")]
    extra = [*links, entry("/to-folder/planted"), entry("/setuid", mode=0o4755)]
    ref = build_layout(tmp_path / "layout", programs=(), extra=extra)
    key_without_owner = cache.images.key_of(ref)
    cache.restart(owner=(1234, 5678))
    assert cache.images.key_of(ref) != key_without_owner
    root = (await cache.get(ref)).root
    found = [path.lstat() for path in (root, *root.rglob("*"))]
    assert {(each.st_uid, each.st_gid) for each in found} == {(1234, 5678)}
    assert not (root / "setuid").stat().st_mode & 0o4000
    assert [path.stat().st_uid for path in (decoy, *decoy.iterdir())] == [0, 0]
