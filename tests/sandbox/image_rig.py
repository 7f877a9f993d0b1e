"""A worker's images by themselves, with real skopeo, umoci, keepers and registries."""

import asyncio
import ctypes
import functools
import os
import random
import resource
import signal
import subprocess
import sys
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import uvloop

from farhand_protocol.model.sandbox import SandboxSpec
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.images.cache import TAGS
from farhand_worker.sandbox.images.images import Images
from farhand_worker.sandbox.images.sources import Sources
from farhand_worker.sandbox.namespaces.outer import OuterNamespace
from farhand_worker.sandbox.namespaces.users import Users
from tests.support.images import MARKER, build_layout, entry
from tests.support.waiting import is_alive, until

MIB = 1024 * 1024
ONE_USER = Users(os.geteuid() or 65534, os.getegid() or 65534)


class Cache:
    """What a worker does with `Images`. Its `get` returns the image's root."""

    def __init__(self, tmp_path):
        self.folder = tmp_path / "the:cache"  # Both tools take a colon for the start of a tag.
        self.home = tmp_path / "home"
        self.in_use = set()
        self.lines = []
        self.pool = None
        self._keys = {}

    async def start(self, users=ONE_USER, limit=100 * MIB):
        self.pool = self.pool or KeeperPool(dict(os.environb))
        self._outer = OuterNamespace(users, self.pool)
        await self._outer.open()
        self.restart(limit)

    def restart(self, limit=100 * MIB, **variables):
        own = {"PATH": os.environ["PATH"], "HOME": self.home, "XDG_RUNTIME_DIR": self.home}
        env = {os.fsencode(name): os.fsencode(value) for name, value in (own | variables).items()}
        sources = Sources(self.pool, env)
        self._images = Images(self.folder, limit, self._outer, sources, lambda: self.in_use, print)

    async def resolve(self, ref):
        return await self._images.resolve(SandboxSpec(ref), self.lines.append)

    async def get(self, ref, lines=None, digest=None):
        progress, spec = (self.lines if lines is None else lines).append, SandboxSpec(ref)
        digest = digest or await self._images.resolve(spec, progress)
        key = self._keys[ref] = self._images.key_of(spec, digest, self._outer)
        self.record = await self._images.get(spec, digest, key, self._outer, progress)
        return self._images.root_of(key)

    def on_disk(self):
        return set(os.listdir(self.folder)) - {TAGS}

    def keys(self, *refs):
        return {self._keys[ref] for ref in refs}

    def tools(self):
        """The processes that work in the cache."""
        return [
            each
            for each in psutil.process_iter(["cwd"])
            if (each.info["cwd"] or "").startswith(str(self.folder)) and is_alive(each)
        ]


class Front(ThreadingHTTPServer):
    """Stands before a registry, and holds back the second half of each large layer.

    It answers as many requests with 503 as `failures` has for the kind of their path.
    """

    def __init__(self, registry):
        self.holding, self.released = threading.Event(), threading.Event()
        self.large_layers = 0
        self.failures = {}
        front = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if front.failures.get(kind := self.path.split("/")[-2]):
                    front.failures[kind] -= 1
                    self.send_error(503)
                    return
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


def in_worker(test):
    """Run it on uvloop with a pool of keepers, then undo what a pool does to its process."""

    async def main(fixtures):
        cache, earlier = fixtures["cache"], set(psutil.Process().children())
        cache.pool = KeeperPool(dict(os.environb))
        started = set(psutil.Process().children()) - earlier
        try:
            async with asyncio.timeout(60):
                await cache.start()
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


def marker_of(root):
    return (root / MARKER[1:]).read_text().strip()


def one_mib(tmp_path, name):
    """In the cache it takes two, packed and unpacked."""
    data = entry("/data", random.Random(name).randbytes(MIB))
    return build_layout(tmp_path / name, marker=name, programs=(), extra=[data])


def pull_in_a_process(cache, ref, limit=100 * MIB):
    program = """if True:
        import pathlib, sys, uvloop
        from tests.sandbox.image_rig import Cache
        async def main(folder, ref, limit):
            await (cache := Cache(pathlib.Path(folder))).start(limit=int(limit))
            await cache.get(ref)
        uvloop.run(main(*sys.argv[1:]))
    """
    return subprocess.Popen(
        [sys.executable, "-c", program, cache.folder.parent, ref, str(limit)],
        cwd=Path(__file__).parents[2],
        stderr=subprocess.PIPE,
        text=True,
    )
