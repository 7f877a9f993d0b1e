"""One stay in a job's foreground: its output here, this terminal's keys and signals there."""

import asyncio
import errno
import os
import signal
import stat
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from datetime import UTC, datetime
from functools import partial

from farhand import (
    AsyncClient,
    AsyncJob,
    Event,
    FarhandError,
    Finished,
    Gap,
    Notice,
    Output,
    Paused,
    RedisUnavailable,
    Resumed,
    Started,
    State,
)
from farhand.cli.foreground.context import Context, Role
from farhand.cli.foreground.escapes import ScreenModes, without_queries
from farhand.cli.foreground.job_control import JobControl
from farhand.cli.foreground.keyboard import Keyboard
from farhand.cli.foreground.password import ask_for_password
from farhand.cli.foreground.piped_input import send_piped_input
from farhand.cli.foreground.signals import Signals
from farhand.cli.foreground.sink import Sink
from farhand.cli.foreground.terminal import Mode, has_controlling_terminal
from farhand.cli.render.exit_status import OWN_FAILURE, exit_status, explain
from farhand.cli.render.screen import DESCRIPTORS, STDERR, STDIN, STDOUT, say, terminal_size

_EXPLAIN_AFTER = 2.0
_REPLAY = "64k"
_FINAL_FLUSH_TIMEOUT = 0.5


