"""What a job takes from the running job that it is started beside."""

import asyncio
import os
from typing import NamedTuple

from msgspec.structs import replace

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.states import State
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt, Attempts
from farhand_worker.job.inventory import NOTHING

_LOOK_EVERY = 0.02


class Surroundings(NamedTuple):
    spec: Spec
    folder: str | None
    gpus: tuple[str, ...]
    other: Attempt


async def find_surroundings(attempt: Attempt, spec: Spec, attempts: Attempts) -> Surroundings:
    """Waits while the other job's tree is being unpacked. Raises NotRun."""
    while not attempt.stop_reason:
        other = _find(spec.beside, attempts)
        if other and other.claim.seat:  # A turn runs in its session's process.
            other = _find(other.claim.seat.host, attempts)
        if not (other and other.spec):
            message = f"job {spec.beside}, which it was to run beside, has ended"
            raise outcomes.NotRun(Outcome(State.FAILED, "bad_cwd", message))
        if other.cwd is not None:
            if not spec.operation:  # The job's variables could break the worker's Python.
                spec = replace(spec, env=other.variables | spec.env, inherited=other.spec.inherited)
                spec = replace(spec, run_as=spec.run_as or other.spec.run_as)
                _share_gpus(attempt, other)
            return Surroundings(spec, os.fsdecode(other.cwd), other.booking.gpus, other)
        await asyncio.sleep(_LOOK_EVERY)
    raise outcomes.NotRun(attempt.stop_reason)


def _share_gpus(attempt: Attempt, other: Attempt) -> None:
    """It may outlast the other job, whose GPUs must then not go to a third."""
    if other.booking.gpus and attempt.booking is NOTHING:
        attempt.booking = other.booking
        attempt.booking.users += 1


def _find(job_id: str | None, attempts: Attempts) -> Attempt | None:
    """Its latest attempt."""
    found = [each for each in attempts if each.job == job_id]
    return attempts[max(found)] if found else None
