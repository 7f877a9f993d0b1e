"""One session on its worker: the job that hosts its process, and the turn that has it now."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from msgspec.structs import replace

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.requests import Stream
from farhand_protocol.model.spec import DEFAULT_MAX_LINE, Spec, from_bytes, to_bytes
from farhand_protocol.model.units import KIB, MIB
from farhand_worker.config.logs import log
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.launch import Launcher
from farhand_worker.keeper.channel import Launch
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sessions.dialects.acp import Acp
from farhand_worker.sessions.dialects.base import (
    Action,
    AskPermission,
    ContextLost,
    Dialect,
    Send,
    WakeAfter,
)
from farhand_worker.sessions.dialects.claude import Claude
from farhand_worker.sessions.dialects.shell import Shell
from farhand_worker.sessions.dialects.values import BadOutput
from farhand_worker.sessions.lines import Lines
from farhand_worker.sessions.process import SessionProcess
from farhand_worker.sessions.scratch import SandboxScratch, Scratch

_STDERR_KEPT = 64 * KIB
_MOST_UNREAD = 16 * MIB


class CurrentTurn(Protocol):
    """The turn, as its session sees it."""

    max_line: int

    def on_bytes(self, count: int) -> None: ...

    def on_action(self, action: Action) -> None: ...

    def may_lose_context(self) -> bool: ...

    def on_restart(self) -> None: ...

    def on_pause_change(self, number: int | None) -> None: ...


class HostedSession:
    # From the host's start on.
    dialect: Dialect
    process: SessionProcess

    def __init__(self, attempt: Attempt, launcher: Launcher, pool: KeeperPool) -> None:
        self.attempt = attempt
        self._launcher = launcher
        self._pool = pool
        self._lines = Lines()
        self._stderr = bytearray()
        self.scratch: Scratch | None = None
        self.turn: CurrentTurn | None = None
        self.context_lost = self.has_started = False
        self.has_had_turn = False
        self._waking: asyncio.TimerHandle | None = None
        self.fault: str | None = None  # What the process did, if it was killed for its output.
        self.settled = asyncio.Event()  # The process has started, or never will.
        self.ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    @property
    def stderr(self) -> str:
        self.attempt.output.pipes.read_now()
        return self._stderr.decode(errors="replace")

    def forget_stderr(self) -> None:
        self.attempt.output.pipes.read_now()
        self._stderr.clear()

    async def host(self, spec: Spec, launch: Launch) -> Outcome:
        attempt = self.attempt
        attempt.output.on_output = self._note_stderr
        try:
            self.dialect = self._choose_dialect(spec, launch)
            while True:
                command = self.dialect.command([from_bytes(word) for word in launch.argv])
                argv = [to_bytes(word) for word in command]
                self.process = SessionProcess(attempt, spec, self._pool, self)
                scratch = self.scratch.folder if self.scratch else None
                outcome = await self.process.run(
                    launch._replace(argv=argv, stdin="pipe", scratch=scratch)
                )
                if attempt.stop_reason or self.process.pid is None or not self.dialect.restarts():
                    return outcome
        finally:
            if self.scratch:
                self.scratch.remove()

    def end(self, outcome: Outcome) -> None:
        self.ended.set_result(outcome)
        self.settled.set()

    def kill(self, why: str) -> None:
        self.attempt.stop(replace(outcomes.KILLED, reason="session_stuck", message=why), grace=0)

    @contextmanager
    def containing_faults(self) -> Iterator[None]:
        """Around each use of the dialect. A fault ends the process, and with it the turn."""
        try:
            yield
        except BadOutput as error:
            self._give_up(str(error))
        except Exception as error:
            log.exception("job %s: its messages could not be handled", self.attempt.id.job)
            self._give_up(f"sent a message that could not be handled ({type(error).__name__})")

    def _give_up(self, fault: str) -> None:
        self.fault = self.fault or fault
        self.kill(f"it {fault}")

    def act(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                if self.process.unsent > _MOST_UNREAD:
                    raise BadOutput("keeps sending requests without reading the answers")
                self.process.write(action.data)
            elif isinstance(action, ContextLost):
                self.context_lost = True
                if self.turn and not self.turn.may_lose_context():
                    return self.stop_before_context_is_lost()
            elif isinstance(action, WakeAfter):
                if self._waking:
                    self._waking.cancel()
                loop, owner = asyncio.get_running_loop(), self.attempt.owner
                self._waking = loop.call_later(action.seconds, owner.call, self._wake)
            elif self.turn:
                self.turn.on_action(action)
            elif isinstance(action, AskPermission):
                self.act(self.dialect.permit(action.request, allowed=False))
        return None

    def stop_before_context_is_lost(self) -> None:
        """The next turn's process tries again to resume the conversation."""
        why = "it could not resume its conversation"
        self.attempt.stop(
            replace(outcomes.KILLED, reason="session_restarted", message=why), grace=0
        )

    def _wake(self) -> None:
        with self.containing_faults():
            self.act(self.dialect.wake())

    def on_start(self) -> None:
        if self.turn:
            self.turn.on_restart()
        self.has_started = True
        with self.containing_faults():
            self.act(self.dialect.open())
        self.settled.set()

    def on_stdout(self, data: bytes) -> None:
        if self.fault:
            return
        with self.containing_faults():
            if self.turn:
                self.turn.on_bytes(len(data))
            limit = self.turn.max_line if self.turn else DEFAULT_MAX_LINE
            for message in self._lines.feed(data, limit):
                self.act(self.dialect.feed(message))

    def on_pause_change(self, number: int | None) -> None:
        if self.turn:
            self.turn.on_pause_change(number)

    def _note_stderr(self, stream: Stream, data: bytes) -> None:
        if stream == "stderr":
            self._stderr += data
            del self._stderr[:-_STDERR_KEPT]

    def _choose_dialect(self, spec: Spec, launch: Launch) -> Dialect:
        seat = self.attempt.claim.seat
        assert spec.hosting is not None
        assert seat is not None
        match spec.hosting.dialect:
            case "claude":
                return Claude(spec.hosting.system_prompt, seat)
            case "acp":
                cwd = from_bytes(os.path.normpath(launch.cwd))
                return Acp(cwd, seat.agent_id, seat.cost, seat.had_context)
        self.context_lost, sandbox = seat.had_context, self.attempt.sandbox
        scratch = self.scratch = SandboxScratch(sandbox) if sandbox else Scratch(self._launcher)
        return Shell(scratch.seen_folder, scratch.seen_state, scratch.has_state)