class Attachment:
    def __init__(self, fleet: AsyncClient, role: Role) -> None:
        self._context = Context(fleet, role, Sink(self._on_write_error))
        self._signals = Signals(self._context)
        self._job_control = JobControl(self._context)
        self._screen = ScreenModes()
        self._tty = self._stdin = False
        self._has_announced_retry = self._output_lost = self._pipe_broken = False

    @property
    def was_interrupted(self) -> bool:
        return self._signals.last == signal.SIGINT

    @property
    def on_askpass(self) -> Callable[[str], Awaitable[str | None]] | None:
        return partial(ask_for_password, self._context) if has_controlling_terminal() else None

    async def run(
        self,
        opening: AbstractAsyncContextManager[AsyncJob],
        *,
        tty: bool,
        stdin: bool,
        watch: float | None = None,
        out: str | None = None,
    ) -> int:
        context, self._tty, self._stdin = self._context, tty, stdin
        self._signals.install()
        self._job_control.install()
        try:
            async with opening as context.job:
                context.has_job = True
                if watch:
                    context.start_task(self._report_progress(watch))
                await self._relay()
                if out is None:
                    # Together, so that letting go of the ended job takes no round trip of its own.
                    status, _ = await asyncio.gather(context.job.status(), context.job.detach())
                else:  # While it is held, `rm` and retention leave its files alone.
                    status = await context.job.status()
                self._put_screen_back()
                if explanation := explain(status):
                    context.say(explanation)
                elif status.kept and os.isatty(STDERR):
                    context.say(
                        f"its worker keeps its new files for a day: farhand get {status.id}"
                    )
                if out is not None and status.collected:
                    await context.job._get_collected(out)
            await context.sink.flush()
            return OWN_FAILURE if self._output_lost else exit_status(status)
        except asyncio.CancelledError:
            if context.early_exit is None:
                raise
            return context.early_exit
        except FarhandError:
            await context.sink.flush()
            raise
        finally:
            context.cancel_tasks()
            self._put_screen_back()
            with suppress(TimeoutError):
                await asyncio.wait_for(context.sink.flush(), _FINAL_FLUSH_TIMEOUT)
            context.terminal.close()
            if context.exit_message:
                say(context.exit_message)

    async def _relay(self) -> None:
        context = self._context
        if self._stdin and not os.isatty(STDIN):
            context.start_task(send_piped_input(context, then_close=self._ends_input()))
        context.start_task(self._explain_delay())
        cursor = None if context.role == Role.OWNER else await self._replay()
        async with aclosing(context.job.events(since=cursor, follow=True)) as events:
            async for event in events:
                self._handle(event)
                await context.sink.keep_pace()

    def _ends_input(self) -> bool:
        """An `attach` with /dev/null for stdin must not end the job's input for everyone."""
        mode = os.fstat(STDIN).st_mode
        return self._context.role == Role.OWNER or not (self._tty or stat.S_ISCHR(mode))

    async def _replay(self) -> str | None:
        """Show the tail, and return the cursor after it."""
        job, cursor = self._context.job, None
        async for event in job.events(tail=_REPLAY):
            cursor = event.cursor
            if isinstance(event, Output):
                self._show(event, without_queries(event.data) if self._tty else event.data)
        status = await job.status()
        if status.state in (State.RUNNING, State.PAUSED):
            self._begin()
        if status.state == State.PAUSED:
            self._job_control.is_paused = True
            self._job_control.mention_pause()
        return cursor

    def _handle(self, event: Event) -> None:
        context, job = self._context, self._context.job
        match event:
            case Output():
                self._show(event, event.data)
            case Gap():
                self._output_lost = True
                context.say(f"{event.bytes} bytes of {event.stream} were dropped here")
            case Started():
                if event.attempt > 1 and self._has_announced_retry:
                    context.say(
                        f"job {job.id}: attempt {event.attempt} has started on {event.worker}"
                    )
                self._begin()
            case Paused():
                self._job_control.on_paused(event)
            case Resumed():
                self._job_control.on_resumed()
            case Notice():
                context.say(f"job {job.id}: {event.message}")
            case Finished(final=False) if event.reason != "session_gone":
                self._has_announced_retry = True
                self._announce_retry(event)
            case Finished(leftovers=leftovers) if leftovers and os.isatty(STDERR):
                context.say(f"ended {leftovers} processes that the command left running")

    def _show(self, event: Output, data: bytes) -> None:
        if self._tty:
            self._screen.note(data)
        self._context.sink.put(DESCRIPTORS[event.stream], data)

    def _put_screen_back(self) -> None:
        if os.isatty(STDOUT):
            self._context.sink.put(STDOUT, self._screen.undo())

    def _begin(self) -> None:
        """Not before the job runs: until then Ctrl-C must stay a signal, to end its wait."""
        context = self._context
        self._send_size()
        if context.has_begun:
            return
        context.has_begun = True
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, self._send_size)
        if os.isatty(STDIN) and (self._stdin or context.role != Role.OWNER):
            filter_keys = self._job_control.filter_keys
            keyboard = Keyboard(context, sends=self._stdin, filter_keys=filter_keys)
            context.terminal.use(self._terminal_mode(), keyboard.on_keys, self._send_size)

    def _terminal_mode(self) -> Mode:
        if self._tty:
            return Mode.RAW if self._stdin else Mode.WATCHING
        return Mode.AS_IT_IS if self._context.role == Role.OWNER else Mode.LINES

    def _send_size(self) -> None:
        if self._tty and self._context.role != Role.WATCHER and (size := terminal_size()):
            self._context.start_task(self._context.job.resize(*size))

    def _announce_retry(self, event: Finished) -> None:
        context, job = self._context, self._context.job
        # If the user ended the attempt, the same must end the job while it waits for the next.
        if self._signals.last or self._pipe_broken:
            context.start_task(job.send_signal(self._signals.last or signal.SIGTERM))
        else:
            cause = event.message or event.signal or f"exit code {event.exit_code}"
            context.say(f"job {job.id}: attempt {event.attempt} {event.state} ({cause}); retrying")

    def _on_write_error(self, descriptor: int, error: OSError) -> None:
        context = self._context
        if error.errno != errno.EPIPE:
            # A terminal that has hung up fails too, but its SIGHUP decides what happens.
            if error.errno != errno.EIO or not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                context.leave(OWN_FAILURE, f"cannot write the job's output: {error.strerror}")
        elif context.role == Role.OWNER:
            self._pipe_broken = True
            context.start_task(
                context.job.break_pipe("stdout" if descriptor == STDOUT else "stderr")
            )
        else:
            context.leave(128 + signal.SIGPIPE)

    async def _explain_delay(self) -> None:
        context, job = self._context, self._context.job
        await asyncio.sleep(_EXPLAIN_AFTER)
        while (status := await job.status()).due_at:
            due_in = (status.due_at - datetime.now(UTC)).total_seconds()
            await asyncio.sleep(max(due_in, 0) + _EXPLAIN_AFTER)
        if status.state in (State.QUEUED, State.WAITING):
            diagnosis = await job.why()
            if diagnosis.state == status.state:
                context.say(f"job {job.id} is still {diagnosis.summary}")

    async def _report_progress(self, every: float) -> None:
        context, job = self._context, self._context.job
        while True:
            await asyncio.sleep(every)
            with suppress(RedisUnavailable):
                diagnosis = await job.why()
                if not diagnosis.state.final and not context.terminal.is_lent:
                    context.say(f"job {job.id}: {diagnosis.summary}")
