"""What a seed decides: the jobs and the faults. No I/O."""

import itertools
import os
import random
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tests.chaos.malformed import FLAWS, Flaw

LEASE = 2.0
LONG_LEASE = 60.0  # For the failovers, which must cost no worker its jobs.
FOREVER = 900  # Seconds. No run waits for so long.
FAILURE_CODE = 3

# Even the shortest run has each of these.
ESSENTIAL = (
    *("worker_kill", "freeze", "redis_kill", "stall", "dropped_reply"),
    *("scheduler_kill", "scheduler_freeze", "scheduler_cut", "two_schedulers_lag"),
)
# A brief fault ends at about the time of the fence and the reaping, where the races are.
_FURTHER = ("lag", "cut", "brief_freeze", "brief_lag", "two_schedulers_freeze")
_SCRIPTS = ("submit", "claim", "append", "heartbeat", "finish", "offer", "changes")
_JOBS_PER_FAULT, _JOBS_PER_FAILOVER = 130, 180
# The other jobs run under failovers, on a fleet of their own.
_SHARE_UNDER_FAULTS = 0.8
_FAILOVERS = ("planned_failover", "lossy_failover")

GPU_IDS = ("0", "1")
OFFERS = {"cpus": 4, "gpus": len(GPU_IDS), "licence": 2}  # Of each worker.
LIMITS = {"api": 2, "db": 1}

# By name, whether it has a sandbox.
WORKSPACES = {"open1": False, "open2": False, "boxed1": True, "boxed2": True}
KINDS = ("plain", "sandbox", "workspace", "sandboxed workspace")
# What a sandbox must see to run job.sh and listen.py.
PROGRAM_FOLDERS = (str(Path(__file__).parent), sys.base_prefix)
_PYTHON = os.path.realpath(sys.executable)

ROLES = ("killer", "signaller", "writer", "reader")
SIGNALS = ("USR1", "USR2", "ALRM", "VTALRM", "PROF", "WINCH", "URG", "IO")


@dataclass(frozen=True)
class Task:
    """A job as planned."""

    name: str
    retries: int = 0
    seconds: float = 0
    lines: int = 0  # Half before it sleeps, and half after.
    failures: int = 0  # So many attempts exit with FAILURE_CODE.
    stray: str = "none"  # A child that calls setsid: "polite", or "stubborn" to ignore TERM.
    gated: bool = False  # It runs until its gate is opened.
    timeout: float | None = None
    # Halfway it may "read" its stdin, or "listen" for signals until its gate opens.
    step: str = "none"
    user: str = "ann"
    priority: int = 0
    cpus: float = 0
    gpus: int = 0
    licence: int = 0
    limits: tuple[str, ...] = ()
    sandbox: bool = False  # One of its own.
    workspace: str | None = None

    @property
    def kind(self):
        if self.workspace:
            return "sandboxed workspace" if WORKSPACES[self.workspace] else "workspace"
        return "sandbox" if self.sandbox else "plain"

    @property
    def may_leave_background(self):
        """Its stray may live until its workspace stops."""
        return bool(self.workspace) and self.stray != "none" and not self.timeout

    @property
    def needs(self):
        return {name: amount for name in OFFERS if (amount := getattr(self, name))}

    @property
    def scheduling_options(self):
        return {
            "priority": self.priority,
            "cpus": self.cpus or None,
            "gpus": self.gpus or None,
            "resources": {"licence": self.licence} if self.licence else {},
            "limits": {name: LIMITS[name] for name in self.limits},
        }

    @property
    def command(self):
        words = self.name, self.seconds, self.lines, self.failures, self.stray, +self.gated
        words += (self.step, _PYTHON, *SIGNALS) if self.step == "listen" else (self.step,)
        return ["sh", str(Path(__file__).with_name("job.sh")), *map(str, words)]

    def exit_code(self, attempt):
        return FAILURE_CODE if attempt <= self.failures else 0

    def output(self, attempt):
        label = f"{self.name}.{attempt}"
        return {
            "stdout": "".join(f"{label} {n}\n" for n in range(1, self.lines + 1)).encode(),
            "stderr": f"{label} done\n".encode() if self.lines else b"",
        }


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str
    seconds: float  # The least that it lasts.
    lead: float  # From the first submit until it strikes.
    rest: float  # From its end until the next.
    with_redis_kill: bool
    scripts: tuple[str, ...]  # Whose replies are dropped, in order.
    tasks: tuple[Task, ...]  # Submitted meanwhile.
    aimed: tuple[str, ...]  # The users whose jobs run on the fault's victim.
    kill_after: float  # When the killer acts: just before the fault strikes, or soon after.
    flaws: tuple[Flaw, ...]  # Of the malformed jobs that are stored just before it strikes.
    sandbox: bool  # Whether its baits and the users' jobs have one.

    @property
    def is_for_scheduler(self):
        return "scheduler" in self.kind


