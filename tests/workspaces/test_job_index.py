"""A workspace's jobs are found without reading any other job."""

import pytest

from farhand import InvalidInput
from farhand_protocol.keys import KEY
from farhand_protocol.scheduling.rules import WORKSPACE_TAG
from tests.support.filling import fill

OTHERS = 3000


def records_read(redis):
    return redis.info("commandstats").get("cmdstat_hgetall", {"calls": 0})["calls"]


def test_listing_and_removal_read_no_other_job(cluster):
    own = fill(cluster.redis, [{"workspace": "w", "tags": {"n": str(n)}} for n in range(2)])
    fill(cluster.redis, [{}, {"workspace": "other"}] * (OTHERS // 2))
    fleet, before = cluster.fleet, records_read(cluster.redis)
    assert [job.id for job in fleet.jobs(workspace="w")] == own[::-1]
    assert [job.id for job in fleet.jobs(workspace="w", tags={"n": "0"})] == own[:1]
    assert cluster.cli("workspace", "rm", "w").returncode == 0
    assert records_read(cluster.redis) - before < OTHERS / 10
    assert [job.state for job in fleet.jobs(workspace="w")] == ["killed", "killed"]
    for job_id in own:
        fleet.job(job_id).remove()
    assert not cluster.redis.exists(f"{KEY['tag']}{WORKSPACE_TAG}=w")


def test_turn_that_gets_its_workspace_from_an_earlier_turn_is_listed(cluster):
    worker, fleet = cluster.worker(), cluster.fleet
    fleet.workspace("w")
    fleet.shell("s").run("true")
    worker.process.terminate()
    assert worker.process.wait() == 0
    turns = [fleet.shell("s", workspace="w").submit("true"), fleet.shell("s").submit("true")]
    cluster.worker()
    assert [each.wait().status.workspace for each in turns] == ["w", "w"]
    assert {each.id for each in turns} <= {job.id for job in fleet.jobs(workspace="w")}


def test_no_tag_can_pass_for_the_index(fleet):
    with pytest.raises(InvalidInput):
        fleet.submit("true", tags={WORKSPACE_TAG: "w"})
