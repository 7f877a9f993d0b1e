"""What another client stores, or fails to, ends that job and no other."""

import json
from contextlib import suppress
from functools import partial

import pytest
from redis.exceptions import ResponseError

from farhand import RequestRefused
from tests.support.cluster import gate
from tests.support.election import wait_for_scheduler
from tests.support.scripts import call, submit
from tests.support.waiting import TIMEOUT, processes_of, until, wait_for_processes, wait_for_state

SUCCEEDED, SET_ASIDE = ("succeeded", None), ("failed", "bad_record")
SUBMITTED = [
    *({"retries": each} for each in ("", -1, 1.5, "nan", [1])),
    *({"tags": each} for each in ("a=b", '{"a": {}}', {"a": "b"})),
    *({"queue_timeout": "soon"}, {"after": '{"a": "b"}'}, {"after_any": "x"}, {"queue": None}),
    *({"command": "echo hi"}, {"front": "yes"}, {"scope": "s"}, {"batch_limit": 2}),
    *({"attempt": 7}, {"session": "k"}, {"route": "~lane=1"}, {"own": "x"}, "[1]", "{"),
]


def test_bad_submitted_record_is_refused_or_ends(cluster):
    redis, accepted = cluster.redis, []
    worker = cluster.worker()
    for number, record in enumerate(SUBMITTED):
        job_id, verdict = f"odd{number}", None
        with suppress(ResponseError):
            verdict, _ = submit(redis, record, job_id=job_id)
        assert bool(redis.exists(f"farhand:job:{job_id}")) == (verdict == b"accepted"), record
        if verdict == b"accepted":
            accepted.append(cluster.fleet.job(job_id))
    for job in accepted:
        assert end_of(job) in (SUCCEEDED, SET_ASIDE), job
        job.remove()
    assert_all_kinds_of_job_run(cluster)
    assert "contained" not in worker.log


def end_of(job):
    status = job.wait(TIMEOUT).status
    return status.state, status.reason


def assert_all_kinds_of_job_run(cluster):
    """They need the scheduler's offers, its timers and its review of parents."""
    plain = cluster.fleet.submit("true")
    last = cluster.fleet.submit("true", after=plain, priority=1, delay=0.1, limits={"other": 1})
    # Without a look at it, which would do some of the scheduler's work.
    until(lambda: cluster.redis.hget(f"farhand:job:{last.id}", "state") == b"succeeded")


# No job can start with one of the first. The others matter only to some scripts, or to none.
FATAL = [("retries", ""), ("attempt", "x"), ("sequence", None), ("queue", None)]
STORED = [
    *FATAL,
    *(("tags", "{"), ("after", "7"), ("queue_timeout", "soon"), ("batch_limit", "3")),
    *(("attempt", "0"), ("size", "1.5"), ("state", "asleep")),
]


def spoil(cluster, job, field, value):
    key = f"farhand:job:{job.id}"
    cluster.redis.hdel(key, field) if value is None else cluster.redis.hset(key, field, value)


def test_bad_stored_record_is_failed_and_set_aside(cluster):
    bad = [cluster.fleet.submit("true") for _ in STORED]
    dependant = cluster.fleet.submit("true", after=bad[0])
    good = cluster.fleet.submit("true")
    for job, (field, value) in zip(bad, STORED, strict=True):
        spoil(cluster, job, field, value)
    worker = cluster.worker("--slots", "1")
    # Without a look at it, so that it is the claim that meets the others.
    until(lambda: cluster.redis.hget(f"farhand:job:{good.id}", "state") == b"succeeded")
    for job, (field, value) in zip(bad, STORED, strict=True):
        if (field, value) in FATAL or end_of(job) != SUCCEEDED:
            assert end_of(job) == SET_ASIDE
            assert field.removesuffix("_limit") in job.status().message
    assert dependant.wait().state == "skipped"
    assert cluster.redis.hget(f"farhand:job:{bad[1].id}", "wrong attempt") == b"x"
    assert cluster.cli("wait", bad[0].id).returncode == 125
    with pytest.raises(RequestRefused, match="its record cannot be used"):
        bad[0].retry()
    [check] = [each for each in cluster.fleet.doctor() if each.name == "contained"]
    set_aside = sum(cluster.redis.hexists(f"farhand:job:{job.id}", "set_aside") for job in bad)
    assert (check.level, f"record {set_aside};" in check.message) == ("warning", True)
    for job in bad:
        job.remove()
    assert "WARNING" not in worker.log


