"""One command in a persistent shell."""

import asyncio
import os
import signal
from contextlib import ExitStack, suppress
from functools import partial

import psutil
from msgspec.structs import replace

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.requests import BreakPipe, Order
from farhand_protocol.model.spec import Spec, to_bytes
from farhand_protocol.model.states import State
from farhand_worker.diagnosis.files import Streams, identify
from farhand_worker.diagnosis.survey import Subject
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.running import Reply
from farhand_worker.sessions.children import READ_TIMEOUT
from farhand_worker.sessions.dialects.base import Done
from farhand_worker.sessions.dialects.shell import ABORT, MARK, Shell
from farhand_worker.sessions.filters import working_filters
from farhand_worker.sessions.session import HostedSession
from farhand_worker.sessions.turn import Turn, how_it_ended
from farhand_worker.streams.input import InputStream
from farhand_worker.streams.named_input import feed_named_pipe

_REPEAT_EVERY = 0.02
_TIME_TO_DIE = 0.5
_TIME_TO_FILTER = 2.0
_END_THE_COMMAND = {
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL, signal.SIGPIPE)
}
# By the reason for which the last shell's job ended.
_ENDINGS = {
    "session_idle": "was stopped after its idle expiry",
    "session_evicted": "was stopped to make room for another session",
    "session_restarted": "was stopped for a new set-up",
    "session_stuck": "was stuck, and was killed",
    "worker_draining": "was stopped because its worker was draining",
    "worker_shutdown": "was stopped with its worker",
    "worker_lost": "was lost with its worker",
    "max_memory": "used too much memory",
    "max_disk": "used too much disk",
    "exit_code": "exited",
    "signal": "was ended by a signal",
    "killed": "was killed",
}


async def find_earlier_processes(session: HostedSession) -> frozenset[int]:
    """What earlier commands left running. The next command's probes and kills skip these."""
    if not session.has_started or session.process.pid is None:
        return frozenset()
    children = session.process.children
    return frozenset((children.keep_it_busy and await children.pids()) or ())


