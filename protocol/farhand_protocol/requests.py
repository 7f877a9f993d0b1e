"""What the control channel carries to a worker."""

from typing import Literal

from msgspec import Struct

from farhand_protocol.spec import TerminalLength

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


# What needs running processes, and gets an answer from the worker.
Order = Signal | BreakPipe | Pause | Resume | Resize | CheckLongLine
Request = Kill | Order


class Delivery(Struct, frozen=True, tag="request"):
    """A request, addressed to the attempt that was running when it was made."""

    job: str
    attempt: int
    id: str
    request: Request


class Poke(Struct, frozen=True, tag="poke"):
    """There may be work in a queue."""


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


Message = Delivery | Poke | Room | Input | Drain
