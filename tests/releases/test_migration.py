"""When the migration runs, who may use Redis meanwhile, and that it can be killed at any step."""

import itertools
import signal

import pytest

from farhand import Client, FarhandError
from farhand_protocol.keys import KEY
from tests.releases.installs import TODAY
from tests.store import scheduler_invariants  # noqa: F401 (it adds to INVARIANTS)
from tests.store.invariants import INVARIANTS
from tests.support.puppet import Puppet
from tests.support.store_snapshot import Snapshot


@pytest.mark.slow
def test_killed_after_every_step_it_loses_no_job_and_no_place(release, durable_cluster):
    cluster = durable_cluster
    flows = release.run("fill_queues", FARHAND_URL=cluster.url)
    before = Snapshot(cluster.redis)
    old = release.cli(cluster, FARHAND_URL=cluster.url)
    for steps in itertools.count():
        done = TODAY.attempt("migrate_one_step", FARHAND_URL=cluster.url)
        if done.returncode != -signal.SIGKILL:
            break
        if steps == 2:
            assert b"upgrade Farhand" in old("submit", "true").stderr
            cluster.server.kill()
            cluster.server.start_again()
    assert (done.returncode, steps > 3) == (0, True), done.stderr

    after = Snapshot(cluster.redis)
    assert after.jobs.keys() == before.jobs.keys()
    for name in ("sequence", "state", "expires_at", "priority", "user", "needs"):
        assert field(after, name) == field(before, name)
    assert [key for key in after if "~resources" in key or key.endswith("+")] == []
    assert old_keys(after) == []
    worker = Puppet(cluster.redis, slots=3, labels={"os": "linux"}, cpus=2)
    order = worker.claim()
    for check in INVARIANTS:
        check(Snapshot(cluster.redis))
    order += worker.run_all(most=2000)
    assert sorted(order) == sorted(before.jobs)
    for ids in flows.values():
        assert [each for each in order if each in ids] == ids
    assert order[:3] == flows.get("urgent", order)[:3]


def old_keys(keys):
    """Those that today's code does not name, and those that an old scheduler used otherwise."""
    known = {key for key in KEY.values() if key not in (KEY["room"], KEY["holders"], KEY["ready"])}
    prefixes = tuple(key for key in known if key.endswith(":"))
    own = (key for key in keys if key.startswith("farhand:"))
    return [key for key in own if key not in known and not key.startswith(prefixes)]


@pytest.mark.slow
def test_waiting_turns_and_dependants_are_served_afterwards(release, cluster, tmp_path):
    worker = release.worker(cluster, "--slots", "1", "--sessions", "1")
    waiting = release.run("leave_waiting", tmp_path, FARHAND_URL=cluster.url)
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("drain")
    (tmp_path / "go").touch()
    assert worker.process.wait(30) == 0

    jobs = {name: cluster.fleet.job(job_id) for name, job_id in waiting.items()}
    assert {job.status().state for job in jobs.values()} == {"waiting", "queued"}
    assert old_keys(cluster.stored_keys()) == []
    cluster.worker("--sessions", "1")
    states = {name: job.wait(30).state for name, job in jobs.items()}
    assert states == dict.fromkeys(jobs, "succeeded")


def field(store, name):
    return {job_id: job.get(name) for job_id, job in store.jobs.items()}


@pytest.mark.slow
def test_it_waits_until_no_old_worker_is_alive(release, cluster):
    worker = release.worker(cluster)
    old = release.cli(cluster, FARHAND_URL=cluster.url)
    for verb in (["submit", "true"], ["worker"]):
        refused = cluster.cli(*verb)
        assert refused.returncode == 125
        assert b"workers of an earlier release (w1)" in refused.stderr
        assert b"stop each of them with SIGTERM" in refused.stderr
    assert old("run", "--name", "first", "echo", "undisturbed").stdout == b"undisturbed\n"

    worker.signal(signal.SIGTERM)
    assert worker.process.wait(30) == 0
    assert cluster.cli("logs", "first").stdout == b"undisturbed\n"
    for verb in (["submit", "true"], ["worker"]):
        assert b"upgrade Farhand" in old(*verb).stderr
    assert len(cluster.fleet.jobs()) == 1


def test_a_later_format_is_refused_and_left_alone(cluster):
    cluster.redis.set("farhand:format", 3)
    for verb in (["submit", "true"], ["worker"]):
        refused = cluster.cli(*verb)
        assert refused.returncode == 125
        assert b"upgrade Farhand on this machine" in refused.stderr
    with Client(cluster.url) as fleet, pytest.raises(FarhandError, match="format '3'"):
        fleet.jobs()
    assert cluster.stored_keys() == ["farhand:format"]


def test_a_worker_that_returns_to_a_later_format_stops(cluster):
    worker = cluster.worker()
    cluster.redis.set("farhand:format", 3)
    cluster.redis.client_kill_filter(_type="normal", skipme=True)
    assert worker.process.wait(30) == 125
    assert "upgrade Farhand on this machine" in worker.log


def test_doctor_names_a_worker_of_another_version(cluster):
    def versions():
        [check] = [each for each in cluster.fleet.doctor() if each.name == "versions"]
        return check

    cluster.worker()
    assert versions().level == "ok"
    Puppet(cluster.redis, "ahead", more={"version": "9.0"})
    assert (versions().level, "unlike ahead (9.0)" in versions().message) == ("error", True)
