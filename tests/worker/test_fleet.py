"""Routing, draining, and what an operator looks at."""

import json
import signal
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import child, gate
from tests.support.filling import fill
from tests.support.servers import clean_environment, free_port
from tests.support.waiting import processes_of, until, wait_for_output, wait_for_state


@pytest.mark.slow
def test_jobs_go_to_workers_that_have_all_their_labels(cluster):
    cluster.worker("--label", "gpu=a100", "--label", "os=linux")
    cluster.worker("--label", "gpu=a10", "--label", "os=linux")
    cluster.worker("--label", "gpu=a100", "-q", "other")

    def workers_for(**options):
        jobs = cluster.fleet.map(["sleep 0.1"] * 12, **options)
        return {result.status.worker for result in cluster.fleet.as_completed(jobs)}

    assert workers_for(on={"os": "linux", "gpu": "a100"}) == {"w1"}
    assert workers_for(on={"gpu": "a10"}) == workers_for(on={"worker": "w2"}) == {"w2"}
    assert workers_for(on={"os": "linux"}) == {"w1", "w2"}
    assert workers_for(on={"gpu": "a100"}, queue="other") == {"w3"}


@pytest.mark.slow
def test_unmatched_job_says_why_blocks_nobody_and_runs_later(cluster):
    cluster.worker()
    run = cluster.cli.start("run", "--on", "gpu=a100", "printenv", "FARHAND_WORKER")
    assert b"no worker has the label gpu=a100 (1 worker online" in run.stderr.readline()
    assert cluster.fleet.run("true").state == "succeeded"
    cluster.worker("--label", "gpu=a100")
    assert run.stdout.read() == b"w2\n"


def test_drain_lets_jobs_finish_and_a_first_term_still_does(cluster, tmp_path):
    worker = cluster.worker()
    job = cluster.fleet.submit(gate(tmp_path / "go"))
    wait_for_state(job, "running")
    assert cluster.cli("drain", "w1").returncode == 0
    late = cluster.fleet.submit("true")
    worker.wait_for_log("draining").signal(signal.SIGTERM)
    assert json.loads(cluster.cli("workers", "--json").stdout)[0]["state"] == "draining"
    (tmp_path / "go").touch()
    assert worker.process.wait() == 0
    assert (job.status().state, late.status().state) == ("succeeded", "queued")


def test_drain_can_wait(cluster):
    cluster.worker()
    job = cluster.fleet.submit("sleep 2")
    wait_for_state(job, "running")
    assert cluster.cli("drain", "--wait", "w1").returncode == 0
    assert (job.status().state, cluster.fleet.workers()) == ("succeeded", [])


@pytest.mark.slow
def test_drain_of_a_cut_off_worker_says_so_and_holds_when_it_returns(cluster):
    proxy = cluster.proxy()
    worker = cluster.worker("--lease", "8", url=proxy.url)
    proxy.cut()
    drain = cluster.cli("drain", "--wait", "w1")
    assert (drain.returncode, b"stopped answering" in drain.stderr) == (125, True)
    job = cluster.fleet.submit("true")
    proxy.heal()
    assert worker.process.wait() == 0
    assert job.status().state == "queued"


def test_burst_exits_while_workers_are_suspended(cluster):
    cluster.redis.set("rq:suspended", 1)
    job = cluster.fleet.submit("true")
    assert cluster.worker("--burst", ready=False).process.wait() == 0
    assert job.status().state == "queued"


def test_doctor_warns_of_delayed_jobs_that_nobody_will_take(cluster):
    cluster.fleet.submit("true", queue="typo", delay="1h")
    assert cluster.fleet.doctor()[-1].message == "no worker serves typo (1 delayed)"


def test_start_up_error_is_json_in_a_json_log(cluster):
    refused = cluster.cli("worker", "--log-format", "json", "--workdir", "/no/such")
    assert (refused.returncode, json.loads(refused.stderr)["level"]) == (125, "error")


def test_drain_timeout_ends_jobs_and_those_with_retries_move_on(cluster):
    worker = cluster.worker("--drain-timeout", "0.2")
    plain = cluster.fleet.submit(child("ignores_term"), grace=0.1)
    retried = cluster.fleet.submit("echo armed; [ $FARHAND_WORKER = w2 ] || sleep 300", retries=1)
    for job in (plain, retried):
        wait_for_output(job, b"armed")
    cluster.worker()
    worker.signal(signal.SIGTERM)
    assert worker.process.wait() == 0
    assert (plain.status().reason, processes_of(plain.id)) == ("worker_shutdown", [])
    assert retried.wait().state == "succeeded"


@pytest.mark.slow
def test_worker_can_be_stopped_while_redis_is_away(cluster):
    worker = cluster.worker("--drain-timeout", "0")
    job = cluster.fleet.submit("echo armed; sleep 300")
    wait_for_output(job, b"armed")
    cluster.server.kill()
    worker.signal(signal.SIGTERM)
    assert (worker.process.wait(), processes_of(job.id)) == (0, [])
    assert "Traceback" not in worker.log


