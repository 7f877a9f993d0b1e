import os
import uuid

import pytest
from hypothesis import settings

from tests.support.cluster import DURABLE, Cluster

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("FARHAND_")]:
    del os.environ[name]


@pytest.fixture
def cluster(tmp_path):
    """A Redis of this test's own, without workers."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def durable_cluster(tmp_path):
    with Cluster(tmp_path, *DURABLE) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Two workers on one Redis, for tests that break nothing."""
    with Cluster(tmp_path_factory.mktemp("shared"), password="s3cret-pw") as cluster:
        cluster.workers = [cluster.worker("--heartbeat", "0.2") for _ in range(2)]
        yield cluster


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
