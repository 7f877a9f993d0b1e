"""A worker's traffic without its processes, so that one machine can play a thousand."""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress

from farhand_protocol.connection.address import Address
from farhand_protocol.keys import RQ
from farhand_protocol.model.entries import Batch, Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.resources import CORE, format_amounts
from farhand_protocol.model.states import State
from farhand_protocol.store.presence import Description
from farhand_protocol.store.worker import AttemptId, Claim, WorkerStore

SLOTS, LEASE = 4, 30
_NO_OUTPUT = Batch(1, 0, 0, 0, False, [])


class StandIn:
    """It has a disk and 4 cores, and every tenth has a GPU. A job lasts `job_seconds`.

    It never becomes the scheduler, and takes no checkpoints.
    """

    def __init__(self, url: str, number: int) -> None:
        self.name, self.job_seconds = f"stand-in-{number}", 1.0
        self.finished = self.renewals = 0
        self._store = WorkerStore(Address(url), self.name, LEASE)
        self._free = Counter(cpus=4 * CORE, gpus=int(number % 10 == 0))
        self._description = Description(
            *(self.name, self.name, os.getpid(), "0", SLOTS, 16, ["default"]),
            *({"worker": self.name}, 1000 * LEASE, format_amounts(self._free), "", 0, '"/"'),
            disk=f"disk-{number}",
            data='"/"',
        )
        self._running: set[AttemptId] = set()
        self._claims, self._free_slots = 0, SLOTS
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        await asyncio.sleep(3 * random.random())  # Real workers are not in step.
        self._store.subscriptions.add(RQ["commands"] + self.name, lambda *_: None)
        self._store.listen_for_pokes()
        try:
            async with self._tasks as tasks:
                for duty in (self._renew, self._read_inbox, self._claim):
                    tasks.create_task(duty())
        finally:
            await self._store.close()

    async def _renew(self) -> None:
        while True:
            if running := list(self._running):
                self._store.note_busy()
            with suppress(FarhandError):
                await self._store.presence.renew(self._description, (0, 0), self._claims, running)
                self.renewals += 1
            await asyncio.sleep(1)

    async def _read_inbox(self) -> None:
        async for _ in self._store.inbox():
            self._store.claim_wanted.set()

    async def _claim(self) -> None:
        wanted = self._store.claim_wanted
        while await wanted.wait():
            wanted.clear()
            room = self._free_slots, +self._free
            claims, due_in = await self._store.claim(self._claims + 1, *room, None)
            self._claims += 1
            for claim in claims:
                self._running.add(claim.attempt)
                self._free_slots -= 1
                self._free.subtract(claim.needs)
                self._tasks.create_task(self._play(claim))
            if due_in == 0:
                wanted.set()

    async def _play(self, claim: Claim) -> None:
        await asyncio.sleep(self.job_seconds)
        self._free.update(claim.needs)
        self._store.claim_wanted.set()  # So that the claim shares the finish's round trip.
        self._free_slots += 1
        await self._store.finish(claim.attempt, Outcome(State.SUCCEEDED, exit_code=0), _NO_OUTPUT)
        self._running.remove(claim.attempt)
        self.finished += 1
