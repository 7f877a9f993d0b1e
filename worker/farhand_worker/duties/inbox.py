"""Reads the control channel."""

from farhand_protocol.model.requests import Chores, Delivery, Drain, Input, Room, Vacancy
from farhand_protocol.store.worker import AttemptId, Unreadable, WorkerStore
from farhand_worker.faults.containment import Containment
from farhand_worker.job.attempt import Attempt
from farhand_worker.lifecycle.active_jobs import ActiveJobs


async def read_inbox(store: WorkerStore, active: ActiveJobs, containment: Containment) -> None:
    async for message in store.inbox():
        match message:
            case Drain():
                active.drain()
            case Chores():
                store.note_chores()
            case Vacancy():
                store.presence.vacancy.set()
            case Unreadable():
                containment.note("message", "a message in its inbox cannot be read")
                store.acknowledge(message.job, message.id, "invalid")  # Its sender is waiting.
            case _:
                wanted = AttemptId(message.job, message.attempt)
                if isinstance(message, Delivery) and wanted not in active.attempts:
                    # A request can overtake the reply to the claim of its job.
                    await active.claim_answered.wait()
                if attempt := active.attempts.get(wanted):
                    attempt.owner.call(_pass_on, message, attempt)


def _pass_on(message: Room | Input | Delivery, attempt: Attempt) -> None:
    match message:
        case Room():
            attempt.output.note_room()
        case Input():
            attempt.note_input()
        case Delivery():
            attempt.obey(message.id, message.request)
