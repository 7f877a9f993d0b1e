"""Fetches the files that a worker keeps for an ended job.

A job without a slot prints their archive there, so it travels with the backpressure of any output.
"""

from contextlib import aclosing, suppress
from typing import IO

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.operations.hold import Holder
from farhand.aio.operations.read_events import read_pages
from farhand.aio.operations.tracking import tracking
from farhand.aio.operations.wait import wait_until_ended
from farhand.submission.options import build_submissions
from farhand_protocol.model.cursor import Cursor
from farhand_protocol.model.errors import FarhandError, RequestRefused
from farhand_protocol.model.events import Gap, Output
from farhand_protocol.model.names import new_id
from farhand_protocol.model.requests import Kill
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.states import State
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.submission import Submission
from farhand_protocol.model.units import MIB
from farhand_protocol.store.payload import HARD_LIMIT, encode_spec

_QUEUE_TIMEOUT = 30  # In seconds. A worker that is online takes such a job at once.


async def fetch_kept(
    backend: Backend, job: JobStatus, disk: str, name: str, file: IO[bytes]
) -> None:
    store, holder = backend.store, Holder(backend, None)
    problem = f"cannot get the files that job {job.id} left on worker {job.worker}"
    submission = _sender(backend, disk, name)
    try:
        [sender] = await store.submit([submission], holder.hold)
    except RequestRefused:
        raise RequestRefused(
            f"{problem}: it is not online. It keeps them for a day from the job's end; start it "
            f"with the same --data, and run `farhand get {job.id}` again"
        ) from None
    holder.begin(sender)
    status = None
    try:
        reading = read_pages(backend, sender, cursor := Cursor(), follow=True)
        async with tracking(backend, submission), aclosing(reading) as pages:
            async for page in pages:
                for event in page.events:
                    if isinstance(event, Gap):
                        raise FarhandError(f"{problem}: Redis lost part of them; try again")
                    if isinstance(event, Output) and event.stream == "stdout":
                        file.write(event.data)
                holder.advance(cursor, page)
        status = page.status
    finally:
        holder.release()
        if status is None:
            with suppress(FarhandError):
                await store.request(sender, new_id(), Kill(0), retry_for=0)
                await wait_until_ended(backend, [sender])
        store.remove_soon(sender)
    if status.state != State.SUCCEEDED:
        raise RequestRefused(f"{problem}: {status.message or 'it cannot read them'}")


def _sender(backend: Backend, disk: str, name: str) -> Submission:
    argv = ["get", "kept", name]
    [job] = build_submissions([argv], {"queue_timeout": _QUEUE_TIMEOUT}, None, backend.limits)
    return replace(
        job,
        data=encode_spec(Spec(argv, operation=True, max_output=MIB), HARD_LIMIT),
        record=replace(job.record, slotless=1, disk=disk),
    )
