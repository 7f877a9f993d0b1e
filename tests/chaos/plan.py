"""What a seed decides: the jobs and the faults. No I/O."""

import random
from dataclasses import dataclass
from pathlib import Path

LEASE = 2.0
FOREVER = 900  # Seconds. No run waits for so long.
FAILURE_CODE = 3

# Even the shortest run has each of these.
ESSENTIAL = ("worker_kill", "freeze", "redis_kill", "stall", "dropped_reply")
# A brief fault ends at about the time of the fence and the reaping, where the races are.
_FURTHER = ("lag", "cut", "brief_freeze", "brief_lag")
_SCRIPTS = ("submit", "claim", "append", "renew", "finish")
_JOBS_PER_FAULT = 180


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

    @property
    def command(self):
        words = self.name, self.seconds, self.lines, self.failures, self.stray, +self.gated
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


def make_plan(jobs, seed):
    chance = random.Random(seed)
    tasks = [_task(f"job{n}", chance) for n in range(jobs)]
    count, every_kind = max(len(ESSENTIAL), jobs // _JOBS_PER_FAULT), ESSENTIAL + _FURTHER
    kinds = [every_kind[n % len(every_kind)] for n in range(count)]
    chance.shuffle(kinds)
    return [_fault(f"fault{n}", kind, tasks[n::count], chance) for n, kind in enumerate(kinds)]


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
    )


def _fault(name, kind, tasks, chance):
    leases = {
        "worker_kill": (0, 0),
        "dropped_reply": (0, 0),
        "redis_kill": (0, 1.5),
        "brief_freeze": (0.5, 1.1),
        "brief_lag": (0.5, 1.1),
    }.get(kind, (1.1, 1.8))
    return Fault(
        name,
        kind,
        seconds=LEASE * chance.uniform(*leases),
        lead=chance.uniform(0.2, 0.6),
        rest=chance.uniform(0.1, 0.5),
        with_redis_kill=chance.random() < 0.25,
        scripts=tuple(chance.sample(_SCRIPTS, len(_SCRIPTS))),
        tasks=tuple(tasks),
    )
