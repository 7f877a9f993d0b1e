"""Random transitions and replays against a real Redis, with the real scheduler.

invariants.py and scheduler_invariants.py say what must then hold.
"""

import itertools
import json
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from farhand_protocol.keys import KEY
from farhand_protocol.model.resources import format_amounts
from farhand_protocol.scheduling.facts import Gone, LimitFacts
from farhand_protocol.scheduling.retention import Limits
from farhand_protocol.scripts import flatten, library
from farhand_protocol.store.facts import LANE, read_facts
from farhand_protocol.store.presence import AttemptId, Description, Presence
from farhand_protocol.store.scopes import kill_scope
from farhand_protocol.store.upkeep import Upkeep
from farhand_protocol.store.workers import unregister
from tests.scheduling.checked_policy import CheckedScheduler
from tests.store.invariants import INVARIANTS, UNFINISHED
from tests.store.scheduler_invariants import amounts, check_starts
from tests.support.puppet import finish, stage
from tests.support.scripts import TRUE, call, call_bundled, stored
from tests.support.store_snapshot import Snapshot

LEASE = 600_000
WORKERS = {
    "plain": {"labels": {}, "queues": ["default"], "offers": "cpus=2000,memory=100"},
    "gpu": {
        "labels": {"gpu": "a"},
        "queues": ["default", "other"],
        "offers": "cpus=3000,gpus=2,licence=1,memory=100",
    },
    # It joins late, so what only it can run waits until then.
    "big": {"labels": {"gpu": "b"}, "queues": ["other", "default"], "offers": "cpus=8000"},
}
OPTIONS = [
    {"route": "gpu=a"},
    {"front": 1},
    {"delay": 1500},
    {"queue_timeout": 1000},
    {"retries": 1},
    {"batch": "one", "batch_limit": 1},
    {"batch": "two", "batch_limit": 2},
    {"tags": '{"a":"1"}'},
    {"tags": '{"a":"1","b":"2"}'},
    {"name": "build"},
    {"scope": "scope", "scope_lease": 5000},
    {"route": "gpu=b"},
    {"queue": "other"},
    {"batch": "free"},
    {"retries": 3},
]
DEMANDS = [
    {"user": "ann"},
    {"user": "bob"},
    {"priority": 1},
    {"priority": -1},
    {"cpus": 0.5},
    {"cpus": 1},
    {"cpus": 2},
    {"cpus": 3},
    {"cpus": 8},
    {"memory": 60},
    {"gpus": 1},
    {"resources": '{"licence":1}'},
    {"limits": '{"api":1}'},
    {"limits": '{"api":null}'},
    {"limits": '{"api":2,"db":1}'},
]

workers = st.sampled_from(list(WORKERS))
options = st.tuples(
    *(st.lists(st.sampled_from(each), max_size=3) for each in (OPTIONS, DEMANDS))
).map(lambda both: {name: value for each in both[0] + both[1] for name, value in each.items()})
outcomes = st.sampled_from(
    [
        *({"state": state} for state in ("succeeded", "failed", "timed_out", "killed")),
        {"state": "failed", "reason": "not_found"},
        {"state": "failed", "reason": "handed_back"},
    ]
)
replays = st.booleans()
# Stands for one of the jobs or attempts that exist when the rule runs.
picks = st.integers(0, 11)
has_jobs = precondition(lambda self: self.store.jobs)
has_attempts = precondition(lambda self: self.attempts)


_CALL_WITH_TEST_CLOCK = """function(name, ...)
  if name == 'TIME' then return redis.call('HMGET', 'clock', 's', 'us') end
  return redis.call(name, ...)
end,"""


class SteadyScheduler(CheckedScheduler):
    """Redis gives the changes in any order, but a seed must always give the same run."""

    def handle(self, now, facts):
        return super().handle(now, sorted(facts, key=lambda it: (type(it).__name__, it[0])))


@pytest.fixture
def redis(cluster, monkeypatch):
    """Its scripts read a clock that the test sets, and leave nothing to chance."""
    monkeypatch.setattr("farhand_protocol.store.leader.Scheduler", SteadyScheduler)
    before, after = library().source.split("redis.call,")
    source = before + _CALL_WITH_TEST_CLOCK + after.replace("math.random()", "0.5")
    cluster.redis.function_load(source, replace=True)
    return cluster.redis


