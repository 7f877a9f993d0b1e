"""A fleet for one test or one module."""

import itertools
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from farhand import Client
from farhand_protocol.keys import KEY
from farhand_worker.keeper.folders import remove_folder
from tests.support.acl import documented_acl
from tests.support.proxy import Proxy
from tests.support.servers import FARHAND, Server, Worker, clean_environment
from tests.support.waiting import until

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")

# Runs a test a second time, with workers that put every job in a sandbox.
also_sandboxed = pytest.mark.parametrize(
    "sandboxed", [False, True], ids=["plain", "sandboxed"], indirect=True
)


def child(name, *arguments):
    return [sys.executable, str(Path(__file__).parents[1] / "children" / f"{name}.py"), *arguments]


def gate(path):
    """Shell text that waits until the test creates `path`."""
    return f"until [ -e {path} ]; do sleep 0.02; done"


def sandboxing(folder):
    """A worker's options. Its jobs see this Python and the tests' programs, and write `folder`."""
    folder.chmod(0o777)
    mounts = [sys.base_prefix, sys.prefix, Path(__file__).parents[2], f"{folder}:rw"]
    return ["--require-sandbox", *(f"--mount={each}" for each in mounts)]


class Cli:
    """Runs the real command."""

    def __init__(self, stack, program=FARHAND, **env):
        self._stack = stack
        self._program = program
        self.env = clean_environment(**env)

    def __call__(self, *arguments, env=None, **keywords):
        return self._finish([*self._program, *arguments], env, keywords)

    def shell(self, text, env=None, **keywords):
        path = f"{Path(self._program[0]).parent}:{self.env['PATH']}"
        return self._finish(["bash", "-c", text], {"PATH": path} | (env or {}), keywords)

    def start(self, *arguments, env=None, **keywords):
        process = subprocess.Popen([*self._program, *arguments], **self._defaults(env) | keywords)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _finish(self, command, env, keywords):
        return subprocess.run(command, **self._defaults(env) | {"timeout": 90} | keywords)

    def _defaults(self, env):
        return {
            "env": self.env | (env or {}),
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "start_new_session": True,  # Away from the terminal of whoever runs the tests.
        }


class Cluster(ExitStack):
    def __init__(self, folder, *server_options, password=None, restricted=False, sandboxed=None):
        """If `restricted`, its clients and workers have only the rights that the manual lists.

        With `sandboxed`, a folder that they may write, all jobs run in sandboxes.
        """
        super().__init__()
        self._sandboxed = sandboxed
        self.folder = folder
        self._numbers = itertools.count(1)
        # Or its workers would take over the disks of earlier tests, with their workspaces.
        self._state = tempfile.mkdtemp(dir=os.environ.get("XDG_STATE_HOME"))
        self.callback(remove_folder, self._state)
        self.server = Server(folder / "redis", *server_options, password=password)
        self.callback(self.server.kill)
        self.url = self.server.url
        if restricted:
            self.redis.execute_command(*documented_acl(password))
            self.url = self.url.replace("//:", "//farhand:")
        self.fleet = self.client()
        self.cli = Cli(self, FARHAND_URL=self.url)

    @property
    def redis(self):
        return self.server.redis

    def client(self, url=None):
        return self.enter_context(Client(url or self.url))

    def proxy(self):
        proxy = Proxy(self.server)
        self.callback(proxy.close)
        return proxy

    def worker(self, *options, url=None, ready=True, **keywords):
        name = f"w{next(self._numbers)}"
        options = ("--name", name, "--slots", "4", *options)
        if self._sandboxed:
            options += (*sandboxing(self._sandboxed),)
            keywords.setdefault("program", child("sandboxing_farhand"))
        keywords["env"] = {"XDG_STATE_HOME": self._state} | keywords.get("env", {})
        worker = Worker(url or self.url, self.folder / name, *options, **keywords)
        self.callback(lambda: print(worker.log[-5000:]))
        self.callback(worker.kill)
        return worker.wait_for_log("is ready") if ready else worker

    def lose(self, worker):
        """Kill a worker, and end its lease."""
        worker.kill()
        self.end_lease(worker)

    def end_lease(self, worker):
        """For a worker that has been killed or sent SIGSTOP.

        A short `--lease` is no substitute: on a busy machine it runs out while its worker lives.
        """
        pid = worker.process.pid
        if worker.process.poll() is None:
            until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED, "it to stop")
        [worker_id] = [
            each
            for each in map(bytes.decode, self.redis.zrange(KEY["leases"], 0, -1))
            if self.redis.hget(KEY["worker"] + each, "pid") == b"%d" % pid
        ]
        # Or a silence would earn it a fresh term.
        self.redis.hset(KEY["worker"] + worker_id, "spared", 1)
        self.redis.zadd(KEY["leases"], {worker_id: 1}, xx=True)

    def stored_keys(self):
        return sorted(key.decode() for key in self.redis.scan_iter(count=1000))
