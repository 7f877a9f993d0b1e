"""Checks promise 10 by the order of the jobs' own records. No I/O.

As in checks.py, each check yields a rule that was broken, and a detail.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from farhand import Finished, Started
from tests.chaos.plan import GPU_IDS, LIMITS, OFFERS, Task
from tests.support.store_snapshot import scheduler_keys


class Run(NamedTuple):
    """An attempt was alive at least from the ledger's line `first` to its line `last`."""

    task: Task
    attempt: int
    worker: str
    gpus: tuple[str, ...]
    first: int
    last: int

    def __str__(self):
        return f"{self.task.name}.{self.attempt} on {self.worker} (lines {self.first}-{self.last})"


def find_runs(ledger, tasks):
    """In the order of their starts. `tasks` are by name."""
    runs, latest = [], {}
    for number, line in enumerate(ledger):
        key = line.name, line.attempt, line.worker
        if line.name not in tasks:  # Its submit never returned, which is reported elsewhere.
            continue
        if line.what == "start":
            latest[key] = len(runs)
            runs.append(Run(tasks[line.name], line.attempt, line.worker, line.gpus, number, number))
        else:
            runs[latest[key]] = runs[latest[key]]._replace(last=number)
    return runs


def _moments(runs):
    """For each start, the runs that are alive then. The one that starts is the last."""
    alive = []
    for run in runs:
        alive = [*(each for each in alive if each.last > run.first), run]
        yield alive


def _named(runs):
    return ", ".join(map(str, runs))


def check_workers(runs, tally):
    """Nothing is excused: a worker knows what it runs, whatever Redis believes."""
    for *others, run in _moments(each for each in runs if each.task.needs or each.gpus):
        here = [*(each for each in others if each.worker == run.worker), run]
        for name in run.task.needs:
            held = sum(each.task.needs.get(name, 0) for each in here)
            tally[f"took a worker's last {name}"] += held == OFFERS[name]
            if held > OFFERS[name]:
                yield "a worker's jobs held more than it offers", f"{held} {name}: {_named(here)}"
        if any(set(run.gpus) & set(each.gpus) for each in here[:-1]):
            yield "two jobs shared a GPU", _named(here)
        if not run.task.gpus == len(run.gpus) == len(set(run.gpus) & set(GPU_IDS)):
            yield "a job did not get the GPUs that it asked for", f"{run} saw {run.gpus}"


def check_limits(runs, excuses, tally):
    """`excuses` are those of `find_excuses`."""
    for alive in _moments(each for each in runs if each.task.limits):
        for name in alive[-1].task.limits:
            named = [each for each in alive if name in each.task.limits]
            holders = [each for each in named if each not in excuses]
            tally[f"took the last unit of {name}"] += len(named) == LIMITS[name]
            if len(holders) > LIMITS[name]:
                yield "more jobs ran than a limit allows", f"{name}: {_named(holders)}"
            elif len(named) > LIMITS[name]:
                for excuse in {excuses[each] for each in named if each in excuses}:
                    tally[f"passed a limit beside {excuse}"] += 1


def find_excuses(runs, histories, forgotten):
    """The runs that may be alive without their units, and why. The last two are by task name."""
    excuses, by_attempt = {}, defaultdict(list)
    for run in runs:
        by_attempt[run.task.name, run.attempt].append(run)
    for (name, attempt), copies in by_attempt.items():
        history = histories.get(name)
        ends = history.reported(Finished, attempt) if history else []
        if forgotten.get(name, Counter())["start"]:
            # The copy whose outcome Redis has was given its units after the failover.
            has_outcome = any(end.state in ("succeeded", "failed") for end in ends)
            owners = [each.worker for each in history.reported(Started, attempt)] if ends else []
            known = [each for each in copies if has_outcome and each.worker in owners][-1:]
            excuses |= {each: "a forgotten start" for each in copies if each not in known}
        elif any((end.state, end.reason) == ("lost", "worker_lost") for end in ends):
            excuses |= dict.fromkeys(copies, "a lost attempt")
    return excuses


def check_leaks(keys, limits, workers):
    """For a fleet whose jobs have all ended."""
    for key in scheduler_keys(keys):
        yield "a scheduler key is left", key
    for limit in limits:
        if limit.running:
            yield "a unit of a limit is leaked", f"{limit.running} of {limit.name}"
    for worker in workers:
        if any(worker.in_use.values()):
            yield "a worker's resources are leaked", f"{worker.name}: {worker.in_use}"


def check_contention(tally):
    """A run that never came up to a bound could not have passed it."""
    wanted = [f"took a worker's last {name}" for name in OFFERS]
    for what in wanted + [f"took the last unit of {name}" for name in LIMITS]:
        if not tally[what]:
            yield "vacuous run", f"no start {what}"
