"""What a worker offers, and how much of it is free. Redis only repeats what is counted here."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from farhand_protocol.model.resources import CORE, Amounts
from farhand_worker.config.settings import Settings
from farhand_worker.faults.owner import NOBODY
from farhand_worker.process.leftovers import Leftovers

# These end with the job. A build tool's idle daemon must not keep the next build waiting for them.
_NOT_FOR_BACKGROUND = "cpus", "memory"
_LOOK_FOR_SURVIVORS_EVERY = 0.5


@dataclass(eq=False)
class Booking:
    """What one job has been given. The jobs that `exec` starts beside it have the same GPUs."""

    amounts: Amounts = field(default_factory=dict)
    gpus: tuple[str, ...] = ()
    users: int = 1  # That job, each job beside it, and each one's background processes.


NOTHING = Booking()


class Inventory:
    def __init__(self, settings: Settings) -> None:
        self._gpus = settings.gpus
        self._booked_gpus: set[str] = set()
        offered = {
            "cpus": round(settings.cpus * CORE),
            "memory": settings.memory,
            "gpus": len(self._gpus),
            **settings.resources,
        }
        self.offered: Amounts = {name: amount for name, amount in offered.items() if amount}
        self.free = dict(self.offered)
        self.on_release: Callable[[], None] = lambda: None
        self._of_ended_jobs: set[Booking] = set()
        self.for_workspaces = Counter[str]()  # See lifecycle/reservations.py. `free` has these too.

    @property
    def on_offer(self) -> Amounts:
        """What further jobs may book."""
        return Counter(self.free) - self.for_workspaces if self.for_workspaces else self.free

    @property
    def kept(self) -> Amounts:
        """What is booked for workspaces and for ended jobs, which Redis cannot count."""
        of_workspaces = self.for_workspaces & Counter(self.free)
        return sum((Counter(each.amounts) for each in self._of_ended_jobs), of_workspaces)

    def book(self, needs: Amounts) -> Booking | None:
        """None if that much is not free."""
        needs = {name: amount for name, amount in needs.items() if amount}
        if any(amount > self.free.get(name, 0) for name, amount in needs.items()):
            return None
        for name, amount in needs.items():
            self.free[name] -= amount
        gpus = [gpu for gpu in self._gpus if gpu not in self._booked_gpus][: needs.get("gpus", 0)]
        self._booked_gpus.update(gpus)
        return Booking(needs, tuple(gpus))

    def keep_for(self, booking: Booking, leftovers: Leftovers) -> bool:
        """Keep its GPUs and named resources until these have gone. False if it has none."""
        if booking.amounts.keys() <= set(_NOT_FOR_BACKGROUND):
            return False
        booking.users += 1
        leftovers.gone.add_done_callback(lambda _: self.leave(booking, leftovers.survivors))
        return True

    def end_job(self, booking: Booking, survivors: list[int]) -> None:
        """For the job that made the booking."""
        self._of_ended_jobs.add(booking)
        for name in () if survivors else booking.amounts.keys() & _NOT_FOR_BACKGROUND:
            self.free[name] += booking.amounts.pop(name)
        self.leave(booking, survivors)

    def leave(self, booking: Booking, survivors: list[int]) -> None:
        """One of its users has ended, but for the processes that could not be killed."""
        if survivors:
            NOBODY.start_task(self._leave_after(booking, survivors))
            return
        booking.users -= 1
        if not booking.users:
            for name, amount in booking.amounts.items():
                self.free[name] += amount
            self._booked_gpus.difference_update(booking.gpus)
            self._of_ended_jobs.discard(booking)
            self.on_release()

    async def _leave_after(self, booking: Booking, survivors: list[int]) -> None:
        """A process that outlives SIGKILL, as in a hung driver, still has its memory and GPU."""
        while survivors := list(filter(psutil.pid_exists, survivors)):
            await asyncio.sleep(_LOOK_FOR_SURVIVORS_EVERY)
        self.leave(booking, [])
