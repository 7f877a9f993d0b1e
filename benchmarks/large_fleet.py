"""How far one Redis and one scheduler go with 1,000 stand-in workers, and a takeover's time."""

import asyncio
import logging
import random
import resource
import statistics
import time
from collections.abc import Callable

import psutil
import uvloop

from benchmarks import slowlog
from benchmarks.rig import BIN, Rig, cpu_seconds, redis_time, show, stop, timed, until
from benchmarks.stand_ins import SLOTS, StandIn
from farhand import Client
from farhand_protocol.keys import KEY
from tests.support.filling import fill

_WORKSPACES = 2000
_WARM_UP, _WATCHED_FOR, _LONGEST_WAIT = 2, 5, 30
_RATES = (250, 500, 1000, 2000)
_BUSY_WORKERS, _WAITING = 50, 10


def large_fleet(count: int = 1000) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    logging.disable(logging.WARNING)  # An overloaded Redis would get one from each connection.
    with Rig() as rig:
        # A real worker on a queue of its own runs the scheduler, and nothing else.
        rig.scheduler = _start_worker(rig, "scheduler", "-q", "unused")
        until(lambda: rig.redis.exists(KEY["scheduler"]))
        uvloop.run(_play(rig, [StandIn(rig.url, number) for number in range(count)]))


def takeover(queued: int = 100_000) -> None:
    """The jobs need a GPU that no worker has, so they stay queued, in 1,000 lanes."""
    times = []
    with Rig() as rig, Client(rig.url) as fleet:
        fill(
            rig.redis, ({"user": f"user{n % 50}", "gpus": 1 + n // 50 % 20} for n in range(queued))
        )
        workers = {name: _start_worker(rig, name) for name in map(str, range(6))}
        until(lambda: len(fleet.workers()) == len(workers))
        while len(workers) > 1:
            fleet.run(["true"], cpus=0.1)
            time.sleep(random.random())
            stop(workers.pop(rig.redis.get(KEY["scheduler"]).decode().partition(".")[0]))
            times.append(timed(lambda: fleet.run(["true"], cpus=0.1)))
    figures = {"median": statistics.median(times), "longest": max(times)}
    verdict = f"target <= 5: {'met' if max(times) <= 5 else 'MISSED'}"
    show(
        f"A new job after the scheduler is killed, with {queued:,} queued", "s", figures, [verdict]
    )


def _start_worker(rig: Rig, name: str, *options: str) -> psutil.Process:
    return rig.start(
        BIN / "farhand", "worker", "--name", name, "--data", f"{rig.folder}/{name}", *options
    )


async def _play(rig: Rig, workers: list[StandIn]) -> None:
    tasks = [asyncio.create_task(worker.run()) for worker in workers]
    await asyncio.to_thread(_measure, rig, workers)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def _measure(rig: Rig, workers: list[StandIn]) -> None:
    try:
        until(lambda: rig.redis.zcard(KEY["leases"]) > len(workers), _LONGEST_WAIT)
        for first in range(0, _WORKSPACES, 500):
            fill(rig.redis, [{"workspace": f"space{first + n}"} for n in range(500)])
        _drain(rig)
        _raise_the_load(rig, workers)
        _keep_some_busy(rig, workers)
    except TimeoutError:
        _watch(rig, workers, "overloaded, with no more jobs offered", 0)


def _raise_the_load(rig: Rig, workers: list[StandIn]) -> None:
    _watch(rig, workers, f"idle, with {_WORKSPACES:,} workspaces", 0)
    for rate in _RATES:
        done = _watch(rig, workers, f"offered {rate:,} mixed jobs of 1 s each second", rate)
        _drain(rig)
        if done < 0.8 * rate:
            break


def _keep_some_busy(rig: Rig, workers: list[StandIn]) -> None:
    """Jobs wait at the front of the queue that nearly no worker may take."""
    for worker in workers[:_BUSY_WORKERS]:
        worker.job_seconds = 3600
    routes = [f"worker={worker.name}" for worker in workers[:_BUSY_WORKERS]]
    fill(rig.redis, [{"route": route} for route in routes] * SLOTS)
    spaces = enumerate(routes * _WAITING)
    fill(rig.redis, ({"workspace": f"waiting{n}", "route": route} for n, route in spaces))
    waiting = f"{_WAITING} workspaces wait for each of {_BUSY_WORKERS} busy workers"
    _watch(rig, workers, f"idle, while {waiting}", 0)
    _watch(rig, workers, f"offered {_RATES[0]} each second, while they wait", _RATES[0])


def _drain(rig: Rig) -> None:
    unfinished = KEY["state"] + "queued", KEY["state"] + "running"
    until(lambda: not rig.redis.exists(*unfinished), _LONGEST_WAIT)


def _any_job() -> dict[str, object]:
    """A third each are plain, ask for resources, and run in a workspace."""
    needs = {"gpus": 1} if random.random() < 0.05 else {"cpus": random.choice([0.5, 1, 2])}
    kind = random.choice([{}, needs, {"workspace": f"space{random.randrange(_WORKSPACES)}"}])
    return {"user": f"user{random.randrange(10)}", **kind}


def _offer(rig: Rig, rate: int, seconds: float) -> None:
    started, sent = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < seconds:
        due = min(int(elapsed * rate) - sent, rate)
        sent += len(fill(rig.redis, [_any_job() for _ in range(due)]))
        time.sleep(0.01)


def _watch(rig: Rig, workers: list[StandIn], title: str, rate: int) -> float:
    """Returns the jobs that were finished each second."""
    counters: dict[str, Callable[[], float]] = {
        "jobs finished each second": lambda: sum(worker.finished for worker in workers),
        "renewals each second": lambda: sum(worker.renewals for worker in workers),
        "Redis's CPU, % of a core": lambda: redis_time(rig) / 10_000,
        "the scheduler's CPU, % of a core": lambda: 100 * cpu_seconds(rig.scheduler),
        "the stand-ins' own CPU, % of a core": lambda: 100 * time.process_time(),
        "Redis commands each second": lambda: rig.redis.info()["total_commands_processed"],
    }
    _offer(rig, rate, _WARM_UP)
    slowlog.watch(rig.redis)
    before, started = {name: read() for name, read in counters.items()}, time.monotonic()
    _offer(rig, rate, _WATCHED_FOR)
    took = time.monotonic() - started
    figures = {name: (read() - before[name]) / took for name, read in counters.items()}
    longest, script = slowlog.longest(rig.redis)
    figures |= {
        f"longest script ({script}), ms": longest,
        "jobs still queued": rig.redis.zcard(KEY["state"] + "queued"),
        "connections": rig.redis.info()["connected_clients"] - 1,
        "leases lost": len(workers) + 1 - rig.redis.zcard(KEY["leases"]),
        "jobs lost": rig.redis.zcard(KEY["state"] + "lost"),
    }
    busier = max(figures[f"{whose} CPU, % of a core"] for whose in ("Redis's", "the scheduler's"))
    rate = 100 * figures["jobs finished each second"] / busier
    notes = [f"{rate:,.0f} jobs for each CPU second of the busier (target >= 5,000)"] * bool(rate)
    show(f"{len(workers):,} stand-in workers: {title}", "", figures, notes)
    return figures["jobs finished each second"]
