"""An attempt while its processes exist: their streams, their clock, and requests to them."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress

import msgspec

from farhand_protocol.entries import HeartbeatEntry, NoticeEntry, Outcome, PausedEntry, ResumedEntry
from farhand_protocol.probes import Probe
from farhand_protocol.requests import (
    BreakPipe,
    CheckLongLine,
    Examine,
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
from farhand_worker.askpass.desk import Desk
from farhand_worker.diagnosis.examiner import Circumstances, Examiner, look_at
from farhand_worker.diagnosis.files import Streams, identify
from farhand_worker.diagnosis.survey import Survey, Tree
from farhand_worker.feeder import Feeder
from farhand_worker.process.handle import Ended, Ending, KeeperDied, Launch
from farhand_worker.process.pool import KeeperPool
from farhand_worker.process.terminal import Terminal
from farhand_worker.publisher import Publisher
from farhand_worker.timeouts import Timeouts

# A process that hangs on a dead file server can hang whoever looks at it.
_PROBE_PATIENCE = 1.0


class Execution:
    """`stop` is called when a limit is passed, with the outcome and a grace."""

    def __init__(
        self,
        store: WorkerStore,
        attempt: AttemptId,
        spec: Spec,
        publisher: Publisher,
        pool: KeeperPool,
        stop: Callable[[Outcome, float | None], None],
    ) -> None:
        self._store = store
        self._attempt = attempt
        self.spec = spec
        self._publisher = publisher
        self._pool = pool
        self.keeper = pool.take()
        self._strays = pool.strays_of(self.keeper)
        self._timeouts = Timeouts(spec, publisher, self.expire)
        self._stop = stop
        self._examiner = Examiner(spec.env.values())
        self._desk = Desk(store, attempt.job, self._warn) if spec.askpass else None
        self._errands: set[asyncio.Task[None]] = set()
        self._terminal: Terminal | None = None
        self.feeder: Feeder | None = None
        self._paused = self._expired = False
        self.is_over = False

    @property
    def subject(self) -> tuple[int, Streams]:
        """What `look_at` needs."""
        return self.keeper.pid or -1, self._examiner.streams

    async def run(self, launch: Launch, fence: float, on_launched: Callable[[], None]) -> Ending:
        reusable = False
        try:
            with ExitStack() as streams:
                if self._desk:
                    launch.env.update(streams.enter_context(self._desk.open()))
                with ExitStack() as jobs_ends:
                    descriptors = self._open_streams(streams, jobs_ends)
                    self._examiner.streams = self._identify(descriptors)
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
        self.keeper.stop(self.spec.grace if grace is None else grace)

    def expire(self, outcome: Outcome, grace: float | None = None) -> None:
        """End the job for passing a limit, after a last look at what it was doing."""

        async def look_and_stop() -> None:
            probe = None
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PROBE_PATIENCE):
                        probe = await self._probe(window=0)
            finally:
                self._stop(msgspec.structs.replace(outcome, probe=probe), grace)

        if not self._expired and not self.is_over:
            self._expired = True
            self._run_errand(look_and_stop())

    def apply(self, order: Order, answer: Callable[[str], None]) -> None:
        def answer_once_shown(text: str) -> None:
            self._publisher.after_marks(lambda: answer(text))

        async def answer_with_probe(window: float) -> None:
            answer(await self._probe(window) or "ended")

        match order:
            case Examine(window=window):
                self._run_errand(answer_with_probe(window))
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

    def beat(self, tree: Tree) -> None:
        self.keeper.wake()
        self._strays.note()
        found = self._conclude(self._examiner.last, tree, has_all_input=False)
        self._publisher.add_heartbeat(
            HeartbeatEntry(
                found.cpu_percent, found.rss, found.process_count, found.silent_for, found.activity
            )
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

    async def _probe(self, window: float) -> str | None:
        """As JSON. Without a window, CPU use is that since the last look."""
        before, has_all_input = self._examiner.last, bool(self.feeder and self.feeder.is_idle)
        if window:
            [before] = await look_at([self.subject])
            await asyncio.sleep(window)
        [after] = await look_at([self.subject])
        if self.is_over:
            return None  # Its keeper may have another job by now.
        self._publisher.pipes.read_now()
        return msgspec.json.encode(self._conclude(before, after, has_all_input)).decode()

    def _conclude(self, before: Tree, after: Tree, has_all_input: bool) -> Probe:
        prompt, publisher = self._desk.prompt if self._desk else None, self._publisher
        known = Circumstances(
            self._paused, prompt, publisher.silent_for, publisher.output_bytes, has_all_input
        )
        return self._examiner.conclude(before, after, known)

    def _run_errand(self, errand: Coroutine[None, None, None]) -> None:
        self._errands.add(task := asyncio.create_task(errand))
        task.add_done_callback(self._errands.discard)

    def _warn(self, message: str) -> None:
        self._publisher.add_mark(NoticeEntry(message))

    def _pids(self) -> set[int]:
        return {process.pid for process in Survey().below(self.subject[0])}

    def _identify(self, descriptors: list[int]) -> Streams:
        if self._terminal:
            return Streams(terminal=os.fstat(self._terminal.slave).st_rdev)
        files = [identify(os.fstat(descriptor)) for descriptor in descriptors]
        stdin = files.pop() if self.spec.stdin else None
        return Streams(stdin, frozenset(files))

    def _open_streams(self, streams: ExitStack, jobs_ends: ExitStack) -> list[int]:
        """Return the job's descriptors in the order that the keeper expects."""
        spec, pipes = self.spec, self._publisher.pipes
        if spec.tty:
            terminal = self._terminal = Terminal(spec.tty.rows, spec.tty.columns, self._pids)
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
        self.feeder = Feeder(self._store, self._attempt, descriptor, self._terminal, self._warn)
        streams.callback(self.feeder.close)
        self.feeder.start(has_input=self.spec.stdin)