class ShellTurn(Turn):
    def __init__(
        self, session: HostedSession, attempt: Attempt, spec: Spec, earlier: frozenset[int]
    ) -> None:
        super().__init__(session, attempt, spec)
        self._name = os.urandom(8).hex()
        self._files = ExitStack()
        self._streams = Streams()
        self._input: InputStream | None = None
        self._earlier = earlier
        self._signalling = asyncio.Lock()
        self._kill_at = float("inf")
        self._killing: asyncio.Task[None] | None = None
        self._is_aborting = False

    @property
    def subject(self) -> Subject:
        return Subject(self.keeper.pid or -1, self._streams, self._earlier)

    async def run(self) -> Outcome:
        self._session.process.linger = self._wait_for_filters
        try:
            with self._files:
                return await super().run()
        finally:
            self._session.process.linger = None

    async def _tidy_up(self) -> None:
        process = self._session.process
        left = await self._list_what_is_left()
        has_started_any = left is None or not self._earlier.issuperset(left)
        if has_started_any:
            await self._wait_for_filters()
        await self._wait_for_kills()
        if has_started_any:
            left = await self._list_what_is_left()
        if process.is_listening:
            process.children.set_busy(left != [])

    async def _list_what_is_left(self) -> list[int] | None:
        process = self._session.process
        if not process.is_listening or process.children.are_surely_none():
            return []
        return await process.children.pids()

    async def _wait_for_filters(self) -> None:
        process, pause = self._session.process, 0.001
        look = partial(working_filters, self.subject, process.pid or -1)
        give_up_at, at_rest = self._loop.time() + _TIME_TO_FILTER, None
        while not (self._is_stopping or process.is_over) and self._loop.time() < give_up_at:
            try:
                async with asyncio.timeout(READ_TIMEOUT):
                    is_working, pids = await self._reader.read("filters", look)
            except OSError:  # TimeoutError is one.
                return
            # Twice, since a look is not of one instant, and data moves from filter to filter.
            if not is_working and pids == at_rest:
                return
            at_rest = None if is_working else pids
            if is_working:
                await asyncio.sleep(pause := min(2 * pause, _REPEAT_EVERY))
            if self._paused or not self._output.pipes.flowing:
                give_up_at = self._loop.time() + _TIME_TO_FILTER

    async def _wait_for_kills(self) -> None:
        """A kill ends what the command started in the background too."""
        async with self._signalling:  # No signal may be left to reach the next command.
            give_up_at = self._kill_at + _TIME_TO_DIE
        while self._is_stopping and self._loop.time() < give_up_at:
            async with self._signalling:
                if await self._own_processes() == []:
                    return
            await asyncio.sleep(_REPEAT_EVERY)

    def apply(self, order: Order, answer: Reply) -> None:
        if isinstance(order, BreakPipe):
            self._attempt.stop(Outcome(State.FAILED, "signal", signal="SIGPIPE"))
            answer("applied")
        else:
            super().apply(order, answer)

    def on_restart(self) -> None:
        super().on_restart()
        self._session.process.linger = self._wait_for_filters
        self.warn("`set -e` ended the shell; a new one has its state, but not its background jobs")

    def _begin(self) -> None:
        session, name = self._session, self._name
        assert session.scratch
        script, pipe = (f"{session.scratch.folder}/{name}.{ending}" for ending in ("sh", "out"))
        self._files.callback(_remove, script, pipe)
        with open(os.open(script, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0) as file:
            file.write(to_bytes(self._asked.text) + b"\n")
        os.mkfifo(pipe, 0o600)
        for path in (script, pipe):
            session.scratch.give_to_job(path)
        reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        self._files.callback(self._pass_on, reader)
        # Until bash has opened the pipe, a read would find its end.
        self._files.callback(os.close, os.open(pipe, os.O_WRONLY))
        self._streams = Streams(outputs=frozenset([identify(os.fstat(reader))]))
        self._output.pipes.adopt("stdout", os.dup(reader))
        if self.spec.inherits_stdin:
            self._files.callback(_remove, stdin := f"{session.scratch.folder}/{name}.in")
            os.mkfifo(stdin, 0o600)
            session.scratch.give_to_job(stdin)
            self._streams = self._streams._replace(stdin=identify(os.stat(stdin)))
            attempt = self._attempt
            self._input = feed_named_pipe(stdin, attempt.store, attempt.id, self.warn, self._files)
            self._input.share_with(self.keeper)
        assert isinstance(session.dialect, Shell)
        session.act(session.dialect.begin(name, has_stdin=self.spec.inherits_stdin))

    def note_input(self) -> None:
        if self._input:
            self._input.note_input()

    def _pass_on(self, reader: int) -> None:
        """What the command left in the background prints to the session's own job from now on."""
        has_writers = not self._output.close()
        if has_writers and self._session.process.is_listening:
            self._session.attempt.output.pipes.adopt("stdout", reader)
        else:
            os.close(reader)

    def _interrupt(self, grace: float) -> None:
        self._kill_at = min(self._kill_at, self._loop.time() + grace)
        if not self._is_stopping:
            self._signal(signal.SIGTERM, lambda _: None)

    def _signal(self, number: int, answer: Reply) -> None:
        # Bash first, or it would go on with the rest of the command.
        if number in _END_THE_COMMAND and not self._is_aborting:
            self._is_aborting = True
            self._keep_aborting()
        self.owner.start_task(self._signal_own_processes(number, answer))

    def _keep_aborting(self) -> None:
        """Again and again, since bash takes no notice until it has begun the command."""
        if self.is_over:
            return
        if (
            (process := self._session.process).is_listening
            and process.pid
            and not self._done.done()
        ):
            with suppress(OSError):
                os.kill(process.pid, ABORT)
        if self._loop.time() >= self._kill_at and (not self._killing or self._killing.done()):
            killing = self._signal_own_processes(signal.SIGKILL, lambda _: None)
            self._killing = self.owner.start_task(killing)
        self._loop.call_later(_REPEAT_EVERY, self._keep_aborting)

    async def _signal_own_processes(self, number: int, answer: Reply) -> None:
        async with self._signalling:
            pids = await self._own_processes()
            for pid in pids or ():
                with suppress(OSError):
                    os.kill(pid, number)
        answer("forbidden" if pids is None else "applied")

    async def _own_processes(self) -> list[int] | None:
        process = self._session.process
        pids = [] if process.pid is None else await process.children.pids(self.subject)
        # One whose variables cannot be read, or not in time, counts as this command's.
        checks = {
            pid: asyncio.create_task(self._reader.read(pid, partial(self._is_own, pid)))
            for pid in pids or ()
            if not self._reader.is_reading(pid)
        }
        if checks:
            await asyncio.wait(checks.values(), timeout=READ_TIMEOUT)
        others = {pid for pid, check in checks.items() if not check.cancel() and not check.result()}
        if self.is_over or process.is_over:
            return []  # They may be the next command's by now, or those of the keeper's next job.
        return None if pids is None else [pid for pid in pids if pid not in others]

    def _is_own(self, pid: int) -> bool:
        """An earlier command's process may have started a daemon since this one began."""
        try:
            return psutil.Process(pid).environ().get(MARK, self._name) == self._name
        except (psutil.Error, OSError):
            return True

    def _describe_loss(self) -> str:
        seat, loss = self._session.attempt.claim.seat, super()._describe_loss()
        if not (seat and seat.ended):
            return loss
        return f"{loss}: the last shell {_ENDINGS.get(seat.ended, f'ended ({seat.ended})')}"

    def _outcome(self, done: Done | None) -> Outcome:
        stopped = self._attempt.stop_reason if self._is_stopping else None
        if done is None:
            host = self._session.ended.result()
            message = f"the shell has ended ({how_it_ended(host)}); the next command gets a new one"
            if host.state == State.SUCCEEDED and not stopped:
                return Outcome(State.SUCCEEDED, message=message, exit_code=0)
            ended = Outcome(State.FAILED, "shell_ended", message, host.exit_code, host.signal)
            return replace(ended, state=stopped.state, reason=stopped.reason) if stopped else ended
        if stopped:
            return replace(stopped, exit_code=None if stopped.signal else done.exit_code)
        if done.exit_code:
            return Outcome(State.FAILED, "exit_code", exit_code=done.exit_code)
        return Outcome(State.SUCCEEDED, exit_code=0)


def _remove(*paths: str) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)
