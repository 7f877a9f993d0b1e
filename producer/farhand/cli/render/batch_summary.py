"""What is said when a batch has ended: its failures by kind, its slowest jobs, how to go on."""

import heapq
import shlex
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from farhand import Result, State
from farhand.cli.render.exit_status import OWN_FAILURE, exit_status, explain
from farhand.results.endings import item_of, last_line, likeness, show_ending
from farhand.results.text import format_duration, show_count, show_pairs

_MOST_NAMED = 20
_MOST_KINDS = 1000
_EXAMPLES = 5
_SLOWEST = 3


def _cut(text: str, length: int = 100) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


@dataclass
class _Kind:
    """Failures that end alike. The first stands for them all."""

    job_id: str
    outcome: str
    ending: str
    line: str
    count: int = 0
    items: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        line = f": {self.line}" if self.line else ""
        if self.count == 1:
            yield f"  {self.items[0]}: {self.outcome}{line}"
            return
        more = f" and {self.count - _EXAMPLES} more" if self.count > _EXAMPLES else ""
        yield f"  {self.count} like job {self.job_id}: {self.ending}{line}"
        yield f"    {', '.join(self.items)}{more}"


class Summary:
    """Its memory is bounded, however many results it is given."""

    def __init__(self, tags: Mapping[str, str]) -> None:
        self._tags = tags
        self.succeeded = self.failed = self._cut_short = self._flaky = self._highest = 0
        self._kinds: dict[tuple[str, str], _Kind] = {}
        self._flaky_lines: list[str] = []
        self._slowest: list[tuple[float, str]] = []
        self._has_lost = self._has_evicted = False

    @property
    def reported(self) -> int:
        return self.succeeded + self.failed + self._cut_short

    def is_uneventful(self, total: int) -> bool:
        return self.succeeded == total and not self._flaky

    def exit_status(self, total: int, submitted: int) -> int:
        if self.reported < submitted:
            return max(self._highest, OWN_FAILURE)
        return self._highest or (0 if self.succeeded == total else 128 + signal.SIGTERM)

    def add(self, result: Result[bytes], *, is_incomplete: bool = False) -> None:
        status, item = result.status, item_of(result)
        if status.reason == "batch_ended":
            self._cut_short += 1
            return
        self._highest = max(self._highest, OWN_FAILURE if is_incomplete else exit_status(status))
        self._has_lost |= status.state == State.LOST
        if status.elapsed is not None:
            self._slowest = heapq.nlargest(_SLOWEST, [*self._slowest, (status.elapsed, _cut(item))])
        if status.state != State.SUCCEEDED:
            self._add_failure(result, item)
            return
        self.succeeded += 1
        if status.attempt > 1:
            self._flaky += 1
            if self._flaky <= _MOST_NAMED:
                self._flaky_lines.append(
                    f"  {_cut(item)}: job {status.id}, attempt {status.attempt}"
                )

    def _add_failure(self, result: Result[bytes], item: str) -> None:
        self.failed += 1
        self._has_evicted |= bool(result.status.gone)
        status, line = result.status, last_line(result.stdout, result.stderr)
        ending = show_ending(status)
        key = ending, likeness(line, item)
        if key not in self._kinds and len(self._kinds) < _MOST_KINDS:
            outcome = explain(status) or f"job {status.id} failed: {ending}"
            self._kinds[key] = _Kind(status.id, outcome, ending, _cut(line, 200))
        if kind := self._kinds.get(key):
            kind.count += 1
            if kind.count <= _EXAMPLES:
                kind.items.append(_cut(item))

    def lines(self, total: int, others: Mapping[str, int], *, has_files: bool) -> Iterator[str]:
        """`others` counts the jobs that gave no result, by what became of them."""
        if self._flaky:
            yield f"{show_count(self._flaky, 'job')} passed only on retry:"
            yield from self._flaky_lines
            yield from _more(self._flaky - len(self._flaky_lines))
        if self.failed:
            yield f"{show_count(self.failed, 'job')} did not succeed:"
            kinds = heapq.nlargest(_MOST_NAMED, self._kinds.values(), key=lambda kind: kind.count)
            yield from (line for kind in kinds for line in kind.lines())
            yield from _more(self.failed - sum(kind.count for kind in kinds))
        if len(self._slowest) > 1:
            times = (f"{item} ({format_duration(seconds)})" for seconds, item in self._slowest)
            yield f"slowest: {', '.join(times)}"
        counts = {"cut short": self._cut_short, **others}
        rest = "".join(f", {count} {what}" for what, count in counts.items() if count)
        jobs = show_count(total, "job")
        yield f"{self.succeeded} of {jobs} succeeded{rest} ({show_pairs(self._tags)})"
        if has_files:
            yield f"for their files: farhand get {tag_options(self._tags)}"
        if self._has_evicted:  # `retry` needs a job's command, which has gone with it.
            yield f"to try again: the same map, with --resume {tag_options(self._tags)}"
        elif self.failed or self._cut_short:
            force = " --force" * self._has_lost
            yield f"to try again: farhand retry --failed{force} {tag_options(self._tags)}"


def tag_options(tags: Mapping[str, str]) -> str:
    return " ".join(f"--tag {shlex.quote(f'{key}={value}')}" for key, value in tags.items())


def _more(count: int) -> list[str]:
    return [f"  and {count} more"] if count else []
