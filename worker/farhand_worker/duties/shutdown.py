"""How a worker stops: a first signal drains it, a second ends its jobs, a third its last saves."""

import asyncio
import signal
from collections.abc import Coroutine

from farhand_worker.config.logs import log
from farhand_worker.lifecycle.active_jobs import ActiveJobs

# How long a worker that has ended its jobs keeps trying to tell Redis.
_REPORT_TIMEOUT = 8.0
_LOOK_EVERY = 0.5


def handle_signals(active: ActiveJobs) -> asyncio.Event:
    """Returns an event that is set once it should not even save its workspaces."""
    steps = iter((active.drain, active.abort))
    hurried = asyncio.Event()

    # Counted apart from `farhand drain`, after which a service manager's one TERM must not kill.
    def on_signal() -> None:
        next(steps, hurried.set)()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    return hurried


async def wait_until_drained(active: ActiveJobs, drain_timeout: float | None) -> None:
    await active.draining.wait()
    if drain_timeout is not None:
        asyncio.get_running_loop().call_later(drain_timeout, active.abort)
    endings = [asyncio.create_task(_all_reported(active)), asyncio.create_task(_given_up(active))]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    for ending in endings:
        ending.cancel()


async def unless_hurried(hurried: asyncio.Event, work: Coroutine[None, None, None]) -> None:
    tasks = [asyncio.create_task(work), asyncio.create_task(hurried.wait())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def _all_reported(active: ActiveJobs) -> None:
    await active.claim_answered.wait()
    await active.wait_until_empty()


async def _given_up(active: ActiveJobs) -> None:
    """Return when no process runs and nothing but an absent Redis has held us up for a while."""
    held_up_for = 0.0
    while held_up_for < _REPORT_TIMEOUT:
        await asyncio.sleep(_LOOK_EVERY)
        # Wait for Redis to take the outcomes for as long as nobody aborts the worker.
        worth_waiting = active.attempts and not active.aborting.is_set()
        running = any(attempt.execution for attempt in active.attempts.values())
        held_up_for = 0 if worth_waiting or running else held_up_for + _LOOK_EVERY
    log.warning("Redis does not answer; the outcomes of %d jobs are lost", len(active.attempts))
