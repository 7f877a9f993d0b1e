"""Runs commands and the worker's operations in a workspace. They need no slot, and leave no job."""

import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import IO, Any, TypeVar

import msgspec
from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.job import AsyncJob
from farhand.aio.scope import Scope
from farhand.aio.submit import launch_held
from farhand.results.text import printable
from farhand.submission.keywords import JobOptions
from farhand.submission.options import Command, build_submissions
from farhand_protocol.model.errors import FarhandError, RequestRefused
from farhand_protocol.model.events import Event, Gap, Notice, Output
from farhand_protocol.model.frames import HEADER, PIECE, frame_size, pack_frame, unpack_frame
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.states import State
from farhand_protocol.model.submission import READING_OPERATIONS, Submission
from farhand_protocol.store.payload import HARD_LIMIT, encode_spec

T = TypeVar("T")

# Seconds. A worker that is online takes such a job at once.
QUEUE_TIMEOUT = 30
_STDERR_KEPT = 4096


def without_slot(
    backend: Backend, workspace: str, command: Command, options: JobOptions
) -> Submission:
    options = options | {"workspace": workspace, "queue_timeout": QUEUE_TIMEOUT}
    [job] = build_submissions([command], options, backend.caller(), backend.limits)
    return replace(job, record=replace(job.record, slotless=1))


@asynccontextmanager
async def run_unlisted(
    backend: Backend, submission: Submission, *, waits_at_once: bool = False
) -> AsyncIterator[AsyncJob]:
    """The job loses no output. It is killed if need be, and removed, when the block ends."""
    try:
        async with launch_held(backend, submission, None, None, waits_at_once=waits_at_once) as job:
            yield job
    finally:
        backend.store.remove_soon(submission.id)


@asynccontextmanager
async def operation(
    backend: Backend, workspace: str, name: str, run_as: str | None = None, **keywords: object
) -> AsyncIterator["Channel"]:
    """Run the worker's `workspaces/operations/<name>.py`. The keywords must be small, and JSON.

    Leaving the block waits for its end. Its failure raises `RequestRefused`, with its message.
    """
    argv = ["workspace", name, json.dumps(keywords)]
    job = without_slot(backend, workspace, argv, {"stdin": True})
    data = encode_spec(Spec(argv, stdin=True, operation=True, grace=1, run_as=run_as), HARD_LIMIT)
    job = replace(job, record=replace(job.record, only_reads=+(name in READING_OPERATIONS)))
    # If this client dies, the operation must not wait for it for ever with the workspace locked.
    lease = Scope(backend, max(backend.limits.hold_timeout, 1))
    try:
        async with (
            run_unlisted(backend, lease.enrol(replace(job, data=data))) as running,
            aclosing(running.events(follow=True)) as events,
        ):
            yield (channel := Channel(running, events, f"workspace {workspace}"))
            await channel.wait()
    finally:
        lease.stop_renewing()


def log_notice(event: Event | None) -> None:
    """For a job that nobody else reads."""
    if isinstance(event, Notice):
        logging.getLogger("farhand").warning("%s", printable(event.message))


class Channel:
    """The client's end of a conversation with an operation."""

    def __init__(self, job: AsyncJob, events: AsyncGenerator[Event], subject: str) -> None:
        self._job = job
        self._events = events
        self._subject = subject  # What its errors start with.
        self._stdout, self._stderr = bytearray(), b""

    async def send(self, message: object) -> None:
        try:
            await self._job.write(pack_frame(message))
        except RequestRefused:
            await self.wait()  # It has ended, and its own reason says more.
            raise

    async def receive(self) -> Any:
        """It comes from a folder that jobs can write, so check it before you trust it."""
        received = self._stdout
        while len(received) < (end := HEADER + frame_size(received)):
            if not await self._read():
                await self.wait()
                raise FarhandError(f"{self._subject}: its worker's answer is cut short")
        body = received[HEADER:end]
        del received[:end]
        with suppress(ValueError, RecursionError):
            return unpack_frame(body)
        raise FarhandError(f"{self._subject}: its worker's answer is damaged")

    async def receive_as(self, kind: type[T]) -> T:
        try:
            return msgspec.convert(await self.receive(), kind)
        except msgspec.ValidationError as error:
            raise RequestRefused(f"the workspace's answer is damaged: {error}") from None

    async def send_file(self, file: IO[bytes]) -> None:
        """From where it stands to its end."""
        while piece := file.read(PIECE):
            await self.send(piece)
        await self.send(None)

    async def receive_file(self, file: IO[bytes]) -> None:
        while isinstance(piece := await self.receive(), bytes):
            file.write(piece)
        file.flush()

    async def wait(self) -> None:
        while await self._read():
            pass
        status = await self._job.status()
        self._job._kill_on_leaving = False
        if status.state != State.SUCCEEDED:
            last_line = self._stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = status.message or last_line or f"the operation ended as {status.state}"
            raise RequestRefused(f"{self._subject}: {cause}")

    async def _read(self) -> bool:
        match event := await anext(self._events, None):
            case Output(stream="stdout", data=data):
                self._stdout += data
            case Output(data=data):
                self._stderr = (self._stderr + data)[-_STDERR_KEPT:]
            case Gap():
                raise FarhandError(f"{self._subject}: Redis lost part of the answer")
        log_notice(event)
        return event is not None
