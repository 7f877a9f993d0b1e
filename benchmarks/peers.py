"""The measures in which Farhand has a peer or a floor to be compared with."""

import os
import pty
import select
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil

from benchmarks.queues import QUEUES, Dramatiq, Farhand, Queue, Rq
from benchmarks.rig import (
    BIN,
    DURABLE,
    Rig,
    family,
    interleave,
    memory_of,
    show,
    timed,
    until,
    versus,
)
from benchmarks.tasks import capture

SLOTS, JOBS = 4, 2000
TRUE, ECHO, SLEEP = ["/bin/true"], ["echo", "hi"], ["sleep", "600"]
_STREAMED = 10**9
_SCRIPTED_AGENT = """
import sys
for line in sys.stdin:
    print('{"type": "result", "result": "hi"}', flush=True)
"""


def jobs_a_second(queue: Queue, count: int = JOBS) -> float:
    queue.run(TRUE)  # An idle queue may be polling slowly.
    started = time.perf_counter()
    results = queue.results(queue.submit(TRUE, count))
    seconds = time.perf_counter() - started
    assert results == [(0, "")] * count
    return count / seconds


def throughput() -> None:
    def xargs() -> float:
        command = f"seq {JOBS} | xargs -P {SLOTS} -n 1 {TRUE[0]}"
        return JOBS / timed(partial(subprocess.run, command, shell=True, check=True))

    with Rig() as rig:
        samplers = {name: partial(jobs_a_second, queue) for name, queue in _warm_queues(rig)}
        rates = interleave(samplers | {"xargs -P": xargs}, rounds=9)
    targets = [("Dramatiq", ">= 1.5"), ("RQ", ">= 10")]
    notes = [versus(rates, "Farhand", *target) for target in targets]
    show(f"{JOBS:,} /bin/true on {SLOTS} slots, submit to last result", "jobs/s", rates, notes)


def commands() -> None:
    def per_job() -> float:
        rig.redis.config_resetstat()
        jobs_a_second(farhand)
        return sum(each["calls"] for each in rig.redis.info("commandstats").values()) / JOBS

    with Rig() as rig:
        jobs_a_second(farhand := Farhand(rig, SLOTS), 100)
        counts = interleave({"Farhand": per_job}, rounds=5)
    note = versus(counts | {"one": 1}, "Farhand", "one", "<= 45")
    show("Redis commands for each /bin/true, those of scripts too", "commands", counts, [note])


def round_trip() -> None:
    with Rig() as rig:
        samplers = {name: partial(_echo, queue) for name, queue in _warm_queues(rig)}
        del samplers["Dramatiq"]  # An idle one polls, at up to a second.
        times = interleave(samplers | {"local": _local_echo}, rounds=10, each=30)
    show("echo hi, round trip", "ms", times, [versus(times, "Farhand", "Celery", "<= 0.75")])


def durability() -> None:
    with Rig() as plain, Rig(*DURABLE) as durable:
        queues = {"no persistence": Farhand(plain, SLOTS), "always": Farhand(durable, SLOTS)}
        for queue in queues.values():
            jobs_a_second(queue, 100)
        rates = interleave({k: partial(jobs_a_second, v) for k, v in queues.items()}, rounds=3)
        times = interleave({k: partial(_echo, v) for k, v in queues.items()}, rounds=10, each=30)
    show("appendfsync: Farhand's throughput", "jobs/s", rates)
    show("appendfsync: Farhand's round trip", "ms", times)


def kill() -> None:
    from rq.command import send_stop_job_command

    def until_gone(queue: Queue, request) -> float:
        [job] = queue.submit(SLEEP, 1)
        until(lambda: _sleepers(queue.worker))
        gone = watcher.submit(_time_of_exit, _sleepers(queue.worker)[0].pid)
        time.sleep(0.05)  # Let all sides come to rest.
        started = time.monotonic()
        request(job)
        return 1000 * (gone.result() - started)

    # A thread would have to wait for the interpreter's lock before it could read the clock.
    with ProcessPoolExecutor(1) as watcher, Rig() as rig:
        watcher.submit(int).result()
        samplers = {
            "Farhand": partial(until_gone, Farhand(rig, SLOTS), lambda job: job.kill()),
            "RQ": partial(
                until_gone, Rq(rig, SLOTS), lambda job: send_stop_job_command(rig.redis, job.id)
            ),
        }
        times = interleave(samplers, rounds=100)
    show("kill, until the process is gone", "ms", times)