def test_burst_exits_when_nothing_is_left_for_it(cluster):
    fleet = cluster.fleet
    jobs = [*fleet.map(["true"] * 10), fleet.submit("[ $FARHAND_ATTEMPT = 2 ]", retries=1)]
    not_its_own = [fleet.submit("true", delay="1h"), fleet.submit("true", on={"a": "b"})]
    assert cluster.worker("--burst", ready=False).process.wait() == 0
    assert {job.status().state for job in jobs} == {"succeeded"}
    assert [job.status().state for job in not_its_own] == ["waiting", "queued"]


@pytest.mark.slow
def test_burst_notices_a_retry_that_begins_while_it_reads_many_lanes(cluster):
    fill(cluster.redis, ({"route": f"rack={n}"} for n in range(20_000)))
    job = cluster.fleet.submit("sleep 0.1; [ $FARHAND_ATTEMPT = 4 ]", retries=3)
    assert cluster.worker("--burst", ready=False).process.wait() == 0
    assert job.status().state == "succeeded"


def doctor(cluster):
    run = cluster.cli("doctor", "--json")
    return run.returncode, {check["name"]: check for check in json.loads(run.stdout)}


def test_doctor_is_content_with_a_sound_fleet(durable_cluster):
    durable_cluster.worker()
    status, checks = doctor(durable_cluster)
    assert (status, {check["level"] for check in checks.values()}) == (0, {"ok"})
    assert len(checks) == 12
    assert b"appendfsync always" in durable_cluster.cli("doctor").stdout


def test_doctor_names_each_fault(cluster):
    cluster.worker()
    cluster.fleet.submit("true", queue="nobody")
    cluster.fleet.submit("true", on={"gpu": "a100"})
    used = cluster.redis.info()["used_memory"]
    cluster.redis.config_set("maxmemory-policy", "allkeys-lru")
    cluster.redis.config_set("maxmemory", 20 * used)
    status, checks = doctor(cluster)
    assert (status, checks["eviction"]["level"]) == (1, "error")
    assert "appendonly is off" in checks["persistence"]["message"]
    assert checks["queues"]["message"] == (
        "no worker serves default@gpu=a100 (1 queued), nobody (1 queued)"
    )
    cluster.redis.config_set("maxmemory-policy", "noeviction")
    cluster.redis.config_set("maxmemory", 1)
    assert "submits are refused" in doctor(cluster)[1]["memory"]["message"]
    cluster.server.kill()
    status, checks = doctor(cluster)
    assert (status, list(checks)) == (125, ["reachability"])


def test_metrics(cluster):
    endpoint = f"127.0.0.1:{free_port()}"
    cluster.worker("--slots", "1", "--metrics", endpoint)
    cluster.fleet.map(["true", "true", "false", "sleep 300", "true", "true"])

    def scrape():
        text = build_opener(ProxyHandler({})).open(f"http://{endpoint}/metrics").read().decode()
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    expected = {
        ("farhand_slots",): 1,
        ("farhand_running_jobs",): 1,
        ("farhand_draining",): 0,
        ("farhand_queued_jobs", "default"): 2,
        ("farhand_attempts_total", "succeeded"): 2,
        ("farhand_attempts_total", "failed"): 1,
        ("farhand_attempt_seconds_count",): 3,
    }
    until(lambda: scrape().items() >= expected.items())
    assert scrape()["farhand_workspaces",] == 0
    cluster.fleet.workspace("w").write("file", "")
    assert scrape()["farhand_workspaces",] == 1
    taken = cluster.cli("worker", "--metrics", endpoint)
    assert (taken.returncode, b"cannot listen" in taken.stderr) == (125, True)
    assert len(cluster.fleet.workers()) == 1


def test_json_log(cluster):
    worker = cluster.worker("--log-format", "json")
    result = cluster.fleet.run([b"sh", b"-c", b"exit 3 # \xff\n"])
    lines = map(json.loads, worker.log.splitlines())
    started, finished = (each for each in lines if "job" in each)
    assert (started["event"], started["job"], started["worker"]) == ("started", result.id, "w1")
    assert (finished["state"], finished["exit_code"], finished["level"]) == ("failed", 3, "info")


USERS_TESTS = """
import farhand, pathlib

def test_one(farhand_cluster):
    assert farhand_cluster.client.run("echo hi").stdout == b"hi\\n"
    assert farhand_cluster.add_worker("--name", "gpu", "-q", "gpu").name == "gpu"
    with farhand.Client() as fleet:
        jobs = [fleet.submit("echo up; sleep 300", queue=queue) for queue in ("default", "gpu")]
        for job in jobs:
            next(event for event in job.events(follow=True) if event.type == "output")
    pathlib.Path("ids").write_text(" ".join(job.id for job in jobs))

def test_two(farhand_cluster):
    assert farhand_cluster.client.jobs() == []
"""


@pytest.mark.slow
def test_pytest_fixture_gives_each_test_a_throwaway_cluster(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "temp"]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True)
    if done.returncode:
        pytest.fail(done.stdout.decode())
    assert b"2 passed" in done.stdout
    for job_id in (tmp_path / "ids").read_text().split():
        until(lambda job_id=job_id: not processes_of(job_id))
    assert list((tmp_path / "temp").rglob("redis.sock")) == []


def test_worker_serves_with_its_stderr_closed(cluster):
    cluster.worker(prefix=("sh", "-c", 'exec "$@" 2>&-', "sh"), ready=False)
    assert cluster.fleet.run("echo hi").stdout == b"hi\n"
