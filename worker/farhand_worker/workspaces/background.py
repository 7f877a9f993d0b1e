"""Knows what runs in each workspace, and ends it when the workspace stops."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.states import State
from farhand_worker.faults.owner import NOBODY
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.keeper.linux import Family
from farhand_worker.process.leftovers import Leftovers
from farhand_worker.process.proc_reader import ProcReader
from farhand_worker.workspaces.launching import may_write

# More than the timers of a server or a file watcher that nobody uses.
_IDLE_SHARE_OF_CORE = 0.05
_LONGEST_LOOK = 2.0  # In seconds. A read of /proc can hang.


class _Running:
    """All that runs in one workspace."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.attempts: dict[Attempt, asyncio.Event] = {}  # Set once Redis has its outcome.
        self.leftovers: set[Leftovers] = set()
        self.idle_timer: asyncio.Task[None] | None = None

    async def stop_leftovers_when_idle(self, seconds: float) -> None:
        """Not while they compute: a training run may go on for days with nobody looking."""
        reader, window = ProcReader(), seconds / 2

        async def measure() -> dict[Leftovers, float]:
            watched = list(self.leftovers)
            return await reader.read(None, lambda: {each: each.cpu_seconds() for each in watched})

        while True:
            await asyncio.sleep(window)
            before = await measure()
            await asyncio.sleep(window)
            used = (total - before.get(each, 0) for each, total in (await measure()).items())
            if sum(used) <= _IDLE_SHARE_OF_CORE * window:
                break
        for each in self.leftovers:
            each.stop()

    def cancel_idle_timer(self) -> None:
        if self.idle_timer:
            self.idle_timer.cancel()
            self.idle_timer = None


class Background:
    def __init__(self) -> None:
        self._workspaces: dict[str, _Running] = {}  # By id. Only those in which something runs.
        # Gets a workspace's name and id when what a job left there has ended.
        self.on_leftovers_gone: Callable[[str, str], None] = lambda name, workspace_id: None

    def has_processes(self, workspace_id: str) -> bool:
        """Any that could write there, even a session that waits for its next turn."""
        running = self._workspaces.get(workspace_id)
        return bool(running and (running.leftovers or any(map(may_write, running.attempts))))

    def is_busy(self, workspace_id: str) -> bool:
        running = self._workspaces.get(workspace_id) or _Running("")
        working = (may_write(each) and not each.hosts_session for each in running.attempts)
        return bool(running.leftovers or any(working))

    async def mapped_files(self, workspace_id: str) -> list[int]:
        """The inodes that its processes can write through a shared mapping."""
        running = self._workspaces.get(workspace_id) or _Running("")
        keepers = [each.execution.keeper for each in running.attempts if each.execution]
        pids = [it.pid for it in (*keepers, *(each.keeper for each in running.leftovers)) if it.pid]
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_LOOK):
                return await ProcReader().read(None, partial(_read_mappings, pids)) if pids else []
        return []

    def count(self) -> int:
        """How many jobs have left processes that still run."""
        return sum(len(running.leftovers) for running in self._workspaces.values())

    @contextmanager
    def tracking(self, attempt: Attempt) -> Iterator[None]:
        """Around the whole life of a job in a workspace."""
        claim = attempt.claim.workspace
        if not (claim and claim.id):
            yield
            return
        running = self._workspaces.setdefault(claim.id, _Running(claim.name))
        running.attempts[attempt] = asyncio.Event()
        if not attempt.hosts_session:  # A session that only waits for a turn is no use of it.
            running.cancel_idle_timer()
        try:
            yield
        finally:
            running.attempts.pop(attempt).set()
            is_idle = all(each.hosts_session for each in running.attempts)
            if running.leftovers and is_idle and not running.idle_timer:
                waiting = running.stop_leftovers_when_idle(claim.idle_expiry / 1000)
                running.idle_timer = NOBODY.start_task(waiting)
            self._forget_if_empty(claim.id)

    def keep(self, workspace_id: str, leftovers: Leftovers) -> None:
        """Call while their job is tracked."""
        running = self._workspaces[workspace_id]

        def forget(_: object) -> None:
            running.leftovers.discard(leftovers)
            self.on_leftovers_gone(running.name, workspace_id)
            self._forget_if_empty(workspace_id)

        running.leftovers.add(leftovers)
        leftovers.gone.add_done_callback(forget)

    async def stop(self, workspace_id: str, *, operations_too: bool = False) -> Outcome:
        """End its jobs and sessions, and then the background processes that they may still need."""
        running = self._workspaces.get(workspace_id) or _Running("")
        ending = {
            attempt: reported
            for attempt, reported in running.attempts.items()
            if operations_too or not (attempt.spec and attempt.spec.operation)
        }
        for attempt in ending:
            attempt.stop(outcomes.WORKSPACE_STOPPED)
        for reported in ending.values():
            await reported.wait()
        survivors = sum(len(attempt.survivors) for attempt in ending)
        if survivors := survivors + await _end(running.leftovers):
            message = f"{survivors} of its processes could not be killed"
            return Outcome(State.FAILED, "worker_error", message)
        return Outcome(State.SUCCEEDED, exit_code=0)

    async def end_leftovers(self) -> None:
        """Those of every workspace."""
        await _end(each for running in self._workspaces.values() for each in running.leftovers)

    def _forget_if_empty(self, workspace_id: str) -> None:
        running = self._workspaces.get(workspace_id)
        if running and not (running.attempts or running.leftovers):
            running.cancel_idle_timer()
            del self._workspaces[workspace_id]


def _read_mappings(keepers: list[int]) -> list[int]:
    inodes = set[int]()
    with suppress(OSError):  # Only Linux has these files.
        for process in (each for keeper in keepers for each in Family().descendants(keeper)):
            with suppress(OSError), open(f"/proc/{process.pid}/maps", "rb") as file:
                inodes.update(int(line.split()[4]) for line in file if b" rw-s " in line)
    return list(inodes)


async def _end(leftovers: Iterable[Leftovers]) -> int:
    """Return how many processes could not be killed."""
    if ending := list(leftovers):
        for each in ending:
            each.stop()
        await asyncio.wait([each.gone for each in ending])
    return sum(len(each.survivors) for each in ending)
