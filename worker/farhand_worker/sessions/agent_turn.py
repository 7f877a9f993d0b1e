"""A turn of an agent: text in, deltas and an answer out."""

import signal
from math import inf

from msgspec.structs import replace

from farhand_protocol.model.answers import Answer
from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.requests import Order, Permit, Steer
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.states import State
from farhand_protocol.model.units import format_size
from farhand_worker.diagnosis.survey import Subject
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.running import Reply
from farhand_worker.sessions.activity import Activity
from farhand_worker.sessions.dialects.base import (
    Action,
    AskPermission,
    Delta,
    Done,
    Spent,
    ToolEnded,
    ToolStarted,
    Withdrawn,
)
from farhand_worker.sessions.dialects.values import BadOutput
from farhand_worker.sessions.failures import SEARCHED, classify
from farhand_worker.sessions.permissions import Questions
from farhand_worker.sessions.session import HostedSession
from farhand_worker.sessions.turn import Turn, how_it_ended

_LONGEST_MESSAGE = 1000
_STDERR_THAT_COUNTS = 2000
_CONTEXT_GONE = Outcome(
    State.FAILED, "session_expired", "its conversation cannot be resumed (--require-context)", 1
)
_CONTEXT_ELSEWHERE = replace(
    _CONTEXT_GONE,
    message="its conversation cannot be resumed under the new set-up; "
    "ask with the earlier set-up, or give --fresh to start a new conversation",
)


