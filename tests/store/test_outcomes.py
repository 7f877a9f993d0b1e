"""Retention never changes how a job or a batch is said to have ended."""

import json
import signal

import pytest
from rq.job import Job

from farhand import JobNotFound, RedisFull, RequestRefused
from tests.support.cluster import gate
from tests.support.waiting import until, wait_for_state

MIB = 1 << 20
DAY = 86_400_000
TAGS = {"batch": "b", "team": "web"}


@pytest.fixture
def small(cluster):
    cluster.worker("--max-data", "4M")
    until(lambda: cluster.redis.hexists("farhand:upkeep", "budget"))
    return cluster


def is_stored(cluster, job):
    return bool(cluster.redis.exists(f"farhand:job:{job.id}"))


def age(cluster, jobs, milliseconds):
    for job in jobs:
        until(lambda job=job: job.status().state.final)
        for index in ("farhand:ended", "farhand:unfetched"):
            cluster.redis.zadd(index, {job.id: -milliseconds}, xx=True, incr=True)


def crowd(cluster):
    """Fill the budget until a job that is newer than the aged ones has had to go."""
    fillers = []
    while not fillers or is_stored(cluster, fillers[0]):
        fillers.append(cluster.fleet.submit("head -c 4M /dev/zero"))
        age(cluster, fillers[-1:], 70_000)


def evict(cluster, *jobs):
    age(cluster, jobs, 100_000)
    crowd(cluster)
    until(lambda: not any(is_stored(cluster, job) for job in jobs))


def expire(cluster, *jobs):
    age(cluster, jobs, 8 * DAY)
    until(lambda: not any(is_stored(cluster, job) for job in jobs))


def delete_through_rq(cluster, job):
    until(lambda: job.status().state.final)
    Job.fetch(job.id, connection=cluster.redis, serializer="json").delete()
    until(lambda: not is_stored(cluster, job))


@pytest.mark.parametrize("remove", [evict, expire, delete_through_rq])
def test_batch_remembers_a_failure_until_the_user_removes_it(small, remove, tmp_path):
    fleet, cli = small.fleet, small.cli
    failed, slow = fleet.map(["echo oops; exit 3", gate(tmp_path / "go")], tags=TAGS)
    remove(small, failed)
    (tmp_path / "go").touch()
    assert {job.id: job.state for job in fleet.wait(tags=TAGS)} == {
        failed.id: "failed",
        slow.id: "succeeded",
    }
    assert cli("wait", "--tag", "team=web").returncode == 3
    joined = cli("attach", "--tag", "batch=b", "--junit", tmp_path / "report.xml")
    assert (joined.returncode, b"its output and files are gone" in joined.stderr) == (125, True)
    assert b"to try again: the same map, with --resume" in joined.stderr
    assert 'tests="2" failures="0" errors="1"' in (tmp_path / "report.xml").read_text()
    retried = cli("retry", "--failed", "--tag", "batch=b")
    assert (retried.returncode, b"only its outcome" in retried.stderr) == (125, True)
    assert fleet.run("deploy", after="batch=b").state == "skipped"

    failed.remove()
    assert [job.id for job in fleet.wait(tags=TAGS)] == [slow.id]
    assert fleet.run("true", after="batch=b").state == "succeeded"


def test_batch_that_was_evicted_whole_keeps_its_outcome(small):
    fleet = small.fleet
    evict(
        small, *fleet.map(["false", "true"], tags=TAGS), fleet.submit("true", tags={"batch": "c"})
    )
    states = [fleet.run("true", after=f"batch={name}").state for name in "bc"]
    assert states == ["skipped", "succeeded"]
    assert small.cli("rm", "--tag", "batch=b").returncode == 0
    with pytest.raises(JobNotFound):
        fleet.submit("true", after="batch=b")


def test_resume_makes_good_what_was_evicted(small, tmp_path):
    script = "echo {} >> ran; case {} in bad) [ -e fixed ];; loud) echo hi;; esac"
    options = ("--resume", "--tag", "batch=b", "--cwd", tmp_path, "-c", script)
    (items := tmp_path / "items").write_text("bad\nloud\nquiet\nstored\n")
    assert small.cli("map", "-a", items, *options).returncode == 1
    evict(small, *(small.fleet.job(each.id) for each in small.fleet.jobs()[1:]))
    assert small.cli("logs", "--tag", "batch=b").returncode == 125
    (tmp_path / "fixed").touch()
    again = small.cli("map", "-a", items, *options)
    assert (again.returncode, again.stdout) == (0, b"hi\n")
    assert sorted((tmp_path / "ran").read_text().split()[4:]) == ["bad", "loud"]
    assert [job.state for job in small.fleet.wait(tags={"batch": "b"})] == ["succeeded"] * 4


