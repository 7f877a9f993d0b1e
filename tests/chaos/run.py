"""One chaos run, from an empty folder to its report."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from farhand import FarhandError
from tests.chaos import capacity
from tests.chaos.checks import (
    History,
    check_bite,
    check_job,
    check_kinds,
    check_late_commits,
    check_log,
    check_malformed,
    check_presence,
)
from tests.chaos.copies import Copier, find_stored, is_copiers, may_be_forgotten, remove_all
from tests.chaos.failovers import SERVER_OPTIONS, Failovers, WatchedPair
from tests.chaos.faults import Saboteur
from tests.chaos.plan import LEASE, LONG_LEASE, make_plan
from tests.chaos.report import Report
from tests.chaos.rig import Rig
from tests.chaos.users import Users
from tests.support.cluster import DURABLE, Cluster
from tests.support.waiting import TIMEOUT, until

# Each submit waits for the disk, so one at a time would leave the workers idle.
_FEEDERS = 16


def run_chaos(folder, jobs, seed):
    began, report = time.monotonic(), Report(seed)
    faults, failovers = make_plan(jobs, seed)
    run_faults(folder / "faults", faults, report)
    run_failovers(folder / "failovers", failovers, report)
    report.violations += check_bite(
        faults + failovers, report.hits, report.dropped, report.histories
    )
    report.violations += check_late_commits(report.late_commits)
    report.violations += check_kinds(report.histories)
    report.violations += capacity.check_contention(report.starts)
    if not report.copies["whole"]:
        report.violations.append(("vacuous run", "no copy was compared with its source"))
    report.seconds = time.monotonic() - began
    return report


def run_faults(folder, plan, report):
    folder.mkdir()
    with Cluster(folder, *DURABLE) as cluster:
        users = Users(rig := Rig(cluster, LEASE))
        _run(
            rig, users, Saboteur(rig, users), plan, report, lambda: cluster.server, may_be_lost=True
        )


def run_failovers(folder, plan, report):
    folder.mkdir()
    with Cluster(folder, *SERVER_OPTIONS) as cluster:
        pair = WatchedPair(cluster)
        users = Users(rig := Rig(cluster, LONG_LEASE, pair.url))
        _run(
            rig,
            users,
            Failovers(rig, users, pair),
            plan,
            report,
            lambda: pair.primary,
            may_be_lost=False,
        )


def _run(rig, users, saboteur, plan, report, primary, may_be_lost):
    found, copier = report.violations, Copier(rig, report.seed)
    try:
        for stage in (
            _storm(rig, saboteur, copier, plan),
            copier.finish(),
            _settle(rig),
            _stop_workspaces(rig),
            _find_leaks(rig, primary),
            _remove_workspaces(rig, primary),
            _shut_down(rig),
        ):
            found += stage
        statuses = {status.id: status for status in rig.fleet.jobs() if not is_copiers(status)}
    except FarhandError as error:
        found.append(("the jobs cannot be listed", str(error)))
        return
    records, histories = rig.traces.records(), {}
    for name, (task, job) in rig.submitted.items():
        forgotten = rig.forgotten[job.id]
        report.forgotten.update(forgotten.keys())
        if status := statuses.pop(job.id, None):
            notes = {"events": list(rig.fleet.job(job.id).events())} | users.notes[name]
            notes |= {"records": records[name], "input": rig.traces.input_of(name)}
            notes |= {"dead_workers": frozenset(rig.killed)}
            history = History(task, status, may_be_lost=may_be_lost, forgotten=forgotten, **notes)
            histories[name] = history
            found += check_job(history)
        found += check_presence(f"{name} ({job.id})", status, forgotten)
    report.histories += histories.values()
    found += _check_capacity(rig, histories, report.starts)
    for job_id, (flaw, reply) in rig.malformed.items():
        found += check_malformed(job_id, flaw, reply, statuses.pop(job_id, None))
        report.malformed[flaw.way] += 1
    found += [("a job that nobody asked for", job_id) for job_id in statuses]
    found += saboteur.violations
    report.faults += saboteur.faults
    report.hits += saboteur.hits
    report.late_commits += saboteur.late_commits
    report.dropped += users.dropped
    report.copies += copier.tally


def _check_capacity(rig, histories, tally):
    tasks = {name: task for name, (task, _) in rig.submitted.items()}
    forgotten = {name: rig.forgotten[job.id] for name, (_, job) in rig.submitted.items()}
    runs = capacity.find_runs(rig.traces.ledger(), tasks)
    yield from capacity.check_workers(runs, tally)
    yield from capacity.check_limits(runs, capacity.find_excuses(runs, histories, forgotten), tally)


def _storm(rig, saboteur, copier, plan):
    feeders = ThreadPoolExecutor(_FEEDERS)
    try:
        for fault in plan:
            submits = [feeders.submit(_submit_at, rig, *each) for each in _timetable(fault)]
            copier.begin_round()
            saboteur.inflict(fault)
            for submit in submits:
                submit.result()
    except (AssertionError, FarhandError) as error:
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
    fewest, deadline = None, time.monotonic() + TIMEOUT
    while (left := len(rig.unfinished())) and time.monotonic() < deadline:
        if fewest is None or left < fewest:
            fewest, deadline = left, time.monotonic() + TIMEOUT
        time.sleep(0.2)
    # Before the workers exit, which would take any such process with them.
    excused = {job.id for task, job in rig.submitted.values() if task.may_leave_background}
    for attempt in _remaining(
        lambda: [it for it in rig.traces.running() if it.job_id not in excused]
    ):
        yield "a job's process is left", str(attempt)


def _stop_workspaces(rig):
    for space in rig.workspaces:
        try:
            if (note := space.read("note")) != space.name.encode():
                yield "a workspace lost a file", f"{space.name}: {note}"
            space.stop()
        except (FarhandError, OSError) as error:
            yield "a workspace cannot be used", f"{space.name}: {error}"
    for attempt in _remaining(rig.traces.running):
        yield "a process outlived its workspace's stop", str(attempt)
    for process in _remaining(
        lambda: [it for it in rig.traces.bubblewraps() if not may_be_forgotten(rig, it)]
    ):
        yield "a sandbox is left open", str(process)


def _find_leaks(rig, primary):
    def leaks():
        redis = primary().redis
        keys = [key.decode() for key in redis.scan_iter(count=10_000)]
        return list(capacity.check_leaks(keys, rig.fleet.limits(), rig.fleet.workers()))

    yield from _remaining(leaks)


def _remove_workspaces(rig, primary):
    remove_all(rig.fleet)
    for key in _remaining(lambda: find_stored(primary().redis)):
        yield "a checkpoint's data is left in Redis", key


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
        yield from check_log(name, worker.log, rig.malformed)


def _remaining(find):
    """What `find` still finds after it has had time to go."""
    with suppress(AssertionError):
        until(lambda: not find(), timeout=TIMEOUT / 2)
        return []
    return find()
