"""Whatever a record holds, the scripts go on and a reader gets a status."""

import json
from contextlib import suppress
from itertools import product

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from redis.exceptions import ResponseError

from farhand_protocol.keys import KEY
from farhand_protocol.model.errors import CommandRefused
from farhand_protocol.scheduling.retention import Limits
from farhand_protocol.store import records
from farhand_protocol.store.facts import LANE
from farhand_protocol.store.upkeep import Upkeep
from tests.support.cluster import Cluster
from tests.support.puppet import Puppet, finish
from tests.support.scripts import TRUE, call, submit

SUBMITTED = """queue command name tags route front stdin tty retries scope scope_lease queue_timeout
    session fresh tree upload after after_any batch batch_limit shard reserved idempotency_key
    fingerprint user cwd priority cpus memory gpus resources limits""".split()  # noqa: SIM905
STORED = """state attempt sequence submitted_at size owner claim worker blocked not_before due_at
    expires_at started_at finished_at kill kill_grace retried stdout stderr number tail_limit
    oldest_tail input_written input_read files hosts reason message exit_code adopted setup
    needs held avoid workspace host workdir cpu_seconds max_rss
    """.split()  # noqa: SIM905
# In the plain lane, in a sub-lane, with all that the scheduler counts, and waiting in other ways.
KINDS = [
    {},
    {"priority": 1},
    {"user": "ann", "needs": "cpus=1000", "limits": "a", "retries": 1},
    {"workspace": "s"},
    {"session": "k"},
    {"after": '["parent"]'},
]
MOST_CLAIMS = 200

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
WRONG_TYPES = [("SET", "text"), ("RPUSH", "text"), ("HSET", "a", "text")]
SHARED_KEYS = [
    *(KEY[name] for name in ("changed", "awaited", "upkeep", "gone", "gone_order", "limits")),
    *(KEY[name] for name in ("contested", "room", "timers", "waiting_sessions")),
    *(KEY[name] + "w.1" for name in ("worker", "ready", "owned", "hosted")),
    *(KEY["holders"] + "a", KEY["workspace"] + "s", KEY["session"] + "k", KEY["contained"]),
    *(LANE + "default", "rq:job::odd:dependencies"),
]
HASHES = {
    KEY["worker"]
    + "w.1": "name queues all_labels offers disk slots sessions lease keep most claim "
    "renewed_at problem free_slots free offered_at full_at spared",
    KEY["workspace"] + "s": "id state queue route needs disk uses generation source placing made "
    "checkpoint used_at move_after setup_job",
    KEY["session"] + "k": "dialect setup worker job turn closing waits needs limits workspace "
    "queue route turns data idle_expiry",
    KEY["limits"]: "a",
    KEY["upkeep"]: "keep most budget given_keep given_most gone_bytes",
    KEY["gone"]: "old",
    KEY["owned"] + "w.1": "odd ghost",
}
stored_values = st.one_of(texts.map(str.encode), st.binary(max_size=4))


def commands(*parts):
    return st.tuples(*(st.just(it) if isinstance(it, str) else it for it in parts))


entries = st.builds(
    bytes.__add__,
    st.sampled_from([b"", b"offer ", b"seat ", b"turn ", b"direct ", b"lane ", b"batch="]),
    stored_values | st.sampled_from([b"odd", b"k", b"a\0\n\x1b"]),
)
harms = st.one_of(
    st.builds(
        lambda key, write: [("DEL", key), (write[0], key, *write[1:])],
        st.sampled_from(SHARED_KEYS),
        st.sampled_from(WRONG_TYPES),
    ),
    *(
        st.lists(
            commands("HSET", key, st.sampled_from(fields.split()), stored_values)
            | commands("HDEL", key, st.sampled_from(fields.split())),
            min_size=1,
            max_size=2,
        )
        for key, fields in HASHES.items()
    ),
    st.lists(
        commands("LPUSH", st.sampled_from([LANE + "default", KEY["ready"] + "w.1"]), entries)
        | commands("SADD", KEY["changed"], entries)
        | commands("SADD", "rq:queues", entries.map(LANE.encode().__add__))
        | commands("ZADD", KEY["awaited"], st.sampled_from(["0", "-inf", "inf"]), entries),
        min_size=1,
        max_size=3,
    ),
)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("records")) as cluster:
        yield cluster.redis


