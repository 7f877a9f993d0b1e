"""What must hold of the scheduler's own keys between any two scripts, and after a claim."""

import json
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from farhand_protocol.keys import KEY, QUEUE_PREFIX, RQ
from farhand_protocol.model.resources import read_amounts
from tests.store.invariants import grouped, invariant, members
from tests.support.store_snapshot import ONE_RUNNING

_ROUTED_FIRST = 2**48
_SILENT_AFTER = 3000


class Flow(NamedTuple):
    level: str
    user: str
    batch: str
    entry: str
    needs: str
    limits: str
    avoid: str
    workspace: str

    @property
    def queue(self):
        return self.entry.partition("@")[0]

    @property
    def shape(self):
        return "\n".join(self[3:])


def lane_of(job):
    return job["queue"] + (f"@{job['route']}" if "route" in job else "")


def entry_of(lane):
    return re.sub(r"[@+]~lane=\d+$", "", lane)


def flow_of(job):
    level = -2 * int(job.get("priority", 0)) - ("front" in job)
    user, batch, *shape = (
        job.get(name, "") for name in ("user", "batch", "needs", "limits", "avoid", "workspace")
    )
    return Flow(str(level), user, batch, entry_of(lane_of(job)), *shape)


def lanes(store):
    """The records of the jobs in each lane that has any."""
    queues = store.under(RQ["queue"] + QUEUE_PREFIX)
    return {lane: [store.jobs[each] for each in ids] for lane, ids in queues.items()}


def places(store):
    return {lane: Flow(*text.split("\n")) for lane, text in store.get(KEY["places"], {}).items()}


def filed(store):
    parked = store.get(KEY["parked"], ())
    return {lane: flow for lane, flow in places(store).items() if lane not in parked}


def amounts(text):
    return Counter(read_amounts(text))


def limits_of(job):
    return list(filter(None, job.get("limits", "").split(",")))


def free_units(store, name):
    most = float(store.get(KEY["limits"], {}).get(name, "inf"))
    return most - len(store.get(KEY["holders"] + name, ()))


def could_run(worker, flow):
    labels = {*map("=".join, json.loads(worker["labels"]).items()), ""}
    return (
        flow.queue in json.loads(worker["queues"])
        and set(flow.entry.partition("@")[2].split("+")) <= labels
        and amounts(flow.needs) <= amounts(worker["offers"])
    )


@invariant
def a_lane_has_one_flow_and_can_be_found(store):
    known = places(store)
    for lane, jobs in lanes(store).items():
        [flow] = set(map(flow_of, jobs))
        # Only claims file a plain lane, so its place may be missing or out of date.
        assert "@" not in lane or known[lane] == flow
    assert set(store.get(KEY["parked"], ())) <= set(known) <= set(lanes(store))


@invariant
def sub_lanes_exist_only_for_queued_jobs(store):
    expected = {}
    for lane, jobs in lanes(store).items():
        if lane != entry_of(lane):
            flow = "\n".join(flow_of(jobs[0]))
            expected |= {lane: flow, flow: lane}
    assert store.get(KEY["flows"], {}) == expected
    listed = {key.removeprefix(RQ["queue"] + QUEUE_PREFIX) for key in store.get(RQ["queues"], ())}
    assert {lane for lane in listed if lane != entry_of(lane)} <= set(expected)
    for job in store.jobs.values():
        assert job["state"] == "queued" or lane_of(job) == entry_of(lane_of(job))


@invariant
def the_tree_has_just_the_filed_lanes(store):
    tree, levels = defaultdict(set), defaultdict(set)
    for lane, flow in filed(store).items():
        path = flow.queue, flow.level, flow.user, flow.batch, f"{flow.shape}\n{lane}"
        for depth in range(1, 5):
            tree["\n".join(path[:depth])].add(path[depth])
        levels[flow.user].add("\n".join(path[:2]))
    assert members(store.under(KEY["order"])) == members(tree)
    assert store.under(KEY["levels"]) == levels


@invariant
def the_tree_is_sorted_by_level_running_jobs_and_submission(store):
    tree, running, queued = store.under(KEY["order"]), count_running(store), lanes(store)
    for lane, flow in filed(store).items():
        level = f"{flow.queue}\n{flow.level}"
        user = f"{level}\n{flow.user}"
        assert tree[flow.queue][flow.level] == int(flow.level)
        assert max(tree[level][flow.user], 0) // ONE_RUNNING == running[flow.user]
        batch_score = max(tree[user][flow.batch], 0)
        assert batch_score // ONE_RUNNING == running[f"{flow.user}\n{flow.batch}"]
        if "@" in lane:
            score = tree[f"{user}\n{flow.batch}"][f"{flow.shape}\n{lane}"]
            assert score % _ROUTED_FIRST == int(queued[lane][0]["sequence"])


