"""Compares what Farhand reported with what the jobs recorded. No I/O.

Each check yields a rule that was broken, and a detail.
"""

from collections import Counter
from typing import NamedTuple

from farhand import Event, Finished, Gap, JobStatus, Output, Started
from tests.chaos.plan import Task
from tests.chaos.traces import Record


class History(NamedTuple):
    task: Task
    status: JobStatus
    events: list[Event]
    records: list[Record]

    def reported(self, kind, attempt):
        return [each for each in self.events if isinstance(each, kind) and each.attempt == attempt]

    def recorded(self, what, attempt):
        return [each for each in self.records if (each.what, each.attempt) == (what, attempt)]


def check_job(history):
    task, status = history.task, history.status
    rules = list(_check_course(history))
    for attempt in range(1, status.attempt + 1):
        rules += _check_attempt(history, attempt)
    ends = [f"{e.attempt}:{e.state}/{e.reason}" for e in history.events if isinstance(e, Finished)]
    records = [" ".join(map(str, record)) for record in history.records]
    for rule in dict.fromkeys(rules):
        yield rule, f"{task.name} ({status.id}) is {status.state}; ends {ends}; records {records}"


def _check_course(history):
    task, status, _, records = history
    starts = [record.attempt for record in records if record.what == "start"]
    if not status.state.final:
        yield "not final"
    elif status.state != "succeeded" and status.attempt <= task.retries:
        yield "gave up with retries left"
    if max(len(starts), status.attempt) > task.retries + 1:
        yield "started more often than its retries allow"
    if len(starts) != len(set(starts)):
        yield "one attempt started twice"
    if any(attempt > status.attempt for attempt in starts):
        yield "ran an attempt that Redis does not know"
    # The order shows an attempt that began late, after its successor had let go of the lock.
    order = [record.attempt for record in records]
    if any(record.what == "overlap" for record in records) or order != sorted(order):
        yield "attempts overlapped"


def _check_attempt(history, attempt):
    status, is_last = history.status, attempt == history.status.attempt
    if is_last and not status.state.final:
        return
    started, finished = history.reported(Started, attempt), history.reported(Finished, attempt)
    if len(started) != 1 or len(finished) != 1:
        yield "an attempt has not exactly one started and one finished event"
        return
    [end] = finished
    if any(each.worker != started[0].worker for each in history.recorded("start", attempt)):
        yield "ran on a worker that did not own it"
    if end.final != is_last or (is_last and end.state != status.state):
        yield "events and status disagree"
    if end.state == "succeeded" and not is_last:
        yield "retried after a success"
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
    elif end.state != "lost" and not (end.state == "timed_out" and task.timeout):
        yield "wrong outcome"

    pieces = history.reported(Output, attempt)
    for stream, whole in task.output(attempt).items():
        got = b"".join(piece.data for piece in pieces if piece.stream == stream)
        is_right = got == whole if ran_to_end else whole.startswith(got)
        if not is_right or history.reported(Gap, attempt):
            yield "wrong or missing output"


def check_bite(plan, hits, histories):
    """A run in which the faults did no harm proves nothing."""
    for kind in sorted({fault.kind for fault in plan}):
        if not hits[kind]:
            yield "vacuous run", f"no {kind} hit a running job"
    for harm, count in count_harm(histories).items():
        if not count:
            yield "vacuous run", f"no attempt was {harm}"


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
