"""A session's process: an execution whose stdin and stdout belong to a dialect."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.spec import Spec
from farhand_worker.diagnosis.files import Streams, identify
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.execution import Execution
from farhand_worker.keeper.channel import Launch
from farhand_worker.process.pipes import Pipes, open_stdin, write_all
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sessions.children import Children


class ProcessListener(Protocol):
    def on_start(self) -> None: ...

    def on_stdout(self, data: bytes) -> None: ...

    def on_pause_change(self, number: int | None) -> None:
        """With the signal that stopped the process, or None when it is continued."""


class SessionProcess(Execution):
    children: Children  # From its start on.

    def __init__(
        self, attempt: Attempt, spec: Spec, pool: KeeperPool, listener: ProcessListener
    ) -> None:
        super().__init__(attempt, spec, pool)
        self._listener = listener
        self._stdin: int | None = None
        self._unsent = bytearray()
        self._sending: asyncio.Task[None] | None = None
        self._stopped_for: Outcome | None = None
        self.pid: int | None = None
        # What must be over before the processes that it leaves behind are ended.
        self.linger: Callable[[], Awaitable[None]] | None = None

    @property
    def is_listening(self) -> bool:
        return self.pid is not None and self._stdin is not None

    @property
    def is_paused(self) -> bool:
        return self._paused

    @property
    def unsent(self) -> int:
        """How many bytes wait behind the write that is under way."""
        return len(self._unsent)

    async def run(self, launch: Launch) -> Outcome:
        try:
            outcome = await super().run(launch)
        finally:
            if self.pid is not None:
                self.children.set_busy(False)
        # It can exit at the end of its stdin before its keeper has heard of the stop.
        if self._stopped_for and outcome.reason in (None, "exit_code", "signal"):
            return outcomes.overrule(outcome, self._stopped_for)
        return outcome

    def write(self, data: bytes) -> None:
        if self._stdin is None:
            return
        if self._sending is None:
            with suppress(OSError):
                data = data[os.write(self._stdin, data) :]
        if data:
            self._unsent += data
            self._sending = self._sending or self.owner.start_task(self._send_the_rest(self._stdin))

    def stop(self, grace: float | None) -> None:
        if self._stdin is not None:
            self._stopped_for = self._attempt.stop_reason
        self._close_stdin()  # An interactive bash ignores TERM, but not this.
        super().stop(grace)

    def on_start(self, pid: int) -> None:
        self.pid = pid
        self.children = Children(self._attempt, self.keeper.pid or -1, pid)
        self._listener.on_start()

    def on_exit(self) -> None:
        super().on_exit()
        if self.linger:
            self._close_stdin()
            self.owner.start_task(self._stop_after(self.linger))
        else:
            self.stop(None)  # A caller is waiting, so what it has left gets no time to linger.

    def on_pause(self, number: int, requested: bool) -> None:
        super().on_pause(number, requested)
        self._listener.on_pause_change(number)

    def on_resume(self) -> None:
        super().on_resume()
        self._listener.on_pause_change(None)

    def _open_streams(self, jobs_ends: list[int]) -> list[int]:
        stdout = Pipes(lambda _, data: self._listener.on_stdout(data))
        self._at_end.callback(self._output.pipes.read_now)
        self._at_end.callback(self._listener.on_stdout, b"\n")  # A last line without one counts.
        self._at_end.callback(stdout.drain_and_close)
        self._at_end.callback(self._close_stdin)
        stdout.open("stdout", jobs_ends)
        self._output.pipes.open("stderr", jobs_ends)
        self._stdin = open_stdin(jobs_ends)
        stdin, output = identify(os.fstat(self._stdin)), identify(os.fstat(jobs_ends[0]))
        self._streams = Streams(stdin, frozenset([output]))
        return jobs_ends

    async def _stop_after(self, linger: Callable[[], Awaitable[None]]) -> None:
        await linger()
        self.stop(None)

    async def _send_the_rest(self, descriptor: int) -> None:
        with suppress(OSError):  # It has closed its stdin, and a turn will learn why.
            while data := bytes(self._unsent):
                self._unsent.clear()
                await write_all(descriptor, data)
        self._sending = None

    def _close_stdin(self) -> None:
        if self._sending:
            self._sending.cancel()
        if self._stdin is not None:
            asyncio.get_running_loop().remove_writer(self._stdin)
            os.close(self._stdin)
            self._stdin = None
