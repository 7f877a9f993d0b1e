"""`update`, `limit`, `usage`, the filters of `ps`, and `map --each-worker`."""

import json
import re

import pytest

from farhand import InvalidInput, LimitStatus, RequestRefused
from tests.support.shell import Shell
from tests.support.waiting import until

TAG = {"batch": "b"}


@pytest.fixture
def puppet(cluster, puppet):
    """One that never counts as unreachable, however long the test takes."""

    def make(*arguments, **options):
        worker = puppet(*arguments, **options)
        cluster.redis.hincrby(f"farhand:worker:{worker.id}", "renewed_at", 600_000)
        return worker

    return make


@pytest.fixture
def cli(cluster):
    def run(*arguments, status=0):
        done = cluster.cli(*arguments)
        assert done.returncode == status, done.stderr
        return done.stdout.decode(), done.stderr.decode()

    return run


def printed(result):
    return json.loads(result[0])


def backdate(cluster, job_id, **seconds):
    for field, amount in seconds.items():
        cluster.redis.hincrby(f"farhand:job:{job_id}", field, -1000 * amount)


def test_update_by_tag_keeps_the_order_across_pages(cli, queue, puppet):
    [other], tagged = queue(), queue(230, tags=TAG)
    changed = printed(cli("update", "--tag", "batch=b", "--priority", "3", "--json"))
    assert [(each["id"], each["priority"]) for each in changed] == [(job, 3) for job in tagged]
    assert puppet().run_all() == [*tagged, other]


def test_update_of_named_jobs_goes_on_past_one_that_is_refused(cli, fleet, queue, puppet):
    [running], [second], [third] = queue(), queue(), queue()
    worker = puppet()
    worker.claim()
    _, said = cli("update", "--hold", running, "missing", third, second, status=125)
    assert f"cannot update job {running}: it has started" in said
    assert "no such job: 'missing'" in said
    assert [(job.state, job.reason) for job in fleet.jobs(limit=2)] == [("waiting", "held")] * 2
    worker.finish(running)
    assert worker.claim() == []
    assert fleet.job(third).update(hold=False).state == "queued"
    cli("update", "--release", "--priority", "1", second)
    assert worker.run_all() == [second, third]
    with pytest.raises(RequestRefused, match="it has ended"):
        fleet.job(second).update(priority=1)


def test_update_by_tag_says_what_it_could_not_change(cli, fleet, queue, puppet):
    first, *_ = queue(5, tags=TAG)
    puppet(slots=3).claim()
    _, said = cli("update", "--tag", "batch=b", "--hold")
    assert re.search(rf"cannot update job {first}: it has started.*likewise 2 other jobs", said)
    assert len(fleet.jobs(states=["waiting"])) == 2
    queue(tags={"lone": "1"})
    assert "it is in no batch" in cli("update", "--tag", "lone=1", "-j", "2", status=125)[1]
    assert "no job has the tag a=b" in cli("update", "--tag", "a=b", "--hold")[1]


def test_update_changes_how_many_of_a_batch_run(cli, fleet, puppet):
    with fleet.batch("true", shards=9, concurrency=1, tags=TAG) as batch:
        batch.detach()
    worker = puppet(slots=9)
    assert len(worker.claim()) == 1
    cli("update", "--tag", "batch=b", "-j", "4")
    assert len(worker.claim()) == 3


@pytest.mark.slow
def test_update_reaches_the_jobs_that_a_long_batch_has_yet_to_queue(fleet):
    with fleet.batch("true", shards=2600, tags=TAG) as batch:
        assert len(fleet.update(tags=TAG, priority=7, hold=True)) == batch.submitted + 1 < 2600
        fleet.update(tags=TAG, hold=False)
        batch.detach()
    assert [(job.state, job.priority) for job in fleet.jobs()] == [("queued", 7)] * 2600


