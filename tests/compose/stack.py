"""The project's docker-compose.yml, brought up under a name of its own."""

import os
import secrets
from contextlib import ExitStack
from pathlib import Path

import pytest

from farhand import Client
from tests.compose.containers import Container, docker, execute
from tests.support.servers import free_port
from tests.support.waiting import until

CHECKOUT = Path(__file__).parents[2]
FILES = (CHECKOUT / "docker-compose.yml", Path(__file__).with_name("offline.yml"))
WORKERS, SLOTS = 3, 2
LEASE, DRAIN_TIMEOUT = 5, 8


class Stack(ExitStack):
    def __init__(self, compose_command, base_images):
        super().__init__()
        self.project = f"farhand-test-{secrets.token_hex(4)}"
        self.network = f"{self.project}_default"
        self.password = secrets.token_hex(12)
        self.port, self.s3_port, self.s3_secret = free_port(), free_port(), secrets.token_hex(12)
        self._command = [
            *compose_command,
            *(f"--file={path}" for path in FILES),
            f"--project-name={self.project}",
            f"--env-file={os.devnull}",
        ]
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("COMPOSE_")}
        self._env |= base_images | {
            "FARHAND_IMAGE": self.project,
            "FARHAND_REDIS_PASSWORD": self.password,
            "FARHAND_REDIS_PORT": str(self.port),
            "FARHAND_S3_SECRET": self.s3_secret,
            "FARHAND_S3_PORT": str(self.s3_port),
            "FARHAND_SLOTS": str(SLOTS),
            "FARHAND_LEASE": f"{LEASE}s",
            "FARHAND_DRAIN_TIMEOUT": f"{DRAIN_TIMEOUT}s",
        }

    def start(self):
        self.callback(docker, "image", "rm", self.project, check=False)
        self.callback(self._remove)
        self.compose("up", "--detach", f"--scale=worker={WORKERS}", timeout=300)
        self.workers = self.containers("worker")
        host = self.enter_context(pytest.MonkeyPatch.context())
        host.setenv("FARHAND_AWS_ENDPOINT_URL", f"http://127.0.0.1:{self.s3_port}")
        host.setenv("FARHAND_AWS_ACCESS_KEY_ID", "farhand")
        host.setenv("FARHAND_AWS_SECRET_ACCESS_KEY", self.s3_secret)
        self.fleet = self.enter_context(Client(f"redis://:{self.password}@127.0.0.1:{self.port}"))
        self.wait_for_idle_workers()

    def compose(self, *arguments, **keywords):
        return execute(*self._command, *arguments, env=self._env, **keywords)

    def producer(self, *arguments, **keywords):
        return self.compose("run", "--rm", "producer", *arguments, **keywords)

    def containers(self, service):
        return [Container(name) for name in self._list("container", "--all", service=service)]

    @property
    def redis(self):
        [container] = self.containers("redis")
        return container

    def worker_states(self):
        return {worker.name: worker.state for worker in self.fleet.workers()}

    def wait_for_idle_workers(self):
        # A list, because a worker that was killed is shown beside its successor for a while.
        def listed():
            return sorted((worker.name, worker.state) for worker in self.fleet.workers())

        idle = sorted((worker.name, "idle") for worker in self.workers)
        until(lambda: listed() == idle, "every worker to be idle")

    def repair(self):
        """Undo whatever a test did, however far it came."""
        for container in (self.redis, *self.workers):
            facts = container.inspect()
            if facts["State"]["Paused"]:
                docker("unpause", container.name)
            if self.network not in facts["NetworkSettings"]["Networks"]:
                docker("network", "connect", self.network, container.name)
            if not facts["State"]["Running"]:
                docker("start", container.name)
        until(lambda: self.redis.state["Health"]["Status"] == "healthy", "Redis to be healthy")
        for status in self.fleet.jobs(states=["waiting", "queued", "running"]):
            self.fleet.job(status.id).kill(grace=0)
        self.wait_for_idle_workers()

    def _list(self, kind, *options, service=None):
        labels = [f"project={self.project}", *([f"service={service}"] if service else [])]
        filters = (f"--filter=label=com.docker.compose.{label}" for label in labels)
        return docker(kind, "ls", "--quiet", *options, *filters).split()

    def _remove(self):
        # `down` would wait for the workers to drain, and can miss a container of `run`.
        if containers := self._list("container", "--all"):
            docker("rm", "--force", "--volumes", *containers, check=False)
        self.compose("--profile=sandbox", "down", "--volumes")
        assert self._list("container", "--all") + self._list("network") + self._list("volume") == []
