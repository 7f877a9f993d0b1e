"""Runs the fleet's scheduler and its upkeep, for as long as this worker is the one elected."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from farhand_protocol.connection.address import Address
from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.model.errors import CommandRefused, StoreFailed
from farhand_protocol.store.leader import Deposed, Leader
from farhand_protocol.store.store_upkeep import StoreUpkeep
from farhand_protocol.store.transactions import WAKE_SCHEDULER, transact
from farhand_protocol.store.upkeep import Upkeep
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.faults.containment import Containment

_SWEEP_EVERY = 1.0
# After each look at retention, so that a flood of data does not keep it looking.
_REST = 0.02
_AFTER_A_STORE_FAILED = 5.0


async def schedule_when_elected(store: WorkerStore, containment: Containment) -> None:
    """If the scheduler fails, its lease runs out, and this or another worker starts afresh."""
    vacancy = store.presence.vacancy
    while await vacancy.wait():
        vacancy.clear()
        term = Term(store.address, store.worker_id, containment)
        try:
            await term.serve()
        except Deposed:
            log.info("its lease as the scheduler has passed")
            vacancy.set()  # After a lost reply, the lease may still be this worker's.
        except CommandRefused:
            vacancy.set()  # A new term mends spoilt keys, and those may fail its heartbeats too.
            raise
        finally:
            await term.close()


class Term:
    def __init__(self, address: Address, worker_id: str, containment: Containment) -> None:
        self._leader, self._pipeline = Leader(address, worker_id), Pipeline(address)
        self._upkeep, self._containment = Upkeep(self._pipeline), containment
        self._store_upkeep, self._store_has_work = StoreUpkeep(address), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        # By the subject with which a script asks for that work.
        self._wanted = {"usage ": asyncio.Event(), "parents ": asyncio.Event()}

    async def serve(self) -> None:
        """Returns at once if another worker is the scheduler. Otherwise it raises Deposed."""
        leader, loop = self._leader, asyncio.get_running_loop()
        if not await leader.take_lease():
            return
        log.info("it is the fleet's scheduler")
        await leader.take_round(waits=False)
        reviewing = self._upkeep.dependencies.review_marked
        for name, duty in (
            ("sweep", self._sweep),
            ("retention", partial(self._when_wanted, "usage ", self._enforce_retention)),
            ("dependencies", partial(self._when_wanted, "parents ", reviewing)),
            ("garbage", partial(self._tend_store, self._store_upkeep.collect_garbage)),
            ("output", partial(self._tend_store, self._store_upkeep.move_output)),
        ):
            self._tasks.append(loop.create_task(self._containment.keep_running(name, duty)))
        while True:
            for subject, event in self._wanted.items():
                if subject in leader.subjects:
                    event.set()
            # Redis checks a blocked command's timeout only ten times a second.
            alarm = leader.due_in and loop.call_later(leader.due_in + 0.001, self._wake)
            try:
                await leader.take_round(waits=True)
            finally:
                if alarm:
                    alarm.cancel()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._store_upkeep.close()
        await self._pipeline.close()
        await self._leader.close()

    def _wake(self) -> None:
        transact(self._pipeline, WAKE_SCHEDULER)

    async def _sweep(self) -> None:
        while True:
            if await self._upkeep.sweep(self._leader.scheduler.state):
                for event in self._wanted.values():
                    event.set()
            if self._upkeep.has_store_work:
                self._store_has_work.set()
            await asyncio.sleep(_SWEEP_EVERY)

    async def _when_wanted(self, subject: str, work: Callable[[], Awaitable[None]]) -> None:
        while await self._wanted[subject].wait():
            self._wanted[subject].clear()
            await work()

    async def _tend_store(self, work: Callable[[], Awaitable[None]]) -> None:
        has_warned = False
        while await self._store_has_work.wait():
            self._store_has_work.clear()  # Setting it has already woken the other such task.
            try:
                await work()
                has_warned = False
            except StoreFailed as error:
                if not has_warned:
                    log.warning("%s; still trying", error)
                has_warned = True
                await asyncio.sleep(_AFTER_A_STORE_FAILED)

    async def _enforce_retention(self) -> None:
        if self._upkeep.limits:
            await self._upkeep.evictor.enforce(self._upkeep.limits)
        await asyncio.sleep(_REST)
