"""What `top` reads: right when batches are mixed, and no dearer when they are large."""

import asyncio
import json
import random
from collections import Counter, defaultdict
from functools import partial
from itertools import count, product

import pytest
from rq import Queue

from farhand import AsyncClient, State
from farhand.results.overview import BatchProgress
from farhand_protocol.keys import KEY

GROUPS = [([State.QUEUED, State.WAITING], 20), ([State.KILLED], 50)]


def overview(cluster, **tags):
    async def read():
        async with AsyncClient(cluster.url) as fleet:
            return await fleet._overview(GROUPS, tags)

    return asyncio.run(read())


def test_mixed_batches_are_counted_exactly_and_hide_no_job(cluster):
    fleet = cluster.fleet
    plain = [fleet.submit("true", tags={"team": "web"}).id]
    for turn, size in enumerate([70, 1, 33, 90, 2, 41]):
        fleet.map(["true"] * size, tags={"batch": "ab"[turn % 2], "turn": str(turn)})
        plain.append(fleet.submit("true").id)
    for turn in "134":
        fleet.kill(tags={"turn": turn})
    fleet.job(fleet.jobs(tags={"turn": "3"})[40].id).remove()
    found = overview(cluster)
    batches = {each.name: each for each in found if isinstance(each, BatchProgress)}
    assert [each.id for each in found if not isinstance(each, BatchProgress)] == plain[::-1]
    assert sorted(batches) == ["a", "b"]
    for name, batch in batches.items():
        assert batch.counts == Counter(job.state for job in fleet.jobs(tags={"batch": name}))
        assert batch.is_exact
    assert [each.id for each in overview(cluster, team="web")] == plain[:1]
    assert Counter(each.state for each in overview(cluster, batch="a")) == {
        "queued": 20,
        "killed": 2,
    }


def test_a_larger_batch_takes_no_more_commands(cluster):
    def commands():
        cluster.redis.config_resetstat()
        overview(cluster), overview(cluster, batch="big")
        stats = cluster.redis.info("commandstats")
        return sum(each["calls"] for name, each in stats.items() if name.startswith("cmdstat_z"))

    cluster.fleet.submit("true")
    cluster.fleet.map(["true"] * 50, tags={"batch": "big"})
    small = commands()
    cluster.fleet.map(["true"] * 1000, tags={"batch": "big"})
    assert 0 < commands() <= small


def test_a_batch_that_is_still_being_queued_has_its_whole_total(cluster):
    with cluster.fleet.batch("true", shards=2600):
        [batch] = overview(cluster)
    assert batch.total == 2600 > sum(batch.counts.values())


def store_jobs(redis, jobs):
    """Write only what the overview reads, for each job's (batch, state). Its id is its number."""
    indexes, writes = defaultdict(dict), redis.pipeline(transaction=False)
    for number, (batch, state) in enumerate(jobs, 1):
        indexes[KEY["state"] + state][number] = number
        if batch:
            indexes[f"{KEY['tag']}batch={batch}"][number] = number
            writes.hset(f"{KEY['job']}{number}", "tags", json.dumps({"batch": batch}))
    for index, members in indexes.items():
        writes.zadd(index, members)
    writes.execute()


def ask(cluster, question):
    async def read():
        async with AsyncClient(cluster.url) as fleet:
            return await question(fleet._backend.store)

    return asyncio.run(read())


def view(cluster, method, *arguments, **options):
    return ask(cluster, lambda store: getattr(store.overview, method)(*arguments, **options))


@pytest.mark.parametrize("seed", range(4))
def test_large_batches_among_other_jobs_are_found_and_counted(cluster, seed):
    chance, jobs = random.Random(seed), []
    for _ in range(30):
        batch = chance.choice([None, "a", "b", "c", f"own{len(jobs)}"])
        size = chance.choice([1, 20, 300, 2500]) if batch else chance.choice([1, 3])
        usual = chance.choice(["queued", "succeeded"])
        jobs += [(batch, state) for state in chance.choices([usual, "failed"], [200, 1], k=size)]
    store_jobs(cluster.redis, jobs)
    for state, most in product(map(State, ["queued", "succeeded", "failed"]), [3, 50]):
        newest = {batch or n: n for n, (batch, its) in enumerate(jobs, 1) if its == state}
        found = view(cluster, "newest", most, [state], {}, fold=True)
        assert list(map(int, found)) == sorted(newest.values(), reverse=True)[:most]
    for name in "abc":
        counts = Counter(state for batch, state in jobs if batch == name)
        tally = view(cluster, "tally", name)
        assert tally == (counts.total(), True, counts)


def test_alternating_batches_are_estimated_but_for_their_rare_states(cluster):
    jobs = [("ab"[n % 2], "succeeded" if n < 25_000 else "queued") for n in range(60_000)]
    store_jobs(cluster.redis, [*jobs, ("a", "failed")])
    total, is_exact, counts = view(cluster, "tally", "a")
    assert (total, sum(counts.values()), is_exact, counts["failed"]) == (30_001, 30_001, False, 1)
    assert counts["succeeded"] == pytest.approx(12_500, rel=0.01)


def test_a_job_that_is_read_in_two_states_counts_once(cluster):
    store_jobs(cluster.redis, [("a", "succeeded"), ("a", "running")])
    cluster.redis.zadd(KEY["state"] + "failed", {2: 2})
    tally = view(cluster, "tally", "a")
    assert tally == (2, True, {"succeeded": 1, "failed": 1})


def test_a_session_stays_busy_while_its_turn_leaves_the_line(cluster):
    session, line = KEY["session"] + "s", KEY["line"] + "s"

    async def begin_turn_after(store, commands):
        call, left = store._control.call, count(commands, -1)

        def call_then_begin(*command):
            reply = call(*command)
            if next(left) == 1:
                call("HSET", session, "turn", "t", "turns", 1, "turn 1", "t")
                call("DEL", line)
            return reply

        store._control.call = call_then_begin
        return await store.sessions.read("s")

    for commands in (1, 2):
        cluster.redis.delete(session)
        cluster.redis.hset(session, "dialect", "shell")
        cluster.redis.zadd(line, {"t": 1})
        [found] = ask(cluster, partial(begin_turn_after, commands=commands))
        assert (found.state, found.turn, found.waiting) == ("busy", "t", 0)


def test_a_plain_rq_job_is_listed_from_behind_a_batch(cluster):
    queue = Queue("farhand.default", connection=cluster.redis)
    plain = queue.enqueue("os.getpid")
    cluster.fleet.map(["true"] * 600)
    assert plain.id in {job.id for job in cluster.fleet.jobs(limit=1000)}
