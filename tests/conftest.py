import os
import shutil
import signal
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.cluster import DURABLE, Cluster
from tests.support.s3 import S3Server, TestStore

pytest.register_assert_rewrite("tests.store.invariants", "tests.store.scheduler_invariants")

# The checks that time the making of examples fail on a busy machine.
UNTIMED = {"database": None, "deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, **UNTIMED)
# For `make fuzz`. Each run tries new examples, unless it is given --hypothesis-seed.
settings.register_profile("long", derandomize=False, max_examples=5000, print_blob=True, **UNTIMED)

for name in [name for name in os.environ if name.startswith(("FARHAND_", "AWS_"))]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail a test that is skipped.")


def pytest_configure(config):
    if config.getoption("--no-skips"):
        config.pluginmanager.import_plugin("tests.support.no_skips")
    # `make test &` and nohup ignore these, and so would every program that a test sends them to.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            # Unlike ignoring, a handler ends at exec.
            signal.signal(number, lambda *_: None)
    # Where a worker keeps its workspaces unless it is told.
    os.environ["XDG_STATE_HOME"] = state = tempfile.mkdtemp(prefix="farhand-test-state-")
    config.add_cleanup(lambda: shutil.rmtree(state, ignore_errors=True))
    settings.load_profile(config.getoption("--hypothesis-profile") or "seeded")


@pytest.fixture
def sandboxed(request, tmp_path_factory):
    """The folder that the test shares with its sandboxes, or None. See `also_sandboxed`."""
    if not getattr(request, "param", False):
        return None
    request.getfixturevalue("tmp_path").chmod(0o777)
    return tmp_path_factory.getbasetemp()


@pytest.fixture
def cluster(tmp_path, sandboxed):
    """A Redis of this test's own, without workers."""
    with Cluster(tmp_path, sandboxed=sandboxed) as cluster:
        yield cluster


@pytest.fixture
def durable_cluster(tmp_path, sandboxed):
    with Cluster(tmp_path, *DURABLE, sandboxed=sandboxed) as cluster:
        yield cluster


@pytest.fixture
def shared(request, sandboxed):
    """Two workers on one Redis, for tests that break nothing."""
    return request.getfixturevalue("shared_sandboxed" if sandboxed else "shared_plain")


@pytest.fixture(scope="session")
def shared_plain(tmp_path_factory):
    yield from two_workers(tmp_path_factory.mktemp("shared"), None)


@pytest.fixture(scope="session")
def shared_sandboxed(tmp_path_factory):
    yield from two_workers(tmp_path_factory.mktemp("shared"), tmp_path_factory.getbasetemp())


def two_workers(folder, sandboxed):
    with Cluster(folder, password="s3cret-pw", restricted=True, sandboxed=sandboxed) as cluster:
        cluster.workers = [cluster.worker("--heartbeat", "0.2") for _ in range(2)]
        yield cluster
        refused = [each for each in cluster.redis.acl_log() if each["reason"] != "auth"]
        # `doctor` tries CONFIG GET, which the manual gives as optional.
        assert {each["object"] for each in refused} <= {"config|get", "config"}


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    yield (server := S3Server(tmp_path_factory.mktemp("s3")))
    server.kill()


@pytest.fixture
def folder_store(cluster, disks, monkeypatch):
    """Gives `cluster` a store in a folder."""
    return TestStore.in_folder(disks / "store").attach(cluster, monkeypatch)


@pytest.fixture
def s3_store(cluster, s3_server, monkeypatch):
    """Gives `cluster` a store in a bucket, behind a proxy."""
    return TestStore.in_bucket(s3_server, cluster).attach(cluster, monkeypatch)


@pytest.fixture(params=["folder_store", pytest.param("s3_store", marks=pytest.mark.slow)])
def any_store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def disks():
    """For workers' `--data`, outside the folder that the tests' sandboxed jobs may write."""
    return Path(tempfile.mkdtemp(dir=os.environ["XDG_STATE_HOME"]))


@pytest.fixture
def fleet(shared):
    return shared.fleet


@pytest.fixture
def key(shared):
    """For a session that is closed afterwards."""
    yield (key := uuid.uuid4().hex)
    shared.fleet.session(key).close()


@pytest.fixture
def cli(shared):
    return shared.cli
