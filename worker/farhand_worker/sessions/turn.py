"""What every turn does: use its session's process, and leave it ready for the next or kill it."""

import asyncio
import signal
from abc import abstractmethod
from typing import Any

from msgspec.structs import replace

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.requests import Order, Pause, Resume, Signal
from farhand_protocol.model.signals import signal_number
from farhand_protocol.model.spec import Spec
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.running import Reply, Running
from farhand_worker.sessions.dialects.base import Action, Done
from farhand_worker.sessions.session import HostedSession

# What the process gets, beyond the turn's grace, to show that it is ready for the next turn.
_TIME_TO_RECOVER = 1.0


class Turn(Running):
    def __init__(self, session: HostedSession, attempt: Attempt, spec: Spec) -> None:
        super().__init__(spec, attempt.output, attempt.stop, session.process.spec.env.values())
        self.keeper = session.process.keeper
        assert spec.turn is not None
        self.max_line = spec.turn.max_line
        self._session = session
        self._attempt = attempt
        self._asked = spec.turn
        self._loop = asyncio.get_running_loop()
        self._done: asyncio.Future[Done] = self._loop.create_future()
        self._timers: list[asyncio.TimerHandle] = []
        self._pause_signal: int | None = None
        self._is_stopping = False
        self._refusal: Outcome | None = None  # Why the process was never given the text.

    async def run(self) -> Outcome:
        session = self._session
        session.turn = self
        try:
            self._begin()
            self._attempt.begin(self)
            if session.process.is_paused:
                self.on_pause(signal.SIGSTOP, True)
            endings: list[asyncio.Future[Any]] = [self._done, session.ended]
            await asyncio.wait(endings, return_when="FIRST_COMPLETED")
            done = self._done.result() if self._done.done() else None
            await self._tidy_up()
            self._end()
            if done and done.is_fatal:
                session.kill("it could not start a conversation")
            if not session.process.is_listening:
                await asyncio.shield(session.ended)
        finally:
            session.turn = None
            self._end()
        outcome = self._outcome(done)
        if session.context_lost and not self._refusal and outcome.reason != "max_cost":
            session.context_lost = False
            self.warn(self._describe_loss())
            outcome = replace(outcome, context_lost=1)
        return outcome

    def stop(self, grace: float | None) -> None:
        seconds = self.spec.grace if grace is None else grace
        if self._paused:
            self._ask_keeper("resume", lambda _: None)
        self._interrupt(seconds)
        self._is_stopping = True
        why = "it did not give up a turn that was interrupted"
        self._timers.append(
            self._loop.call_later(seconds + _TIME_TO_RECOVER, self._session.kill, why)
        )

    def apply(self, order: Order, answer: Reply) -> None:
        match order:
            case Pause() | Signal(signal="SIGSTOP" | "SIGTSTP"):
                name = order.signal if isinstance(order, Signal) else "SIGSTOP"
                self._pause_signal = signal_number(name)
                self._ask_keeper("pause", answer)
            case Resume() | Signal(signal="SIGCONT"):
                self._ask_keeper("resume", answer)
            case Signal(signal=name) if (number := signal_number(name)) in signal.valid_signals():
                self._signal(int(number or 0), answer)
            case _:
                super().apply(order, answer)

    def on_action(self, action: Action) -> None:
        if isinstance(action, Done) and not self._done.done():
            self._done.set_result(action)

    def may_lose_context(self) -> bool:
        return True

    def on_restart(self) -> None:
        self.keeper = self._session.process.keeper

    def on_pause_change(self, number: int | None) -> None:
        if number is None:
            self.on_resume()
        else:
            self.on_pause(self._pause_signal or number, True)

    def on_bytes(self, count: int) -> None:
        pass

    def _describe_loss(self) -> str:
        return "the session has started afresh, and its earlier context is lost"

    async def _tidy_up(self) -> None:
        pass

    def _end(self) -> None:
        super()._end()
        for timer in self._timers:
            timer.cancel()

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _interrupt(self, grace: float) -> None: ...

    @abstractmethod
    def _signal(self, number: int, answer: Reply) -> None: ...

    @abstractmethod
    def _outcome(self, done: Done | None) -> Outcome:
        """Without `done`, the process has ended."""


def how_it_ended(host: Outcome) -> str:
    code = None if host.exit_code is None else f"exit code {host.exit_code}"
    return host.message or host.signal or code or str(host.reason)
