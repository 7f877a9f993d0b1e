"""Compares what Farhand reported with what the jobs recorded. No I/O.

Each check yields a rule that was broken, and a detail.
"""

from collections import Counter
from typing import NamedTuple

from farhand import (
    Event,
    FarhandError,
    Finished,
    Gap,
    JobStatus,
    Output,
    RedisUnavailable,
    RequestRefused,
    Started,
    State,
)
from tests.chaos.plan import KINDS, Task, input_piece
from tests.chaos.traces import Record


class Writing(NamedTuple):
    pieces: int  # How many were offered. Without an error all were acknowledged, as was the end.
    error: FarhandError | None


class Stored(NamedTuple):
    """A job as one server has it."""

    state: str
    attempt: int
    output: object = (0, 0)
    input: object = None
    kill: object = None

    @property
    def starts(self):
        return self.attempt - (self.state in ("waiting", "queued"))

    @property
    def ends(self):
        return self.attempt - (not State(self.state).final)


def compare_stores(known, kept):
    """Count what a failover forgets: the primary has a job as `known`, the replica as `kept`."""
    if kept is None:
        return Counter(submit=1) + compare_stores(known, Stored("queued", 1))
    differs = {
        "start": known.starts - kept.starts,
        "end": known.ends > kept.ends and kept.state == "running",
        "output": known.output != kept.output,
        "input": known.input != kept.input,
        "kill": known.kill != kept.kill,
    }
    return Counter({what: int(count) for what, count in differs.items() if count > 0})


class History(NamedTuple):
    task: Task
    status: JobStatus
    events: list[Event]
    records: list[Record]
    may_be_lost: bool = True  # Whether its fleet's workers were harmed.
    dead_workers: frozenset[str] = frozenset()
    # See `compare_stores`. It is only read, so its default can be shared.
    forgotten: Counter = Counter()  # noqa: RUF012
    kill_sent: bool = False
    killed: JobStatus | None = None  # What `kill` returned, if nothing else could end the job.
    killed_twice: bool = False  # Since a failover forgot the first kill after it had returned.
    signals: dict[str, bool] | None = None  # Those that were sent, and which were acknowledged.
    writing: Writing | None = None
    input: bytes = b""  # What the job read.

    def reported(self, kind, attempt):
        return [each for each in self.events if isinstance(each, kind) and each.attempt == attempt]

    def recorded(self, what, attempt):
        return [each for each in self.records if (each.what, each.attempt) == (what, attempt)]


def check_job(history):
    task, status = history.task, history.status
    rules = [rule for check in _WHOLE_JOB_CHECKS for rule in check(history)]
    for attempt in range(1, status.attempt + 1):
        rules += _check_attempt(history, attempt)
    ends = [f"{e.attempt}:{e.state}/{e.reason}" for e in history.events if isinstance(e, Finished)]
    records = [" ".join(map(str, record)) for record in history.records]
    for rule in dict.fromkeys(rules):
        yield rule, f"{task.name} ({status.id}) is {status.state}; ends {ends}; records {records}"


def _check_course(history):
    task, status, records = history.task, history.status, history.records
    starts = [record.attempt for record in records if record.what == "start"]
    if not status.state.final:
        yield "not final"
    elif status.state not in ("succeeded", "killed") and status.attempt <= task.retries:
        yield "gave up with retries left"
    again = history.forgotten["start"]  # Each may happen once more, even beside itself.
    if max(len(starts) - again, status.attempt) > task.retries + 1:
        yield "started more often than its retries allow"
    if len(starts) - again > len(set(starts)):
        yield "one attempt started twice"
    if any(attempt > status.attempt for attempt in starts):
        yield "ran an attempt that Redis does not know"
    # The order shows an attempt that began late, after its successor had let go of the lock.
    order = [record.attempt for record in records]
    if not again and (any(each.what == "overlap" for each in records) or order != sorted(order)):
        yield "attempts overlapped"


