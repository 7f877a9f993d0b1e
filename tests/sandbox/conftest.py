import functools
import tempfile
import threading
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from farhand_worker.keeper.folders import remove_folder
from tests.sandbox.image_rig import Cache, Front
from tests.support.cluster import Cluster
from tests.support.images import MORE_PROGRAMS, Registry, accounts, build_layout
from tests.support.sandbox_workers import KINDS, WITH_ROOT, start_worker

SECRETS = {"API_KEY": "sk-0123456789abcdef", "OTHER": "line one\nline two"}


@pytest.fixture(scope="module")
def place():
    """A folder that every user may use, so that only a sandbox keeps a job out of it."""
    folder = Path(tempfile.mkdtemp(prefix="farhand-decoys-", dir="/var/tmp"))
    folder.chmod(0o777)
    (folder / "secrets").mkdir()
    for name, value in SECRETS.items():
        (folder / "secrets" / name).write_text(value + "\n")
    yield folder
    remove_folder(str(folder))  # A killed worker's keepers may be removing their part of it.


@pytest.fixture(scope="module")
def image(place):
    return build_layout(place / "layout", programs=MORE_PROGRAMS, extra=accounts())


@pytest.fixture(scope="module")
def cluster_of(tmp_path_factory, place):
    """Gives the module's cluster with one worker of a kind."""

    @functools.cache
    def start(kind):
        cluster = Cluster(tmp_path_factory.mktemp("boxes"), password="s3cret-pw")
        clusters.enter_context(cluster)
        cluster.kind, cluster.data = kind, place / f"data-{kind}"
        options, env = ("--secrets", place / "secrets"), {"DECOY": "decoy-variable"}
        cluster.process = start_worker(cluster, kind, *options, data=cluster.data, env=env).process
        [status] = cluster.fleet.workers()
        assert status.images, status.sandbox_problem
        return cluster

    with ExitStack() as clusters:
        yield start


@pytest.fixture(params=KINDS)
def boxes(request, cluster_of):
    return cluster_of(request.param)


@pytest.fixture(params=WITH_ROOT)
def rooted(request, cluster_of):
    """Its worker has real root and cgroups."""
    return cluster_of(request.param)


@pytest.fixture
def name():
    return f"w{uuid.uuid4().hex[:12]}"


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
    with Front(registry) as held:
        threading.Thread(target=held.serve_forever, args=[0.01]).start()
        yield held
        held.released.set()
        held.shutdown()
