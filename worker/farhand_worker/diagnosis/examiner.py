"""Turns looks at one job's processes into probes."""

import asyncio
import shlex
import time
from collections.abc import Hashable
from typing import NamedTuple

from farhand_protocol.model.probes import Probe, ProcessStatus
from farhand_worker.diagnosis.survey import Subject, Survey, Tree
from farhand_worker.diagnosis.verdict import Kind, Wait, culprit
from farhand_worker.process.proc_reader import ProcReader

# A look at a job's processes, or why there is none.
Look = Tree | str
HANGS = "reading about them in /proc hangs"

# Percent of one core. Above it, a job that we caught in a nap between two pieces of work is busy.
_BUSY_ABOVE = 25.0
_SECOND_LOOK_AFTER = 0.02
_MOST_LISTED = 50
_LONGEST_TEXT = 200
_SHORTEST_SECRET = 4


class Circumstances(NamedTuple):
    """What the worker knows of a job without looking."""

    paused: bool
    question: str | None  # What it is asking a person, in words.
    silent_for: float
    output_bytes: int
    has_all_input: bool


class Examiner:
    """`secrets` never appear in a probe, whichever process was given them as arguments."""

    def __init__(self, secrets: list[str], started: float) -> None:
        self.secrets = secrets
        self._started = started
        self.last = Tree(self._started, 0, [])

    def conclude(self, before: Look, after: Look, known: Circumstances) -> Probe:
        before = before if isinstance(before, Tree) else self.last
        if isinstance(after, Tree):
            self.last = after
        else:
            unseen = [each._replace(wait=Wait(Kind.HIDDEN)) for each in self.last.processes]
            after = Tree(time.monotonic(), self.last.cpu_seconds, unseen, failure=after)
        seconds = max(after.time - before.time, 0.01)
        cpu_percent = _percent(after.cpu_seconds - before.cpu_seconds, seconds)
        earlier = {process.pid: process.cpu_seconds for process in before.processes}
        pids = {process.pid for process in after.processes}
        listed = [
            ProcessStatus(
                pid=process.pid,
                parent=process.parent if process.parent in pids else None,
                command=self._shown(shlex.join(self._masked(process.command).split("\0"))),
                activity=process.wait.activity,
                waits_on=process.wait.on and self._shown(process.wait.on),
                cpu_percent=_percent(process.cpu_seconds - earlier.get(process.pid, 0), seconds),
                rss=process.rss,
            )
            for process in after.processes[:_MOST_LISTED]
        ]
        activity, finding = _explain(after, cpu_percent, known)
        return Probe(
            activity=activity,
            finding=self._shown(finding),
            processes=listed,
            process_count=len(after.processes),
            cpu_percent=cpu_percent,
            rss=sum(process.rss for process in after.processes),
            elapsed=round(after.time - self._started, 3),
            silent_for=round(known.silent_for, 3),
            output_bytes=known.output_bytes,
            has_all_input=known.has_all_input,
            may_want_input=any(process.wait.may_be_for_input for process in after.processes),
        )

    def _masked(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return text

    def _shown(self, text: str) -> str:
        text = self._masked(text).encode(errors="replace").decode()
        return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."


async def look_at(
    job: Subject, reader: ProcReader, key: Hashable, surveys: tuple[Survey, Survey]
) -> Look:
    """`surveys` are for the first look and for a second, and may be shared among jobs."""
    try:
        tree = await reader.read(key, lambda: surveys[0].look(job))
        # A process may just have woken for a moment, or met the disk once.
        if any(process.wait.kind in (Kind.RUNNING, Kind.DISK) for process in tree.processes):
            await asyncio.sleep(_SECOND_LOOK_AFTER)
            tree = await reader.read(key, lambda: surveys[1].look(job))
    except OSError as error:
        return error.strerror or type(error).__name__
    return tree


def _explain(tree: Tree, cpu_percent: float, known: Circumstances) -> tuple[str, str]:
    if known.paused:
        return "paused", "it is stopped until it is resumed"
    if known.question is not None:
        return "waiting_for_input", known.question
    if tree.failure:
        return "unknown", f"the worker cannot look at its processes: {tree.failure}"
    if not (processes := tree.processes):
        return "unknown", "none of its processes can be seen"
    process = processes[culprit([process.wait for process in processes])]
    wait, who = process.wait, f"{process.name} (pid {process.pid})"
    if wait.kind == Kind.RUNNING:
        return "busy", f"{who} is running"
    if wait.kind >= Kind.CONNECTION and cpu_percent > _BUSY_ABOVE:
        return "busy", "its processes are using the CPU"
    if wait.on:
        return wait.activity, f"{who} waits on {wait.on}"
    return wait.activity, f"the worker cannot see what {who} waits on"


def _percent(cpu_seconds: float, seconds: float) -> float:
    return round(100 * max(cpu_seconds, 0) / seconds, 1)