@pytest.mark.slow
def test_long_map_goes_on_after_a_hold(cluster, fleet):
    process = cluster.cli.start("map", "--shards", "2300", "--tag", "batch=b", "true")
    until(lambda: len(fleet.jobs(states=["queued"])) == 2000, "the first jobs")
    fleet.update(tags=TAG, priority=2, hold=True)
    for job in fleet.jobs(limit=300):  # Ended jobs make room for another page.
        fleet.job(job.id).kill()
    assert any(b"the batch is held" in line for line in process.stderr)
    assert len(fleet.jobs()) == 2001
    fleet.update(tags=TAG, hold=False)
    until(lambda: len(fleet.jobs(states=["queued"])) == 1950, "another page")
    assert {job.priority for job in fleet.jobs()} == {2}


def test_limits_are_set_listed_and_removed(cli, fleet, queue, puppet):
    assert printed(cli("limit", "set", "api", "0", "--json")) == {
        "name": "api",
        "limit": 0,
        "running": 0,
    }
    queue(3, limits={"api": None})
    worker = puppet(slots=3, cpus=1)
    assert worker.claim() == []
    fleet.set_limit("api", 2)
    assert len(worker.claim()) == 2
    assert fleet.limits() == [LimitStatus(name="api", limit=2, running=2)]
    assert cli("limit", "ls")[0].split() == ["NAME", "LIMIT", "RUNNING", "api", "2", "2"]
    cli("limit", "rm", "api")
    assert len(worker.claim()) == 1
    assert printed(cli("limit", "ls", "--json")) == []
    assert "no such limit: 'api'" in cli("limit", "rm", "api", status=125)[1]


def test_usage_adds_up_by_each_grouping(cli, cluster, fleet, queue, puppet):
    [old], [big] = queue(), queue(gpus=2, tags={"team": "ml"})
    [failing] = queue(user="bob")
    worker = puppet(slots=3, gpus=2)
    worker.claim()
    queue(user="eve")
    worker.finish(old, cpu_seconds=1, max_rss=100)
    worker.finish(big, cpu_seconds=2.5, max_rss=2**30)
    worker.finish(failing, "failed")
    backdate(cluster, old, submitted_at=7200)
    backdate(cluster, big, started_at=60)
    ann, bob = fleet.usage()
    assert (ann.group, ann.jobs, ann.failures, ann.cpu_seconds) == ("ann", 2, 0, 3.5)
    assert (bob.group, bob.jobs, bob.failures, bob.max_rss) == ("bob", 1, 1, None)
    assert ann.gpu_seconds == pytest.approx(2 * fleet.job(big).status().elapsed)
    assert ann.elapsed >= 60
    by_team = printed(cli("usage", "--by", "tag:team", "--since", "1h", "--json"))
    assert [(each["group"], each["jobs"]) for each in by_team] == [("ml", 1), (None, 1)]
    assert [(each.group, each.jobs) for each in fleet.usage(by="worker")] == [("p", 3)]
    table, _ = cli("usage", "--by", "queue", "--tag", "team=ml")
    assert re.fullmatch(r"QUEUE .*\ndefault +1 +0 +1m\d\ds +2.5s +2m\d\ds +1 GiB\n", table)


def test_usage_counts_a_sessions_time_once(cluster, fleet):
    cluster.worker()
    shell = fleet.shell("s")
    turns = [shell.run("true").status for _ in range(2)]
    shell.close()
    assert len(fleet.jobs(session="s")) == 3
    [used] = fleet.usage()
    assert (used.jobs, used.elapsed) == (2, pytest.approx(sum(turn.elapsed for turn in turns)))


@pytest.mark.slow
def test_ps_filters(cli, cluster, fleet, queue, puppet):
    [old], [named], many = queue(user="bob"), queue(name="n"), queue(600)
    puppet().claim()
    turn = fleet.shell("s").submit("true")
    backdate(cluster, old, submitted_at=7200)

    def listed(*filters):
        return [job["id"] for job in printed(cli("ps", "--json", *filters))]

    assert listed("--user", "bob", "-n", "1") == listed("--worker", "p") == [old]
    assert listed("--name", "n") == [named]
    assert listed("--session", "s") == [turn.id]
    assert listed("--since", "1h") == [turn.id, *many[::-1], named]
    assert listed("--user", "nobody") == []
    assert [job.id for job in fleet.jobs(user="ann", limit=2)] == [turn.id, many[-1]]