@pytest.mark.slow
@pytest.mark.parametrize("worker_dies", [False, True])
def test_record_that_goes_bad_while_it_runs(cluster, tmp_path, worker_dies):
    worker = cluster.worker()
    bad, other = cluster.fleet.map(["sleep 300", gate(tmp_path / "go")])
    wait_for_processes(bad, "sleep", 1)
    wait_for_state(other, "running")
    if worker_dies:
        worker.kill()
    spoil(cluster, bad, "retries", "")
    if worker_dies:
        cluster.end_lease(worker)
    (tmp_path / "go").touch()
    assert other.wait().state == ("lost" if worker_dies else "succeeded")
    if not worker_dies:
        bad.kill()
    assert end_of(bad) in [SET_ASIDE] + [("killed", "killed")] * (not worker_dies)
    until(lambda: not processes_of(bad.id))


@pytest.mark.parametrize("key", ["farhand:events:{}", "farhand:job:{}", "rq:job:{}:dependents"])
def test_key_of_the_wrong_type_stops_no_other_job(cluster, key):
    bad, good = cluster.fleet.map(["true", "true"])
    cluster.redis.delete(key.format(bad.id))
    cluster.redis.set(key.format(bad.id), "text")
    cluster.worker("--slots", "1")
    assert good.wait().state == "succeeded"
    until(lambda: cluster.redis.hexists("farhand:contained", "record"))
    assert bad.wait().status.state.final
    bad.remove()


@pytest.mark.parametrize(
    ("field", "value"), [("route", "~lane=1"), ("queue", "default@"), ("needs", "cpus=9000,cpus=1")]
)
def test_job_that_is_offered_and_refused_in_turn_fails(cluster, field, value):
    bad = cluster.fleet.submit("true", priority=int(field == "needs"))
    spoil(cluster, bad, field, value)
    cluster.worker("--cpus", "1")
    assert end_of(bad) == SET_ASIDE
    assert "refused it" in bad.status().message
    assert_all_kinds_of_job_run(cluster)


def test_limit_that_changes_without_a_word_is_obeyed(cluster, tmp_path):
    fleet, redis = cluster.fleet, cluster.redis
    cluster.worker()
    wait_for_state(fleet.submit(gate(tmp_path / "go"), limits={"db": 2}), "running")
    assert_all_kinds_of_job_run(cluster)
    redis.hset("farhand:limits", "db", 1)
    second = fleet.submit("true", limits={"db": None})
    assert_all_kinds_of_job_run(cluster)
    assert second.status().state == "queued"
    (tmp_path / "go").touch()
    assert end_of(second) == SUCCEEDED


def test_lane_may_hold_anything(cluster):
    for lane in ("default", "default@~lane=1", "default@a\0\n=\x1b", "\n", ""):
        cluster.redis.sadd("rq:queues", f"rq:queue:farhand.{lane}")
        cluster.redis.rpush(f"rq:queue:farhand.{lane}", "", "no-job", b"\xff\0\n", ":a:dependents")
    worker = cluster.worker()
    assert_all_kinds_of_job_run(cluster)
    until(lambda: not cluster.redis.exists("rq:queue:farhand.default@~lane=1"))
    assert "contained" not in worker.log


@pytest.mark.slow
@pytest.mark.parametrize(
    "key",
    [
        *(f"farhand:{it}" for it in ("changed", "wakeup", "awaited", "upkeep", "gone", "limits")),
        *(f"farhand:{it}:{{worker}}" for it in ("worker", "ready", "owned")),
        "rq:queue:farhand.default",
    ],
)
def test_shared_key_of_the_wrong_type_is_deleted(cluster, key):
    redis = cluster.redis
    worker = cluster.worker("--keep", "2s")
    wait_for_scheduler(redis)
    key = key.format(worker=cluster.fleet.workers()[0].id)
    redis.set(key, "text")

    def is_mended():
        with suppress(ResponseError):  # Some keys are not looked at until there is a job.
            submit(redis, {"limits": "db", "limit_sizes": {"db": 9}})
        return redis.type(key) != b"string"

    until(is_mended)
    assert_all_kinds_of_job_run(cluster)
    until(lambda: not redis.exists("farhand:ids"), "every job to end and expire")
    assert worker.process.poll() is None


