"""Whatever a record holds, the scripts go on and a reader gets a status."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from farhand_protocol.store import records
from tests.support.cluster import Cluster
from tests.support.scripts import TRUE, call, submit

SUBMITTED = """queue command name tags route front stdin tty retries scope scope_lease queue_timeout
    session fresh tree upload after after_any batch batch_limit shard reserved idempotency_key
    fingerprint user cwd priority cpus memory gpus resources limits""".split()  # noqa: SIM905
STORED = """state attempt sequence submitted_at size owner claim worker blocked not_before due_at
    expires_at started_at finished_at kill kill_grace retried stdout stderr number tail_limit
    oldest_tail input_written input_read files hosts reason message exit_code adopted setup
    needs held avoid workspace host workdir cpu_seconds max_rss
    """.split()  # noqa: SIM905
OFFERS = "a=9,cpus=4000,gpus=2,memory=1000"
WORKER = json.dumps(
    {"name": "w", "queues": ["default"], "labels": {}, "lease": 60000, "pid": 1, "host": "h"}
    | {"slots": 9, "offers": OFFERS}
)
# In the plain lane, in a sub-lane, and with all that the scheduler counts.
KINDS = [{}, {"priority": 1}, {"user": "ann", "cpus": 1, "limits": '{"a":1}', "retries": 1}]

texts = st.one_of(
    st.sampled_from(
        [
            *(
                "",
                "0",
                "1",
                "-1",
                "1.5",
                "1e400",
                "nan",
                "0x10",
                " 1",
                "9" * 30,
                "null",
                "[]",
                "{}",
            ),
            *("[[]]", '["x"]', '{"a":"b"}', '{"a":null}', '["\\udc80"]', "[" * 2000, "a=b", "a@b"),
            *("queued", "running", "failed", "parents", "batch", "reserved", "default"),
            *('{"a":1}', '{"a":-1}', '{"a":1e14}', '{"cpus":1}', "[1]", "cpus=1", "a,b", "a\nb"),
            *("+", "~lane=1", "a=b+", "~workspaces=1", "! w", "held"),
        ]
    ),
    st.text(max_size=8),
)
values = st.one_of(texts, st.none(), st.booleans(), st.integers(), st.floats(), st.lists(texts))
changes = st.dictionaries(
    st.sampled_from(SUBMITTED + STORED),
    st.one_of(texts.map(str.encode), st.binary(max_size=4), st.none()),
    min_size=1,
    max_size=3,
)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("records")) as cluster:
        yield cluster.redis


def start(redis):
    redis.flushall()
    call(redis, "renew", "w", WORKER, 0)


def serve_a_neighbour(redis, job_id):
    """Every script that serves many jobs meets this one, and the job behind it still runs."""
    submit(redis, job_id="neighbour")
    call(redis, "renew", "w", WORKER, 0)
    claimed = [each[0] for each in call(redis, "claim", "w", 2, 9, OFFERS, "")[1:]]
    assert b"neighbour" in claimed
    for each in claimed:
        call(redis, "finish", each, "w", 1, '{"state":"succeeded"}', 1, 0, 0, 0, 0)
    call(redis, "list", "+inf", 10, '["queued","failed"]', "[]")
    call(redis, "update", 2, "", "", job_id)
    for name, *arguments in [("place", job_id), ("lanes", ""), ("workers",), ("limits",)]:
        call(redis, name, *arguments)
    call(redis, "kill_tagged", "", job_id)
    call(redis, "leave", "w")
    ours, neighbours = call(redis, "status", job_id, "neighbour")
    assert records.job_status("neighbour", *neighbours).state == "succeeded"
    assert ours is None or records.job_status(job_id, *ours).to_dict()
    call(redis, "upkeep", 0, 1 << 30, 0)
    assert not redis.exists("farhand:job:neighbour")


@given(
    st.dictionaries(st.sampled_from(SUBMITTED + STORED[:6]), values, max_size=3),
    st.dictionaries(st.sampled_from(["dialect", "command", "idle_expiry", "amends"]), values),
)
def test_submitted_record_is_refused_or_harmless(redis, record, setup):
    start(redis)
    setup = json.dumps({"dialect": "shell", "command": '["bash"]'} | setup)
    verdict, _ = submit(redis, record, setup, TRUE, job_id="odd")
    assert bool(redis.exists("farhand:job:odd")) == (verdict == b"accepted")
    serve_a_neighbour(redis, "odd")
    assert not redis.exists("farhand:contained")


@given(changes, st.sampled_from(["queued", "running", "ended"]), st.sampled_from(KINDS))
@example({"limits": b"\x1f"}, "queued", {})
@example({"needs": b"a\nb"}, "queued", KINDS[2])
@example({"workspace": b"a\0"}, "queued", {})
@example({"due_at": b"0"}, "queued", KINDS[1])
def test_stored_record_stops_no_script(redis, fields, moment, kind):
    start(redis)
    submit(redis, kind, job_id="odd")
    if moment != "queued":
        call(redis, "claim", "w", 1, 1, OFFERS, "")
    if moment == "ended":
        call(redis, "finish", "odd", "w", 1, '{"state":"failed"}', 1, 0, 0, 0, 0)
    for name, value in fields.items():
        key = "farhand:job:odd"
        redis.hdel(key, name) if value is None else redis.hset(key, name, value)
    serve_a_neighbour(redis, "odd")


OTHERS = "id queues labels renewed_at cpu_percent turns used_at offers free in_use problem"
NAMES = SUBMITTED + STORED + OTHERS.split()


@given(st.one_of(st.binary(), st.dictionaries(st.sampled_from(NAMES), values).map(json.dumps)))
def test_any_stored_json_gives_a_status(stored):
    stored = stored if isinstance(stored, bytes) else stored.encode()
    for status in (
        records.job_status("id", stored, stored),
        records.worker_status(stored),
        records.session_status(stored),
    ):
        assert json.loads(json.dumps(status.to_dict(), allow_nan=False))
    report = records.read_report("id", stored)
    assert report is None or report.status.state.final