class Fleet:
    """One worker and its scheduler, which after a fault go on as real ones would."""

    def __init__(self, redis):
        redis.flushall()
        self.redis, self.started = redis, []
        self.worker = Puppet(redis, "w", 9, more={"sessions": 2, "disk": "d"}, a=9, cpus=4)
        self.stage = self.worker.stage
        self.stage.upkeep = Upkeep(self.stage.pipeline)
        redis.hset(KEY["limits"], "a", 1)
        space = {"id": "s-1", "state": "ready", "queue": "default", "disk": "d"}
        redis.hset(KEY["workspace"] + "s", mapping=space)
        redis.hset(KEY["gone"], "old", '{"id":"old","state":"failed"}')
        redis.zadd(KEY["gone_order"], {"old": 1})

    def submit(self, kind):
        if "after" in kind:
            submit(self.redis, job_id="parent")
        setup = '{"dialect":"shell","command":"[\\"bash\\"]","setup":"1","idle_expiry":1000}'
        return submit(self.redis, kind, *[setup, TRUE] * ("session" in kind), job_id="odd")

    def take_offers(self):
        for _ in range(MOST_CLAIMS):
            jobs, has_more = self.worker.claim_once()
            self.started += jobs
            self.stage.schedule()
            if not (has_more or self.redis.exists(KEY["ready"] + self.worker.id)):
                return
            if not self.redis.hexists(KEY["worker"] + self.worker.id, "name"):
                return  # It claims nothing until it has registered again.
        raise AssertionError("claims go on refusing what the scheduler offers")

    def finish_all(self):
        for job in list(self.worker.running):
            self.worker.finish(job)

    def work(self):
        for duty in self._duties():
            duty()

    def recover(self):
        """Until the scheduler has mended a shared key, a duty may fail and start again."""
        for duty in self._duties() * 2:
            try:
                duty()
            except (ResponseError, CommandRefused, ValueError):
                with suppress(ResponseError):
                    self.redis.hincrby(KEY["contained"], "duty")

    def _duties(self):
        def take_round():
            try:
                self.stage.schedule()
            except CommandRefused:
                self.stage.resign()
                raise

        def sweep():
            finish(self.stage.upkeep.sweep(self.stage.leader.scheduler.state))

        def refresh():
            self.worker._presence.refresh_soon()
            self.worker.renew()

        return [self.take_offers, self.finish_all, take_round, sweep, refresh, self.stage.sweep]

    def serve_neighbours(self):
        """Every script that serves many jobs meets the odd one, and the jobs behind it run."""
        redis = self.redis
        submit(redis, job_id="plain")
        submit(redis, {"priority": 1, "after": '["plain"]'}, job_id="offered")
        self.work()
        self.work()
        assert {"plain", "offered"} <= set(self.started)
        call(redis, "update", 2, "", "", "odd")
        self.stage.resign()
        self.work()
        call(redis, "kill", "odd", "killed", "", "")
        self.worker.leave()
        ours, *others = call(redis, "status", "odd", "plain", "offered")
        assert [records.job_status("id", *each).state for each in others] == ["succeeded"] * 2
        assert ours is None or records.job_status("odd", *ours).to_dict()
        assert call(redis, "remove", "odd", 1) is None
        assert not redis.exists("farhand:job:odd")
        finish(self.stage.upkeep.evictor.enforce(Limits(0, 1 << 30)))
        assert not redis.exists("farhand:job:plain", "farhand:job:offered")


@pytest.mark.slow
@given(st.dictionaries(st.sampled_from(SUBMITTED + STORED[:6]), values, max_size=3))
def test_submitted_record_is_refused_or_harmless(redis, record):
    fleet = Fleet(redis)
    try:
        verdict, _ = submit(redis, record, job_id="odd")
    except ResponseError:
        verdict = None
    assert bool(redis.exists("farhand:job:odd")) == (verdict == b"accepted")
    fleet.serve_neighbours()


@pytest.mark.slow
@given(changes, st.sampled_from(["queued", "running", "ended"]), st.sampled_from(KINDS))
@example({"limits": b"\x1f"}, "queued", {})
@example({"needs": b"a\nb"}, "queued", KINDS[2])
@example({"needs": b"cpus=9999,cpus=1"}, "queued", KINDS[2])
@example({"workspace": b"a\0"}, "queued", {})
@example({"due_at": b"0"}, "queued", KINDS[1])
@example({"route": b"~lane=1"}, "queued", {})
@example({"queue": b"default@"}, "queued", KINDS[1])
def test_stored_record_stops_no_script(redis, fields, moment, kind):
    fleet = Fleet(redis)
    fleet.submit(kind)
    if moment != "queued":
        fleet.take_offers()
    if moment == "ended":
        fleet.finish_all()
    for name, value in fields.items():
        key = "farhand:job:odd"
        redis.hdel(key, name) if value is None else redis.hset(key, name, value)
    fleet.serve_neighbours()


@pytest.mark.slow
@given(harms, st.booleans(), st.sampled_from(KINDS))
@example([("HSET", KEY["limits"], "a", "0.0")], False, KINDS[2])
@example([("HDEL", KEY["workspace"] + "s", "state")], False, KINDS[3])
@example([("HSET", KEY["workspace"] + "s", "uses", "x")], True, KINDS[3])
@example([("HSET", KEY["session"] + "k", "turn", "x")], False, KINDS[4])
@example([("HSET", KEY["gone"], "old", '{"last":"x"}')], False, {})
def test_spoilt_shared_key_stops_nothing_for_long(redis, harm, is_running, kind):
    fleet = Fleet(redis)
    fleet.submit(kind)
    fleet.take_offers() if is_running else fleet.stage.schedule()
    for command in harm:
        redis.execute_command(*command)
    fleet.recover()
    fleet.serve_neighbours()


@pytest.mark.parametrize("key", SHARED_KEYS)
def test_each_shared_key_may_have_the_wrong_type(redis, key):
    check = test_spoilt_shared_key_stops_nothing_for_long.hypothesis.inner_test
    for kind, is_running in product(KINDS[2:], (False, True)):
        check(redis, [("SET", key, "text")], is_running, kind)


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