def _check_kill(history):
    if not (answer := history.killed):
        return
    if (answer.state, history.status.state) != ("killed", "killed"):
        yield "an acknowledged kill did not end the job as killed"
    if max([history.status.attempt, *(each.attempt for each in history.records)]) > answer.attempt:
        yield "retried after a kill"


def _check_signals(history):
    sent = history.signals or {}
    seen = Counter(each.what for each in history.records if each.what.startswith("SIG"))
    if any(count > (signal in sent) for signal, count in seen.items()):
        yield "a signal was seen more often than it was sent"
    # A job that is cut short may die between getting a signal and recording it.
    if history.recorded("end", 1) and any(sent[each] and not seen[each] for each in sent):
        yield "an acknowledged signal was not seen"


def _check_input(history):
    if not history.writing:
        return
    pieces, error = history.writing
    whole = b"".join(map(input_piece, range(1, pieces + 1)))
    # As with any pipe, the job reads an end of file when the worker at the other end is killed.
    ends = history.recorded("end", 1)
    was_cut_off = history.status.state == "lost" and any(
        each.worker in history.dead_workers for each in ends
    )
    if not whole.startswith(history.input):
        yield "input has a hole, a repeat or the wrong order"
    elif ends and not (error or was_cut_off) and history.input != whole:
        yield "acknowledged input is missing"
    has_ended = isinstance(error, RequestRefused) and history.status.state == "lost"
    is_explained = has_ended or isinstance(error, RedisUnavailable) or "input" in history.forgotten
    if error and not is_explained:
        yield "input was refused without cause"


_WHOLE_JOB_CHECKS = (_check_course, _check_kill, _check_signals, _check_input)


def _check_attempt(history, attempt):
    status, is_last = history.status, attempt == history.status.attempt
    if is_last and not status.state.final:
        return
    started, finished = history.reported(Started, attempt), history.reported(Finished, attempt)
    was_killed_in_queue = is_last and status.state == "killed" and status.started_at is None
    if len(started) != (not was_killed_in_queue) or len(finished) != 1:
        yield "an attempt has not exactly one started and one finished event"
        return
    [end] = finished
    owners = [each.worker for each in started]
    strangers = [each for each in history.recorded("start", attempt) if each.worker not in owners]
    if len(strangers) > history.forgotten["start"]:
        yield "ran on a worker that did not own it"
    if end.final != is_last or (is_last and end.state != status.state):
        yield "events and status disagree"
    if end.state == "succeeded" and not is_last:
        yield "retried after a success"
    if end.state == "killed" and not is_last:
        yield "retried after a kill"
    yield from _check_outcome(history, end)


def _check_outcome(history, end):
    task, attempt = history.task, end.attempt
    ran_to_end = end.state in ("succeeded", "failed")
    if ran_to_end:
        code = task.exit_code(attempt)
        if not history.recorded("end", attempt):
            yield f"reported {end.state} without running to its end"
        if (end.state, end.exit_code) != ("failed" if code else "succeeded", code):
            yield "wrong outcome"
    elif end.state == "lost":
        # A worker kills an attempt whose start Redis has forgotten, and may then be given it again.
        causes = {"record_lost": ("start", "end"), "worker_lost": ("start",)}.get(end.reason, ())
        if not (history.may_be_lost or any(each in history.forgotten for each in causes)):
            yield "lost in a failover that forgot neither its start nor its end"
    elif not {"timed_out": task.timeout, "killed": history.kill_sent}.get(end.state):
        yield "wrong outcome"

    pieces = history.reported(Output | Gap, attempt)
    for stream, whole in task.output(attempt).items():
        position, is_right = 0, True
        for piece in (each for each in pieces if each.stream == stream):
            if isinstance(piece, Gap):
                is_right &= "output" in history.forgotten
                position += piece.bytes
            else:
                is_right &= whole.startswith(piece.data, position)
                position += len(piece.data)
        if not is_right or (ran_to_end and position != len(whole)):
            yield "wrong or missing output"