def input_piece(number):
    """Numbered lines. Some pieces are larger than a pipe."""
    lines = 8000 if number % 10 == 3 else 2
    return "".join(f"piece {number} line {n}\n" for n in range(lines)).encode()


def make_plan(jobs, seed):
    """Return the faults, and the failovers."""
    chance = random.Random(seed)
    places = random.Random(f"places {seed}")
    tasks = [_place(_task(f"job{n}", chance), places) for n in range(jobs)]
    flaws = [itertools.cycle(each) for each in FLAWS.values()]

    def spread(prefix, tasks, jobs_each, essential, further=()):
        count, every_kind = max(len(essential), len(tasks) // jobs_each), essential + further
        kinds = [every_kind[n % len(every_kind)] for n in range(count)]
        chance.shuffle(kinds)
        for n, kind in enumerate(kinds):
            # The killer always, and the others in turn, so that each also sees jobs succeed.
            aimed = [] if kind in _FAILOVERS else ["killer", ROLES[1 + n % 3]]
            # The checks could not tell a forgotten malformed job from one that was dropped.
            chosen = [] if kind in _FAILOVERS else [next(each) for each in flaws * 2]
            yield _fault(f"{prefix}{n}", kind, tasks[n::count], aimed, chosen, n % 2 == 1, chance)

    split = round(jobs * _SHARE_UNDER_FAULTS)
    faults = list(spread("fault", tasks[:split], _JOBS_PER_FAULT, ESSENTIAL, _FURTHER))
    return faults, list(spread("failover", tasks[split:], _JOBS_PER_FAILOVER, _FAILOVERS))


def _task(name, chance):
    def pick(weights):
        return chance.choices(list(weights), list(weights.values()))[0]

    longest = pick({0: 55, 0.3: 41, 2 * LEASE: 3, FOREVER: 1})
    hangs = longest == FOREVER
    return Task(
        name,
        retries=pick({0: 50, 1: 25, 2: 25}),
        seconds=FOREVER if hangs else round(chance.uniform(0.55, 1) * longest, 2) or 0,
        lines=pick({0: 40, 3: 40, 500: 18, 20_000: 2}),
        failures=pick({0: 85, 1: 10, 9: 5}),
        stray=pick({"none": 95, "polite": 3, "stubborn": 2}),
        timeout=0.5 if hangs else None,
        user=pick({"ann": 60, "bob": 30, "eve": 10}),
        priority=pick({0: 80, 1: 10, -1: 10}),
        cpus=pick({0: 55, 0.5: 10, 1: 15, 2: 15, 4: 5}),
        gpus=pick({0: 75, 1: 20, 2: 5}),
        licence=pick({0: 80, 1: 15, 2: 5}),
        limits=pick({(): 62, ("api",): 32, ("db",): 3, ("api", "db"): 3}),
    )


def _place(task, chance):
    [where] = chance.choices(["plain", "sandbox", "workspace"], [60, 20, 20])
    if where != "workspace":
        return replace(task, sandbox=where == "sandbox")
    # A stray outlives its attempt there, and would hold the lock against the next.
    stray = "none" if task.retries else chance.choice([task.stray, task.stray, "polite"])
    task = replace(task, workspace=chance.choice(list(WORKSPACES)), stray=stray)
    # A stray would keep these booked until the workspace stops, which is after the last job.
    return replace(task, gpus=0, licence=0) if task.may_leave_background else task


def _fault(name, kind, tasks, aimed, flaws, sandbox, chance):
    leases = {
        "worker_kill": (0, 0),
        "scheduler_kill": (0, 0),
        "dropped_reply": (0, 0),
        "redis_kill": (0, 1.5),
        "brief_freeze": (0.5, 1.1),
        "brief_lag": (0.5, 1.1),
        "lossy_failover": (0.1, 0.4),
    }.get(kind, (1.1, 1.8))
    lead = chance.uniform(0.2, 0.6)
    return Fault(
        name,
        kind,
        seconds=LEASE * chance.uniform(*leases),
        lead=lead,
        rest=chance.uniform(0.1, 0.5),
        with_redis_kill=chance.random() < 0.25,
        scripts=tuple(chance.sample(_SCRIPTS, len(_SCRIPTS))),
        tasks=tuple(tasks),
        aimed=tuple(aimed),
        kill_after=lead + chance.uniform(-0.1, 0.5),
        flaws=tuple(flaws),
        sandbox=sandbox,
    )
