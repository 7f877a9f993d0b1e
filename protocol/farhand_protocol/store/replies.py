"""Turns a script's refusal into the error that a client raises."""

from farhand_protocol.model.errors import (
    FarhandError,
    InvalidInput,
    JobNotFound,
    RedisFull,
    RequestRefused,
    SessionBusy,
)
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.submission import Submission
from farhand_protocol.model.units import format_size
from farhand_protocol.scheduling.dependencies import BATCH_PREFIX
from farhand_protocol.store.workspaces import other_queue

HOW_TO_MAKE_ROOM = (
    "to make room, fetch the files of ended jobs with `farhand get`, or `farhand rm` those jobs"
)
_NOT_BESIDE = {
    b"not_running": "it is not running ({})",
    b"silent_neighbour": "its worker {} does not answer",
}


def accepted_id(job: Submission, verdict: bytes, subject: bytes) -> str:
    if verdict == b"accepted":
        return from_bytes(subject)
    if verdict == b"full":
        raise RedisFull(
            f"Farhand's data is past its limit of {format_size(int(subject))} (worker --max-data); "
            "wait for jobs to end, or remove some"
        )
    if verdict == b"unfetched":
        raise RedisFull(
            f"files that nobody has fetched fill Farhand's limit of {format_size(int(subject))} "
            f"(worker --max-data); {HOW_TO_MAKE_ROOM}"
        )
    if verdict == b"disk_away":
        raise RequestRefused("the worker with that data folder is not online")
    if verdict == b"files_gone":
        raise JobNotFound(
            f"needs (--needs): job {from_bytes(subject)} has been evicted or has expired, "
            "with its files; run it again"
        )
    if verdict == b"orphan" and from_bytes(subject).startswith(BATCH_PREFIX):
        raise JobNotFound(f"no such job or batch: {from_bytes(subject)!r:.80}")
    if verdict == b"orphan":
        raise job_is_gone(from_bytes(subject))
    if verdict == b"no_tree":
        raise FarhandError("the synced files are gone from Redis; submit the job again")
    if verdict == b"no_source":
        raise RequestRefused("the source of --from has been removed meanwhile")
    if verdict == b"no_limit":
        name = from_bytes(subject)
        raise InvalidInput(
            f"limits (--limit): {name} was never set; give it a number, as in --limit {name}=10"
        )
    if verdict == b"other_queue":
        raise other_queue(job.record.workspace or "", from_bytes(subject), job.record.queue)
    if verdict == b"workspace_away":
        where = f"its worker {from_bytes(subject)} is not online" if subject else "it has no worker"
        raise RequestRefused(f"workspace {job.record.workspace} cannot be reached: {where}")
    if problem := _NOT_BESIDE.get(verdict):
        cause = problem.format(from_bytes(subject))
        raise RequestRefused(f"cannot reach job {job.record.beside}: {cause}")
    if verdict == b"sandboxed":
        raise RequestRefused(
            f"session {job.record.session!r} has a sandbox, and this set-up has none; "
            "give its sandbox options or its -w again, or --fresh to do without"
        )
    if verdict == b"other_setup":
        raise RequestRefused(
            f"session {job.record.session!r} has another set-up, and this one would start it "
            "afresh; give --keep-context, or leave out --require-context"
        )
    if verdict == b"elsewhere":
        raise RequestRefused(
            f"the conversation of session {job.record.session!r} cannot follow it to another "
            "sandbox or dialect; ask with its earlier set-up, or give --fresh to start a new one"
        )
    if verdict == b"busy":
        raise SessionBusy(f"session {job.record.session!r} is busy with job {from_bytes(subject)}")
    if verdict == b"undefined":
        raise InvalidInput(
            f"there is no session {job.record.session!r}; its first turn needs a command"
        )
    if verdict == b"dialect":
        kind = "a shell, not an agent" if subject == b"shell" else "an agent, not a shell"
        raise InvalidInput(
            f"session {job.record.session!r} is {kind}; close it, or use another key"
        )
    raise InvalidInput(
        f"the idempotency key {job.record.idempotency_key!r} belongs to job "
        f"{from_bytes(subject)}, which has a different spec"
    )


def answer_about(job_id: str, reply: bytes | None) -> str:
    if reply is None:
        raise job_is_gone(job_id)
    return reply.decode(errors="replace")


def job_is_gone(job_id: str) -> JobNotFound:
    return JobNotFound(f"job {job_id} is gone: it was removed, or Redis lost its data")
