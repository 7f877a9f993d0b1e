"""Today's code against the latest release, each with its own Redis, worker and client.

To run one row of `redis_cpu`, call `busy_row` with a key of `ROWS`, or `idle_row` with a size.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.rig import Rig, interleave, redis_time, show, until, versus

_FLEETS = 1, 16, 100
_SETTLING = 3  # Seconds for which a new worker may still be busy with its start.

# It reads a kind of work and a count, does that work, and prints the seconds that it took.
_CLIENT = """
import sys, time
from functools import cache
from farhand import Client

with Client() as fleet:
    places = {
        "run": lambda: (fleet, ["echo", "hi"]),
        "workspace": cache(lambda: (fleet.workspace("warm"), ["echo", "hi"])),
        "turn": cache(lambda: (fleet.shell("warm"), "echo hi")),
    }
    for kind, count in map(str.split, sys.stdin):
        started = time.perf_counter()
        if kind == "map":
            list(fleet.as_completed(fleet.map([["/bin/true"]] * int(count))))
        else:
            place, command = places[kind]()
            for _ in range(int(count)):
                place.run(command, check=True)
        print(time.perf_counter() - started)
"""


class Row(NamedTuple):
    title: str
    jobs: int  # In one sample.
    rounds: int
    target: str


ROWS = {
    "workspace": Row("a command in a warm workspace", 40, 7, "<= 0.2"),
    "turn": Row("a shell session's turn", 40, 7, "<= 0.2"),
    "run": Row("one run at a time", 40, 7, "<= 0.3"),
    "map": Row("one job of a map of 3,000 /bin/true", 3000, 3, "<= 0.3"),
}


class _Side:
    """One version's worker with 4 slots, and its blocking client."""

    def __init__(self, rig: Rig, python: Path) -> None:
        self._rig = rig
        _start_workers(rig, python, 1)
        _await_workers(rig, python, 1)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        client = subprocess.Popen([python, "-uc", _CLIENT], env=rig.env, cwd=rig.folder, **pipes)
        self._client = rig.enter_context(client)

    def seconds_each(self, kind: str, jobs: int) -> float:
        print(kind, jobs, file=self._client.stdin)
        return float(self._client.stdout.readline()) / jobs

    def redis_time_each(self, kind: str, jobs: int) -> float:
        before = redis_time(self._rig)
        self.seconds_each(kind, jobs)
        return (redis_time(self._rig) - before) / jobs


def against_release() -> None:
    with _warm_sides("run") as sides:
        maps = {name: partial(side.seconds_each, "map", 1000) for name, side in sides.items()}
        runs = {name: partial(side.seconds_each, "run", 10) for name, side in sides.items()}
        rates = {name: 1 / each for name, each in interleave(maps, rounds=20).items()}
        times = {name: 1000 * each for name, each in interleave(runs, rounds=100).items()}
    show("1,000 /bin/true on 4 slots", "jobs/s", rates, [versus(rates, *rates, ">= 0.95")])
    show("echo hi, round trip", "ms", times)


def redis_cpu() -> None:
    for kind in ROWS:
        busy_row(kind)
    for size in _FLEETS:
        idle_row(size)


def busy_row(kind: str) -> None:
    row = ROWS[kind]
    with _warm_sides(kind) as sides:
        samplers = {
            name: partial(side.redis_time_each, kind, row.jobs) for name, side in sides.items()
        }
        times = interleave(samplers, row.rounds)
    show(f"Redis's CPU for {row.title}", "µs", times, [versus(times, *times, row.target)])


def idle_row(size: int, seconds: float = 30) -> None:
    """Both fleets, and a Redis without one, are watched during the same seconds."""
    pythons = _pythons()
    with ExitStack() as stack:
        rigs = [stack.enter_context(Rig()) for _ in range(len(pythons) + 1)]
        for python, rig in zip(pythons.values(), rigs, strict=False):
            _start_workers(rig, python, size)
            _await_workers(rig, python, size)
        time.sleep(_SETTLING)
        before = [redis_time(rig) for rig in rigs]
        time.sleep(seconds)
        *used, empty = (redis_time(rig) - was for rig, was in zip(rigs, before, strict=True))
    times = {name: (it - empty) / seconds / size for name, it in zip(pythons, used, strict=True)}
    note = f"An empty Redis's {empty / seconds:,.0f} µs are subtracted from each fleet."
    title = f"Redis's CPU in each second for an idle worker, in a fleet of {size}"
    show(title, "µs", times, [note, versus(times, *times, "<= 0.1")])


def _pythons() -> dict[str, Path]:
    commit = Path("tests/releases/commits.txt").read_text().split()[-1]
    release = Path.cwd() / f".tools/releases/{commit}/bin/python"
    return {"today": Path(sys.executable), "release": release}


@contextmanager
def _warm_sides(kind: str) -> Iterator[dict[str, _Side]]:
    with ExitStack() as stack:
        sides = {name: _Side(stack.enter_context(Rig()), each) for name, each in _pythons().items()}
        for side in sides.values():
            side.seconds_each(kind, 20)
        yield sides


def _start_workers(rig: Rig, python: Path, count: int) -> None:
    for number in range(count):
        own = ("--name", f"w{number}", "--data", f"{rig.folder}/data-{number}")
        rig.start(python, "-m", "farhand", "worker", "--slots", "4", *own)


def _await_workers(rig: Rig, python: Path, count: int) -> None:
    """A fleet is asked by its own version's client, since another might migrate its data."""
    program = [python, "-c", "from farhand import Client; print(len(Client().workers()))"]
    until(lambda: int(subprocess.check_output(program, env=rig.env, cwd=rig.folder)) == count, 300)
