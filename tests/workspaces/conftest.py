import uuid
from pathlib import Path

import pytest

from tests.workspaces.copies_support import make_repository


@pytest.fixture
def sync(fleet, here):
    """Syncs the module's `here`, and returns the workspace's folder."""
    name = uuid.uuid4().hex

    def sync(folder=here, **options):
        return Path(fleet.workspace(name, sync=folder, **options).status().path)

    yield sync
    fleet.workspace(name).remove(force=True)


@pytest.fixture
def start(cluster, disks):
    """Starts a worker with the data folder of this name."""

    def start(data, *options, **keywords):
        return cluster.worker("--data", str(disks / data), *options, **keywords)

    return start


@pytest.fixture
def project(tmp_path):
    """A repository with the file `code`, which ignores `.venv` and `runs`."""
    return make_repository(tmp_path / "project")
