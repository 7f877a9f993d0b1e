import tempfile
import uuid
from pathlib import Path

import pytest

from farhand_worker.keeper.folders import remove_folder
from tests.support.cluster import Cluster
from tests.support.images import build_layout
from tests.support.sandbox_workers import KINDS, start_worker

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
    return build_layout(place / "layout")


@pytest.fixture(scope="module", params=KINDS)
def boxes(request, tmp_path_factory, place):
    """A cluster with one worker. Root's jobs have another user than it, and a user's the same."""
    with Cluster(tmp_path_factory.mktemp("boxes"), password="s3cret-pw") as cluster:
        cluster.kind, cluster.data = request.param, place / f"data-{request.param}"
        options, env = ("--secrets", place / "secrets"), {"DECOY": "decoy-variable"}
        worker = start_worker(cluster, cluster.kind, *options, data=cluster.data, env=env)
        cluster.process = worker.process
        [status] = cluster.fleet.workers()
        assert status.images, status.sandbox_problem
        yield cluster


@pytest.fixture
def name():
    return f"w{uuid.uuid4().hex[:12]}"