def streaming() -> None:
    def rate(*commands: list) -> float:
        started = time.perf_counter()
        running = [subprocess.Popen(c, env=rig.env, stdout=subprocess.DEVNULL) for c in commands]
        assert not any(process.wait() for process in running)  # `run` fails if it lost a byte.
        return _STREAMED / 1e6 / (time.perf_counter() - started)

    source = ["head", "-c", str(_STREAMED), "/dev/zero"]
    bare = [sys.executable, "-m", "benchmarks.bare_stream"]
    with Rig() as rig:
        Farhand(rig, SLOTS).run(TRUE)
        samplers = {"Farhand": partial(rate, [BIN / "farhand", "run", *source])}
        for kib in (64, 256, 1024):
            halves = ([*bare, role, str(1024 * kib), *source] for role in ("write", "read"))
            samplers[f"bare loop, {kib} KiB chunks"] = partial(rate, *halves)
        rates = interleave(samplers, rounds=3)
    best = max(rates.keys() - {"Farhand"}, key=rates.__getitem__)
    show("1 GB through run", "MB/s", rates, [versus(rates, "Farhand", best, ">= 0.7")])


def memory() -> None:
    def per_job(name: str, count: int) -> float:
        with Rig() as rig:
            # With two processes, Dramatiq's prefetch would leave the threads of one without jobs.
            queue = Dramatiq(rig, count, 1) if name == "Dramatiq" else QUEUES[name](rig, count)
            queue.submit(SLEEP, count)
            until(lambda: len(_sleepers(queue.worker)) == count, timeout=60)
            return (
                memory_of(each for each in family(queue.worker) if each.name() != SLEEP[0]) / count
            )

    counts = {"Farhand": 500, "Dramatiq": 500, "Celery": 50, "RQ": 50}
    sizes = {f"{name}, {count} at once": per_job(name, count) for name, count in counts.items()}
    note = versus(sizes | {"1 MiB": 1}, "Farhand, 500 at once", "1 MiB", "<= 1.5")
    show("memory for each running job (PSS of the whole worker)", "MiB", sizes, [note])


def start_up() -> None:
    def milliseconds(*command) -> float:
        run = partial(subprocess.run, command, env=rig.env, check=True, stdout=subprocess.DEVNULL)
        return 1000 * timed(run)

    own, floor = "farhand run true", "import redis, click"
    with Rig() as rig:
        Farhand(rig, SLOTS).run(TRUE)
        samplers = {
            own: partial(milliseconds, BIN / "farhand", "run", "true"),
            floor: partial(milliseconds, sys.executable, "-c", floor),
            "farhand --help": partial(milliseconds, BIN / "farhand", "--help"),
        }
        times = interleave(samplers, rounds=60)
    show("a whole process", "ms", times, [versus(times, own, floor, "<= 1.25")])


def interaction() -> None:
    def keystroke() -> float:
        started = time.perf_counter()
        os.write(keyboard, b"x")
        assert os.read(keyboard, 100) == b"x"
        return 1000 * (time.perf_counter() - started)

    with Rig() as rig:
        fleet = Farhand(rig, SLOTS).fleet
        keyboard = _open_remote_terminal(rig)
        shell = fleet.shell("shell")
        agent = fleet.session("agent", [sys.executable, "-c", _SCRIPTED_AGENT])
        assert (shell.run("echo hi").stdout, agent.ask("hi").text) == (b"hi\n", "hi")
        samplers = {
            "keystroke echo": keystroke,
            "shell turn": lambda: 1000 * timed(shell.run, "echo hi"),
            "scripted agent's turn": lambda: 1000 * timed(agent.ask, "hi"),
            "local": _local_echo,
        }
        times = interleave(samplers, rounds=10, each=30)
        shell.close()
    targets = {"keystroke echo": "<= 2.5", "shell turn": "<= 2"}
    notes = [versus(times, own, "local", target) for own, target in targets.items()]
    show("interaction, beside a local echo", "ms", times, notes)


def _warm_queues(rig: Rig) -> list[tuple[str, Queue]]:
    queues = [(name, kind(rig, SLOTS)) for name, kind in QUEUES.items()]
    for _, queue in queues:
        jobs_a_second(queue, 100)
    return queues


def _echo(queue: Queue) -> float:
    started = time.perf_counter()
    assert queue.run(ECHO) == (0, "hi\n")
    return 1000 * (time.perf_counter() - started)


def _local_echo() -> float:
    return 1000 * timed(capture, ECHO)


def _time_of_exit(pid: int) -> float:
    with open(os.pidfd_open(pid), "rb", buffering=0) as process:
        select.select([process], [], [])
        return time.monotonic()


def _sleepers(worker: psutil.Process) -> list[psutil.Process]:
    children = (each.as_dict(["name", "status"]) | {"it": each} for each in family(worker))
    try:
        return [c["it"] for c in children if c["name"] == SLEEP[0] and c["status"] == "sleeping"]
    except psutil.NoSuchProcess:
        return []


def _open_remote_terminal(rig: Rig) -> int:
    """The keyboard of a `farhand run -it`, whose job's terminal echoes what is typed."""
    keyboard, terminal = pty.openpty()
    command = [BIN / "farhand", "run", "-it", "-c", "printf ready; exec cat"]
    process = subprocess.Popen(command, env=rig.env, preexec_fn=partial(os.login_tty, terminal))
    rig.callback(process.wait)
    rig.callback(process.kill)
    seen = b""
    while not seen.endswith(b"ready"):
        seen += os.read(keyboard, 100)
    return keyboard
