"""What a worker finds when it looks at a job's processes."""

from typing import Literal

from msgspec import Struct

from farhand_protocol.model.status import Report

Activity = Literal[
    "busy",
    "sleeping",
    "waiting_for_input",
    "waiting_on_network",
    "waiting_on_disk",
    "waiting_on_lock",
    "blocked_on_output",
    "paused",
    "unknown",
]


class ProcessStatus(Report, frozen=True, kw_only=True):
    pid: int
    parent: int | None  # None at the top of the job's tree.
    command: str
    activity: str
    waits_on: str | None
    cpu_percent: float
    rss: int


class Probe(Struct, frozen=True, kw_only=True):
    activity: str
    finding: str  # The evidence for `activity`, in words.
    processes: list[ProcessStatus]  # Each before its children. A large tree is cut short.
    process_count: int
    cpu_percent: float
    rss: int
    elapsed: float
    silent_for: float
    output_bytes: int
    has_all_input: bool  # Nothing was on its way to the job's stdin when the probe began.
    may_want_input: bool = False  # A process waits for input, or for something that cannot be seen.
