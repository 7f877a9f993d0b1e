"""What a job wrote in a folder of its own stays on its worker, and `get` fetches it."""

import asyncio
import json
import os
import signal

import pytest

from farhand import AsyncClient, RequestRefused
from tests.batches.test_files import MIB, files_in, write
from tests.support.cluster import also_sandboxed
from tests.support.waiting import until, wait_for_output

TRAIN = "mkdir runs; printf weights > runs/model.pt"


@pytest.fixture
def tree(tmp_path):
    return write(tmp_path / "tree", {"a.txt": "a", "sub/b.txt": "b"})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def ended(fleet, command, **options):
    (job := fleet.submit(command, **options)).wait()
    return job


def archives(data):
    return list(data.glob("*/.kept/*"))


@also_sandboxed
def test_new_and_changed_files_can_be_fetched(fleet, cli, tree, out):
    rebuilt = "__pycache__/x node_modules/x env/pyvenv.cfg .cache/CACHEDIR.TAG"
    command = f"{TRAIN}; printf A > a.txt; touch -d 2001-01-01 old; ln -s runs/model.pt best; "
    command += f"mkfifo pipe; for f in {rebuilt}; do mkdir $(dirname $f); touch $f; done; false"
    job = ended(fleet, command, sync=tree)
    assert (job.status().state, job.status().kept) == ("failed", 4)
    done = cli("get", job.id, "--out", out, "--json")
    assert (done.returncode, done.stderr, len(json.loads(done.stdout))) == (0, b"", 4)
    assert sorted(os.listdir(out)) == ["a.txt", "best", "old", "runs"]
    assert ((out / "best").read_text(), os.readlink(out / "best")) == ("weights", "runs/model.pt")
    assert not [each for each in fleet.jobs(limit=5) if each.command[0] == "get"]


def test_async_client_fetches_a_large_one(shared, tree, out):
    async def main():
        async with AsyncClient(shared.url) as fleet:
            job = await fleet.submit("head -c 40M /dev/urandom > m; sha1sum m > sum", sync=tree)
            await job.wait()
            return await job.get(out)

    assert asyncio.run(main()) == [out / "m", out / "sum"]
    assert shared.cli.shell("sha1sum -c sum", cwd=out).returncode == 0


def test_nothing_is_kept_of_a_job_that_wrote_nothing_or_said_what_it_wants(fleet, tree, out):
    assert ended(fleet, "cat a.txt", sync=tree).get(out) == []
    assert ended(fleet, TRAIN, sync=tree, collect="a.txt").get(out) == [out / "a.txt"]


def test_mistyped_pattern_loses_nothing(fleet, tree, out):
    assert ended(fleet, TRAIN, sync=tree, collect="run/*").get(out) == [out / "runs/model.pt"]


def test_folders_without_a_tree_count_too(fleet, tree, out):
    parent = ended(fleet, "true", sync=tree, collect="a.txt")
    assert ended(fleet, "cp a.txt copy", needs=parent).get(out) == [out / "copy"]
    assert ended(fleet, "touch made", sandbox=True).get(out) == [out / "made"]


def test_names_start_at_the_jobs_directory_unless_a_file_is_outside(fleet, tree, out):
    assert ended(fleet, "touch x", sync=tree, cwd="sub").get(out) == [out / "x"]
    both = ended(fleet, "touch x ../y", sync=tree, cwd="sub").get(out)
    assert both == [out / "sub/x", out / "y"]


def test_no_edit_of_the_callers_is_replaced(fleet, tree, out):
    job = ended(fleet, "printf job | tee a.txt sub/b.txt new", sync=tree)
    for folder in (tree, out):
        with pytest.raises(RequestRefused, match=r"changed 'a.txt'\. "):
            job.get(write(folder, {"a.txt": "mine"}))
        assert files_in(folder) == {"a.txt": "mine", "sub/b.txt": "job", "new": "job"}


def test_collecting_from_a_workspace_keeps_an_edit_made_meanwhile(fleet, tree, key):
    job = ended(fleet, "printf job | tee a.txt new", sync=tree, workspace=key, collect="*")
    with pytest.raises(RequestRefused, match=r"changed 'a.txt'\. "):
        job.get(write(tree, {"a.txt": "mine"}))
    assert files_in(tree) == {"a.txt": "mine", "sub/b.txt": "b", "new": "job"}