def test_job_that_rq_deleted_before_it_ran_is_lost_to_its_batch(small):
    never_run = small.fleet.submit("true", tags=TAGS, queue="nobody")
    Job.fetch(never_run.id, connection=small.redis, serializer="json").delete()
    assert [job.state for job in small.fleet.wait(tags=TAGS)] == ["lost"]


def test_evicted_job_is_still_a_parent_a_name_and_an_idempotency_key(small, tmp_path):
    fleet = small.fleet
    older = fleet.submit("echo 1 > f", name="build", cwd=tmp_path, collect="f")
    older.wait()
    failed = fleet.submit("echo oops; false", name="build")
    passed = fleet.submit("true", idempotency_key="k")
    evict(small, failed, passed)
    assert fleet.run("true", after=passed).state == "succeeded"
    assert fleet.run("true", after="build").state == "skipped"
    assert fleet.submit("true", idempotency_key="k").id == passed.id
    with pytest.raises(JobNotFound, match="has been evicted or has expired, with its files"):
        fleet.submit("true", needs=passed)
    result = failed.wait()
    assert (result.returncode, result.truncated, result.status.gone) == (1, True, "evicted")
    logs = small.cli("logs", failed.id)
    assert (logs.returncode, b"(failed) was evicted" in logs.stderr) == (125, True)


@pytest.mark.parametrize("remove", [evict, expire])
@pytest.mark.parametrize("by_batch", [False, True])
def test_retry_does_not_run_a_job_whose_failed_parent_has_gone(small, remove, by_batch, tmp_path):
    parent = small.fleet.submit("false", tags=TAGS if by_batch else None)
    deployment = small.fleet.submit("true", after="batch=b" if by_batch else parent)
    wait_for_state(deployment, "skipped")
    remove(small, parent)
    deployment.retry()
    assert deployment.wait().state == "skipped"


def test_outcomes_go_in_the_end_and_no_success_outlasts_a_failure(cluster, tmp_path):
    cluster.worker("--keep", "1s")
    *_, failed = cluster.fleet.map(["true", "true", f"{gate(tmp_path / 'go')}; false"], tags=TAGS)
    until(lambda: cluster.redis.hlen("farhand:gone") == 2)
    (tmp_path / "go").touch()

    def is_forgotten():
        remembered = cluster.redis.hkeys("farhand:gone")
        has_ids = cluster.redis.exists("farhand:ids")
        remembered = remembered and cluster.redis.hkeys("farhand:gone")
        assert has_ids or not remembered or failed.id.encode() in remembered
        return not (has_ids or remembered)

    until(is_forgotten)
    assert [key for key in cluster.stored_keys() if ":gone" in key] == []
    assert cluster.redis.hget("farhand:upkeep", "gone_bytes") == b"0"


