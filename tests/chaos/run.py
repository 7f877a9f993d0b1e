"""One chaos run, from an empty folder to its report."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.chaos.checks import History, check_bite, check_job
from tests.chaos.faults import Saboteur
from tests.chaos.plan import make_plan
from tests.chaos.report import Report
from tests.chaos.rig import Rig
from tests.support.cluster import DURABLE, Cluster
from tests.support.waiting import PATIENCE, until

# Each submit waits for the disk, so one at a time would leave the workers idle.
_FEEDERS = 16
_ALARMING = ("Traceback", "refused a command")


def run_chaos(folder, jobs, seed):
    began, plan = time.monotonic(), make_plan(jobs, seed)
    with Cluster(folder, *DURABLE) as cluster:
        rig = Rig(cluster)
        saboteur = Saboteur(rig)
        upsets = [*_storm(rig, saboteur, plan), *_settle(rig), *_shut_down(rig)]
        records = rig.traces.records()
        statuses = {status.id: status for status in cluster.fleet.jobs()}
        histories = []
        for name, (task, job) in rig.submitted.items():
            if status := statuses.pop(job.id, None):
                histories.append(History(task, status, list(job.events()), records[name]))
            else:
                upsets.append(("an accepted job vanished", f"{name} ({job.id})"))
    violations = [
        *(violation for history in histories for violation in check_job(history)),
        *(("a job that nobody asked for", job_id) for job_id in statuses),
        *saboteur.violations,
        *upsets,
        *check_bite(plan, saboteur.hits, histories),
    ]
    seconds = time.monotonic() - began
    return Report(seed, seconds, histories, saboteur.faults, saboteur.hits, violations)


def _storm(rig, saboteur, plan):
    feeders = ThreadPoolExecutor(_FEEDERS)
    try:
        for fault in plan:
            submits = [feeders.submit(_submit_at, rig, *each) for each in _timetable(fault)]
            saboteur.inflict(fault)
            for submit in submits:
                submit.result()
    except AssertionError as error:
        # What the jobs have recorded so far may say why, so go on to the checks.
        yield "the fleet got stuck", f"{fault.name} ({fault.kind}): {error}"
    finally:
        feeders.shutdown(cancel_futures=True)


def _timetable(fault):
    """Half at once, to fill the slots. The rest meanwhile, so that the fault meets submits too."""
    now, span = time.monotonic(), fault.lead + fault.seconds + fault.rest
    for number, task in enumerate(fault.tasks):
        yield task, now + span * max(2 * number / len(fault.tasks) - 1, 0)


def _submit_at(rig, task, moment):
    time.sleep(max(moment - time.monotonic(), 0))
    rig.submit(task)


def _settle(rig):
    """Wait for as long as jobs keep ending. The checks name those that never do."""
    fewest, deadline = None, time.monotonic() + PATIENCE
    while (left := len(rig.unfinished())) and time.monotonic() < deadline:
        if fewest is None or left < fewest:
            fewest, deadline = left, time.monotonic() + PATIENCE
        time.sleep(0.2)
    # Before the workers exit, which would take any such process with them.
    for attempt in _remaining(rig.traces.running):
        yield "a job's process is left", str(attempt)


def _shut_down(rig):
    rig.drain()
    _remaining(lambda: [each for each in rig.spared if each.worker.process.poll() is None])
    if failed := [each for each in rig.spared if each.worker.process.poll() != 0]:
        for name, worker, _ in failed:
            yield "a worker crashed or would not drain", f"{name}: status {worker.process.poll()}"
    else:
        for process in _remaining(rig.traces.processes):
            yield "a process outlived the workers", str(process)
    for name, worker, _ in rig.machines.values():
        lines = [line for line in worker.log.splitlines() if any(t in line for t in _ALARMING)]
        if lines:
            yield "a worker logged an error", f"{name}, {len(lines)} times: {lines[0]}"


def _remaining(find):
    """What `find` still finds after it has had time to go."""
    with suppress(AssertionError):
        until(lambda: not find(), patience=PATIENCE / 2)
        return []
    return find()
