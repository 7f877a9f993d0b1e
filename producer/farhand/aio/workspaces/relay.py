"""The client's end of a relay: one job on the worker that carries a forward's connections.

Its messages are those of the worker's `workspaces/operations/forward.py`.
"""

import asyncio
import itertools
import json
import logging
import socket
import time
from contextlib import aclosing, suppress

from farhand.aio.backend import Backend
from farhand.aio.job import AsyncJob
from farhand.aio.scope import Scope
from farhand.aio.workspaces.channel import Channel, run_unlisted
from farhand.aio.workspaces.place import Place
from farhand.results.text import printable
from farhand.submission.keywords import JobOptions
from farhand_protocol.connection.multiplexing import Message, Stream, Value
from farhand_protocol.model.errors import FarhandError, RequestRefused
from farhand_protocol.model.frames import pack_frame

# With `max_output` 0, Redis drops what the reader has had.
_OPTIONS: JobOptions = {"stdin": True, "max_output": 0, "grace": 1}
# Seconds. A relay that stayed for longer without a connection would keep its workspace in use.
_LINGER = 2.0
_LOOK_EVERY = 0.5

log = logging.getLogger("farhand")


class RelayGone(FarhandError):
    """It has ended before it took the connection, so another may take that."""


class Relay:
    def __init__(self, backend: Backend, place: Place, port: int, scope: Scope) -> None:
        self._backend, self._place, self._port, self._scope = backend, place, port, scope
        self._numbers = itertools.count()
        self._streams: dict[int, Stream] = {}
        self._answers: dict[int, asyncio.Future[Value]] = {}  # To `open`: why it failed, or None.
        self._outbox, self._has_mail = bytearray(), asyncio.Event()
        self._used_at = 0.0
        self._is_ready = self._is_ending = False
        self._has_begun = asyncio.Event()  # It is ready, or never will be.
        self._failure: FarhandError | None = None
        self.takes_connections = True
        self.task = asyncio.create_task(self._run())

    async def wait_until_ready(self) -> None:
        await self._has_begun.wait()
        if not self._is_ready:
            raise self._failure or FarhandError(f"{self._place}: the forward has been closed")

    async def carry(self, peer: socket.socket) -> None:
        """Until the connection has ended. If this raises, nothing has been read from it."""
        await self.wait_until_ready()
        if not self.takes_connections:
            raise self._gone()
        number = next(self._numbers)
        self._streams[number] = stream = Stream(number, self._send)
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        try:
            self._send((number, "open", None))
            if (refusal := await answer) is not None:
                cause = printable(f"{refusal!s:.200}")
                raise RequestRefused(
                    f"{self._place}: cannot connect to port {self._port} on its worker: {cause}"
                )
            await stream.carry(peer)
            self._used_at = time.monotonic()
        finally:
            del self._streams[number]
            self._answers.pop(number, None)

    def close(self) -> None:
        """`task` then ends once the job has been removed."""
        if not self._is_ending:  # Cancelling that would leave the job listed.
            self.task.cancel()

    def _send(self, message: Message) -> None:
        self._outbox += pack_frame(message)
        self._has_mail.set()

    async def _run(self) -> None:
        argv = ["workspace", "forward", json.dumps({"port": self._port})]
        try:
            submission = self._place.submission(self._backend, argv, _OPTIONS, operation=True)
            async with (
                run_unlisted(self._backend, self._scope.enrol(submission)) as job,
                aclosing(job.events(follow=True)) as events,
            ):
                await self._converse(job, Channel(job, events, str(self._place)))
        except FarhandError as error:
            self._failure = self._failure or error
        finally:
            self._end()

    async def _converse(self, job: AsyncJob, channel: Channel) -> None:
        try:
            await channel.receive()
            self._is_ready, self._used_at = True, time.monotonic()
            self._has_begun.set()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(it) for it in (self._read(channel), self._write(job))]
                await self._wait_until_unused(job)
                self.takes_connections = False
                for task in tasks:
                    task.cancel()
        except* FarhandError as errors:
            self._failure = next(it for it in errors.exceptions if isinstance(it, FarhandError))
            if self._streams:
                log.warning("%s", self._failure)
        finally:
            self._end()  # Before the job is killed, which may take long.

    async def _read(self, channel: Channel) -> None:
        while True:
            match await channel.receive():
                case [int(number), "opened" | "refused", str() | None as refusal]:
                    if (answer := self._answers.pop(number, None)) and not answer.done():
                        answer.set_result(refusal)
                    elif refusal is None:  # That connection has gone to another relay.
                        self._send((number, "reset", None))
                case [int(number), str(kind), value]:
                    if stream := self._streams.get(number):  # Or it crossed the connection's end.
                        stream.deliver(kind, value)
                case _:
                    raise FarhandError(f"{self._place}: its worker's answer is damaged")

    async def _write(self, job: AsyncJob) -> None:
        with suppress(RequestRefused):  # The job has ended, and its output says why.
            while await self._has_mail.wait():
                self._has_mail.clear()
                mail, self._outbox = bytes(self._outbox), bytearray()
                await job.write(mail)

    async def _wait_until_unused(self, job: AsyncJob) -> None:
        while self._streams or (
            self.takes_connections and time.monotonic() < self._used_at + _LINGER
        ):
            await asyncio.sleep(_LOOK_EVERY)
            if self._answers or not self._streams:
                with suppress(FarhandError):  # The job outlasts an outage of Redis.
                    state = await self._backend.store.workspaces.track(job.id)
                    # The open connections stay, since a silent worker may come back.
                    if state == "silent" or (state == "leaving" and not self._streams):
                        self._turn_away()

    def _turn_away(self) -> None:
        self.takes_connections = False
        while self._answers:
            if not (answer := self._answers.popitem()[1]).done():
                answer.set_exception(self._gone())

    def _end(self) -> None:
        self._is_ending = True
        self._has_begun.set()
        self._turn_away()
        for stream in self._streams.values():
            stream.deliver("reset", None)

    def _gone(self) -> RelayGone:
        return RelayGone(self._failure or f"{self._place}: its worker does not answer")
