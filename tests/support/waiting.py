"""Waiting for facts."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from farhand import Notice, Output

TIMEOUT = int(os.environ.get("TEST_PATIENCE", "30"))  # An emulator needs longer.


def until(condition, what="the condition", timeout=TIMEOUT):
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def wait_for_state(job, state):
    until(lambda: job.status().state == state, f"{job} to be {state}")


def wait_for_output(job, pattern):
    """Return the match of `pattern` in the job's output."""
    output = b""
    for event in job.events(follow=True):
        if isinstance(event, Output):
            output += event.data
            if found := re.search(pattern, output):
                return found
    raise AssertionError(f"{job} ended without printing {pattern!r}: {output!r}")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_each(processes, method):
    """What a psutil method gives for each. One that has ended since it was listed is left out."""
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found[process] = getattr(process, method)()
    return found


def named(name, processes):
    return [process for process, its in read_each(processes, "name").items() if its == name]


def processes_of(job_id):
    """Every live process that inherited this job's id, wherever it has gone in the tree."""
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("FARHAND_JOB_ID") == job_id and is_alive(process)
    ]


def processes_printed(shell, command):
    """The processes whose pids a shell prints. A sandbox has pids of its own."""
    namespace, *pids = shell.run(f"readlink /proc/self/ns/pid; {command}").stdout.decode().split()
    found = {}
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                status = Path(f"/proc/{process.pid}/status").read_text()
                found[re.search(r"^NSpid:.*\t(\d+)$", status, re.MULTILINE)[1]] = process
    return [found[pid] for pid in pids]


def wait_for_processes(job, name, count):
    def enough():
        found = named(name, processes_of(job.id))
        return found if len(found) >= count else None

    return until(enough, f"{count} {name} processes")


def notices_of(job):
    job.wait()
    return [each.message for each in job.events() if isinstance(each, Notice)]
