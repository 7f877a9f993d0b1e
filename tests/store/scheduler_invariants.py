"""What must hold of the keys that the scheduler reads, between any two scripts."""

from collections import Counter

from farhand_protocol.keys import KEY, QUEUE_PREFIX, RQ
from farhand_protocol.model.resources import read_amounts
from farhand_protocol.store.facts import LANE, entry_of
from tests.store.invariants import grouped, invariant, members, rq_entry

_DEMANDS = "priority", "front", "needs", "limits", "avoid", "workspace"


def amounts(text):
    return Counter(read_amounts(text))


def limits_of(job):
    return list(filter(None, job.get("limits", "").split(",")))


@invariant
def the_jobs_of_a_lane_are_alike(store):
    for lane, ids in store.under(LANE).items():
        jobs = [store.jobs[each] for each in ids]
        assert {rq_entry(job) for job in jobs} == {QUEUE_PREFIX + entry_of(lane)}
        [(_, _, *demands)] = {tuple(map(job.get, ("user", "batch", *_DEMANDS))) for job in jobs}
        assert lane != entry_of(lane) or not any(demands)


@invariant
def a_new_scheduler_finds_every_lane(store):
    assert {LANE + lane for lane in store.under(LANE)} <= store.get(RQ["queues"], set())


@invariant
def limits_are_held_by_the_running_jobs_that_name_them(store):
    holders = grouped(store, lambda job: limits_of(job) if "owner" in job else [])
    assert members(store.under(KEY["holders"])) == members(holders)


@invariant
def no_worker_is_oversubscribed(store):
    for worker_id, worker in store.under(KEY["worker"]).items():
        jobs = [job for job in store.jobs.values() if job.get("owner") == worker_id]
        in_use = sum((amounts(job.get("needs", "")) for job in jobs), Counter())
        assert in_use <= amounts(worker["offers"])


@invariant
def only_registered_workers_have_offers_or_count_as_idle(store):
    idle = set().union(*store.under(KEY["idle"]).values())
    assert idle.union(store.under(KEY["ready"])) <= set(store.under(KEY["worker"]))


@invariant
def a_held_job_is_not_queued(store):
    for job in store.jobs.values():
        assert "held" not in job or (job["state"] != "queued" and "owner" not in job)
        assert job.get("blocked") != "held" or "held" in job


def check_starts(store, started):
    """No limit of these jobs is exceeded. One that was lowered may be, by earlier jobs."""
    for name in (name for each in started for name in limits_of(store.jobs[each])):
        most = float(store.get(KEY["limits"], {}).get(name, "inf"))
        assert len(store[KEY["holders"] + name]) <= most
