"""What must hold between any two scripts: all else in Redis agrees with the jobs' records.

Each function in `INVARIANTS` takes a `Snapshot`.
"""

import json
from collections import defaultdict

from farhand_protocol.keys import KEY, QUEUE_PREFIX, RQ
from farhand_protocol.scheduling.rules import WORKSPACE_TAG

UNFINISHED = {"waiting", "queued", "running", "paused"}
INVARIANTS = []


def invariant(check):
    INVARIANTS.append(check)
    return check


def grouped(store, groups_of):
    """The index that the records imply: for each group, its jobs and their sequence numbers."""
    groups = defaultdict(dict)
    for job_id, job in store.jobs.items():
        for group in filter(None, groups_of(job)):
            groups[group][job_id] = int(job["sequence"])
    return dict(groups)


def members(collections):
    """Sorted lists, so that an id that a queue holds twice shows."""
    return {name: sorted(each) for name, each in collections.items()}


def rq_entry(job):
    return QUEUE_PREFIX + job["queue"] + (f"@{job['route']}" if "route" in job else "")


def rq_queue(store, job_id):
    """Only a queued job is in a sub-lane, which RQ's own record names."""
    job = store.jobs[job_id]
    return store[RQ["job"] + job_id]["origin"] if job["state"] == "queued" else rq_entry(job)


def rq_status(job):
    match job["state"]:
        case "waiting":
            return "deferred" if "blocked" in job else "scheduled"
        case "queued":
            return "queued"
        case "running" | "paused":
            return "started"
        case "succeeded":
            return "finished"
        case "killed" if "started_at" in job:
            return "stopped"
        case "killed" | "skipped":
            return "canceled"
    return "failed"


def in_rq(store, *statuses):
    queues = defaultdict(list)
    for job_id, job in store.jobs.items():
        if rq_status(job) in statuses:
            queues[rq_queue(store, job_id)].append(job_id)
    return members(queues)


@invariant
def no_job_was_set_aside(store):
    """Scripts catch their own errors, so a crash shows only here."""
    assert store.get(KEY["contained"]) is None


@invariant
def indexes_list_each_job_where_it_belongs(store):
    def tags(job):
        hidden = {WORKSPACE_TAG: job["workspace"]} if "workspace" in job else {}
        return map("=".join, (json.loads(job.get("tags", "{}")) | hidden).items())

    assert set(store.get(KEY["ids"], ())) == set(store.jobs)
    assert store.under(KEY["state"]) == grouped(store, lambda job: [job["state"]])
    assert store.under(KEY["name"]) == grouped(store, lambda job: [job.get("name")])
    assert store.under(KEY["tag"]) == grouped(store, tags)


@invariant
def ended_jobs_are_listed_by_their_end(store):
    ended = {i: job for i, job in store.jobs.items() if job["state"] not in UNFINISHED}
    assert store.get(KEY["ended"], {}) == {i: int(job["finished_at"]) for i, job in ended.items()}


@invariant
def timers_are_those_of_the_records(store):
    expected = {}
    for job_id, job in store.jobs.items():
        assert ("due_at" in job) == (rq_status(job) == "scheduled")
        assert ("expires_at" in job) == (job["state"] == "queued" and "queue_timeout" in job)
        if at := job.get("due_at") or job.get("expires_at"):
            expected[job_id] = int(at)
    assert store.get(KEY["timers"], {}) == expected


@invariant
def running_jobs_belong_to_registered_workers(store):
    owned = members(store.under(KEY["owned"]))
    assert owned == members(grouped(store, lambda job: [job.get("owner")]))
    assert all(("owner" in job) == (rq_status(job) == "started") for job in store.jobs.values())
    assert set(owned) <= set(store.get(KEY["leases"], ())) == set(store.under(KEY["worker"]))


@invariant
def scopes_hold_their_unfinished_jobs(store):
    expected = grouped(store, lambda job: [job["state"] in UNFINISHED and job.get("scope")])
    assert members(store.under(KEY["scope"])) == members(expected)
    assert set(store.get(KEY["scopes"], ())) <= set(expected)


@invariant
def batches_keep_their_limit_and_use_it(store):
    def is_admitted(job):
        is_through = job["state"] in UNFINISHED and job.get("blocked") in (None, "held")
        return is_through and "batch_limit" in job

    admitted = store.under(KEY["admitted"])
    held = grouped(store, lambda job: [job.get("blocked") == "batch" and job["batch"]])
    assert store.under(KEY["gate"]) == held
    assert members(admitted) == members(
        grouped(store, lambda job: [is_admitted(job) and job.get("batch")])
    )
    for job in store.jobs.values():
        if "batch_limit" in job and job["state"] in UNFINISHED:
            batch = job["batch"]
            updated = store.get(KEY["batch_limit"] + batch)
            free = int(updated or job["batch_limit"]) - len(admitted.get(batch, ()))
            assert free <= 0 or batch not in held
            assert free >= 0 or updated  # `update -j` stops no job that is running.


@invariant
def a_job_that_waits_for_parents_will_be_woken(store):
    for job_id, job in store.jobs.items():
        if job.get("blocked") == "parents":
            for parent in store[f"{RQ['job']}:{job_id}:dependencies"]:
                is_marked = parent in store.get(KEY["awaited"], ())
                assert is_marked or store.jobs[parent]["state"] in UNFINISHED
                assert job_id in store[f"{RQ['job']}{parent}:dependents"]


@invariant
def rq_has_each_job_with_its_status(store):
    hashes = {name: job for name, job in store.under(RQ["job"]).items() if ":" not in name}
    assert {i: (job["status"], job["origin"]) for i, job in hashes.items()} == {
        i: (rq_status(job), rq_queue(store, i)) for i, job in store.jobs.items()
    }


@invariant
def rq_has_each_job_in_one_queue_or_registry(store):
    assert members(store.under(RQ["queue"])) == in_rq(store, "queued")
    assert members(store.under(RQ["failed"])) == in_rq(store, "failed", "stopped")
    for status in ("deferred", "scheduled", "finished", "canceled"):
        assert members(store.under(RQ[status])) == in_rq(store, status)
    executions = {
        queue: [f"{i}:{store.jobs[i]['attempt']}" for i in ids]
        for queue, ids in in_rq(store, "started").items()
    }
    assert members(store.under(RQ["started"])) == members(executions)
    # An attempt gets an execution only if it lasts until a heartbeat.
    lasting = {f"{i}:{job['attempt']}" for i, job in store.jobs.items() if "execution" in job}
    assert set(store.under(RQ["execution"])) == lasting & set().union(*executions.values())
    queues = {RQ["queue"] + rq_queue(store, job_id) for job_id in store.jobs}
    assert queues <= store.get(RQ["queues"], set())


@invariant
def usage_is_the_sum_of_the_sizes(store):
    assert int(store.get(KEY["usage"], 0)) == sum(int(job["size"]) for job in store.jobs.values())


@invariant
def a_removed_job_leaves_no_key(store):
    for kind in ("events", "tail", "beats", "holds", "requests", "recent", "input"):
        assert {name.partition(":")[0] for name in store.under(KEY[kind])} <= set(store.jobs)
