"""Which ended jobs and unused workspaces go, and which outcomes are forgotten afterwards."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from farhand_protocol.model.units import KIB
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.scheduling.rules import CROWDED, KEEP_SESSIONS

DEFAULT_KEEP = 7 * 86_400_000
# Whoever submitted a job should get the chance to ask how it ended, so a fresh one goes only if
# it is large and shrinking the tails has not been enough.
_FRESH_FOR, _FRESH_UP_TO, _OVERFULL = 60_000, 64 * KIB, 1.05
# Outcomes are kept beside the budget, not in it, so that they can never shut new jobs out.
SHARE_OF_OUTCOMES = 0.1


class Limits(NamedTuple):
    keep: float  # In milliseconds.
    budget: float  # In bytes.
    evicts: bool = True  # False with a store, where nothing goes before its time.

    @property
    def keep_sessions(self) -> float:
        return self.keep if self.evicts else max(self.keep, KEEP_SESSIONS)


class Ended(NamedTuple):
    age: float
    size: int
    has_files: bool


def fleet_setting(given: Iterable[int], last_given: int, default: int) -> int:
    """A worker that was started without the setting must not delete what others were to keep."""
    return min(given, default=max(last_given, default))


def budget_for(most: int, maxmemory: int, empty_server: int) -> int:
    return min(most, int(0.8 * max(maxmemory - empty_server, 0))) if maxmemory else most


def judge(
    job: Ended, usage: int, limits: Limits, *, for_files: bool
) -> Literal["expired", "evicted", "spared", "enough"]:
    """For ended jobs, oldest first. `for_files` says that an upload would fail otherwise."""
    if job.age >= limits.keep:
        return "expired"
    if not limits.evicts:
        return "enough"
    is_fresh, is_overfull = job.age < _FRESH_FOR, usage > _OVERFULL * limits.budget
    if usage <= CROWDED * limits.budget or (is_fresh and not (for_files or is_overfull)):
        return "enough"
    if not is_fresh or (for_files and job.has_files) or (is_overfull and job.size > _FRESH_UP_TO):
        return "evicted"
    return "spared"


def is_stale(space: WorkspaceFacts, now: int, keep: float) -> bool:
    """Unused for so long that its background processes have ended too."""
    is_settled = space.state != "creating" and not (space.set_aside or space.restoring)
    return is_settled and now - (space.used_at or now) > max(keep, space.idle_expiry)


class TagCounts(NamedTuple):
    """What is left of the jobs that had one of an outcome's tags when its job went."""

    stored: int
    remembered: int
    remembered_failures: int
    newer_tells_as_much: bool  # Of a failure, or of missing files.


class Outcome(NamedTuple):
    has_failed: bool
    had_files: bool
    later_skipped: int  # Jobs that it may have caused to be skipped.
    tags: list[TagCounts]


def must_remember(outcome: Outcome, *, is_short_of_room: bool) -> bool:
    """Whether forgetting it would change the answer about a tag, or let a skipped job run."""
    failed, tags = outcome.has_failed, outcome.tags
    is_telling = (failed or outcome.had_files) and not all(it.newer_tells_as_much for it in tags)
    if is_short_of_room and not is_telling:
        return False
    return (failed and outcome.later_skipped > 0) or any(
        tag.stored or (failed and tag.remembered > tag.remembered_failures) for tag in tags
    )
