import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from farhand import InvalidInput, JobNotFound, RequestRefused, WaitTimeout
from tests.support.cluster import gate
from tests.support.waiting import until, wait_for_state

BUILD = "mkdir dist; printf '#!/bin/sh\\necho built\\n' > dist/app; chmod +x dist/app"


@pytest.fixture
def tree(tmp_path):
    (folder := tmp_path / "tree").mkdir()
    (folder / "source").write_text("old\n")
    return folder


@pytest.fixture
def batch():
    """Its tags, and its name as a parent."""
    name = f"é/{uuid.uuid4().hex}"
    return {"batch": name}, f"batch={name}"


def test_needed_files_arrive_in_every_kind_of_folder(fleet, cli, tree):
    build = fleet.submit(BUILD, sync=tree, collect="dist/*")
    alone = fleet.submit("ls; dist/app", needs=build)
    over = fleet.submit("cat source; dist/app", needs=build, sync=tree)
    space = fleet.workspace(uuid.uuid4().hex)
    assert space.run("dist/app", needs=build).stdout == b"built\n"
    space.remove(force=True)
    assert (alone.wait().stdout, over.wait().stdout) == (b"dist\nbuilt\n", b"old\nbuilt\n")
    assert cli("map", "--shards", "2", "--needs", build.id, "dist/app").stdout == b"built\n" * 2
    with pytest.raises(InvalidInput, match="with --needs, the directory must be a relative"):
        fleet.submit("true", needs=build, cwd="/")
    with pytest.raises(InvalidInput, match="--needs takes a job"):
        fleet.submit("true", needs="batch=x")


def test_needed_files_arrive_in_a_sandbox(fleet, tree):
    if not all(worker.sandbox for worker in fleet.workers()):
        pytest.skip("no sandbox here")
    build = fleet.submit(BUILD, sync=tree, collect="dist/*")
    assert fleet.run("dist/app", needs=build, sandbox=True).stdout == b"built\n"


@pytest.mark.slow
def test_needed_files_outlast_retention_or_the_job_says_so(cluster, tree):
    fleet = cluster.fleet
    build = fleet.submit(BUILD, sync=tree, collect="dist/*")
    later, other = fleet.submit("dist/app", needs=build, queue="later"), fleet.submit("true")
    cluster.worker("--keep", "1s")
    until(lambda: other.id not in [job.id for job in fleet.jobs()] and build.status().state.final)
    with pytest.raises(RequestRefused, match="needs its files"):
        build.remove()
    cluster.worker("-q", "later")
    assert later.wait().stdout == b"built\n"
    until(lambda: build.id not in [job.id for job in fleet.jobs()])


def test_job_fails_if_its_needed_files_are_gone(fleet, tree):
    build = fleet.submit(BUILD, sync=tree, collect="dist/*")
    (job := fleet.submit("true", needs=build)).wait()
    build.remove()
    job.retry()
    status = job.wait().status
    assert (status.state, status.reason) == ("failed", "needs_failed")
    assert f"files of job {build.id}: that job has been removed" in status.message


def test_job_waits_for_a_whole_batch(fleet, batch, tmp_path):
    tags, parent = batch
    first, last = fleet.map([gate(tmp_path / name) for name in "ab"], tags=tags)
    quick = fleet.submit("true", tags=tags)
    job = fleet.submit("true", after=parent)
    (tmp_path / "a").touch()
    first.wait(), quick.wait()
    assert f"it waits for {parent}, whose job {last.id} is" in job.why().summary
    quick.remove()
    (tmp_path / "a").unlink()
    first.retry()
    (tmp_path / "b").touch()
    last.wait()
    assert (job.status().state, job.status().after) == ("waiting", [parent])
    (tmp_path / "a").touch()
    assert job.wait().state == "succeeded"


