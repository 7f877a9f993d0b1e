"""What the control channel carries to a worker."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from farhand_protocol.model.spec import TerminalLength

Stream = Literal["stdout", "stderr"]


class Kill(Struct, frozen=True, omit_defaults=True, tag="kill"):
    grace: float | None = None  # None: the job's own.


class Signal(Struct, frozen=True, tag="signal"):
    signal: str


class BreakPipe(Struct, frozen=True, tag="break_pipe"):
    stream: Stream


class Pause(Struct, frozen=True, tag="pause"):
    pass


class Resume(Struct, frozen=True, tag="resume"):
    pass


class Resize(Struct, frozen=True, tag="resize"):
    rows: TerminalLength
    columns: TerminalLength


class CheckLongLine(Struct, frozen=True, tag="check_long_line"):
    """Refused if the job's terminal would now cut a long line."""


class Examine(Struct, frozen=True, tag="examine"):
    """Answered with a probe as JSON. CPU use is measured over `window` seconds."""

    window: Annotated[float, Meta(ge=0, le=5)]


class Permit(Struct, frozen=True, tag="permit"):
    """The answer to the open question of an agent's turn, if that still has this id."""

    question: str
    allowed: bool
    user: str


class Steer(Struct, frozen=True, tag="steer"):
    """A further message for an agent's running turn."""

    text: str


# What needs running processes, and gets an answer from the worker.
Order = Signal | BreakPipe | Pause | Resume | Resize | CheckLongLine | Examine | Permit | Steer
Request = Kill | Order


class Delivery(Struct, frozen=True, tag="request"):
    """A request, addressed to the attempt that was running when it was made."""

    job: str
    attempt: int
    id: str
    request: Request


class Room(Struct, frozen=True, tag="room"):
    """A reader that held this attempt back has moved on."""

    job: str
    attempt: int


class Input(Struct, frozen=True, tag="input"):
    """There is more in this attempt's input stream."""

    job: str
    attempt: int


class Drain(Struct, frozen=True, tag="drain"):
    """Take no more jobs, and exit when the running ones have ended."""


class Chores(Struct, frozen=True, tag="chores"):
    """There is something to delete or to save on the worker's disk."""


class Vacancy(Struct, frozen=True, tag="vacancy"):
    """There may be no scheduler."""


Message = Delivery | Room | Input | Drain | Chores | Vacancy


Topic = Literal["prompt", "permission"]  # A password, or leave for an agent's tool.


class Prompt(Struct, frozen=True):
    """A job's question, repeated until it is withdrawn by one without `text`."""

    id: str
    text: str | None = None


class Secret(Struct, frozen=True):
    """The answer to a prompt. Without a `value` it is a refusal."""

    prompt: str
    value: bytes | None = None

    def __repr__(self) -> str:
        return f"Secret({self.prompt!r})"