@dataclass
class Attempt:
    """What a worker knows of a job that it has claimed. It may have lost the job since."""

    job: str
    worker: str
    number: int
    needs: Counter
    entries: int = 0
    written: int = 0

    @property
    def fence(self):
        return self.job, self.worker, self.number

    def next_batch(self, section, size):
        start, self.written, self.entries = self.written, self.written + size, self.entries + 1
        entry = self.entries, section, start, '{"type":"output","stream":"stdout"}', "x" * size
        return self.entries, self.written, 0, 100, 0, *entry


class Scripts(RuleBasedStateMachine):
    def __init__(self, redis):
        super().__init__()
        redis.flushall()
        self.redis, self.now = redis, 1_800_000_000_000
        self.numbers = itertools.count(1)
        self.attempts, self.last_claims = [], {}
        self.stage = stage(redis)
        self.stage.upkeep = Upkeep(self.stage.pipeline)
        self.advance(0)
        self.store = Snapshot(redis)

    def advance(self, milliseconds):
        self.stage.now = self.now = self.now + milliseconds
        self.redis.hset("clock", mapping={"s": self.now // 1000, "us": self.now % 1000 * 1000})

    def call(self, name, *arguments, replay=False):
        return self.repeat(lambda: call(self.redis, name, *arguments), name, replay)

    def repeat(self, run, name, replay):
        reply = run()
        if replay:
            before = self.lasting_state()
            run()
            assert self.lasting_state() == before, f"a replay of {name} changed something"
        return reply

    def call_bundled(self, *calls):
        """Checks that a bundle does just what its calls do one by one. Returns the replies."""
        before = {key: self.redis.dump(key) for key in self.redis.scan_iter(count=10_000)}
        replies, expected = [self.call(*each) for each in calls], self.comparable_state()
        with self.redis.pipeline() as restoring:
            restoring.flushall()
            for key, dump in before.items():
                restoring.restore(key, 0, dump)
            restoring.execute()
        assert call_bundled(self.redis, *calls) == replies
        assert self.comparable_state() == expected
        return replies

    def comparable_state(self):
        store = Snapshot(self.redis)
        store[KEY["contested"]] = KEY["contested"] in store  # A bundle counts only once.
        store.pop(KEY["wakeup"], None)  # Its changes wake the scheduler if any of it is contested.
        for key in store:
            if key.startswith(KEY["inbox"]):  # Its ids come from the real clock.
                store[key] = [message for _, message in store[key]]
        return store

    def lasting_state(self):
        store = Snapshot(self.redis)
        for name in ("changed", "wakeup"):  # The scheduler may read anything twice.
            store.pop(KEY[name], None)
        for worker in store.under(KEY["worker"]).values():
            del worker["spared"]  # Any sign of life clears it, also a replayed one.
        return store

    def job(self, pick, prefer=lambda job: True):
        ids = sorted(self.store.jobs, key=lambda job_id: -int(job_id[1:]))
        ids = [each for each in ids if prefer(self.store.jobs[each])] or ids
        return ids[pick % len(ids)]

    def attempt(self, pick):
        return self.attempts[pick % len(self.attempts)]

    @invariant()
    def everything_agrees_with_the_records(self):
        self.store = Snapshot(self.redis)
        for check in INVARIANTS:
            check(self.store)

    # What clients do.

    @initialize(backlog=st.lists(options, min_size=1, max_size=4))
    def start(self, backlog):
        for worker in ("plain", "gpu"):
            self.renew(worker, replay=False)
        for each in backlog:
            self.submit(each, parents={}, count=3, replay=False)
        self.claim_with_offers("gpu", free=2)

    @rule(
        options=options,
        parents=st.dictionaries(st.sampled_from(["after", "after_any"]), picks),
        count=st.integers(1, 3),
        replay=replays,
    )
    def submit(self, options, parents, count, replay):
        record = {"queue": "default", "command": '["true"]'} | options
        lacks_limit = "null" in record.get("limits", "") and not self.redis.hexists(
            KEY["limits"], "api"
        )
        if self.store.jobs:
            record |= {kind: json.dumps([self.job(pick)]) for kind, pick in parents.items()}
        delay = record.pop("delay", 0)
        for _ in range(count):
            arguments = f"j{next(self.numbers)}", TRUE, "true", stored(record), delay, "", 0
            verdict, _ = self.call("submit", *arguments, replay=replay)
            assert verdict == (b"no_limit" if lacks_limit else b"accepted")

    @rule(jobs=st.lists(options, min_size=1, max_size=3), count=st.integers(1, 3))
    def submit_in_one_bundle(self, jobs, count):
        calls = []
        for each in jobs * 2:
            record = {"queue": "default", "command": '["true"]'} | each
            rest = record.pop("delay", 0), "", 0
            for number in itertools.islice(self.numbers, count):
                calls.append(("submit", f"j{number}", TRUE, "true", stored(record), *rest))
        self.call_bundled(*calls)

    @has_jobs
    @rule(
        chosen=st.lists(picks, min_size=1, max_size=3),
        priority=st.sampled_from(["", -1, 0, 1]),
        hold=st.sampled_from(["", 0, 1]),
        replay=replays,
    )
    def update(self, chosen, priority, hold, replay):
        def prefer(job):
            return "held" in job if hold == 0 else job["state"] in UNFINISHED

        for pick in chosen:
            assert self.call("update", self.job(pick, prefer), priority, hold, "", replay=replay)

    @has_jobs
    @rule(pick=picks, limit=st.integers(1, 4), hold=st.sampled_from(["", 0]))
    def change_batch_limit(self, pick, limit, hold):
        """Not replayed: each call takes the queued jobs through the gate again."""
        jobs = self.store.jobs
        batch = jobs[self.job(pick, prefer=lambda job: "batch" in job)].get("batch")
        ids = [each for each in jobs if jobs[each].get("batch") == batch]
        for each in sorted(ids, key=lambda job_id: int(job_id[1:])):
            assert self.call("update", each, "", hold, limit)

    @rule(name=st.sampled_from(["api", "db"]), most=st.sampled_from(["", 0, 1, 3]), replay=replays)
    def set_or_remove_limit(self, name, most, replay):
        change = (
            ("HDEL", KEY["limits"], name) if most == "" else ("HSET", KEY["limits"], name, most)
        )
        self.call("transact", *flatten([change, ("changed", "limit", name)]), replay=replay)

    @has_jobs
    @rule(pick=picks, replay=replays)
    def kill(self, pick, replay):
        self.call("request", self.job(pick), next(self.numbers), '{"type":"kill"}', replay=replay)

    @has_jobs
    @rule(pick=picks, force=st.booleans(), replay=replays)
    def retry(self, pick, force, replay):
        job = self.job(pick, prefer=lambda job: job["state"] not in UNFINISHED)
        self.call("retry", job, next(self.numbers), +force, replay=replay)

    @has_jobs
    @rule(pick=picks, replay=replays)
    def remove(self, pick, replay):
        job = self.job(pick, prefer=lambda job: job["state"] not in UNFINISHED)
        if isinstance(
            self.call("remove", job, replay=replay), list
        ):  # Its dependants must be told.
            finish(self.stage.upkeep.dependencies.review(job))
            self.call("remove", job, 1, replay=replay)

    @has_jobs
    @rule(pick=picks, data=st.sampled_from(["input", ""]), replay=replays)
    def write(self, pick, data, replay):
        writer, is_end = next(self.numbers), not data
        self.call("write", self.job(pick), writer, 1, 1000, +is_end, data, replay=replay)

    @rule(replay=replays)
    def close_scope(self, replay):
        def close():
            finish(kill_scope(self.stage.pipeline, "scope", "scope_closed", 1))

        self.repeat(close, "closing a scope", replay)

    @rule()
    def renew_scope(self):
        self.redis.zadd(KEY["scopes"], {"scope": self.now + 5000}, xx=True)

    # What the scheduler does.

    @rule()
    def schedule(self):
        """It checks each of its own decisions. Here it must also have heard of every change."""
        self.stage.schedule()
        store, scheduler = Snapshot(self.redis), self.stage.leader.scheduler
        subjects = [f"lane {each}" for each in store.under(LANE)]
        subjects += [f"worker {each}" for each in store.under(KEY["worker"])]
        _, facts = finish(read_facts(self.stage.pipeline, [*subjects, "limit api", "limit db"]))
        state, offered = scheduler.state, Counter()
        known = [f"lane {it}" for it in state.lanes] + [
            f"worker {it}" for it in state.fleet.workers
        ]
        assert sorted(known) == sorted(subjects)
        assert all(lane.facts == facts[f"lane {name}"] for name, lane in state.lanes.items())
        for name, worker in state.fleet.workers.items():
            fact = facts[f"worker {name}"]
            assert sorted(worker.facts.running) == sorted(fact.running)
            assert worker.facts[3:7] == fact[3:7]  # Its state, and what it has free.
            assert Counter(it for _, it, _ in worker.offered) <= Counter(fact.offered_lanes)
            offered.update(limit for *_, asked in worker.offered for limit in asked.limits)
        for fact in facts.values():
            if isinstance(fact, LimitFacts):
                assert state.free_units(fact.name) == fact.free - offered[fact.name]
            elif isinstance(fact, Gone):
                assert state.free_units(fact.name) > 10**9
        assert (KEY["contested"] in store) == scheduler.is_contested
        assert store.get(KEY["room"], {}).keys() == {it.facts.name for it in state.held.values()}

    @rule()
    def another_scheduler_takes_over(self):
        self.stage.resign()
        self.schedule()

    @rule(keep=st.sampled_from([0, 10 * LEASE]))
    def upkeep(self, keep):
        self.stage.sweep()
        finish(self.stage.upkeep.evictor.enforce(Limits(keep, 2**30)))

    # What workers do.

    @rule(worker=workers, replay=replays)
    def renew(self, worker, replay):
        fields = {"name": worker, "host": "host", "pid": 1, "version": "1", "workdir": '"/"'}
        fields |= {"slots": 4, "sessions": 0, "lease": LEASE, "kept": "", "background": 0}
        own = [AttemptId(it.job, it.number) for it in self.attempts if it.worker == worker]
        last_claim = self.last_claims.setdefault(worker, 0)

        def renew():
            presence = Presence(self.stage.pipeline, worker, lambda: None)
            finish(
                presence.renew(Description(**fields, **WORKERS[worker]), (0, 0), last_claim, own)
            )

        self.repeat(renew, "a renewal", replay)

    def unused(self, worker):
        own = [each.needs for each in self.attempts if each.worker == worker]
        return amounts(WORKERS[worker]["offers"]) - sum(own, Counter())

    @rule(worker=workers, replay=replays)
    def claim_while_unhealthy(self, worker, replay):
        self.claim(worker, 2, replay, problem="its disk is full")

    @rule(worker=workers, free=st.integers(0, 5), replay=replays)
    def claim(self, worker, free, replay, problem=""):
        if not self.redis.exists(KEY["worker"] + worker):
            self.renew(worker, replay=False)
        number = self.last_claims[worker] = next(self.numbers)
        room = free, format_amounts(self.unused(worker))
        _, *claimed = self.call("claim", worker, number, *room, problem, 0, 0, 0, replay=replay)
        assert len(claimed) <= (0 if problem else free)
        for job, attempt, *_, needs in claimed:
            self.attempts.append(Attempt(job.decode(), worker, attempt, amounts(needs.decode())))
        self.store, started = Snapshot(self.redis), [job.decode() for job, *_ in claimed]
        check_starts(self.store, started)

    @rule(worker=workers, free=st.integers(1, 5))
    def claim_with_offers(self, worker, free):
        before = len(self.attempts)
        self.claim(worker, free, replay=False)
        self.schedule()
        self.claim(worker, free - (len(self.attempts) - before), replay=False)

    @has_attempts
    @rule(
        pick=picks, section=st.sampled_from(["head", "tail", "paused", "resumed"]), replay=replays
    )
    def append(self, pick, section, replay):
        attempt = self.attempt(pick)
        batch = attempt.next_batch(section, 80 if section in ("head", "tail") else 0)
        self.call("append", *attempt.fence, 0, *batch, replay=replay)

    @has_attempts
    @rule(pick=picks, outcome=outcomes, replay=replays)
    def finish(self, pick, outcome, replay):
        self.attempts.remove(attempt := self.attempt(pick))
        batch = attempt.next_batch("head", 5)
        self.call("finish", *attempt.fence, json.dumps(outcome), *batch, replay=replay)

    @rule(worker=workers, outcome=outcomes)
    def run_a_job(self, worker, outcome):
        """Hypothesis turns rules off at random, so few runs would have both of these."""
        self.claim_with_offers(worker, free=1)
        self.everything_agrees_with_the_records()
        if self.attempts:
            self.finish(-1, outcome, replay=False)

    @has_attempts
    @rule(pick=picks, outcome=outcomes, times=st.integers(1, 4))
    def refill_slots(self, pick, outcome, times):
        """As a busy worker does, so that big jobs are overtaken and limits change hands."""
        for _ in range(times):
            if self.attempts:
                worker = self.attempt(pick).worker
                self.finish(pick, outcome, replay=False)
                self.advance(400)
                self.claim_with_offers(worker, free=4)
                self.everything_agrees_with_the_records()

    @has_attempts
    @rule(pick=picks, ends=st.lists(outcomes, min_size=1, max_size=3))
    def finish_and_claim_in_one_bundle(self, pick, ends):
        worker, calls = self.attempt(pick).worker, []
        own = [each for each in self.attempts if each.worker == worker]
        for attempt, outcome in zip(own, ends, strict=False):
            self.attempts.remove(attempt)
            batch = attempt.next_batch("head", 5)
            calls.append(("finish", *attempt.fence, json.dumps(outcome), *batch))
        number = self.last_claims[worker] = next(self.numbers)
        claim = "claim", worker, number, 3, format_amounts(self.unused(worker)), "", 0, 0, 0
        for job, attempt, *_, needs in self.call_bundled(*calls, claim)[-1][1:]:
            self.attempts.append(Attempt(job.decode(), worker, attempt, amounts(needs.decode())))

    @rule(options=options, claimers=st.lists(workers, min_size=2, max_size=4), outcome=outcomes)
    def retry_a_job(self, options, claimers, outcome):
        """By chance, a retry would seldom be due when a worker that has tried it claims."""
        self.submit(options | {"retries": 3, "priority": 2}, parents={}, count=1, replay=False)
        for worker in claimers:
            self.run_a_job(worker, outcome)
            self.advance(2000)

    @has_attempts
    @rule(pick=picks, replay=replays)
    def leave(self, pick, replay):
        worker = self.attempt(pick).worker
        finish(unregister(self.stage.pipeline, worker))
        if replay:
            finish(unregister(self.stage.pipeline, worker))

    @has_attempts
    @rule(pick=picks)
    def lease_expires(self, pick):
        silent = self.attempt(pick).worker
        for _ in range(2):  # After a silence of the whole fleet, each lease gets one more term.
            self.advance(LEASE + 1)
            for worker in sorted(WORKERS.keys() - {silent}):
                self.renew(worker, replay=False)
            self.schedule()
        assert not self.redis.exists(KEY["worker"] + silent)

    @rule(seconds=st.integers(1, 7))
    def time_passes(self, seconds):
        for _ in range(seconds):
            self.advance(1000)
            self.call("status")  # A scope expires only while somebody is in touch with Redis.


@pytest.mark.slow
@pytest.mark.timeout(600)  # Shrinking a failure can take minutes.
def test_everything_agrees_with_the_records_after_any_transitions(redis):
    # A share of the profile's examples, so that `--hypothesis-profile=long` runs more of them.
    examples = settings().max_examples * 2 // 5
    chosen = settings(
        max_examples=examples, stateful_step_count=40, phases=[Phase.generate, Phase.shrink]
    )
    run_state_machine_as_test(lambda: Scripts(redis), settings=chosen)


def test_bundles_do_what_their_calls_do_one_by_one(redis):
    scripts = Scripts(redis)
    scripts.start([{}])
    for others in ([], [{"user": "ann"}, {"cpus": 1}], [{"front": 1, "retries": 1}]):
        scripts.submit_in_one_bundle([{}, *others], count=2)
        for state in ("succeeded", "failed", "killed"):
            scripts.submit({}, parents={}, count=2, replay=False)
            scripts.claim_with_offers("gpu", free=2)
            scripts.finish_and_claim_in_one_bundle(0, [{"state": state}] * 2)
            scripts.everything_agrees_with_the_records()


def test_renewal_of_a_worker_that_has_left_can_be_replayed(redis):
    scripts = Scripts(redis)
    scripts.start([{"priority": 1, "retries": 1}])
    scripts.leave(pick=0, replay=False)
    scripts.advance(2000)
    scripts.renew("gpu", replay=True)
    scripts.everything_agrees_with_the_records()


def test_job_that_waits_for_its_overdue_scope_has_one_timer(redis):
    scripts = Scripts(redis)
    scripts.start([{"scope": "scope", "scope_lease": 5000, "queue_timeout": 9000}])
    scripts.advance(6000)
    scripts.claim("gpu", free=1, replay=False)
    scripts.everything_agrees_with_the_records()
