"""A command under its keeper: its streams, and requests to its processes."""

import os
import signal
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.requests import (
    BreakPipe,
    CheckLongLine,
    Order,
    Pause,
    Resize,
    Resume,
    Signal,
)
from farhand_protocol.model.signals import signal_number
from farhand_protocol.model.spec import Spec
from farhand_worker.diagnosis.examiner import Look
from farhand_worker.diagnosis.files import Streams, identify
from farhand_worker.diagnosis.survey import Subject, Tree
from farhand_worker.diagnosis.verdict import Kind
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.running import Reply, Running
from farhand_worker.keeper.channel import Ended, Launch
from farhand_worker.keeper.linux import Family
from farhand_worker.process.handle import Ending, KeeperDied
from farhand_worker.process.leftovers import Leftovers
from farhand_worker.process.pipes import open_stdin
from farhand_worker.process.pool import KeeperPool, Keepers
from farhand_worker.prompts.askpass import AskpassServer
from farhand_worker.streams.input import InputStream
from farhand_worker.streams.terminal import Terminal

_LOOK_TIMEOUT = 1.0


class Execution(Running):
    leftovers: Leftovers | None = None  # What it has left in the background.
    _askpass: AskpassServer | None = None
    _terminal: Terminal | None = None
    _input: InputStream | None = None
    _streams = Streams()  # Without the pipes of its output, which `subject` adds.
    _closers: ExitStack | None = None

    def __init__(self, attempt: Attempt, spec: Spec, pool: KeeperPool) -> None:
        # An operation's helper starts outside, and enters the sandbox by itself.
        self._pool: Keepers = pool if spec.operation else attempt.sandbox or pool
        self.keeper = self._pool.take()
        super().__init__(spec, attempt.output, attempt.stop, spec.env.values())
        self._attempt = attempt
        self._strays = self._pool.strays_of(self.keeper)
        if spec.askpass:
            hide, masker = self._examiner.secrets.append, attempt.output.masker
            mask = masker.hide if masker else str
            self._askpass = AskpassServer(attempt.store, attempt.id.job, self.warn, hide, mask)

    @property
    def subject(self) -> Subject:
        streams = self._streams
        if not self._terminal:
            outputs = {identify(os.fstat(reader)) for reader in self._output.pipes.readers}
            streams = streams._replace(outputs=streams.outputs | outputs)
        return Subject(self.keeper.pid or -1, streams)

    @property
    def _at_end(self) -> ExitStack:
        """What to close when the command has ended. Most commands need none."""
        self._closers = self._closers or ExitStack()
        return self._closers

    @property
    def question(self) -> str | None:
        prompt = self._askpass and self._askpass.prompt
        return f'it asks for a password: "{prompt}"' if prompt else None

    @property
    def has_all_input(self) -> bool:
        return bool(self._input and self._input.is_idle and not self.question)

    async def run(self, launch: Launch) -> Outcome:
        attempt, reusable = self._attempt, False
        try:
            try:
                if self._askpass:
                    launch.env.update(await self._askpass.open(self._at_end, attempt.sandbox))
                    await attempt.wait_until_safe()  # A kill may have come meanwhile.
                jobs_ends: list[int] = []
                try:
                    descriptors = self._open_streams(jobs_ends)
                    if self._terminal and attempt.sandbox:
                        await attempt.sandbox.give_terminal(self._terminal.slave)
                        await attempt.wait_until_safe()
                    running = self.keeper.run(launch, descriptors, attempt.fence, self)
                finally:
                    for descriptor in jobs_ends:
                        os.close(descriptor)
                attempt.begin(self)
                ending = await running
                if self.keeper.background:
                    self._leave_in_background()
            finally:
                if self._closers:
                    self._closers.close()
            self._account_for(ending)
            # A keeper that had a terminal would pass it on to its next job.
            reusable = not self._terminal
        finally:
            self._end()
            if not self.leftovers:
                self._pool.give_back(self.keeper, reusable=reusable)
        if not self.leftovers:
            await self._strays.clear(keeper_died=isinstance(ending, KeeperDied))
        return await self._conclude_under_limits(ending, launch)

    async def _conclude_under_limits(self, ending: Ending, launch: Launch) -> Outcome:
        attempt = self._attempt
        try:
            outcome = outcomes.conclude(ending, launch, attempt.stop_reason)
        except outcomes.CannotStart:
            # Its keeper may have been killed for a limit as it entered.
            if attempt.sandbox and (passed := await attempt.sandbox.judge(outcomes.KEEPER_DIED)):
                return replace(passed, signal="SIGKILL")
            raise
        is_own_end = outcome.reason in (None, "exit_code", "signal", "keeper_died")
        if attempt.sandbox and is_own_end and (passed := await attempt.sandbox.judge(outcome)):
            # A limit that kills a keeper kills its command too.
            name = "SIGKILL" if outcome.reason == "keeper_died" else outcome.signal
            return outcomes.overrule(replace(outcome, message=None, signal=name), passed)
        return outcome

    def stop(self, grace: float | None) -> None:
        def tell_keeper() -> None:
            if not self.is_over:  # Afterwards the keeper may have another job.
                self.keeper.stop(self.spec.grace if grace is None else grace)

        self._strays.note(tell_keeper)

    def note_input(self) -> None:
        if self._input:
            self._input.note_input()

    def apply(self, order: Order, answer: Reply) -> None:
        match order:
            case Signal(signal=name) if (number := signal_number(name)) in signal.valid_signals():
                self.keeper.ask(("signal", number), answer)
            case BreakPipe() if self._terminal:
                # A terminal gives no EPIPE, so a program that ignores the signal gets a hang-up.
                self.keeper.ask(("signal", int(signal.SIGPIPE)), answer)
                self.keeper.ask(("signal", int(signal.SIGHUP)), lambda _: None)
            case BreakPipe(stream=stream):
                # Both, as a shell's pipeline would: a program that ignores the signal gets EPIPE.
                self._output.pipes.close_stream(stream)
                self.keeper.ask(("signal", int(signal.SIGPIPE)), answer)
            case Pause():
                self._ask_keeper("pause", answer)
            case Resume():
                self._ask_keeper("resume", answer)
            case Resize(rows=rows, columns=columns) if self._terminal:
                self._terminal.resize(rows, columns)
                answer("applied")
            case CheckLongLine() if self._terminal:
                answer("line_mode" if self._terminal.is_canonical else "applied")
            case _:
                super().apply(order, answer)

    def beat(self, look: Look) -> None:
        if not self.is_over:
            self.keeper.wake()
            self._strays.note(lambda: None)
        super().beat(look)

    def on_start(self, pid: int) -> None:
        # No sooner: Redis forgets input that was taken, and a job that cannot start may go back.
        if self._input:
            self._input.start(has_input=self.spec.stdin)

    def on_exit(self) -> None:
        if self._timeouts:
            self._timeouts.cancel()

    def _leave_in_background(self) -> None:
        outputs: list[int] = []
        try:
            self._output.pipes.hand_over(outputs)
            # With no slave open a master reads as ended, though a process may yet open /dev/tty.
            self.keeper.discard(outputs, [self._terminal.slave] if self._terminal else [])
        finally:
            for descriptor in outputs:
                os.close(descriptor)
        self.leftovers = Leftovers(self.keeper, self._pool, self._strays, self.spec.grace)

    def _account_for(self, ending: Ending) -> None:
        if not isinstance(ending, Ended):
            self._attempt.add_usage(None, self._peak_rss)
            return
        self._attempt.add_usage(ending.cpu_seconds, max(ending.max_rss, self._peak_rss))
        if ending.survivors and self.keeper.pid:
            with suppress(OSError):
                found = Family().descendants(self.keeper.pid)
                self._attempt.survivors += (process.pid for process in found)

    def _open_streams(self, jobs_ends: list[int]) -> list[int]:
        """Return the job's descriptors in the keeper's order. `jobs_ends` get closed once sent."""
        spec, pipes = self.spec, self._output.pipes
        if spec.tty:
            devices = access.sandbox.holder.terminals if (access := self._attempt.sandbox) else None
            terminal = Terminal(spec.tty.rows, spec.tty.columns, self._waits, devices)
            self._terminal = terminal
            self._at_end.callback(terminal.close)
            self._streams = Streams(terminal=os.fstat(terminal.slave).st_rdev)
            pipes.adopt("stdout", os.dup(terminal.master), promptly=True)
            self._feed(os.dup(terminal.master))
            return [terminal.slave]
        pipes.open("stdout", jobs_ends)
        if not spec.merge_stderr:
            pipes.open("stderr", jobs_ends)
        if spec.stdin:
            stream = self._feed(open_stdin(jobs_ends))
            self._streams = Streams(identify(os.fstat(jobs_ends[-1])))
            stream.share_with(self.keeper)
            if spec.inherits_stdin:
                stream.count_reads(jobs_ends[-1])
        return jobs_ends

    async def _waits(self) -> dict[int, Kind] | None:
        look = await self._look(_LOOK_TIMEOUT)
        if isinstance(look, Tree):
            return {process.pid: process.wait.kind for process in look.processes}
        return None

    def _feed(self, descriptor: int) -> InputStream:
        store, attempt = self._attempt.store, self._attempt.id
        self._input = InputStream(store, attempt, descriptor, self._terminal, self.warn)
        self._at_end.callback(self._input.close)
        return self._input
