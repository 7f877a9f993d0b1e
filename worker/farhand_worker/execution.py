"""An attempt while its processes exist: their streams, their clock, and requests to them."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack

from farhand_protocol.entries import HeartbeatEntry, NoticeEntry, Outcome, PausedEntry, ResumedEntry
from farhand_protocol.requests import (
    BreakPipe,
    CheckLongLine,
    Order,
    Pause,
    Resize,
    Resume,
    Signal,
    Stream,
)
from farhand_protocol.signals import signal_name, signal_number
from farhand_protocol.spec import Spec
from farhand_protocol.store.worker import AttemptId, WorkerStore
from farhand_worker.feeder import Feeder
from farhand_worker.process.handle import Ended, Ending, KeeperDied, Launch
from farhand_worker.process.pool import KeeperPool
from farhand_worker.process.probe import Usage
from farhand_worker.process.terminal import Terminal
from farhand_worker.publisher import Publisher
from farhand_worker.timeouts import Timeouts

_BUSY_ABOVE = 5.0  # Percent of one core.


class Execution:
    """`stop` is called when a timeout expires."""

    def __init__(
        self,
        store: WorkerStore,
        attempt: AttemptId,
        spec: Spec,
        publisher: Publisher,
        pool: KeeperPool,
        stop: Callable[[Outcome], None],
    ) -> None:
        self._store = store
        self._attempt = attempt
        self._spec = spec
        self._publisher = publisher
        self._pool = pool
        self.keeper = pool.take()
        self._strays = pool.strays_of(self.keeper)
        self._timeouts = Timeouts(spec, publisher, stop)
        self._terminal: Terminal | None = None
        self.feeder: Feeder | None = None
        self._last_sample = (time.monotonic(), 0.0)
        self._paused = False
        self.is_over = False

    async def run(self, launch: Launch, fence: float, on_launched: Callable[[], None]) -> Ending:
        reusable = False
        try:
            with ExitStack() as streams:
                with ExitStack() as jobs_ends:
                    descriptors = self._open_streams(streams, jobs_ends)
                    running = self.keeper.run(launch, descriptors, fence, self)
                on_launched()
                ending = await running
            # A keeper that had a terminal would pass it on to its next job.
            reusable = not self._terminal and not (isinstance(ending, Ended) and ending.survivors)
        finally:
            self.is_over = True
            self._timeouts.cancel()
            self._pool.give_back(self.keeper, reusable=reusable)
        await self._strays.clear(keeper_died=isinstance(ending, KeeperDied))
        return ending

    def stop(self, grace: float | None) -> None:
        self._strays.note()
        self.keeper.stop(self._spec.grace if grace is None else grace)

    def apply(self, order: Order, answer: Callable[[str], None]) -> None:
        def answer_once_shown(text: str) -> None:
            self._publisher.after_marks(lambda: answer(text))

        match order:
            case Signal(signal=name) if (number := signal_number(name)) in signal.valid_signals():
                self.keeper.ask(("signal", number), answer)
            case BreakPipe() if self._terminal:
                # A terminal gives no EPIPE, so a program that ignores the signal gets a hang-up.
                self.keeper.ask(("signal", int(signal.SIGPIPE)), answer)
                self.keeper.ask(("signal", int(signal.SIGHUP)), lambda _: None)
            case BreakPipe(stream=stream):
                # Both, as a shell's pipeline would: a program that ignores the signal gets EPIPE.
                self._publisher.pipes.close_stream(stream)
                self.keeper.ask(("signal", int(signal.SIGPIPE)), answer)
            case Pause():
                self.keeper.ask(("pause",), answer_once_shown)
            case Resume():
                self.keeper.ask(("resume",), answer_once_shown)
            case Resize(rows=rows, columns=columns) if self._terminal:
                self._terminal.resize(rows, columns)
                answer("applied")
            case CheckLongLine() if self._terminal:
                answer("line_mode" if self._terminal.is_canonical else "applied")
            case Resize() | CheckLongLine():
                answer("no_terminal")
            case _:
                answer("unsupported")

    def beat(self, usage: Usage) -> None:
        self.keeper.wake()
        self._strays.note()
        (then, cpu_before), now = self._last_sample, time.monotonic()
        self._last_sample = now, usage.cpu_seconds
        cpu_percent = round(100 * max(usage.cpu_seconds - cpu_before, 0) / max(now - then, 0.01), 1)
        activity = "paused" if self._paused else "busy" if cpu_percent > _BUSY_ABOVE else "unknown"
        silent_for = round(self._publisher.silent_for, 3)
        self._publisher.add_heartbeat(
            HeartbeatEntry(cpu_percent, usage.rss, usage.processes, silent_for, activity)
        )

    def on_exit(self) -> None:
        self._timeouts.cancel()

    def on_pause(self, number: int, requested: bool) -> None:
        self._paused = True
        self._timeouts.pause()
        self._publisher.add_mark(PausedEntry(signal_name(number), requested))

    def on_resume(self) -> None:
        self._paused = False
        self._timeouts.resume()
        self._publisher.add_mark(ResumedEntry())

    def _open_streams(self, streams: ExitStack, jobs_ends: ExitStack) -> list[int]:
        """Return the job's descriptors in the order that the keeper expects."""
        spec, pipes = self._spec, self._publisher.pipes
        if spec.tty:
            terminal = self._terminal = Terminal(spec.tty.rows, spec.tty.columns)
            streams.callback(terminal.close)
            pipes.adopt("stdout", os.dup(terminal.master))
            self._feed(os.dup(terminal.master), streams)
            return [terminal.slave]
        descriptors = []
        outputs: list[Stream] = ["stdout"] if spec.merge_stderr else ["stdout", "stderr"]
        for stream in outputs:
            reader, writer = os.pipe()
            jobs_ends.callback(os.close, writer)
            pipes.adopt(stream, reader)
            descriptors.append(writer)
        if spec.stdin:
            reader, writer = os.pipe()
            jobs_ends.callback(os.close, reader)
            self._feed(writer, streams)
            descriptors.append(reader)
        return descriptors

    def _feed(self, descriptor: int, streams: ExitStack) -> None:
        def warn(message: str) -> None:
            self._publisher.add_mark(NoticeEntry(message))

        self.feeder = Feeder(self._store, self._attempt, descriptor, self._terminal, warn)
        streams.callback(self.feeder.close)
        self.feeder.start(has_input=self._spec.stdin)
