"""Reads the records that scripts return. Redis keeps every field as a string."""

import json
import os
import time
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Annotated, NamedTuple

import msgspec

from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import parse_route
from farhand_protocol.model.resources import in_user_units, read_amounts
from farhand_protocol.model.sandbox import CAN_PULL, CAN_SANDBOX, FEATURES, HAS_SECRET
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.states import State
from farhand_protocol.model.status import (
    JobStatus,
    Permission,
    SessionStatus,
    WorkerStatus,
    from_milliseconds,
)
from farhand_protocol.scheduling.fit import DISK_FULL, WORKER_ID_LABEL
from farhand_protocol.store.payload import decode_spec
from farhand_protocol.store.salvage import load, load_pairs, load_strings, reader

# In milliseconds, up to the last year that a `datetime` has.
_Time = Annotated[int, msgspec.Meta(ge=0, le=250_000_000_000_000)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_Percent = Annotated[float, msgspec.Meta(ge=0, le=100)]


_Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class _Job(msgspec.Struct):
    id: str = ""
    state: State = State.LOST
    queue: str = ""
    attempt: int = 1
    submitted_at: _Time = 0
    image_digest: str | None = None
    command: str | None = None
    name: str | None = None
    tags: str | None = None
    route: str = ""
    stdin: bool = False
    tty: bool = False
    retries: int = 0
    retried: int = 0
    due_at: _Time | None = None
    worker: str | None = None
    started_at: _Time | None = None
    finished_at: _Time | None = None
    reason: str | None = None
    message: str | None = None
    exit_code: int | None = None
    signal: str | None = None
    leftovers: int = 0
    stdout: int = 0
    stderr: int = 0
    truncated: bool = False
    session: str | None = None
    hosts: str | None = None
    context_lost: bool = False
    after: str | None = None
    after_any: str | None = None
    shard: int | None = None
    item: str = ""
    collected: int = 0
    notices: int = 0
    activity: str | None = None
    user: str | None = None
    host: str | None = None
    workdir: str = ""
    cwd: str = ""
    tree: str | None = None
    files_of: str | None = None
    priority: int = 0
    needs: str = ""
    covered: str = ""
    limits: str = ""
    held: bool = False
    restored: bool = False
    kept: int = 0
    gone: str | None = None
    workspace: str | None = None
    beside: str | None = None
    cpu_seconds: _Seconds | None = None
    max_rss: int | None = None


class BatchMember(msgspec.Struct):
    """What a resumed batch needs to know of a job."""

    id: str = ""
    state: State = State.LOST
    fingerprint: str = ""
    tree_digest: str = ""
    shard: int = 0
    batch: str | None = None
    blocked: str | None = None
    gone: str | None = None
    stdout: int = 0
    stderr: int = 0
    collected: int = 0

    @property
    def has_lost_results(self) -> bool:
        return bool(self.gone and self.stdout + self.stderr + self.collected)

    @property
    def is_reserved(self) -> bool:
        return self.blocked == "reserved"


class _Worker(msgspec.Struct):
    id: str = ""
    name: str = ""
    host: str = ""
    pid: int = 0
    state: str = "unreachable"
    slots: int = 0
    running: int = 0
    sessions: int = 0
    hosted: int = 0
    queues: str = ""
    labels: str = ""
    version: str = ""
    renewed_at: _Time = 0
    cpu_percent: _Percent = 0
    memory_percent: _Percent = 0
    offers: str = ""
    in_use: str = ""
    background: int = 0
    problem: str | None = None
    abilities: str = ""
    requires_sandbox: bool = False
    sandbox_lacks: str = ""
    enforces: str = ""


class _Session(msgspec.Struct):
    key: str = ""
    dialect: str = ""
    command: str = ""
    home: str | None = None
    job: str | None = None
    turn: str | None = None
    waiting: int = 0
    turns: int = 0
    agent_id: str | None = None
    used_at: _Time = 0
    spent: _Dollars | None = None
    max_cost: _Dollars | None = None
    tool: str | None = None
    question: str = ""


_decode_job, _decode_worker, _decode_session = reader(_Job), reader(_Worker), reader(_Session)
_decode_member = reader(BatchMember)


def batch_member(job_id: str, record: bytes) -> BatchMember:
    return msgspec.structs.replace(_decode_member(record), id=job_id)


def job_status(job_id: str, record: bytes, data: bytes) -> JobStatus:
    job = _decode_job(record)
    job.id = job_id  # JSON cannot carry an id that is not UTF-8.
    if job.command is None:
        _complete_from_spec(job, data)
    return _status(job)


def _status(job: _Job) -> JobStatus:
    return JobStatus(
        id=job.id,
        name=job.name,
        state=job.state,
        reason="held" if job.held and job.state == State.WAITING else job.reason,
        message=job.message,
        exit_code=job.exit_code,
        signal=job.signal,
        attempt=job.attempt,
        worker=job.worker,
        queue=job.queue,
        command=load_strings(job.command),
        tags=load_pairs(job.tags),
        on=parse_route(job.route),
        stdin=job.stdin,
        tty=job.tty,
        retries_left=job.retries - job.retried,
        submitted_at=from_milliseconds(job.submitted_at),
        due_at=from_milliseconds(job.due_at) if job.due_at else None,
        started_at=from_milliseconds(job.started_at) if job.started_at else None,
        finished_at=from_milliseconds(job.finished_at) if job.finished_at else None,
        output_bytes=job.stdout + job.stderr,
        truncated=job.truncated,
        leftovers=job.leftovers,
        session=job.session or job.hosts,
        context_lost=job.context_lost,
        after=load_strings(job.after),
        after_any=load_strings(job.after_any),
        shard=job.shard,
        item=_load_path(job.item) or None,
        collected=job.collected,
        notices=job.notices,
        activity=job.activity if job.state == State.RUNNING else None,
        user=job.user,
        host=job.host,
        cwd=_directory(job),
        priority=job.priority,
        resources=in_user_units(read_amounts(f"{job.needs},{job.covered}")),
        limits=job.limits.split(",") if job.limits else [],
        elapsed=_elapsed(job),
        cpu_seconds=job.cpu_seconds,
        max_rss=job.max_rss,
        workspace=job.workspace,
        restored=job.restored,
        kept=job.kept,
        image_digest=job.image_digest,
        gone=job.gone,
    )


def _directory(job: _Job) -> str | None:
    """As asked for until the job has a worker. In a folder of its own it stays relative."""
    asked = _load_path(job.cwd)
    has_sandbox = CAN_SANDBOX in (job.route or "") or CAN_PULL in (job.route or "")
    has_folder = job.tree or job.files_of or job.workspace or has_sandbox
    if has_folder or job.beside or not job.workdir or job.session:
        return asked or None
    return os.path.join(_load_path(job.workdir), asked) if asked else _load_path(job.workdir)


@lru_cache(maxsize=64)
def _load_path(stored: str) -> str:
    return path if stored and isinstance(path := load(stored), str) else ""


def _elapsed(job: _Job) -> float | None:
    if not job.started_at:
        return None
    return max((job.finished_at or int(time.time() * 1000)) - job.started_at, 0) / 1000


class EndReport(NamedTuple):
    """What the announcement of a job's end holds. `output` is stdout and stderr, if it has them."""

    status: JobStatus
    output: tuple[bytes, bytes] | None


def read_report(job_id: str, message: bytes) -> EndReport | None:
    """None for a message that is no report of this job's end."""
    record, has_output, output = message.partition(b"\n")
    job = _decode_job(record)
    if job.id != job_id or not (job.state.final and job.finished_at):
        return None
    return EndReport(
        _status(job), (output[: job.stdout], output[job.stdout :]) if has_output else None
    )


def _complete_from_spec(job: _Job, data: bytes) -> None:
    """For a job that plain RQ enqueued."""
    with suppress(InvalidInput):
        spec = decode_spec(data)
        job.command, job.stdin, job.tty = json.dumps(spec.command), spec.stdin, bool(spec.tty)


def worker_status(record: bytes) -> WorkerStatus:
    worker = _decode_worker(record)
    abilities, lacks = worker.abilities.split(), load_pairs(worker.sandbox_lacks)
    return WorkerStatus(
        id=worker.id,
        name=worker.name,
        host=worker.host,
        pid=worker.pid,
        state=worker.state,
        slots=worker.slots,
        running=worker.running,
        sessions=worker.hosted,
        max_sessions=worker.sessions,
        queues=load_strings(worker.queues),
        labels=load_pairs(worker.labels),
        version=worker.version,
        cpu_percent=worker.cpu_percent,
        memory_percent=worker.memory_percent,
        seen_at=from_milliseconds(worker.renewed_at),
        offered=in_user_units(read_amounts(worker.offers)),
        in_use=in_user_units(read_amounts(worker.in_use)),
        background=worker.background,
        problem=worker.problem,
        sandbox=CAN_SANDBOX in abilities,
        images=CAN_PULL in abilities,
        requires_sandbox=worker.requires_sandbox,
        sandbox_problem=lacks.get(FEATURES[CAN_SANDBOX]) or lacks.get(FEATURES[CAN_PULL]),
        sandbox_has=[name for label, name in FEATURES.items() if label in abilities],
        sandbox_lacks=lacks,
        enforces=load_pairs(worker.enforces),
        disk_full=DISK_FULL in abilities,
        secrets=[it.removeprefix(HAS_SECRET) for it in abilities if it.startswith(HAS_SECRET)],
    )


def session_status(record: bytes) -> SessionStatus:
    session = _decode_session(record)
    return SessionStatus(
        key=session.key,
        dialect=session.dialect,
        state="busy" if session.turn or session.waiting else "idle" if session.job else "stopped",
        command=load_strings(session.command),
        worker=session.home,
        job=session.job,
        turn=session.turn,
        waiting=session.waiting,
        turns=session.turns,
        session_id=session.agent_id,
        used_at=from_milliseconds(session.used_at),
        cost=session.spent,
        max_cost=session.max_cost,
        tool=session.tool,
        permission=_read_question(session.question),
    )


def _read_question(stored: str) -> Permission | None:
    match load(stored):
        case {"id": str() as question_id, "tool": str() as tool, "input": given}:
            return Permission(id=question_id, tool=tool, input=given)
    return None


class Usage(NamedTuple):
    """Farhand's data, by its own estimate, in bytes."""

    size: int
    limit: int
    refuses_submits: bool


class Contained(NamedTuple):
    """The faults of one kind that were kept from spreading, and the latest of them."""

    kind: str
    total: int
    latest_at: datetime
    latest: str


def contained_faults(flat: list[bytes]) -> list[Contained]:
    fields = dict(pairs(flat))
    found = []
    for kind, total in fields.items():
        when, _, message = fields.get(b"last " + kind, b"").partition(b" ")
        with suppress(ValueError, OverflowError, OSError):
            moment, text = from_milliseconds(int(when)), message.decode(errors="replace")
            found.append(Contained(kind.decode(), int(total), moment, text))
    return found


class Place(NamedTuple):
    """Where a queued job stands."""

    number: int
    is_exact: bool
    room_held_by: str | None
    lacking: frozenset[str]  # The ids of the workers that lacked its program or its folder.


class SessionDemand(NamedTuple):
    """What a session asks for on behalf of a turn."""

    resources: dict[str, float]
    limits: list[str]


def worker_in_route(route: str) -> str | None:
    """The id of the one worker that it leads to."""
    return dict(pair.partition("=")[::2] for pair in route.split("+")).get(WORKER_ID_LABEL)