def test_failure_in_a_batch_skips_until_it_is_retried(fleet, cli, batch, tmp_path):
    tags, parent = batch
    command = f"{gate(tmp_path / 'go')}; test -e {tmp_path}/fixed"
    flaky, slow = fleet.map([command, gate(tmp_path / "end")], tags=tags)
    job, cleanup = fleet.submit("true", after=parent), fleet.submit("true", after_any=parent)
    (tmp_path / "go").touch()
    assert f"it needs {parent}, which has job {flaky.id}" in job.wait().status.message
    assert cleanup.status().state == "waiting"
    (tmp_path / "end").touch()
    assert (cleanup.wait().state, slow.status().state) == ("succeeded", "succeeded")
    (tmp_path / "fixed").touch()
    assert cli("retry", "--failed", "--tag", parent, "--dependants").returncode == 0
    assert (job.wait().state, cleanup.status().attempt) == ("succeeded", 1)


def test_what_a_batch_as_a_parent_means(fleet, batch):
    tags, parent = batch
    with pytest.raises(JobNotFound, match="no such job or batch"):
        fleet.submit("true", after=parent)
    fleet.run("false", tags=tags)
    with pytest.raises(InvalidInput, match="for its own batch="):
        fleet.submit("true", after=parent, tags=tags)
    named = fleet.submit("true", name=parent)
    assert fleet.run("true", after=parent).status.after == [named.id]


def test_batch_that_is_being_queued_has_not_ended(shared, fleet, batch):
    tags, parent = batch
    shared.redis.sadd(f"farhand:queueing:{parent}", "a map")
    fleet.run("true", tags=tags)
    job = fleet.submit("true", after=parent)
    assert "whose `map` is queueing" in job.why().summary
    shared.redis.delete(f"farhand:queueing:{parent}")
    fleet.map(["true"], tags=tags)
    assert job.wait().state == "succeeded"


@pytest.mark.slow
def test_waiting_for_a_tag_outlasts_retention(cluster, tmp_path):
    fleet, tags = cluster.fleet, {"batch": "b", "kind": "test"}
    failed, slow = fleet.map(["false", gate(tmp_path / "go")], tags=tags)
    fleet.submit("true", tags={"batch": "b"}, queue="nowhere")
    with pytest.raises(WaitTimeout, match="have not ended after 0s"):
        fleet.wait(tags=tags, timeout=0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(fleet.wait, tags=tags, timeout=60)
        until(lambda: cluster.redis.pubsub_numsub("farhand:settled:batch=b")[0][1])
        other = fleet.submit("true", after_any=failed)
        cluster.worker("--keep", "1s")
        until(lambda: other.id not in [job.id for job in fleet.jobs()])
        (tmp_path / "go").touch()
    ends = [(job.id, job.state) for job in waiting.result()]
    assert ends == [(failed.id, "failed"), (slow.id, "succeeded")]


def test_retry_revives_dependants_on_todays_tree(fleet, cli, tree, tmp_path):
    (tree / "left-out").touch()
    build = fleet.submit("grep new source && ls", sync=tree, exclude="left-out")
    test = fleet.submit("cat source", after=build, sync=tree)
    ship = fleet.submit("true", after=test)
    wait_for_state(ship, "skipped")
    said = cli("retry", build.id).stderr
    assert b"2 dependants stay skipped" in said
    assert b"--dependants" in said
    assert build.wait().state == "failed"
    (tree / "source").write_text("new\n")
    assert cli("retry", "--sync", tree, "--dependants", build.id).returncode == 0
    assert ship.wait().state == "succeeded"
    assert (build.wait().stdout, test.wait().stdout) == (b"new\nsource\n", b"new\n")
    with pytest.raises(RequestRefused, match="it was started without"):
        ship.retry(sync=tree)


def test_dependants_are_revived_after_their_parent_was_retried(fleet, tree):
    space = fleet.workspace(uuid.uuid4().hex, sync=tree)
    build = space.submit("grep new source")
    wait_for_state(test := fleet.submit("true", after=build), "skipped")
    (tree / "source").write_text("new\n")
    build.retry(sync=tree)
    assert build.wait().state == "succeeded"
    build.retry(dependants=True)
    assert (test.wait().state, build.status().attempt) == ("succeeded", 2)
    space.remove(force=True)


def test_upkeep_leaves_the_timer_of_a_job_that_only_needs_a_newer_worker(fleet):
    job = fleet.submit("true", expand_env=True, queue=uuid.uuid4().hex, queue_timeout=2.5)
    assert job.wait(timeout=20).status.reason == "queue_timeout"