@pytest.mark.slow
def test_outcomes_take_a_bounded_share_and_keep_the_failure(cluster):
    cluster.worker("--max-data", "2M")
    pending = cluster.fleet.submit("true", tags=TAGS, queue="nobody")
    jobs = cluster.fleet.map(["false"] * 150 + ["true"] * 150, tags=TAGS)
    expire(cluster, *jobs)
    until(lambda: int(cluster.redis.hget("farhand:upkeep", "gone_bytes")) <= 2 * MIB // 10)
    assert 100 < cluster.redis.hlen("farhand:gone") < 300
    pending.kill(), pending.remove()
    assert cluster.fleet.run("true", after="batch=b").state == "skipped"


class TestFiles:
    @pytest.fixture
    def make(self, small, tmp_path):
        (tree := tmp_path / "tree").mkdir()

        def make(size, then="true", **options):
            command = f"head -c {size} /dev/urandom > f; {then}"
            job = small.fleet.submit(command, sync=tree, collect="f", **options)
            until(lambda: job.status().state.final)
            return job

        return make

    def test_they_are_evicted_only_once_fetched_and_then_missed(self, small, make, tmp_path):
        fetched, unfetched = make(1000, tags=TAGS), make(1000, tags=TAGS)
        fetched.get(tmp_path / "first")
        age(small, [unfetched], 200_000)
        evict(small, fetched)
        done = small.cli("get", "--tag", "batch=b", "--out", tmp_path / "out")
        assert (done.returncode, done.stdout) == (
            125,
            f"{tmp_path}/out/{unfetched.id}/f\n".encode(),
        )
        assert f"job {fetched.id} (succeeded) was evicted".encode() in done.stderr
        assert b"files of 1 of the 2 jobs" in done.stderr
        evict(small, unfetched)

    def test_unfetched_ones_expire(self, small, make):
        age(small, [job := make(1000)], 200_000)
        crowd(small)
        assert is_stored(small, job)
        expire(small, job)

    def test_new_work_is_refused_until_they_are_fetched(self, small, make, tmp_path):
        jobs = [make("1250K") for _ in range(3)]
        with pytest.raises(RedisFull, match=r"nobody has fetched.*`farhand get`"):
            make(1)
        assert small.fleet.run("echo hi").stdout == b"hi\n"
        jobs[0].get(tmp_path / "out")
        assert make("1M").status().state == "succeeded"
        assert [is_stored(small, job) for job in jobs] == [False, True, True]

    def test_batch_past_the_budget_keeps_its_failure_and_every_file(self, cluster, tmp_path):
        (tree := tmp_path / "tree").mkdir()
        command = "head -c 600K /dev/urandom > f; [ {shard} != 1 ]"
        options = ("--tag", "batch=b", "--sync", tree, "--collect", "f", "-c", command)
        assert cluster.cli("map", "--detach", "--shards", "12", *options).returncode == 0
        cluster.worker("--max-data", "4M")
        assert cluster.cli("wait", "--tag", "batch=b").returncode != 0
        assert cluster.fleet.run("true", after="batch=b").state == "skipped"
        assert cluster.cli("get", "--tag", "batch=b", "--out", tmp_path / "out").returncode == 0
        assert [path.stat().st_size for path in tmp_path.glob("out/*/f")] == [600 * 1024] * 12

    def test_get_of_a_batch_that_has_not_ended_fails(self, small, make, tmp_path):
        make(1, tags=TAGS), small.fleet.submit("true", tags=TAGS, queue="nobody")
        done = small.cli("get", "--tag", "batch=b", "--out", tmp_path / "out")
        assert (done.returncode, len(done.stdout.splitlines())) == (125, 1)
        assert b"1 job has not ended" in done.stderr


def test_worker_without_settings_keeps_what_the_fleet_was_told_to(cluster):
    generous = cluster.worker("--keep", "90d", "--max-data", "20G")
    age(cluster, [old := cluster.fleet.submit("true")], 30 * DAY)
    until(lambda: cluster.redis.hexists("farhand:upkeep", "budget"))
    generous.kill()
    cluster.worker()
    expired = cluster.fleet.submit("true")
    age(cluster, [expired], 91 * DAY)
    until(lambda: not is_stored(cluster, expired))
    assert is_stored(cluster, old)
    assert int(cluster.redis.hget("farhand:upkeep", "most")) == 20 << 30


def test_rm_spares_a_job_whose_run_is_stopped(cluster, tmp_path):
    cluster.worker()
    command = f"echo up; {gate(tmp_path / 'go')}; echo done"
    run = cluster.cli.start("run", "-c", command)
    run.stdout.readline()
    [job] = [cluster.fleet.job(each.id) for each in cluster.fleet.jobs()]
    until(lambda: cluster.redis.pubsub_channels(f"*news:{job.id}"))
    run.send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    wait_for_state(job, "succeeded")
    [name] = cluster.redis.hkeys(holds := f"farhand:holds:{job.id}")
    overdue = json.loads(cluster.redis.hget(holds, name)) | {"timeout_ms": 1, "renewed_at": 1}
    cluster.redis.hset(holds, name, json.dumps(overdue))
    with pytest.raises(RequestRefused, match="still reading"):
        job.remove()
    run.send_signal(signal.SIGCONT)
    assert (run.stdout.read(), run.wait()) == (b"done\n", 0)
