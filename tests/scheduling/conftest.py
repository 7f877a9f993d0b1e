from functools import partial

import pytest

from tests.scheduling.checked_policy import CheckedScheduler
from tests.scheduling.fleet_model import Model
from tests.support.puppet import Puppet


@pytest.fixture
def fleet(cluster):
    return cluster.fleet


@pytest.fixture
def puppet(cluster):
    return partial(Puppet, cluster.redis)


@pytest.fixture
def queue(fleet, monkeypatch):
    """Submits a batch as this user, and gives its ids."""

    def queue(count=1, user="ann", **options):
        monkeypatch.setenv("FARHAND_USER", user)
        return [job.id for job in fleet.map([["true"]] * count, **options)]

    return queue


@pytest.fixture
def model():
    return Model(CheckedScheduler)
