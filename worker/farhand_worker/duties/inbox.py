"""Reads the control channel."""

import asyncio
import logging

from farhand_protocol.errors import FarhandError
from farhand_protocol.requests import Delivery, Drain, Input, Message, Poke, Room
from farhand_protocol.store.worker import AttemptId, WorkerStore
from farhand_worker.roster import Roster

log = logging.getLogger("farhand")


async def read_inbox(store: WorkerStore, roster: Roster) -> None:
    while True:
        try:
            async for message in store.inbox():
                await _act_on(message, roster)
        except FarhandError as error:
            log.warning("cannot read the inbox: %s", error)
            await asyncio.sleep(1)


async def _act_on(message: Message, roster: Roster) -> None:
    match message:
        case Poke():
            roster.claim_wanted.set()
        case Drain():
            roster.drain()
        case Room(job=job, attempt=number):
            if attempt := roster.attempts.get(AttemptId(job, number)):
                attempt.publisher.note_room()
        case Input(job=job, attempt=number):
            if attempt := roster.attempts.get(AttemptId(job, number)):
                attempt.note_input()
        case Delivery(job=job, attempt=number):
            if AttemptId(job, number) not in roster.attempts:
                # A request can overtake the reply to the claim of its job.
                await roster.claim_answered.wait()
            if attempt := roster.attempts.get(AttemptId(job, number)):
                attempt.obey(message.id, message.request)
