"""The cells of the tables. No I/O."""

from collections.abc import Iterable

from rich.text import Text

from farhand import JobStatus, QueueStatus, SessionStatus, State, WorkerStatus, WorkspaceStatus
from farhand.cli.render.columns import shorten
from farhand.cli.render.conversation import show_cost, show_doing
from farhand.cli.render.screen import COLOURS, show_age
from farhand.results.overview import BatchProgress
from farhand.results.text import printable, show_command, show_count, show_load, show_pairs

WORKER_COLUMNS = "WORKER", "STATE", "SLOTS", "CPU", "MEMORY", "SESSIONS", "RESOURCES"
QUEUE_COLUMNS = "QUEUE", "QUEUED", "WAITING", "RUNNING"
JOB_COLUMNS = "ID", "NAME", "STATE", "ACTIVITY", "AGE", "WORKER", "COMMAND"
SESSION_COLUMNS = "KEY", "STATE", "TURNS", "COST", "WORKER", "DOING"
WORKSPACE_COLUMNS = "NAME", "USER", "STATE", "WORKER", "RUNNING", "USED", "SAVED", "PROBLEM"
SPARK_LENGTH = 12
# The newest jobs of each group of states are shown, however many are stored.
GROUPS: list[tuple[list[State], int]] = [
    ([State.RUNNING, State.PAUSED], 200),
    ([State.QUEUED, State.WAITING], 20),
    ([state for state in State if state.final], 50),
]
# Failures have a group of their own here, so that no number of successes hides them.
GROUPS_OF_A_BATCH: list[tuple[list[State], int]] = [
    GROUPS[0],
    ([state for state in State if state.final and state != State.SUCCEEDED], 100),
    GROUPS[1],
    ([State.SUCCEEDED], 50),
]

_BARS = "▁▂▃▄▅▆▇█"
_SLOT_BAR = _BATCH_BAR = 8
_NARROW_NAME = 12
_LONGEST_NAME, _LONGEST_COMMAND = 24, 200

Row = tuple[Text, ...]


def worker_row(history: list[WorkerStatus]) -> Row:
    worker = history[-1]
    used = min(-(-worker.running * _SLOT_BAR // max(worker.slots, 1)), _SLOT_BAR)
    return (
        _cell(worker.name),
        _state(worker.state),
        Text.assemble(
            ("━" * used, "cyan"),
            ("━" * (_SLOT_BAR - used), "bright_black"),
            f" {worker.running}/{worker.slots}",
        ),
        _sparkline((each.cpu_percent for each in history), "green"),
        _sparkline((each.memory_percent for each in history), "magenta"),
        _cell(f"{worker.sessions}/{worker.max_sessions}"),
        _cell(show_load(worker.in_use, worker.offered) or None, _LONGEST_COMMAND),
    )


def queue_row(queue: QueueStatus) -> Row:
    name = _cell(f"{queue.name} {show_pairs(queue.on)}".rstrip())
    if not queue.served:
        name.append(" (no worker)", "red")
    return name, *map(_cell, (queue.queued, queue.waiting, queue.running))


def job_row(job: JobStatus, activity: str | None, is_narrow: bool) -> Row:
    ending = job.signal or (f"exit {job.exit_code}" if job.exit_code else job.reason)
    doing = ending if job.state.final else activity or job.reason
    return (
        _cell(job.id),
        _name(job.name, is_narrow),
        _state(job.state),
        _cell(doing and doing.replace("_", " ")),
        _cell(show_age(job.submitted_at)),
        _cell(job.worker),
        _cell(show_command(job.command), _LONGEST_COMMAND),
    )


def batch_row(batch: BatchProgress, sample: JobStatus, is_narrow: bool) -> Row:
    running = batch.counts.get(State.RUNNING)
    progress = progress_bar(batch, _BATCH_BAR - 3 * is_narrow)
    if batch.failed:
        in_words = not is_narrow and batch.failed == batch.counts.get(State.FAILED)
        progress.append(f", {batch.failed} failed" if in_words else f" ✗{batch.failed}", "red")
    return (
        Text("▸ batch", "bold"),
        _name(batch.name, is_narrow),
        _state(batch.state),
        progress,
        _cell(show_age(sample.submitted_at)),
        _cell(running and f"{running} running"),
        _cell(show_command(sample.command), _LONGEST_COMMAND),
    )


def progress_bar(batch: BatchProgress, length: int) -> Text:
    """One failure is enough for some red, and only the end of the last job fills it."""
    total = max(batch.total, 1)
    ended = max(batch.ended * length // total, bool(batch.failed))
    failed = min(-(-batch.failed * length // total), ended)
    return Text.assemble(
        ("━" * (ended - failed), "green"),
        ("━" * failed, "red"),
        ("─" * (length - ended), "bright_black"),
        f" {'' if batch.is_exact else '~'}{batch.ended}/{batch.total}",
    )


def show_counts(batch: BatchProgress) -> str:
    parts = [f"{batch.counts[state]} {state}" for state in State if state in batch.counts]
    if unsent := batch.total - sum(batch.counts.values()):
        parts.append(f"{unsent} yet to be queued")
    about = "" if batch.is_exact else "about "
    return f"{show_count(batch.total, 'job')}: {about}{', '.join(parts) or 'none is stored'}"


def workspace_row(space: WorkspaceStatus) -> Row:
    return (
        _name(space.name, is_narrow=False),
        _name(space.user, is_narrow=True),
        _state(space.state),
        _name(space.worker, is_narrow=True),
        _cell(space.running),
        _cell(show_age(space.used_at)),
        _cell(space.checkpointed_at and show_age(space.checkpointed_at)),
        _cell(space.message, _LONGEST_COMMAND),
    )


def session_row(session: SessionStatus) -> Row:
    state = Text("asks", "bold yellow") if session.permission else _state(session.state)
    return (
        _cell(session.key),
        state,
        _cell(session.turns),
        _cell(show_cost(session.cost)),
        _cell(session.worker),
        _cell(show_doing(session), _LONGEST_COMMAND),
    )


def _cell(value: object, longest: int = _LONGEST_NAME) -> Text:
    text = Text("-" if value is None else printable(str(value)[: longest + 1]), no_wrap=True)
    text.truncate(longest, overflow="ellipsis")
    return text


def _name(name: str | None, is_narrow: bool) -> Text:
    longest = _NARROW_NAME if is_narrow else _LONGEST_NAME
    return Text(shorten(printable(name or "-"), longest, keep_end=True), no_wrap=True)


def _state(state: str) -> Text:
    return Text(printable(state), COLOURS.get(state, ""))


def _sparkline(percents: Iterable[float], colour: str) -> Text:
    """On a fixed scale, so that workers can be compared."""
    values = list(percents)
    bars = "".join(_BARS[int(max(0, min(value, 99)) * len(_BARS) / 100)] for value in values)
    return Text.assemble((bars.rjust(SPARK_LENGTH), colour), f" {values[-1]:3.0f}%")