@invariant
def shapes_are_those_of_the_filed_lanes(store):
    flows, fits = filed(store).values(), defaultdict(dict)
    counts = Counter(flow.shape for flow in flows)
    stored = store.get(KEY["shapes"], {})
    assert {name.removeprefix("served by ") for name in stored} == set(counts)
    assert {shape: int(stored[shape]) for shape in counts} == counts
    for flow in flows:
        for name in ("cpus", "memory"):
            fits[f"{name}:{flow.queue}"][flow.shape] = amounts(flow.needs)[name]
    for lane, flow in filed(store).items():
        user = f"user:{flow.queue}\n{flow.level}\n{flow.user}"
        fits[user][f"{flow.batch}\n{lane}"] = amounts(flow.needs)["cpus"]
    assert store.under(KEY["fits"]) == fits


@invariant
def no_lane_is_parked_that_a_worker_could_serve(store):
    for worker in store.under(KEY["worker"]).values():
        if worker.get("reviewed") == "all":  # A new worker looks at them in its first claim.
            for lane in store.get(KEY["parked"], ()):
                assert not could_run(worker, places(store)[lane])


@invariant
def room_is_held_only_for_lanes_with_jobs(store):
    assert {name.partition(" ")[2] for name in store.get(KEY["room"], ())} <= set(places(store))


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
def a_held_job_is_not_queued(store):
    for job in store.jobs.values():
        assert "held" not in job or (job["state"] != "queued" and "owner" not in job)
        assert job.get("blocked") != "held" or "held" in job


def count_running(store):
    flows = [flow_of(job) for job in store.jobs.values() if "owner" in job]
    return Counter(name for flow in flows for name in (flow.user, f"{flow.user}\n{flow.batch}"))


@invariant
def shares_count_the_running_jobs(store):
    scores = store.get(KEY["shares"], {})
    counted = +Counter({name: score // ONE_RUNNING for name, score in scores.items()})
    assert counted == count_running(store)


def check_starts(store, started):
    for job_id in started:
        assert all(free_units(store, name) >= 0 for name in limits_of(store.jobs[job_id]))


def check_work_is_conserved(store, worker_id, free, started, now):
    """For a claim that has left a healthy worker a slot, and the resources `free`."""
    if _has_taken_its_share(store, worker_id, started):
        return
    worker = store[KEY["worker"] + worker_id]
    held = worker.get("holds_for")
    if held:
        assert worker_id in json.loads(store[KEY["room"]][f"held {held}"])[0]
    reserved = amounts(places(store)[held].needs if held else "")
    for lane, [job, *_] in lanes(store).items():
        flow = flow_of(job)
        fits = amounts(flow.needs) <= (free if lane == held else free - reserved)
        if (
            fits
            and could_run(worker, flow)
            and not _is_left_to_another(store, worker_id, flow, now)
        ):
            assert _waits_in_line(store, worker_id, job), f"{worker_id} left {lane} waiting"


def _has_taken_its_share(store, worker_id, started):
    """Whether it has stopped at a lane whose other jobs are for other idle workers."""
    taken = {flow_of(store.jobs[each]) for each in started}
    return any(
        not (flow.needs or flow.limits or flow.avoid)
        and set(store.get(KEY["idle"] + flow.entry, ())) - {worker_id}
        for flow in taken & {flow_of(jobs[0]) for jobs in lanes(store).values()}
    )


def _waits_in_line(store, worker_id, job):
    """Whether a limit has no unit for this worker, and will poke it when it has."""
    for name in limits_of(job):
        line = store.get(KEY["waiters"] + name, {})
        if worker_id in line and free_units(store, name) <= list(line).index(worker_id):
            return True
    return False


def _is_left_to_another(store, worker_id, flow, now):
    tried = flow.avoid.split()
    for other_id, other in store.under(KEY["worker"]).items():
        is_well = not other.get("problem") and now - int(other["renewed_at"]) <= _SILENT_AFTER
        if worker_id in tried and other_id not in tried and is_well and could_run(other, flow):
            has_slot = len(store.get(KEY["owned"] + other_id, ())) < int(other["slots"])
            has_room = has_slot and amounts(flow.needs) <= amounts(other.get("free", ""))
            if has_room or "!" in tried:
                return True
    return False
