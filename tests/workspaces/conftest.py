import uuid
from pathlib import Path

import pytest


@pytest.fixture
def sync(fleet, here):
    """Syncs the module's `here`, and returns the workspace's folder."""
    name = uuid.uuid4().hex

    def sync(folder=here, **options):
        return Path(fleet.workspace(name, sync=folder, **options).status().path)

    yield sync
    fleet.workspace(name).remove(force=True)
