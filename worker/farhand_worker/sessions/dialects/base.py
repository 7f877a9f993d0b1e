"""What a dialect is told, and what it can ask for."""

import json
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from farhand_protocol.model.answers import Answer, FailureReason

Message = dict[str, Any]


class Send(NamedTuple):
    data: bytes


class Delta(NamedTuple):
    text: str


class AskPermission(NamedTuple):
    request: Message  # To be handed back to `permit`.
    tool: str
    input: Any
    can_allow_once: bool = True  # False if the agent would take an approval for all later uses.


class Withdrawn(NamedTuple):
    """This request for permission needs no answer any more."""

    request: Message


class ToolStarted(NamedTuple):
    id: str
    tool: str
    input: Any


class ToolEnded(NamedTuple):
    id: str
    is_error: bool
    text: str


class Spent(NamedTuple):
    """What the turn has cost so far, in US dollars. None if the agent counts in something else."""

    cost: float | None


class WakeAfter(NamedTuple):
    """Call `wake` after this long, in place of any earlier such call."""

    seconds: float


class ContextLost(NamedTuple):
    """The conversation could not be resumed, and a new one has begun."""


class Done(NamedTuple):
    """The turn is over, and the process is ready for the next unless `is_fatal`."""

    answer: Answer
    error: str | None = None
    exit_code: int = 0
    is_fatal: bool = False
    reason: FailureReason | None = None  # If the agent names one. Otherwise `error` is classified.


Action = (
    Send
    | Delta
    | AskPermission
    | Withdrawn
    | ToolStarted
    | ToolEnded
    | Spent
    | WakeAfter
    | ContextLost
    | Done
)


class Dialect(ABC):
    session_id: str | None = None
    total_cost: float | None = None
    can_resume = True  # False once the agent has said that it cannot resume any conversation.
    other_currency: str | None = None  # Set once it has reported a cost that is not in US dollars.

    @property
    def conversation(self) -> str | None:
        """The `session_id`, once this process has begun or resumed that conversation."""
        return None

    def command(self, argv: list[str]) -> list[str]:
        return argv

    @abstractmethod
    def open(self) -> list[Action]:
        """The process has started."""

    @abstractmethod
    def begin(self, text: str) -> list[Action]: ...

    @abstractmethod
    def feed(self, message: Message) -> list[Action]:
        """Raises `BadOutput` if the conversation cannot go on."""

    def interrupt(self) -> list[Action]:
        return []

    def steer(self, text: str) -> list[Action]:
        """Add a message to the turn, which ends only when the agent has dealt with that too."""
        return []

    def ask_cost(self) -> list[Action]:
        """For an agent that does not say by itself what a running turn has cost."""
        return []

    def wake(self) -> list[Action]:
        return []

    def permit(self, request: Message, allowed: bool) -> list[Action]:
        return []

    def restarts(self) -> bool:
        """The process has exited. Whether to start it again, and go on with the same turn."""
        return False


def send(message: Message) -> Send:
    return Send(json.dumps(message).encode() + b"\n")
