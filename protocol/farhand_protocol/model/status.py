"""What users are told about a job and about a worker."""

from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, structs

from farhand_protocol.model.signals import signal_number
from farhand_protocol.model.states import State


class Report(Struct, frozen=True, kw_only=True):
    def to_dict(self) -> dict[str, Any]:
        """The form that `--json` prints."""
        return {
            name: format_time(value) if isinstance(value, datetime) else value
            for name, value in structs.asdict(self).items()
        }


class JobStatus(Report, frozen=True, kw_only=True):
    id: str
    name: str | None
    state: State
    reason: str | None
    message: str | None
    exit_code: int | None
    signal: str | None
    attempt: int
    worker: str | None
    queue: str
    command: list[str]
    tags: dict[str, str]
    on: dict[str, str]
    stdin: bool
    tty: bool
    retries_left: int
    submitted_at: datetime
    due_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    output_bytes: int
    truncated: bool
    leftovers: int
    session: str | None
    context_lost: bool
    after: list[str]
    after_any: list[str]
    shard: int | None
    collected: int
    notices: int
    activity: str | None
    user: str | None = None
    host: str | None = None
    cwd: str | None = None
    priority: int = 0
    resources: dict[str, float] = {}
    limits: list[str] = []
    elapsed: float | None = None
    cpu_seconds: float | None = None
    max_rss: int | None = None
    workspace: str | None = None
    restored: bool = False
    item: str | None = None  # What its batch made it for.
    kept: int = 0  # How many files its worker keeps for a day.
    image_digest: str | None = None  # What its image's name meant when it first ran.
    gone: str | None = None  # Why only its outcome is left: evicted, expired or deleted.

    @property
    def returncode(self) -> int | None:
        """As in `subprocess`: the exit code, -N for signal N, or None when it is not known."""
        if self.signal and (number := signal_number(self.signal)):
            return -number
        return self.exit_code


class WorkerStatus(Report, frozen=True, kw_only=True):
    id: str
    name: str
    host: str
    pid: int
    state: str
    slots: int
    running: int
    sessions: int
    max_sessions: int
    queues: list[str]
    labels: dict[str, str]
    version: str
    seen_at: datetime
    cpu_percent: float
    memory_percent: float
    offered: dict[str, float] = {}
    in_use: dict[str, float] = {}
    background: int = 0  # How many jobs have left processes that still run.
    problem: str | None = None
    sandbox: bool = False  # Whether it offers one.
    images: bool = False
    requires_sandbox: bool = False  # Whether every job gets one.
    sandbox_problem: str | None = None  # Why it does not offer both.
    sandbox_has: list[str] = []  # The names of the features that its sandboxes have.
    sandbox_lacks: dict[str, str] = {}  # For others: the cause and its cure.
    enforces: dict[str, str] = {}  # How it enforces each of a sandbox's limits that it can.
    secrets: list[str] = []
    disk_full: bool = False  # Its --data has too little room for another workspace.


class WorkspaceStatus(Report, frozen=True, kw_only=True):
    name: str
    state: str
    message: str | None
    worker: str | None
    path: str | None
    queue: str
    running: int
    used_at: datetime
    checkpointed_at: datetime | None = None
    sandbox: dict[str, Any] | None = None  # The options that it was made with.
    image_digest: str | None = None
    secrets: list[str] = []
    user: str | None = None  # Its owner: whoever created it. None if that was never recorded.
    missing: str | None = None  # What it lacks, since it was restored in part or built afresh.
    tags: dict[str, str] = {}


class SnapshotStatus(Report, frozen=True, kw_only=True):
    name: str
    workspace: str  # The one that it was taken of.
    user: str
    queue: str
    created_at: datetime
    size: int  # In bytes, compressed. Other snapshots may share them.
    state: str  # `ready`, or `unreachable` while no worker that has its files is online.
    message: str | None  # Says what lies only on workers' disks.


class LimitStatus(Report, frozen=True, kw_only=True):
    name: str
    limit: int
    running: int


class StoreStatus(Report, frozen=True, kw_only=True):
    url: str | None  # None if the fleet has no store.
    chunks: int
    size: int  # In bytes, compressed.
    problem: str | None  # Why the scheduler's worker could not use it, when it last tried.


class QueueStatus(Report, frozen=True, kw_only=True):
    name: str
    on: dict[str, str]
    queued: int
    waiting: int
    running: int
    served: bool


class Permission(Report, frozen=True, kw_only=True):
    """An agent's request to use a tool. It has an `id` where it is part of a session's status."""

    tool: str
    input: Any
    id: str | None = None


class SessionStatus(Report, frozen=True, kw_only=True):
    key: str
    dialect: str
    state: str
    command: list[str]
    worker: str | None
    job: str | None
    turn: str | None
    waiting: int
    turns: int
    session_id: str | None
    used_at: datetime
    cost: float | None = None
    max_cost: float | None = None
    tool: str | None = None
    permission: Permission | None = None

    def to_dict(self) -> dict[str, Any]:
        return Report.to_dict(self) | {"permission": self.permission and self.permission.to_dict()}


def from_milliseconds(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def format_time(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
