"""`attach --tag` and `wait --tag`: the way back to a batch that runs by itself."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from farhand import (
    BatchResult,
    Client,
    FarhandError,
    JobNotFound,
    JobStatus,
    Output,
    Result,
    State,
    WaitTimeout,
)
from farhand.cli.arguments.common import no_such_tag
from farhand.cli.render.batch_report import BatchOutput, ending_on_signals
from farhand.cli.render.batch_summary import Summary, tag_options
from farhand.cli.render.progress import Bar
from farhand.cli.render.screen import STDERR, say
from farhand.results.endings import END_OF_OUTPUT, item_of
from farhand.results.result import Collector
from farhand.results.text import parse_duration

# `wait` fetches no output, but for the last lines of this many failures.
_MOST_LAST_LINES = 200


class _Job(NamedTuple):
    id: str


class TaggedJobs:
    """Listed again and again, since a batch gets more jobs as its first ones end."""

    def __init__(
        self, fleet: Client, tags: dict[str, str], known: list[JobStatus] | None = None
    ) -> None:
        self._fleet = fleet
        self._tags = tags
        self._shards: dict[str, int | None] = {}
        self._unended: dict[str, None] = {}
        self._last_shard = 0
        self.are_numbered = False
        self._list(known)
        if not self._shards:
            raise no_such_tag(tags)

    @property
    def listed(self) -> int:
        return len(self._shards)

    @property
    def total(self) -> int:
        """A batch's numbers also tell of jobs that are not stored."""
        is_whole_batch = self.are_numbered and self._tags.keys() == {"batch"}
        return self._last_shard if is_whole_batch else self.listed

    def ends(
        self, timeout: str | None = None, *, output: bool, may_be_gone: bool = False
    ) -> Iterator[Result[bytes]]:
        seconds = None if timeout is None else parse_duration(timeout, "timeout", zero=True)
        started = time.monotonic()
        while jobs := [_Job(job_id) for job_id in self._unended]:
            left = seconds and round(max(seconds - (time.monotonic() - started), 0), 1)
            try:
                for result in self._fleet.as_completed(jobs, left, output=output):
                    del self._unended[result.id]
                    yield result
            except JobNotFound:
                if not may_be_gone:
                    raise
                stored = {job.id for job in self._fleet._stream_jobs(tags=self._tags, gone=True)}
                if stored >= self._unended.keys():
                    raise
                self._unended = dict.fromkeys(filter(stored.__contains__, self._unended))
            self._list()

    def _list(self, known: list[JobStatus] | None = None) -> None:
        jobs = self._fleet._stream_jobs(tags=self._tags, gone=True) if known is None else known
        new = {job.id: job.shard for job in jobs if job.id not in self._shards}
        self._unended |= dict.fromkeys(reversed(new))
        self._shards |= new
        numbers = {shard for shard in self._shards.values() if shard}
        self._last_shard, self.are_numbered = max(numbers, default=0), len(numbers) == self.listed


def attach_to_batch(
    fleet: Client, tags: dict[str, str], *, out: str | None, junit: str | None, as_json: bool
) -> int:
    output = BatchOutput(as_json=as_json, junit=junit, lists_files=out is not None)
    jobs, summary = TaggedJobs(fleet, tags), Summary(tags)
    try:
        with ExitStack() as stack:
            stack.enter_context(ending_on_signals())
            stack.enter_context(
                output.showing(fleet, tags, lambda: (jobs.total, summary.reported, summary.failed))
            )
            for result in jobs.ends(output=True, may_be_gone=True):
                with ExitStack() as files:
                    root = out
                    if root is None and junit is not None and result.status.collected:
                        root = files.enter_context(tempfile.TemporaryDirectory())
                    shown = _with_files(fleet, result, root, jobs, is_fetch=out is not None)
                    output.show(fleet, shown, summary)
    except BaseException:
        _say_summary(summary, jobs, "not seen to end")
        if summary.reported < jobs.listed:
            say(f"the batch goes on; to end it: farhand kill {tag_options(tags)}")
        raise
    _say_summary(summary, jobs, "removed")
    return summary.exit_status(jobs.total, jobs.total)


def _with_files(
    fleet: Client, result: Result[bytes], root: str | None, jobs: TaggedJobs, *, is_fetch: bool
) -> BatchResult[bytes]:
    files: list[Path] = []
    error, shard = None, result.status.shard or 0
    if root is not None and result.status.collected:
        try:
            below = str(shard) if jobs.are_numbered else result.id
            files = fleet.job(result.id)._get_collected(root, below, is_fetch)
            error = None if files else "its files are gone: it was retried or removed"
        except FarhandError as failure:
            error = str(failure)
    if result.status.gone and result.truncated:
        error = f"its output and files are gone ({result.status.gone})"
    item = item_of(result)
    return BatchResult(**vars(result), item=item, shard=shard, files=files, files_error=error)


def wait_for_batch(
    fleet: Client, tags: dict[str, str], timeout: str | None
) -> Iterator[Result[bytes]]:
    """With progress on a terminal, and a summary."""
    # Without a bar to move, nobody needs to hear of each end.
    known, lateness = (None, None) if os.isatty(STDERR) else _wait_for_all(fleet, tags, timeout)
    jobs, summary = TaggedJobs(fleet, tags, known), Summary(tags)
    results = jobs.ends(timeout, output=False) if known is None else _results_of(known)
    try:
        with Bar().drawing(lambda: (jobs.total, summary.reported, summary.failed)):
            for result in results:
                is_examined = result.state != State.SUCCEEDED and summary.failed < _MOST_LAST_LINES
                summary.add(_with_last_output(fleet, result) if is_examined else result)
                yield result
        if lateness:
            raise lateness
    finally:
        if summary.reported and (os.isatty(STDERR) or not summary.is_uneventful(jobs.listed)):
            _say_summary(summary, jobs, "not seen to end")


def _wait_for_all(
    fleet: Client, tags: dict[str, str], timeout: str | None
) -> tuple[list[JobStatus], WaitTimeout | None]:
    try:
        return fleet.wait(tags=tags, timeout=timeout), None
    except WaitTimeout as error:
        return list(fleet._stream_jobs(tags=tags, gone=True))[::-1], error


def _results_of(jobs: list[JobStatus]) -> Iterator[Result[bytes]]:
    return (Collector(None).result(job, text=False, check=False) for job in jobs if job.state.final)


def _with_last_output(fleet: Client, result: Result[bytes]) -> Result[bytes]:
    ends = {"stdout": b"", "stderr": b""}
    if result.status.output_bytes:
        with suppress(FarhandError):
            for event in fleet.job(result.id).events(tail=END_OF_OUTPUT):
                if isinstance(event, Output):
                    ends[event.stream] += event.data
    return replace(result, stdout=ends["stdout"], stderr=ends["stderr"])


def _say_summary(summary: Summary, jobs: TaggedJobs, fate: str) -> None:
    others = {fate: jobs.listed - summary.reported, "not stored": jobs.total - jobs.listed}
    for line in summary.lines(jobs.total, others, has_files=False):
        say(line)
