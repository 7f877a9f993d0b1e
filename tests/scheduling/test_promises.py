"""Promises 10 and 11, on the scripts. The chaos run checks the first on real processes."""

import random

from farhand_protocol.scheduling.slots import SECOND_HOLDER_AFTER
from farhand_protocol.store.lanes import read_place
from tests.support.puppet import finish


def test_never_oversubscribed(fleet, queue, puppet):
    chance = random.Random(1)
    offers = [{"cpus": 4, "gpus": 2}, {"cpus": 2, "licence": 1}, {"cpus": 8}]
    workers = [puppet(f"w{n}", slots=6, **each) for n, each in enumerate(offers)]
    kinds = [{}, {"cpus": 0.5}, {"cpus": 3}, {"gpus": 1}, {"resources": {"licence": 1}}]
    limited = set()
    for _ in range(60):
        limits = chance.choice([{}, {"api": 3}, {"api": 3, "db": 2}])
        options = chance.choice(kinds) | {"limits": limits, "priority": chance.choice([0, 0, 1])}
        ids = queue(chance.randint(1, 6), chance.choice("abc"), **options)
        limited.update(ids if limits else [])
    for _ in range(1500):
        (worker := chance.choice(workers)).claim()
        assert worker.in_use <= worker.offers
        assert sum(job in limited for each in workers for job in each.running) <= 3
        if worker.running and chance.random() < 0.7:
            worker.finish(chance.choice(list(worker.running)))
    assert {job.state for job in fleet.jobs()} == {"succeeded"}
    limits = [(each.name, each.limit, each.running) for each in fleet.limits()]
    assert limits == [("api", 3, 0), ("db", 2, 0)]


def test_nobody_starves(queue, puppet):
    queue(100, cpus=1)
    worker = puppet(slots=8, cpus=4)
    worker.claim()
    [big] = queue(user="bob", cpus=4)
    assert worker.run_all().index(big) <= 4


def test_room_is_held_at_once_for_a_higher_priority_and_by_one_worker(queue, puppet):
    queue(100, cpus=1)
    first, second = puppet("a", slots=8, cpus=2), puppet("b", slots=8, cpus=2)
    first.claim(), second.claim()
    [big] = queue(cpus=2, priority=1)
    for worker in (first, second):
        worker.finish(next(iter(worker.running)))
    assert (len(first.claim()), len(second.claim())) == (0, 1)
    assert finish(read_place(first.stage.pipeline, big)) == (1, True, "a", set())
    needs_no_core = queue()
    assert first.claim() == needs_no_core
    first.finish(next(iter(first.running)))
    assert first.claim() == [big]


def test_held_room_is_given_up_when_the_job_is_killed(fleet, queue, puppet):
    queue(10, cpus=1)
    worker = puppet(slots=8, cpus=2)
    started = worker.claim()
    [big] = queue(cpus=2, priority=1)
    worker.finish(started[0])
    assert worker.claim() == []
    fleet.job(big).kill()
    assert len(worker.claim()) == 1


def test_unit_of_a_limit_passes_to_the_worker_that_has_waited(queue, puppet):
    busy, waiting = puppet("a", slots=2), puppet("b")
    queue(100, limits={"api": 1}, on={"worker": "a"})
    [job] = busy.claim()
    busy.slots = 1
    busy.claim()
    theirs = queue(user="bob", limits={"api": None}, on={"worker": "b"})
    assert (waiting.claim(), waiting.pokes()) == ([], 0)
    busy.finish(job)
    assert (busy.claim(), waiting.pokes(), waiting.claim()) == ([], 1, theirs)


def test_second_worker_holds_room_when_the_first_is_stuck(queue, puppet):
    queue(100, cpus=1)
    stuck, other = puppet("a", slots=8, cpus=2), puppet("b", slots=8, cpus=2)
    stuck.claim(), other.claim()
    [big] = queue(cpus=2, priority=1)
    stuck.finish(next(iter(stuck.running)))
    assert stuck.claim() == []
    stuck.stage.now += SECOND_HOLDER_AFTER
    assert other.run_all()[0] == big


def test_job_with_resources_and_a_limit_is_not_starved_by_jobs_with_either(queue, puppet):
    queue(100, limits={"api": 1})
    queue(100, cpus=2)
    worker = puppet(slots=8, cpus=4)
    worker.claim()
    [both] = queue(cpus=4, limits={"api": None}, priority=1)
    assert worker.run_all().index(both) <= 2
