"""The worker's handle on one keeper."""

import asyncio
import errno
import os
import signal
import socket
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from farhand_worker.faults.owner import NOBODY, current_owner
from farhand_worker.keeper.channel import Ended, Launch, Message, Receiver, pack

_SOCKET, _RIGHTS = socket.SOL_SOCKET, socket.SCM_RIGHTS


class Unstartable(NamedTuple):
    culprit: str
    errno: int

    @property
    def error(self) -> OSError:
        return OSError(self.errno, os.strerror(self.errno))


class KeeperDied(NamedTuple):
    pass


Ending = Ended | Unstartable | KeeperDied


class Done(NamedTuple):
    """What a step has returned. The descriptors are the receiver's to close."""

    result: Any
    descriptors: list[int]


class Observer(Protocol):
    def on_start(self, pid: int) -> None: ...

    def on_exit(self) -> None:
        """The command has exited before the rest of its processes."""

    def on_pause(self, number: int, requested: bool) -> None: ...

    def on_resume(self) -> None: ...


class Keeper:
    is_workers_child = False  # Or it is the fork server's.

    def __init__(self, connection: socket.socket, on_death: Callable[["Keeper"], None]) -> None:
        connection.setblocking(False)
        self.pid: int | None = None
        self.alive = True
        self._loop = asyncio.get_running_loop()
        self._connection = connection
        self._receiver = Receiver(connection)
        self._on_death = on_death
        self._unsent = bytearray()
        self._has_view = False
        self._base_env: dict[bytes, bytes] | None = None
        self._awaiting_answers: deque[Callable[[str], None]] = deque()
        self._ending: asyncio.Future[Ending] | None = None
        # If its job has left processes in the background: done when they have gone.
        self.background: asyncio.Future[Ending] | None = None
        self._observer: Observer | None = None
        self._steps: deque[asyncio.Future[Done]] = deque()
        self._owner = NOBODY
        # The keeper outlives its first job, so faults in this reader must not go to that job.
        NOBODY.call(self._loop.add_reader, connection.fileno(), self._receive)

    def run(
        self, launch: Launch, descriptors: list[int], fence: float, observer: Observer | None
    ) -> asyncio.Future[Ending]:
        self._ending = self._loop.create_future()
        self._observer, self._owner = observer, current_owner()
        fields: list[object] = [*launch]
        if launch.base_env is self._base_env:
            fields[1] = None
        self._base_env, self._has_view = launch.base_env, bool(launch.view)
        self._send(("run", fields, fence), descriptors)
        return self._ending

    @property
    def is_reusable(self) -> bool:
        """Whether it is alive, and free of its last job and of all that came with it."""
        if self._ending is None or self._steps:
            return self.alive and not self._steps
        if not self._ending.done() or self._ending.cancelled() or self._has_view:
            return False
        ending = self._ending.result()
        return self.alive and (not isinstance(ending, Ended) or ending.reusable)

    def guard(self, *folders: str) -> None:
        """In place of a job: remove these folders when the worker has gone."""
        self._write(pack(("guard", folders)))

    def oversee(self, namespace: int, cgroups: list[str]) -> None:
        """Before any job: have it join these cgroups, and become root in this user namespace."""
        self._send(("oversee", cgroups), [namespace])

    def perform(
        self, step: str, *arguments: object, descriptors: Sequence[int] = ()
    ) -> asyncio.Future[Done]:
        """In place of a job: one of `keeper/steps.py`. The future raises OSError."""
        if not self.alive:
            raise OSError(errno.ESRCH, "its keeper has died")
        self._send(("step", step, arguments), list(descriptors))
        self._steps.append(done := self._loop.create_future())
        return done

    def discard(self, outputs: list[int], also_open: list[int]) -> None:
        """Have it read these from now on, so that their writers neither block nor get EPIPE."""
        if self.alive and outputs:
            self._send(("discard", len(outputs)), outputs + also_open)

    def hold_input(self, writer: int) -> None:
        """Have it keep a job's stdin open until `close_input`, even if the worker dies."""
        if self.alive:
            self._send(("hold_input",), [writer])

    def close_input(self) -> None:
        self._write(pack(("close_input",)))

    def dismiss(self) -> None:
        self._write(pack(("dismiss",)))
        self.close()

    def ask(self, request: Message, on_answer: Callable[[str], None]) -> None:
        self._awaiting_answers.append(on_answer)
        self._write(pack(request))

    def stop(self, grace: float) -> None:
        self._write(pack(("stop", grace)))
        self.wake()

    def move_fence(self, deadline: float) -> None:
        self._write(pack(("fence", deadline)))

    def wake(self) -> None:
        """Undo a SIGSTOP, which a job can send to its parent."""
        if self.alive and self.pid:
            with suppress(OSError):
                os.kill(self.pid, signal.SIGCONT)

    def close(self) -> None:
        """The keeper then kills what it keeps, and exits."""
        if self.alive:
            self.alive = False
            self._loop.remove_reader(self._connection.fileno())
            self._loop.remove_writer(self._connection.fileno())
            self._connection.close()
            while self._steps:
                self._fail_step(errno.ESRCH if self.pid else errno.EAGAIN, "its keeper has died")

    def _send(self, message: Message, descriptors: list[int]) -> None:
        data, attached = pack(message), (_SOCKET, _RIGHTS, array("i", descriptors))
        try:
            sent = self._connection.sendmsg((data,), (attached,))
        except ConnectionError:
            return  # Reading will find that it has died.
        if sent < len(data):
            self._write(data[sent:])

    def _write(self, data: bytes) -> None:
        if data and self.alive:
            self._unsent += data
            self._flush()

    def _flush(self) -> None:
        try:
            del self._unsent[: self._connection.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._connection.fileno(), self._flush)
        else:
            self._loop.remove_writer(self._connection.fileno())

    def _receive(self) -> None:
        # Until nothing is left: if a keeper dies with messages unread, uvloop calls only once more.
        while self.alive:
            try:
                self._receiver.read()
            except BlockingIOError:
                return
            except EOFError:
                self.close()
                self._on_death(self)
                # A keeper says hello before it reads a job. Without that, its fork has failed.
                self._end(KeeperDied() if self.pid else Unstartable("keeper", errno.EAGAIN))
            while messages := self._receiver.messages:
                self._owner.call(self._handle, messages.popleft())

    def _handle(self, message: Message) -> None:
        match message:
            case ("ended", fields):
                self._end(Ended._make(fields))
            case ("hello", pid):
                self.pid = pid
            case ("answer", text):
                self._awaiting_answers.popleft()(text)
            case ("started", pid) if self._observer:
                self._observer.on_start(pid)
            case ("exited",) if self._observer:
                self._observer.on_exit()
            case ("paused", number, requested) if self._observer:
                self._observer.on_pause(number, requested)
            case ("resumed",) if self._observer:
                self._observer.on_resume()
            case ("unstartable", culprit, number):
                self._end(Unstartable(culprit, number))
                self._fail_step(number, os.strerror(number))
            case ("left", fields):
                self._end(Ended._make(fields))
                self._ending = self.background = self._loop.create_future()
            case ("done", result):
                self._end_step(result)
            case ("failed", number, text):
                self._fail_step(number, text)

    def _end_step(self, result: object) -> None:
        descriptors, self._receiver.descriptors = self._receiver.descriptors, []
        if self._steps and not (done := self._steps.popleft()).cancelled():
            done.set_result(Done(result, descriptors))
        else:
            for descriptor in descriptors:
                os.close(descriptor)

    def _fail_step(self, number: int, text: str) -> None:
        if self._steps and not (done := self._steps.popleft()).cancelled():
            done.set_exception(OSError(number, text))

    def _end(self, ending: Ending) -> None:
        self._observer, self._owner = None, NOBODY
        if self._ending is not None and not self._ending.done():
            self._ending.set_result(ending)
