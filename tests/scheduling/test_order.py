"""Which job starts next: the worker's queues, priority, fair share, submission."""

import pytest

from tests.support.scripts import call
from tests.support.store_snapshot import scheduler_keys


def test_queues_then_priority_then_submission(queue, puppet):
    [later_queue] = queue(queue="b", priority=9)
    [low], [plain], [second] = queue(priority=-1), queue(), queue(cpus=1)
    [third], [high] = queue(), queue(priority=5)
    order = puppet(queues=["default", "b"], cpus=1).run_all()
    assert order == [high, plain, second, third, low, later_queue]


def test_front_is_first_within_its_priority_and_before_routed_jobs(queue, puppet):
    [plain], [routed], [high] = queue(), queue(on={"os": "x"}), queue(priority=1)
    [front] = queue(front=True)
    assert puppet(labels={"os": "x"}).run_all() == [high, front, routed, plain]


@pytest.mark.slow
@pytest.mark.parametrize("slots", [1, 4])
def test_second_user_gets_the_next_free_slot_behind_10000(queue, puppet, slots):
    queue(10_000)
    worker = puppet(slots=slots)
    worker.finish(worker.claim()[0])
    late = queue(user="bob")
    assert worker.claim() == late


def test_slot_goes_to_the_user_with_least_running_however_many_batches_each_has(
    fleet, queue, puppet
):
    for _ in range(5):
        queue(10, "ann")
    queue(50, "bob")
    queue(50, "eve", cpus=0.1)
    worker = puppet(slots=6, cpus=1)
    worker.claim()
    for _ in range(20):
        users = [job.user for job in fleet.jobs(states=["running"])]
        assert sorted(users) == sorted(["ann", "bob", "eve"] * 2)
        worker.finish(next(iter(worker.running)))
        worker.claim()


def test_batches_of_one_user_share_its_slots(queue, puppet):
    first, second = queue(20), queue(20)
    started = puppet(slots=4).claim()
    assert started == [first[0], second[0], first[1], second[1]]


def test_a_hundred_users_each_get_a_slot(queue, puppet):
    worker = puppet(slots=100)
    firsts = {queue(2, f"user{number}")[0] for number in range(100)}
    assert set(worker.claim()) == firsts


def test_job_that_fits_no_worker_holds_up_nothing_and_runs_when_one_joins(fleet, queue, puppet):
    huge = [queue(gpus=count, priority=1)[0] for count in range(1, 301)]
    small = queue(3, cpus=1)
    assert puppet("small", cpus=1).run_all() == small
    assert [each.served for each in fleet.queues()] == [False]
    assert puppet("big", gpus=300).run_all() == huge


def test_each_worker_finds_its_own_among_many_shapes(queue, puppet):
    with_gpu, without = puppet("a", gpus=99), puppet("b", cpus=1)
    for count in range(1, 40):
        queue(gpus=count)
    wanted = queue(cpus=1)
    assert without.run_all() == wanted
    assert len(with_gpu.run_all()) == 39


def test_idle_worker_that_fits_is_poked(queue, puppet):
    without, with_gpu = puppet("a", slots=8), puppet("b", gpus=1)
    without.claim(), with_gpu.claim()
    queue(gpus=1)
    assert (without.pokes(), with_gpu.pokes()) == (0, 1)


def test_jobs_of_several_shapes_poke_several_workers(queue, puppet):
    workers = [puppet(name, cpus=4) for name in "abc"]
    for worker in workers:
        worker.claim()
    for cpus in (1, 2, 3):
        queue(cpus=cpus)
    assert [worker.pokes() for worker in workers] == [1, 1, 1]


def test_scheduler_keeps_nothing_of_jobs_that_are_gone(cluster, fleet, queue, puppet):
    worker = puppet(cpus=1)
    for user in ("ann", "bob"):
        queue(3, user, cpus=1, limits={"api": 1}), queue(3, user), queue(2, user, priority=1)
        queue(2, user, gpus=1, tags={"a": "b"})
    assert len(worker.run_all()) == 16
    fleet.kill(tags={"a": "b"})
    worker.claim()
    assert scheduler_keys(cluster.stored_keys()) == []
    assert cluster.redis.smembers("rq:queues") == {b"rq:queue:farhand.default"}


class TestRetries:
    def fail_on(self, worker, cluster, reason, **details):
        [job] = worker.claim()
        worker.finish(job, "failed", reason=reason, **details)
        cluster.redis.hset(f"farhand:job:{job}", "due_at", 1)
        assert call(cluster.redis, "status", job)
        return job

    def test_missing_program_waits_for_a_worker_that_has_not_tried(self, cluster, queue, puppet):
        first, other = puppet("a"), puppet("b")
        queue()
        [busy_with] = other.claim()
        queue(retries=3)
        job = self.fail_on(first, cluster, "exit_code", exit_code=127)
        assert first.claim() == []
        assert "it waits for a slot" in (why := cluster.fleet.job(job).why().summary)
        assert "its program or folder is missing on a " in why
        other.finish(busy_with)
        assert self.fail_on(other, cluster, "not_found") == job
        assert first.claim() == [job]

    @pytest.mark.parametrize("other_is_idle", [True, False])
    def test_other_failure_moves_only_to_an_idle_worker(
        self, cluster, queue, puppet, other_is_idle
    ):
        first, other = puppet("a"), puppet("b")
        queue(0 if other_is_idle else 1)
        other.claim()
        queue(retries=1)
        job = self.fail_on(first, cluster, "exit_code")
        assert (first.claim(), other.claim()) == (([], [job]) if other_is_idle else ([job], []))