def test_job_does_not_run_without_the_files_that_it_needs(fleet, tree):
    result = fleet.run("true", needs=ended(fleet, "true", sync=tree, collect="dist/*"))
    assert (result.reason, "collected none" in result.status.message) == ("needs_failed", True)


@also_sandboxed
def test_what_passes_the_limit_of_collect_can_be_fetched(fleet, cli, tree, out):
    options = ("--sync", tree, "--collect", "{big,a.txt}", "--out", out)
    command = "head -c 2M /dev/urandom > big; touch other"
    done = cli("run", *options, "-c", command, env={"FARHAND_MAX_COLLECT": "1M"})
    assert (done.returncode, os.listdir(out)) == (125, ["a.txt"])
    job_id = done.stderr.partition(b"`farhand get ")[2].partition(b"`")[0].decode()
    assert fleet.job(job_id).get(out) == [out / "a.txt", out / "big"]
    assert (out / "big").stat().st_size == 2 * MIB


def test_killed_job_keeps_its_files(fleet, tree, out):
    wait_for_output(job := fleet.submit(f"{TRAIN}; echo up; sleep 300", sync=tree), b"up")
    job.kill()
    assert job.get(out) == [out / "runs/model.pt"]


@pytest.mark.slow
def test_they_outlast_the_worker_for_a_day(cluster, disks, tree, out):
    def stop():
        worker.signal(signal.SIGTERM)
        worker.process.wait()

    worker = cluster.worker("--data", disks)
    job = ended(cluster.fleet, TRAIN, sync=tree)
    stop()
    with pytest.raises(RequestRefused, match="on worker w1: it is not online"):
        job.get(out)
    worker = cluster.worker("--data", disks)
    assert job.get(out)[0].read_text() == "weights"
    stop()
    [archive] = archives(disks)
    os.utime(archive, (0, archive.stat().st_mtime - 86400))
    cluster.worker("--data", disks)
    until(lambda: not archives(disks))
    done = cluster.cli("get", job.id, "--out", out)
    assert done.returncode == 125
    assert b"they are gone, since it keeps files only for a day, within 20 GiB" in done.stderr


def test_budget_takes_fetched_ones_first_and_says_what_did_not_fit(cluster, tree, tmp_path):
    cluster.worker("--keep-files", "2500K")
    command = "head -c 1M /dev/urandom > m"
    oldest, fetched = (ended(cluster.fleet, command, sync=tree) for _ in range(2))
    fetched.get(tmp_path / "1")
    ended(cluster.fleet, command, sync=tree)
    assert oldest.get(tmp_path / "2") == [tmp_path / "2/m"]
    with pytest.raises(RequestRefused, match="they are gone"):
        fetched.get(tmp_path / "3")

    too_large = ended(cluster.fleet, "head -c 3M /dev/zero > m; touch log", sync=tree)
    with pytest.raises(RequestRefused, match=r"--keep-files.* 'm' \(3 MiB\); the other 1 are"):
        too_large.get(tmp_path / "4")
    assert os.listdir(tmp_path / "4") == ["log"]


def test_rm_and_retries_delete_them(cluster, disks, tree, out):
    cluster.worker("--data", disks)
    job = ended(cluster.fleet, "printf $FARHAND_ATTEMPT > n; false", sync=tree, retries=1)
    job.retry()
    job.wait()
    until(lambda: len(archives(disks)) == 1)
    assert job.get(out)[0].read_text() == "4"
    job.remove()
    until(lambda: not archives(disks))


def test_they_outlast_the_eviction_of_their_job(cluster, tree, out):
    cluster.worker("--max-data", "2M")
    job = ended(cluster.fleet, f"{TRAIN}; head -c 3M /dev/zero", sync=tree)
    cluster.redis.zincrby("farhand:ended", -70_000, job.id)
    until(lambda: job.status().gone)
    assert job.get(out) == [out / "runs/model.pt"]


def test_files_of_a_lost_job_are_said_to_be_missing(cluster, tree, out):
    worker = cluster.worker()
    wait_for_output(job := cluster.fleet.submit("echo up; sleep 300", sync=tree), b"up")
    cluster.lose(worker)
    assert job.wait().state == "lost"
    with pytest.raises(RequestRefused, match=f"files of job {job.id} are missing"):
        job.get(out)
