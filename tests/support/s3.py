"""A real S3 server on loopback, and stores for a test's fleet."""

import json
import os
import secrets
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from tests.support.proxy import Proxy
from tests.support.waiting import until

_INSTALLED = Path(__file__).parents[2] / ".tools/s3/bin"
_SERVICES = "master", "volume", "filer", "s3"
BUCKET = "farhand"


class S3Server:
    """SeaweedFS, with one bucket. It takes a few seconds to start, so tests share one."""

    def __init__(self, folder):
        self.folder = folder
        self.key, self.secret = "test-key", secrets.token_hex(16)
        credentials = [{"accessKey": self.key, "secretKey": self.secret}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        # Someone else may take a port between our look and the server's start.
        until(self._start, "SeaweedFS to start", timeout=100)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def variables(self, endpoint=None):
        """With credentials, so that obstore never asks a cloud's metadata service for any."""
        return {
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_ENDPOINT_URL": endpoint or self.url,
        }

    def objects(self, prefix=None):
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=self.url,
            access_key_id=self.key,
            secret_access_key=self.secret,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _start(self):
        program = shutil.which("weed", path=f"{_INSTALLED}:{os.environ['PATH']}")
        assert program, "SeaweedFS is missing: run scripts/ensure-s3"
        names = [f"{each}.port{kind}" for each in _SERVICES for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        shutil.rmtree(self.folder / "data", ignore_errors=True)
        (self.folder / "data").mkdir()
        command = [program, "server", "-dir=data", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
        command += ["-master.raftHashicorp", "-master.electionTimeout=0.5s", "-volume.max=100"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        with (self.folder / "weed.log").open("ab") as log:
            # Before it makes a second volume, a new master waits for 15 s.
            env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log
            )
        try:
            until(lambda: self.process.poll() is not None or self._takes_writes(), "S3", 90)
        except BaseException:
            self.kill()
            raise
        return self.process.poll() is None

    def _takes_writes(self):
        # SeaweedFS makes the bucket at an administrator's first write.
        with suppress(BaseError, OSError):
            return self.objects().put("ready", b"yes")
        return False


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in probes]


class TestStore:
    """A place for a store, and a way to look into it that no proxy disturbs."""

    __test__ = False

    def __init__(self, url, objects, env=None, proxy=None):
        self.url, self.objects, self.env, self.proxy = url, objects, env or {}, proxy

    @classmethod
    def in_folder(cls, folder):
        return cls(folder.as_uri(), LocalStore(folder, mkdir=True))

    @classmethod
    def in_bucket(cls, server, stack):
        """Farhand reaches it through `proxy`."""
        prefix, proxy = secrets.token_hex(8), Proxy(server)
        stack.callback(proxy.close)
        url = f"s3://{BUCKET}/{prefix}"
        return cls(url, server.objects(prefix), server.variables(proxy.url), proxy)

    def attach(self, cluster, monkeypatch, **env):
        """Make it the cluster's store. Call this before starting workers."""
        for name, value in (self.env | env).items():
            monkeypatch.setenv(name, value)
        cluster.cli.env |= self.env | env
        # With the usual patience, since a server that has just started can be slow to write.
        stored = cluster.cli("store", "set", self.url, env={"FARHAND_STORE_TIMEOUT": "60s"})
        assert stored.returncode == 0, stored.stderr
        return self

    def chunks(self):
        """Each object's size by its path, without markers."""
        found = self.objects.list().collect()
        return {it["path"]: it["size"] for it in found if not it["path"].endswith("/marker")}