def check_presence(name, status, forgotten):
    if status is None and "submit" not in forgotten:
        yield "an accepted job vanished", name


def check_malformed(job_id, flaw, reply, status):
    """`reply` is that of `submit`, if it was called. `status` is None if there is no such job."""
    if flaw.way == "submitted" and reply[0] == "error":
        is_right = status is None
    elif status is None:
        is_right = False
    elif status.state == "succeeded":
        is_right = flaw.may_run
    else:
        ends = [("failed", "bad_spec" if flaw.way == "data" else "bad_record")]
        # The worker that takes it may be a victim.
        ends += [("lost", "worker_lost")] * (flaw.way == "data" or flaw.may_run)
        is_right = (status.state, status.reason) in ends and bool(status.message)
    if not is_right:
        found = status and (status.state, status.reason, status.message)
        detail = f"{job_id}: {flaw.way} {flaw.field}={flaw.value!r:.60}; reply {reply}; is {found}"
        yield "a malformed job was neither refused nor failed with a message", detail


def check_log(worker, log, malformed_ids):
    """A worker survives a fault that it contains, but only a malformed job may cause one."""
    lines = [
        line
        for line in log.splitlines()
        if any(word in line for word in ("Traceback", "refused a command", "contained"))
        and not ("contained" in line and any(job_id in line for job_id in malformed_ids))
    ]
    if lines:
        yield "a worker logged an error", f"{worker}, {len(lines)} times: {lines[0]}"


def check_bite(plan, hits, dropped, histories):
    """A run in which the faults did no harm proves nothing."""
    for kind in sorted({fault.kind for fault in plan}):
        if not hits[kind]:
            yield "vacuous run", f"no {kind} hit a running job"
    for harm, count in count_harm(histories).items():
        if not count:
            yield "vacuous run", f"no attempt was {harm}"
    for use, count in count_uses(histories).items():
        if not count:
            yield "vacuous run", f"no {use}"
    for script in ("request", "write"):
        if not dropped[script]:
            yield "vacuous run", f"no reply to a user's {script} was dropped"
    for what in ("end", "input"):
        if not any(what in history.forgotten for history in histories):
            yield "vacuous run", f"no failover forgot a job's {what}"


def check_late_commits(verdicts):
    if verdicts["accepted"]:
        yield "Redis took a commit from a scheduler that had been replaced", str(dict(verdicts))
    if not verdicts.total():
        yield "vacuous run", "no scheduler returned with a commit in flight"


def check_kinds(histories):
    for kind in KINDS:
        if not any(it.task.kind == kind and it.status.state == "succeeded" for it in histories):
            yield "vacuous run", f"no job of the kind {kind} succeeded"
    if not count_losses(histories)["sandbox"]:
        yield "vacuous run", "no attempt in a sandbox was lost"


def count_losses(histories):
    """Attempts, by their job's kind."""
    return Counter(
        history.task.kind
        for history in histories
        for end in history.events
        if isinstance(end, Finished) and end.state == "lost"
    )


def count_uses(histories):
    """How often the checks of kills, signals, input and held output had their full force."""
    succeeded = [each for each in histories if each.status.state == "succeeded"]
    return {
        "kills acknowledged": sum(bool(each.killed) for each in histories),
        "signals acknowledged": sum(sum((each.signals or {}).values()) for each in succeeded),
        "inputs read whole": sum(bool(each.writing) for each in succeeded),
        "outputs held whole": sum(
            each.task.name.endswith("reader") and not each.reported(Gap, 1) for each in succeeded
        ),
    }


def count_harm(histories):
    harm = Counter({"cut short and lost for good": 0, "cut short and run again": 0})
    for history in histories:
        for end in history.events:
            if not (isinstance(end, Finished) and end.state == "lost"):
                continue
            if history.recorded("start", end.attempt) and not history.recorded("end", end.attempt):
                harm["cut short and lost for good"] += end.final
                harm["cut short and run again"] += bool(history.recorded("start", end.attempt + 1))
    return harm