@pytest.mark.slow
def test_dead_scheduler_with_a_spoilt_record_is_replaced_and_reaped(cluster):
    first = cluster.worker("--lease", "2")
    job = cluster.fleet.submit("sleep 300")
    wait_for_state(job, "running")
    [key] = cluster.redis.keys("farhand:worker:*")
    first.kill()
    cluster.redis.hset(key, mapping={"queues": "{", "lease": "x", "renewed_at": "x"})
    cluster.worker()
    assert_all_kinds_of_job_run(cluster)
    assert end_of(job) == ("lost", "worker_lost")
    assert [each.name for each in cluster.fleet.workers()] == ["w2"]


def test_stored_hold_without_a_timeout_is_dropped(cluster):
    job = cluster.fleet.submit("seq 100000")
    cluster.redis.hset(f"farhand:holds:{job.id}", "h", '{"id": "h", "window": 1, "renewed_at": 1}')
    cluster.worker()
    assert job.wait().stdout.endswith(b"\n100000\n")
    assert cluster.redis.hget("farhand:contained", "hold") == b"1"


def test_bad_request_harms_no_job(cluster):
    cluster.worker()
    job = cluster.fleet.submit("sleep 300")
    wait_for_state(job, "running")
    with pytest.raises(ResponseError):
        call(cluster.redis, "request", job.id, "a", "")
    for request in ["[]", '{"type": "resize", "rows": "many"}']:
        asking = partial(call, cluster.redis, "request", job.id, request, request)
        until(lambda asking=asking: asking() == b"invalid", "the worker to refuse it")
    assert job.kill().signal == "SIGTERM"


@pytest.mark.parametrize("grace", ['"x"', "-1"])
def test_kill_with_a_bad_grace_still_ends_its_job(cluster, grace):
    cluster.worker()
    job = cluster.fleet.submit("sleep 300")
    wait_for_state(job, "running")
    call(cluster.redis, "request", job.id, "a", f'{{"type": "kill", "grace": {grace}}}')
    assert job.wait(TIMEOUT).state == "killed"
    assert_all_kinds_of_job_run(cluster)


@pytest.mark.slow
def test_foreign_job_is_shown_as_text(cluster):
    redis, escape = cluster.redis, "\x1b[2J"
    worker = cluster.worker()
    data = json.dumps(["farhand.run", None, [], {"argv": [f"no{escape}"], escape: 1}])
    odd = {"name": escape.encode() + b"\xff", "command": "7", "shard": "x", "tty": "maybe"}
    ids = [f"id{escape}\nforged".encode(), b"bytes\xff", b"plain"]
    for job_id in ids:
        fields = {"origin": "farhand.default", "status": "queued", "data": data}
        redis.hset(b"rq:job:" + job_id, mapping=fields)
        redis.rpush("rq:queue:farhand.default", job_id)
    until(lambda: redis.zcard("farhand:ended") == len(ids))
    redis.hset("farhand:job:plain", mapping=odd | {"finished_at": 10**18})
    redis.xadd("farhand:events:plain", {"odd": "entry"})
    assert [job.reason for job in cluster.fleet.jobs()] == ["bad_spec", "bad_spec", "bad_record"]
    for verb in (["ps", "-a"], ["show", "plain"], ["why", "plain"], ["logs", "plain"], ["doctor"]):
        shown = cluster.cli(*verb)
        assert (shown.returncode, b"\x1b" in shown.stdout, shown.stderr) == (0, False, b"")
    assert "\x1b" not in worker.log


@pytest.mark.slow
def test_stored_session_values_cost_only_the_conversation(cluster):
    worker = cluster.worker()
    shell = cluster.fleet.shell("k")
    shell.run("true")
    bad = {"agent_id": b"a\x80", "cost": "True", "idle_expiry": "", "used_at": "x"}
    cluster.redis.hset("farhand:session:k", mapping=bad)
    until(lambda: cluster.fleet.sessions()[0].state == "stopped")
    assert shell.run("echo hi").stdout == b"hi\n"
    assert "WARNING" not in worker.log