def count_calls(cluster, work):
    cluster.redis.config_resetstat()
    work()
    return cluster.redis.info("commandstats")["cmdstat_hgetall"]["calls"]


@pytest.mark.slow
def test_listings_read_no_more_than_they_need(cluster, fleet, queue):
    old = queue(6000)
    for job in old[-300:]:
        backdate(cluster, job, submitted_at=7200)
    queue()
    assert count_calls(cluster, lambda: fleet.jobs(since="1h")) < 600
    for form in ("", "--json"):
        head = f"farhand ps -a {form} | head -c 1"
        assert count_calls(cluster, lambda head=head: cluster.cli.shell(head)) < 4000
    assert len(cluster.cli("ps").stdout.splitlines()) == 6002


@pytest.mark.slow
def test_each_worker_runs_once_on_every_worker_that_fits(cli, cluster):
    for options in (["--label", "os=a"], ["--label", "os=a"], ["--label", "os=b"], ["-q", "q"]):
        cluster.worker(*options)
    command = "-k", "-c", "echo {} $FARHAND_WORKER"
    assert cli("map", "--each-worker", *command)[0] == "w1 w1\nw2 w2\nw3 w3\n"
    assert cli("map", "--each-worker", "--on", "os=a", "echo", "hi")[0] == "hi\nhi\n"
    assert (
        "no worker has the label" in cli("map", "--each-worker", "--on", "a=b", "x", status=125)[1]
    )


def test_each_worker_tells_namesakes_apart_and_leaves_out_the_unfit(cluster, fleet, puppet, caplog):
    first, second = (puppet(name, gpus=1, labels={"worker": "twin"}) for name in "ab")
    small, broken = puppet("small", cpus=1), puppet("broken", gpus=1)
    broken.problem = "disk full"
    broken.claim()
    with fleet.batch("true", each_worker=True, gpus=1) as batch:
        batch.detach()
    assert "worker broken is unhealthy (disk full), so it gets no job" in caplog.text
    assert [job.on for job in fleet.jobs()] == [{}, {}]
    assert (len(second.run_all()), small.run_all()) == (1, [])
    cluster.redis.zrem("farhand:leases", first.id)
    [left] = fleet.jobs(states=["queued"])
    assert "it is for the worker a.1 alone" in fleet.job(left.id).why().summary
    messages = [check.message for check in fleet.doctor()]
    assert "no worker serves default on worker a.1 (1 queued)" in messages
    with pytest.raises(InvalidInput, match="the most that any offers is 1"):
        fleet.batch("true", each_worker=True, gpus=2).__enter__()


def test_workers_and_show_print_resources(cli, queue, puppet):
    [job] = queue(cpus=0.5, memory="1G", limits={"api": 1})
    worker = puppet(cpus=4, memory=2**33)
    worker.claim()
    assert cli("workers")[0].split()[-2] == "cpus=0.5/4,memory=1GiB/8GiB"
    worker.finish(job, cpu_seconds=1.5, max_rss=2**21)
    shown = dict(line.split(maxsplit=1) for line in cli("show", job)[0].splitlines())
    assert shown["resources"] == "0.5 cores and 1 GiB of memory"
    assert (shown["limits"], shown["cpu_seconds"], shown["max_rss"]) == ("api", "1.50", "2 MiB")
    worker.problem = "its disk is full"
    worker.claim()
    assert re.search(r"unhealthy.*  its disk is full\n", cli("workers")[0])


def test_top_shows_resources_and_an_unhealthy_worker(cluster, puppet, tmp_path):
    worker = puppet(gpus=2)
    worker.problem = "its disk is full"
    worker.claim()
    shell = Shell(cluster.cli.env, tmp_path)
    cluster.callback(shell.close)
    shell.terminal.setwinsize(40, 200)
    shell.start("farhand top")
    shell.expect_all("gpus=0/2", "p is unhealthy: its disk is full")
    shell.type("q")
    assert shell.status() == 0
