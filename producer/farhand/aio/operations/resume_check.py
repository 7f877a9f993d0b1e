"""Refuses to resume a batch whose earlier jobs did not run as today's would."""

import asyncio
import re
from collections.abc import Callable, Iterator
from itertools import islice

from farhand.aio.backend import Backend
from farhand.aio.operations.resume import Earlier
from farhand.results.text import printable, show_count
from farhand.submission.keywords import OPTIONS, parse_needs
from farhand.submission.plan import Plan, Task
from farhand.submission.tree_digest import TreeDigest
from farhand_protocol.model.errors import InvalidInput, JobNotFound
from farhand_protocol.model.names import parse_route
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.submission import Submission
from farhand_protocol.store.client import PAGE
from farhand_protocol.store.payload import decode_spec

_MOST_NAMED = 10
# The options that a spec holds, each under its own name.
_IN_SPEC = [name for name in Spec.__struct_fields__ if name in OPTIONS.keys() - {"env", "tty"}]
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
# Variables that differ from one terminal, login or CI step to the next, and matter to no job.
_OF_THE_TERMINAL = re.compile(
    r"""_.* | SHLVL | (OLD)?PWD | LINES | COLUMNS | PS[1-4] | STY | WINDOW(ID)? | LS_COLORS
      | (\w+_)?DISPLAY | XAUTHORITY | (COLOR)?TERM(CAP|INFO|_\w+)? | INVOCATION_ID | JOURNAL_STREAM
      | (FARHAND|SSH|TMUX|ZELLIJ|XDG|DBUS|GPG|GNOME|KONSOLE|VSCODE|I?TERM|KITTY|GITHUB)(_\w+)?
      | \w*(SESSION(_?ID)?|WINDOW_ID|PANE|_PID|SOCK(ET)?|TTY)""",
    re.VERBOSE,
)


async def refuse_changes(
    backend: Backend,
    plan: Plan,
    earlier: Earlier,
    build: Callable[[Task], Submission],
    tree: TreeDigest | None,
) -> None:
    """Compares each job that would be kept with the one that `build` makes for its item."""
    changes: dict[str, None] = {}
    count = 0

    async def compare(task: Task, status: JobStatus | None) -> list[str]:
        try:
            data, _ = await backend.store.spec_and_sync(earlier.kept[task.shard])
        except JobNotFound:
            return []  # The batch reports that it is gone.
        if status is None:
            return []
        new = build(task)
        found = [*_in_spec(decode_spec(data), decode_spec(new.data)), *_in_place(status, new, task)]
        if (before := earlier.trees.get(status.id)) != (tree and tree.value):
            found.append(_name_tree(tree, status, is_known=bool(before)) if tree else "--sync")
        return found

    kept = (task for task in plan.tasks() if task.shard in earlier.kept)
    while page := list(islice(kept, PAGE)):
        statuses = await backend.store.statuses([earlier.kept[task.shard] for task in page])
        for found in await asyncio.gather(*map(compare, page, statuses)):
            count += bool(found)
            changes |= dict.fromkeys(found)
    if changes:
        named = ", ".join(islice(changes, _MOST_NAMED)) + ", ..." * (len(changes) > _MOST_NAMED)
        raise InvalidInput(
            f"cannot resume: since {show_count(count, 'job')} of the batch "
            f"{'was' if count == 1 else 'were'} queued, this has changed: {named}. To run every "
            "item anew, give another --tag batch=NAME. To keep the old results and run only "
            "the rest, add --allow-changes"
        )


def _in_spec(old: Spec, new: Spec) -> Iterator[str]:
    """Names only: a variable's value may be a secret."""
    for name in sorted((old.env.keys() | new.env.keys()) - {"FARHAND_SHARD", "FARHAND_SHARDS"}):
        if old.env.get(name) != new.env.get(name):
            yield f"-e {printable(name)}"
    if old.inherited and new.inherited:
        named = set(_VARIABLE.findall(" ".join([*new.command, *new.env.values()])))
        differing = {name for name, _ in old.inherited.env.items() ^ new.inherited.env.items()}
        for name in sorted(differing - new.env.keys()):
            if name in named or not _OF_THE_TERMINAL.fullmatch(name):
                yield f"${printable(name)}"
    for name in _IN_SPEC:
        if getattr(old, name) != getattr(new, name):
            yield "the directory (--cwd)" if name == "cwd" else _flag(name)
    for keyword, was, now in (
        ("tty", bool(old.tty), bool(new.tty)),
        ("sync", bool(old.tree), bool(new.tree)),
        ("source", old.source and old.source.checkpoint, new.source and new.source.checkpoint),
        ("needs", old.files_of, new.files_of),
    ):
        if was != now:
            yield _flag(keyword)


def _in_place(old: JobStatus, new: Submission, task: Task) -> Iterator[str]:
    """The options that choose the worker, and what the job gets of it."""
    labels = parse_route(task.route or new.record.route or "")
    for keyword, was, now in (
        ("queue", old.queue, new.record.queue),
        ("on", old.on, labels),
        ("workspace", old.workspace, new.record.workspace),
    ):
        if was != now:
            yield _flag(keyword)
    needs = parse_needs(task.options)
    for name in sorted(old.resources.keys() | needs.keys()):
        if round(old.resources.get(name, 0) - needs.get(name, 0), 2):
            yield _flag(name) if name in ("cpus", "memory", "gpus") else f"--resource {name}"


def _flag(keyword: str) -> str:
    return OPTIONS[keyword].flag or keyword


def _name_tree(tree: TreeDigest, job: JobStatus, *, is_known: bool) -> str:
    if not is_known:
        return "--sync, or perhaps its files, which were not recorded"
    newer = [printable(name) for time, name in tree.newest if time > job.submitted_at.timestamp()]
    return "the files of --sync" + (f" (last written: {', '.join(newer)})" if newer else "")
