"""`farhand run`: stands in for a remote job on this machine."""

import asyncio
import errno
import os
import select
import signal
import stat
import time
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any

import click

from farhand import (
    AsyncClient,
    AsyncJob,
    FarhandError,
    Finished,
    Gap,
    Output,
    RedisUnavailable,
    RequestRefused,
    Started,
    State,
)
from farhand.cli.exit_status import OWN_FAILURE, exit_status, explain
from farhand.cli.queued import why_queued
from farhand.cli.screen import DESCRIPTORS, STDERR, STDOUT, notice, say
from farhand.cli.sink import Sink

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SECOND_SIGNAL_WITHIN = 2.0
_EXPLAIN_AFTER = 2.0
# After a signal has ended the job, how long a reader may block us before its output is dropped.
_BLOCKED_PATIENCE = 2.0


def run_in_foreground(url: str | None, command: str | list[str], options: dict[str, Any]) -> int:
    async def run() -> int:
        async with AsyncClient(url) as fleet:
            foreground = Foreground(fleet)
            status = await foreground.run(command, options)
        if foreground.last_signal == signal.SIGINT and status == 128 + signal.SIGINT:
            raise click.Abort
        return status

    return asyncio.run(run())


class Foreground:
    def __init__(self, fleet: AsyncClient) -> None:
        self._fleet = fleet
        self._job: AsyncJob | None = None
        self._sink = Sink(self._on_write_error)
        self._main = asyncio.current_task()
        self._errands: set[asyncio.Task[None]] = set()
        self.last_signal: int | None = None
        self._signalled_at: float | None = None
        self._killed_at: float | None = None
        self._early_exit: int | None = None
        self._output_lost = self._pipe_broken = False

    async def run(self, command: str | list[str], options: dict[str, Any]) -> int:
        for number in _FORWARDED:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        try:
            async with self._fleet.stream(command, **options) as self._job:
                self._mention_unread_input()
                self._run_errand(self._explain_delay(self._job))
                await self._relay_output(self._job)
                status = await self._job.status()
            if explanation := explain(status):
                self._say(explanation)
            await self._sink.flush()
            return OWN_FAILURE if self._output_lost else exit_status(status)
        except asyncio.CancelledError:
            if self._early_exit is None:
                raise
            return self._early_exit
        except FarhandError:
            await self._sink.flush()
            raise
        finally:
            for errand in self._errands:
                errand.cancel()

    async def _relay_output(self, job: AsyncJob) -> None:
        async with aclosing(job.events(follow=True)) as events:
            async for event in events:
                match event:
                    case Output():
                        self._sink.put(DESCRIPTORS[event.stream], event.data)
                        await self._sink.keep_pace()
                    case Gap():
                        self._output_lost = True
                        self._say(f"{event.bytes} bytes of {event.stream} were dropped here")
                    case Started(attempt=attempt) if attempt > 1:
                        self._say(f"job {job.id}: attempt {attempt} has started on {event.worker}")
                    case Finished(final=False):
                        self._announce_retry(job, event)
                    case Finished(leftovers=leftovers) if leftovers and os.isatty(STDERR):
                        self._say(f"ended {leftovers} processes that the command left running")

    def _announce_retry(self, job: AsyncJob, event: Finished) -> None:
        # If the user ended the attempt, the same must end the job while it waits for the next.
        if self.last_signal or self._pipe_broken:
            return self._run_errand(job.send_signal(self.last_signal or signal.SIGTERM))
        cause = event.message or event.signal or f"exit code {event.exit_code}"
        return self._say(f"job {job.id}: attempt {event.attempt} {event.state} ({cause}); retrying")

    def _on_signal(self, number: int) -> None:
        now, before = time.monotonic(), self._signalled_at
        self._signalled_at = now
        soon = before is not None and now - before < _SECOND_SIGNAL_WITHIN
        repeated, self.last_signal = number == self.last_signal, number
        if soon and repeated and number == signal.SIGHUP:
            pass  # A closing terminal sends two: the shell's and the kernel's.
        elif self._job is None:
            self._leave(128 + number)
        elif self._killed_at is not None:
            if now - self._killed_at > _SECOND_SIGNAL_WITHIN:
                say(f"job {self._job.id} has not confirmed its end")
                os._exit(OWN_FAILURE)
        elif soon:
            self._killed_at = now
            self._run_errand(self._kill(self._job))
        else:
            self._run_errand(self._forward(self._job, number))

    async def _forward(self, job: AsyncJob, number: int) -> None:
        with suppress(RequestRefused):
            while True:
                try:
                    await job.send_signal(number)
                    break
                except RedisUnavailable:
                    await asyncio.sleep(1)
        # A local process would not outlive a fatal signal because its reader is slow.
        status = (await (await self._fleet.job(job.id)).wait(output=False)).status
        if status.signal:
            while self._sink.blocked_for < _BLOCKED_PATIENCE:
                await asyncio.sleep(0.1)
            if select.select([], [STDERR], [], 0)[1]:
                say(f"job {job.id} died of {status.signal}; `farhand logs` has the unread output")
            self._leave(exit_status(status))

    async def _kill(self, job: AsyncJob) -> None:
        try:
            await job.kill(grace=0)
        except RedisUnavailable as error:
            say(f"job {job.id} may still be running: {error}")
            os._exit(OWN_FAILURE)

    def _on_write_error(self, descriptor: int, error: OSError) -> None:
        assert self._job is not None
        if error.errno == errno.EPIPE:
            self._pipe_broken = True
            self._run_errand(self._job.break_pipe("stdout" if descriptor == STDOUT else "stderr"))
        elif self._signalled_at is None:  # After a hang-up the terminal has gone, as expected.
            say(f"cannot write the output of job {self._job.id}: {error.strerror}")
            self._leave(OWN_FAILURE)

    async def _explain_delay(self, job: AsyncJob) -> None:
        await asyncio.sleep(_EXPLAIN_AFTER)
        while (status := await job.status()).due_at:
            due_in = (status.due_at - datetime.now(UTC)).total_seconds()
            await asyncio.sleep(max(due_in, 0) + _EXPLAIN_AFTER)
        if status.state == State.QUEUED:
            cause = why_queued(status, await self._fleet.workers())
            self._say(f"job {job.id} is still queued: {cause}")

    def _mention_unread_input(self) -> None:
        found = os.fstat(0)
        has_data = stat.S_ISFIFO(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size)
        if has_data and os.isatty(STDERR):
            self._say("the job does not get this input: its stdin is /dev/null")

    def _leave(self, status: int) -> None:
        if self._early_exit is None and self._main:
            self._early_exit = status
            self._main.cancel()

    def _run_errand(self, errand: Coroutine[Any, Any, None]) -> None:
        async def quietly() -> None:
            with suppress(FarhandError):  # Whatever went wrong, the main task meets it too.
                await errand

        task = asyncio.create_task(quietly())
        self._errands.add(task)
        task.add_done_callback(lambda task: errand.close())

    def _say(self, message: str) -> None:
        self._sink.put(STDERR, notice(message))
