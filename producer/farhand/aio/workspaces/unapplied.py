"""Names the work in a workspace that `apply` has not brought back."""

import os
import shlex

from farhand.aio.backend import Backend
from farhand.aio.workspaces.changes.receiving import show_paths
from farhand.aio.workspaces.channel import operation
from farhand.results.text import printable
from farhand_protocol.changes.export import Work

_MOST_NAMED = 5


async def unapplied_work(backend: Backend, workspace: str) -> str | None:
    """Names it, with the commands that fetch it. None if there is none.

    It raises `RequestRefused` if the workspace's worker cannot look.
    """
    async with operation(backend, workspace, "unapplied") as channel:
        return describe(await channel.receive_as(Work), workspace)


def describe(work: Work, workspace: str) -> str | None:
    parts, own = [], []
    if work.files:
        own.append(f"changes to {show_paths(work.files, _MOST_NAMED)}")
    if work.commits:
        own.append(f"{work.commits} commit{'s' * (work.commits > 1)}")
    if own:
        parts.append(f"{', and '.join(own)} (`farhand apply {workspace}`)")
    if work.others:
        first = printable(os.fsdecode(work.others[0]))
        command = f"farhand apply {workspace} --branch NAME --from {shlex.quote(first)}"
        parts.append(f"commits on {show_paths(work.others)} (`{command}`)")
    if work.staged:
        paths = show_paths(work.staged, _MOST_NAMED)
        parts.append(f"edits of {paths} that are only staged (commit them there)")
    if work.elsewhere:
        paths = show_paths(work.elsewhere, _MOST_NAMED)
        fetch = f"commit or push it there, or copy it with `farhand cp {workspace}:PATH .`"
        parts.append(f"work in the worktree or nested repository {paths} ({fetch})")
    return "; ".join(parts) or None
