"""Jobs, batches and shells that name a workspace."""

import shutil

import pytest

from tests.support.waiting import until


@pytest.fixture
def start(cluster, tmp_path):
    return lambda data, *options: cluster.worker("--data", str(tmp_path / data), *options)


@pytest.mark.slow
def test_files_outlive_their_job_and_all_jobs_go_to_them(cluster, start):
    start("a"), start("b")
    fleet = cluster.fleet
    first = fleet.workspace("w").run("echo one > note", check=True).status
    results = list(fleet.as_completed(fleet.map(["cat note"] * 20, workspace="w")))
    assert {(each.stdout, each.status.worker) for each in results} == {(b"one\n", first.worker)}
    assert fleet.shell("sh", workspace="w").run("cat note").stdout == b"one\n"
    assert fleet.shell("sh").run("cat note").status.workspace == "w"
    assert fleet.workspace("other").run("cat note").returncode == 1


@pytest.mark.slow
def test_new_workspaces_spread_over_the_workers(cluster, start):
    start("a"), start("b")
    workers = [cluster.fleet.workspace(name).run("true").status.worker for name in "wxyz"]
    assert sorted(workers) == ["w1", "w1", "w2", "w2"]


@pytest.mark.slow
def test_job_waits_for_its_disk_and_a_worker_of_another_name_finds_it(cluster, start):
    first = start("a")
    cluster.fleet.workspace("w").run("echo kept > note", check=True)
    first.kill()
    start("b")
    job = cluster.fleet.submit("cat note", workspace="w")
    assert cluster.fleet.run("true").state == "succeeded"
    assert job.status().state == "queued"
    start("a")
    assert job.wait().stdout == b"kept\n"


def test_job_that_comes_before_any_worker(cluster, start):
    job = cluster.fleet.submit("true", workspace="w", sandbox=True)
    start("a")
    assert job.wait().state == "succeeded"


@pytest.mark.slow
def test_workers_that_share_a_data_folder_keep_apart(cluster, start, tmp_path):
    start("a"), start("a")
    until(lambda: len({path.read_text() for path in tmp_path.glob("a/*/id")}) == 2)


def test_folder_that_has_gone_is_reported_and_not_made_again(cluster, start):
    start("a")
    shutil.rmtree(cluster.fleet.workspace("w").run("pwd", text=True).stdout.strip())
    status = cluster.fleet.run("true", workspace="w", retries=2).status
    assert (status.reason, status.attempt) == ("bad_workspace", 1)
    assert "has no folder" in status.message


@pytest.mark.slow
def test_workspace_that_is_made_for_a_job_goes_where_that_job_fits(cluster, start, tmp_path):
    start("a"), start("b", "--gpus", "0")
    (tree := tmp_path / "tree").mkdir()
    for name in "xyz":
        assert cluster.fleet.run("true", workspace=name, sync=tree, gpus=1).status.worker == "w2"
