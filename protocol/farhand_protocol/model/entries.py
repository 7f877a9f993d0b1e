"""What a job's stream holds, and what a worker sends to be added to it."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from farhand_protocol.model.requests import Stream
from farhand_protocol.model.states import State

# An entry's id is `<attempt>-<number>`. `started` is number 0, and `finished` is this one.
LAST_NUMBER = 9_999_999_999_999
# A cursor has 15 digits for it.
_ByteCount = Annotated[int, Meta(ge=0, le=9 * 10**14)]


class StartedEntry(Struct, frozen=True, tag="started"):
    worker: str


class OutputEntry(Struct, frozen=True, tag="output"):
    """`stdout` and `stderr` count the bytes written before it, from which readers see gaps."""

    stream: Stream
    stdout: _ByteCount
    stderr: _ByteCount


class HeartbeatEntry(Struct, frozen=True, tag="heartbeat"):
    cpu_percent: float
    rss: int
    processes: int
    silent_for: float
    activity: str


class PausedEntry(Struct, frozen=True, tag="paused"):
    signal: str
    requested: bool  # False if the job stopped itself, or its terminal did.


class ResumedEntry(Struct, frozen=True, tag="resumed"):
    pass


class NoticeEntry(Struct, frozen=True, tag="notice"):
    message: str


class PromptEntry(Struct, frozen=True, tag="prompt"):
    text: str


class ToolCallEntry(Struct, frozen=True, tag="tool_call"):
    id: str
    tool: str
    input: Any


class ToolResultEntry(Struct, frozen=True, tag="tool_result"):
    id: str
    is_error: bool
    text: str


class PermissionEntry(Struct, frozen=True, tag="permission"):
    tool: str
    allowed: bool
    by: str


# What happens in an agent's turn beside its text. These are kept for as long as the turn is.
AgentEntry = PromptEntry | ToolCallEntry | ToolResultEntry | PermissionEntry
# An entry that has its place in the output, but does not wait behind it for a slow reader.
Mark = PausedEntry | ResumedEntry | NoticeEntry | AgentEntry
Section = Literal["head", "tail", "beats", "paused", "resumed", "notice", "agent"]


class Outcome(Struct, frozen=True, omit_defaults=True):
    state: State
    reason: str | None = None
    message: str | None = None
    exit_code: int | None = None
    signal: str | None = None
    leftovers: int = 0
    unconfirmed: int = 0  # 1 if processes may still run, which forbids a retry.
    restored: int = 0  # 1 if its workspace was restored from a checkpoint for it.
    context_lost: int = 0  # 1 if a turn had to start its session afresh.
    probe: str | None = None  # As JSON, from just before the kill. Kept in the record alone.
    upload: str | None = None  # Of the files that were collected.
    collected: int = 0  # How many. Kept in the record alone.
    uncollected: int = 0  # 1 if some that it should have are neither collected nor kept. Likewise.
    kept: int = 0  # How many files stay on the worker. Likewise, as are the next two.
    kept_on: str | None = None  # The id of its data folder.
    kept_as: str | None = None  # The name of their archive there.
    cpu_seconds: float | None = None  # Of all its processes. Kept in the record alone.
    max_rss: int | None = None  # Likewise, in bytes.


class FinishedEntry(Outcome, frozen=True, kw_only=True, tag="finished"):
    final: bool
    stdout: _ByteCount
    stderr: _ByteCount


Entry = StartedEntry | OutputEntry | HeartbeatEntry | Mark | FinishedEntry


class Draft(NamedTuple):
    """An entry on its way to Redis. Its `section` decides how long it is kept."""

    number: int
    section: Section
    entry: Entry
    data: bytes = b""


class Batch(NamedTuple):
    """Drafts, and the attempt's totals once they are stored."""

    number: int
    stdout: int
    stderr: int
    tail_limit: int
    truncated: bool
    drafts: list[Draft]

    @property
    def size(self) -> int:
        return sum(len(draft.data) for draft in self.drafts)
