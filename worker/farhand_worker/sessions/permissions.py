"""Gets an answer to each request for permission in a turn, one request at a time."""

import asyncio
import json
from contextlib import suppress
from math import inf
from typing import NamedTuple

from farhand_protocol.model.answers import CANNOT_ASK
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.names import new_id
from farhand_protocol.model.requests import Permit
from farhand_protocol.model.spec import Permissions
from farhand_protocol.model.units import MIB, format_size
from farhand_worker.job.attempt import Attempt
from farhand_worker.prompts.questions import NobodyThere, ask
from farhand_worker.sessions.activity import Activity
from farhand_worker.sessions.dialects.base import AskPermission, Message
from farhand_worker.sessions.dialects.values import BadOutput
from farhand_worker.sessions.session import HostedSession

_MOST_QUESTIONS = 256
# For all that are open. By default Redis drops a subscriber that is 32 MiB behind.
_ROOM_FOR_QUESTIONS = 16 * MIB
_LISTEN_AGAIN_AFTER = 1.0


class _Question(NamedTuple):
    id: str
    asked: AskPermission
    text: str  # As its listeners get it.


class Questions:
    def __init__(
        self, session: HostedSession, attempt: Attempt, policy: Permissions, activity: Activity
    ) -> None:
        self._attempt = attempt
        self._policy = policy
        self._activity = activity
        self._session = session
        self._open: list[_Question] = []  # The first is being asked.
        self._asking: asyncio.Task[None] | None = None
        self.failure: str | None = None  # Why a tool was denied although nobody chose that.

    @property
    def tool(self) -> str | None:
        return self._activity.as_name(self._open[0].asked.tool) if self._open else None

    def add(self, asked: AskPermission) -> None:
        text = json.dumps(self._activity.hide({"tool": asked.tool, "input": asked.input}))
        if len(self._open) >= _MOST_QUESTIONS:
            raise BadOutput(f"asked for more than {_MOST_QUESTIONS} permissions at once")
        if len(text) + sum(len(each.text) for each in self._open) > _ROOM_FOR_QUESTIONS:
            room = format_size(_ROOM_FOR_QUESTIONS)
            raise BadOutput(f"sent more than {room} of permission requests at once")
        self._open.append(_Question(new_id(), asked, text))
        if len(self._open) == 1:
            self._ask_first()

    def withdraw(self, request: Message) -> None:
        for question in [each for each in self._open if each.asked.request is request]:
            self._close(question, False, "withdrawn")

    def answer(self, order: Permit) -> str:
        """Returns the reply to the order."""
        if not self._open or (question := self._open[0]).id != order.question:
            return "no_question"
        self._decide(question, order.allowed, f"user:{order.user}")
        return "applied" if question.asked.can_allow_once or not order.allowed else "not_once"

    def refuse_all(self) -> None:
        """For a turn that is being interrupted."""
        for question in self._open[::-1]:
            self._decide(question, False, "withdrawn")

    def drop_all(self) -> None:
        self._open = []
        self._ask_first()

    def _ask_first(self) -> None:
        if self._asking:
            self._asking.cancel()
        output, self._asking = self._attempt.output, None
        output.may_be_silent = bool(self._open)
        output.excuse_silence(inf)
        if self._open:
            self._asking = self._attempt.owner.start_task(self._ask(self._open[0]))

    async def _ask(self, question: _Question) -> None:
        attempt, has_said = self._attempt, False
        self._activity.asked(question.id, question.asked.tool, question.asked.input)
        while True:
            with suppress(NobodyThere, FarhandError):
                value = await ask(attempt.store, "permission", attempt.id.job, question.text)
                if value != CANNOT_ASK:
                    return self._decide(question, value is not None, "asker")
                if self._policy == "ask":
                    self.failure = (
                        f"nobody could be asked for permission to use {self.tool}; "
                        "give --permissions allow, deny or wait, or in Python on_permission"
                    )
                    return self._decide(question, False, "nobody")
            if self._policy in ("allow", "deny"):
                return self._decide(question, self._policy == "allow", "policy")
            if not has_said:
                has_said = True
                verbs = "`farhand session approve` or `deny`"
                attempt.warn(f"it waits for permission to use {self.tool}: answer with {verbs}")
            await asyncio.sleep(_LISTEN_AGAIN_AFTER)

    def _decide(self, question: _Question, allowed: bool, by: str) -> None:
        if allowed and not question.asked.can_allow_once:
            allowed, by = False, "agent"
            self.failure = (
                f"{self.tool} was denied, since the agent offers no way to allow it just once; "
                "allow it in the agent's own settings"
            )
        with self._session.containing_faults():
            self._close(question, allowed, by)
            self._session.act(self._session.dialect.permit(question.asked.request, allowed))

    def _close(self, question: _Question, allowed: bool, by: str) -> None:
        was_first = question is self._open[0]
        self._open = [each for each in self._open if each is not question]
        if was_first:
            self._ask_first()
        self._activity.decided(question.id, question.asked.tool, allowed, by)