class AgentTurn(Turn):
    def __init__(self, session: HostedSession, attempt: Attempt, spec: Spec) -> None:
        super().__init__(session, attempt, spec)
        assert attempt.claim.seat
        self._seat = attempt.claim.seat
        self._max_cost = self._seat.max_cost
        self._bytes = 0
        self._activity = Activity(attempt, spec.max_output, self._seat.spent)
        self._questions = Questions(session, attempt, self._asked.permissions, self._activity)

    @property
    def subject(self) -> Subject:
        # Without its stdin, which an agent reads all the time.
        return Subject(self.keeper.pid or -1)

    @property
    def question(self) -> str | None:
        return self._questions.tool and f"it asks for permission to use {self._questions.tool}"

    def on_bytes(self, count: int) -> None:
        self._output.excuse_silence(inf)
        self._bytes += count
        if self._bytes > self._asked.max_bytes:
            raise BadOutput(f"printed more than {format_size(self._asked.max_bytes)} in one turn")

    def on_action(self, action: Action) -> None:
        if not (self._done.done() or isinstance(action, Done)):
            self._activity.note_conversation(self._session.dialect.conversation)
        match action:
            case AskPermission():
                self._questions.add(action)
                if self._is_stopping or self._done.done():
                    self._questions.refuse_all()
            case Withdrawn(request=request):
                self._questions.withdraw(request)
            case _ if self._done.done():
                pass
            case Delta(text=text) if not self._is_stopping:
                self._output.add_output("stdout", text.encode(errors="replace"))
            case ToolStarted():
                self._activity.tool_started(action)
                if self._max_cost is not None:
                    self._session.act(self._session.dialect.ask_cost())
            case ToolEnded():
                self._activity.tool_ended(action)
            case Spent(cost=cost):
                if cost is not None:
                    self._activity.note_cost(cost)
                if over := self._over_budget():
                    self._attempt.stop(over)
            case _:
                super().on_action(action)

    def may_lose_context(self) -> bool:
        seat = self._seat
        if self._asked.require_context:
            self._refusal = _CONTEXT_GONE
        elif seat.is_new_setup and seat.agent_id and self._session.dialect.can_resume:
            self._refusal = _CONTEXT_ELSEWHERE
        else:
            return True
        return False

    def apply(self, order: Order, answer: Reply) -> None:
        match order:
            case Permit():
                answer(self._questions.answer(order))
            case Steer() if self._is_stopping or self._done.done():
                answer("ended")
            case Steer(text=text):
                self._activity.prompt(text)
                with self._session.containing_faults():
                    self._session.act(self._session.dialect.steer(text))
                answer("applied")
            case _:
                super().apply(order, answer)

    def _begin(self) -> None:
        self._activity.prompt(self._asked.text)
        if over := self._over_budget():
            self._refusal = over
            self._done.set_result(Done(Answer()))
        elif self._session.context_lost and not self.may_lose_context():
            self._session.stop_before_context_is_lost()
        else:
            with self._session.containing_faults():
                self._session.act(self._session.dialect.begin(self._asked.text))

    def _over_budget(self) -> Outcome | None:
        if (most := self._max_cost) is None:
            return None
        if currency := self._session.dialect.other_currency:
            message = (
                f"the agent counts its cost in {_one_line(currency)}, so its --max-cost of "
                f"${most:g} cannot be checked; --max-cost inf goes on without a budget"
            )
        elif (spent := self._activity.total_cost) >= most:
            message = f"its session has spent ${spent:g}, and its --max-cost is ${most:g}"
        else:
            return None
        return Outcome(State.FAILED, "max_cost", message, 1)

    def _interrupt(self, grace: float) -> None:
        if not self._is_stopping and not self._refusal:
            with self._session.containing_faults():
                self._session.act(self._session.dialect.interrupt())
            self._questions.refuse_all()

    def _signal(self, number: int, answer: Reply) -> None:
        if number == signal.SIGINT:
            answer("applied")
            self._attempt.stop(outcomes.KILLED)
        else:
            self.keeper.ask(("signal", number), answer)

    async def _tidy_up(self) -> None:
        if self._session.process.is_listening:
            self._questions.refuse_all()

    def _end(self) -> None:
        super()._end()
        self._questions.drop_all()

    def _outcome(self, done: Done | None) -> Outcome:
        session, answer = self._session, done.answer if done else Answer()
        if self._refusal:
            return self._refusal  # The session's conversation stays as it is stored.
        if self._attempt.stop_reason and self._is_stopping:
            outcome = self._attempt.stop_reason
        elif done is None and session.fault:
            outcome = Outcome(State.FAILED, "format", f"the agent {session.fault}")
        elif done is None:
            ending = how_it_ended(session.ended.result())
            reason = classify(session.stderr[-_STDERR_THAT_COUNTS:], None)
            outcome = Outcome(State.FAILED, reason, f"the agent ended in mid-turn ({ending})", 1)
        elif done.error:
            message = (
                _one_line(self._activity.hide(done.error), SEARCHED)
                or "the agent reported an error"
            )
            reason = done.reason or classify(message, answer.status)
            outcome = Outcome(State.FAILED, reason, message[:_LONGEST_MESSAGE], 1)
        elif self._questions.failure:
            outcome = Outcome(State.FAILED, "no_permission", self._questions.failure, 1)
        else:
            outcome = Outcome(State.SUCCEEDED, exit_code=0)
        if answer.cost is not None:
            self._activity.note_cost(answer.cost)
        elif (
            self._max_cost is not None
            and self._activity.cost is None
            and done
            and not self._is_stopping
        ):
            self.warn("the agent has reported no cost, so --max-cost cannot stop it")
        self._activity.end()
        answer = replace(answer, cost=self._activity.cost)
        stderr = "" if outcome.state == State.SUCCEEDED else session.stderr
        answer = replace(
            answer, session_id=session.dialect.session_id, pid=session.process.pid, stderr=stderr
        )
        answer = self._output.without_secrets(answer, "text", "stderr", "usage", "stop_reason")
        resumes_with = session.dialect.conversation, session.dialect.total_cost
        self._attempt.store.store_answer(self._attempt.id, answer, *resumes_with)
        session.forget_stderr()  # So that it cannot be taken for the cause of a later failure.
        return outcome


def _one_line(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    """Without the lone surrogates that JSON allows, and that Redis cannot be sent."""
    return " ".join(text[:longest].encode(errors="replace").decode().split())
