"""Books a workspace's cores and memory for as long as something runs in it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from farhand_protocol.model.resources import CORE
from farhand_protocol.model.sandbox import SandboxSpec
from farhand_protocol.store.worker import WorkspaceClaim
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.inventory import Inventory
from farhand_worker.process.leftovers import Leftovers


@dataclass
class _Reservation:
    amounts: Counter[str]
    users: int = 0  # Its jobs, and each one's background processes.
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Reservations:
    """A reservation that waits counts already, so that later jobs cannot keep taking its room."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._held: dict[str, _Reservation] = {}  # By the workspace's id, the oldest first.
        # Is told whether an attempt takes its slot. A job that waits must not, or it could keep
        # out the job after which another workspace would be removed.
        self.on_slot: Callable[[Attempt, bool], None] = lambda attempt, takes_it: None

    @asynccontextmanager
    async def holding(
        self, attempt: Attempt, claim: WorkspaceClaim, limits: SandboxSpec
    ) -> AsyncIterator[None]:
        """A job that needs no slot, such as a set-up or an `exec`, does not wait. Raises NotRun."""
        assert claim.id
        wanted = Counter({"cpus": round((limits.cpus or 0) * CORE), "memory": limits.memory or 0})
        if not (reservation := self._held.get(claim.id)):
            reservation = self._held[claim.id] = _Reservation(
                wanted & Counter(self._inventory.offered)
            )
            self._inventory.for_workspaces += reservation.amounts
        reservation.users += 1
        try:
            for name in reservation.amounts:  # The job's own lie within the workspace's.
                self._inventory.free[name] += attempt.booking.amounts.pop(name, 0)
            self.review()
            if attempt.takes_slot and not reservation.granted.is_set():
                await attempt.prepare(self._wait(attempt, claim, reservation))
            yield
        finally:
            self._leave(claim.id)

    def keep_for(self, workspace_id: str, leftovers: Leftovers) -> None:
        if reservation := self._held.get(workspace_id):
            reservation.users += 1
            leftovers.gone.add_done_callback(lambda _: self._leave(workspace_id))

    def review(self) -> None:
        """Call when something has been released. Reservations are granted in their order."""
        free = Counter(self._inventory.free)
        for each in sorted(self._held.values(), key=lambda it: not it.granted.is_set()):
            if all(amount <= free[name] for name, amount in each.amounts.items()):
                each.granted.set()
            free.subtract(each.amounts)

    async def _wait(
        self, attempt: Attempt, claim: WorkspaceClaim, reservation: _Reservation
    ) -> None:
        names = " and ".join(reservation.amounts)
        attempt.warn(f"it waits until its worker has the {names} of workspace {claim.name} free")
        self.on_slot(attempt, False)
        try:
            await reservation.granted.wait()
        finally:
            self.on_slot(attempt, True)

    def _leave(self, workspace_id: str) -> None:
        self._held[workspace_id].users -= 1
        if not self._held[workspace_id].users:
            self._inventory.for_workspaces -= self._held.pop(workspace_id).amounts
            self._inventory.on_release()
