"""The servers and workers that a measure starts, and the way in which it takes turns."""

import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from redis import ConnectionError, Redis

BIN = Path(sys.executable).parent
MIB = 1 << 20
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


class Rig(ExitStack):
    """One Redis on loopback, without persistence unless `options` say otherwise."""

    def __init__(self, *options: str) -> None:
        super().__init__()
        self.folder = self.enter_context(tempfile.TemporaryDirectory(prefix="farhand-bench-"))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{port}"
        self.env = os.environ | {"FARHAND_URL": self.url, "PYTHONPATH": str(Path.cwd())}
        program = shutil.which("redis-server") or "valkey-server"
        place = ("--bind", "127.0.0.1", "--port", str(port), "--save", "")
        self.server = self.start(program, *place, *options)
        # Each of a thousand puppets has a subscription.
        client = Redis.from_url(self.url, socket_timeout=None, max_connections=2000)
        self.redis = self.enter_context(client)
        until(self._answers)

    def start(self, *command: str | Path) -> psutil.Process:
        process = psutil.Popen(
            command,
            env=self.env,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.callback(stop, process)
        return process

    def _answers(self) -> bool:
        with suppress(ConnectionError):
            return bool(self.redis.ping())
        return False


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def stop(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in family(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def memory_of(processes: Iterable[psutil.Process]) -> float:
    """In MiB, with a shared page counted once."""
    return sum(each.memory_full_info().pss for each in processes) / MIB


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def redis_time(rig: Rig) -> float:
    """The server's CPU time since it started, in µs. `cpu_seconds` counts whole clock ticks."""
    used = rig.redis.info("cpu")
    return 1e6 * (used["used_cpu_sys"] + used["used_cpu_user"])


def script_time(rig: Rig) -> int:
    """In µs, since the server started."""
    stats = rig.redis.info("commandstats")
    return stats.get("cmdstat_fcall", {"usec": 0})["usec"]


def until(condition: Callable[[], object], timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {condition}")
        time.sleep(0.02)


def timed(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def interleave(
    samplers: Mapping[str, Callable[[], float]], rounds: int, each: int = 1
) -> dict[str, float]:
    """Medians. The order rotates, so that the machine's moods fall on all alike."""
    names = list(samplers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            samples[name] += [samplers[name]() for _ in range(each)]
    return {name: statistics.median(values) for name, values in samples.items()}


def show(title: str, unit: str, figures: Mapping[str, float], notes: Iterable[str] = ()) -> None:
    print(f"\n{title}")
    for name, value in figures.items():
        print(f"  {name:44}{value:10,.{0 if value >= 100 else 2}f} {unit}")
    for note in notes:
        print(f"  {note}")
    sys.stdout.flush()


def versus(figures: Mapping[str, float], own: str, other: str, target: str) -> str:
    """`target` is a bound on the ratio, such as ">= 1.25"."""
    ratio, (relation, bound) = figures[own] / figures[other], target.split()
    is_met = ratio >= float(bound) if relation == ">=" else ratio <= float(bound)
    return f"{own} / {other} = {ratio:.2f} (target {target}: {'met' if is_met else 'MISSED'})"
