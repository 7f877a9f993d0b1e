"""Reads the records that scripts return. Redis keeps every field as a string."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from farhand_protocol.errors import InvalidInput
from farhand_protocol.names import parse_route
from farhand_protocol.payload import decode_spec
from farhand_protocol.states import State
from farhand_protocol.status import (
    JobStatus,
    QueueStatus,
    SessionStatus,
    WorkerStatus,
    from_milliseconds,
)


class _Job(msgspec.Struct):
    id: str
    state: State
    queue: str
    attempt: int
    submitted_at: int
    command: str | None = None
    name: str | None = None
    tags: str | None = None
    route: str = ""
    stdin: bool = False
    tty: bool = False
    retries: int = 0
    retried: int = 0
    due_at: int | None = None
    worker: str | None = None
    started_at: int | None = None
    finished_at: int | None = None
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
    collected: int = 0
    notices: int = 0
    activity: str | None = None


class _Worker(msgspec.Struct):
    id: str
    name: str
    host: str
    pid: int
    state: str
    slots: int
    running: int
    sessions: int
    hosted: int
    queues: str
    labels: str
    version: str
    renewed_at: int
    cpu_percent: float = 0
    memory_percent: float = 0


_decode_job = msgspec.json.Decoder(_Job, strict=False).decode
_decode_worker = msgspec.json.Decoder(_Worker, strict=False).decode


def job_status(record: bytes, data: bytes) -> JobStatus:
    job = _decode_job(record)
    if job.command is None:
        _complete_from_spec(job, data)
    return _status(job)


def _status(job: _Job) -> JobStatus:
    return JobStatus(
        id=job.id,
        name=job.name,
        state=job.state,
        reason=job.reason,
        message=job.message,
        exit_code=job.exit_code,
        signal=job.signal,
        attempt=job.attempt,
        worker=job.worker,
        queue=job.queue,
        command=json.loads(job.command or "[]"),
        tags=json.loads(job.tags) if job.tags else {},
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
        after=json.loads(job.after) if job.after else [],
        after_any=json.loads(job.after_any) if job.after_any else [],
        shard=job.shard,
        collected=job.collected,
        notices=job.notices,
        activity=job.activity if job.state == State.RUNNING else None,
    )


class EndReport(NamedTuple):
    """What the announcement of a job's end holds. `output` is stdout and stderr, if it has them."""

    status: JobStatus
    output: tuple[bytes, bytes] | None


def read_report(message: bytes) -> EndReport:
    record, has_output, output = message.partition(b"\n")
    job = _decode_job(record)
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
        queues=json.loads(worker.queues),
        labels=json.loads(worker.labels),
        version=worker.version,
        cpu_percent=worker.cpu_percent,
        memory_percent=worker.memory_percent,
        seen_at=from_milliseconds(worker.renewed_at),
    )


def session_status(record: bytes) -> SessionStatus:
    session = json.loads(record)
    has_turn = "turn" in session or session["waiting"]
    return SessionStatus(
        key=session["key"],
        dialect=session["dialect"],
        state="busy" if has_turn else "idle" if "job" in session else "stopped",
        command=json.loads(session["command"]),
        worker=session.get("home"),
        job=session.get("job"),
        turn=session.get("turn"),
        waiting=session["waiting"],
        turns=int(session.get("turns", 0)),
        session_id=session.get("agent_id"),
        used_at=from_milliseconds(int(session["used_at"])),
    )


class Lane(NamedTuple):
    """One RQ queue: see lua/include/lanes.lua."""

    name: str
    queued: int
    retrying: bool
    served: bool
    delayed: int
    deferred: int
    running: int

    @property
    def status(self) -> QueueStatus:
        name, _, route = self.name.partition("@")
        return QueueStatus(
            name=name,
            on=parse_route(route),
            queued=self.queued,
            waiting=self.delayed + self.deferred,
            running=self.running,
            served=self.served,
        )


def lanes(rows: list[list[Any]]) -> list[Lane]:
    return [
        Lane(name.decode(errors="replace"), queued, bool(retrying), bool(served), *counts)
        for name, queued, retrying, served, *counts in rows
    ]
