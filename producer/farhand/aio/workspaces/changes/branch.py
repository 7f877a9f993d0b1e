"""Adds a workspace's work to the caller's repository, as a branch.

The workspace's commits may hold the plain text of encrypted files. So they are received and
rewritten in a temporary object store, and only what the finished branch needs is copied from it.
"""

import os
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from farhand.aio.workspaces.changes.building import Builder, Unwanted
from farhand.aio.workspaces.changes.filters import Filters
from farhand.aio.workspaces.changes.history import History
from farhand.aio.workspaces.changes.receiving import refusal
from farhand.aio.workspaces.changes.target import Target
from farhand_protocol.changes.export import Export
from farhand_protocol.changes.git import Git, as_lines, callers_git
from farhand_protocol.model.errors import InvalidInput

_OTHER_NAME = "give another name"


def check_branch_name(folder: Path, name: str) -> None:
    if (
        "\0" in name
        or name.startswith("-")
        or name in ("HEAD", "@")
        or callers_git(folder).run("check-ref-format", f"refs/heads/{name}").returncode
    ):
        raise InvalidInput(f"{name!r} is not a valid name for a branch")


def make_branch(
    target: Target,
    workspace: str,
    name: str,
    export: Export,
    blobs: Mapping[str, bytes],
    commits: IO[bytes],
    ignored: Set[bytes],
) -> tuple[list[bytes], set[bytes]]:
    """Returns the paths that changed on the branch, and the changes that stayed off it."""
    if (git := target.repository) is None:
        raise refusal(f"--branch needs a git repository, and {target.folder} is in none")
    synced = export.foundation
    if lacking := [each for each in synced if not git.find_commit(each)]:
        raise refusal(
            f"this repository lacks the commit {lacking[0]:.12}, which was synced",
            advice="fetch it, or apply without --branch",
        )
    existing = git.find_commit(f"refs/heads/{name}")
    with quarantine(git) as history:
        if export.tip:
            history.git("index-pack", "--stdin", "--strict", stdin=commits)
            history.git("rev-list", "--quiet", "--objects", export.tip, "--not", *synced)
        filters = Filters(git, history, export, existing)
        unwanted = Unwanted(ignored, set(git.using(target.folder).overlooked()))
        builder = Builder(history, filters, workspace, export, blobs, target.prefix, unwanted)
        base, tip = builder.build(existing)
        if tip is None:
            raise refusal("there is no commit and no change to make a branch of")
        if existing and history.git.is_ancestor(tip, existing):
            return [], builder.left_out
        if existing and not history.git.is_ancestor(existing, tip):
            raise refusal(f"the branch {name} has commits that would be lost", advice=_OTHER_NAME)
        _check_not_in_use(git, name, existing)
        changed = history.difference(existing or base, tip)
        with TemporaryFile() as pack:
            wanted = as_lines([tip, *(f"^{each}" for each in synced)])
            options = "--revs", "--local", "--quiet", "--stdout"
            history.git("pack-objects", *options, stdin=wanted, stdout=pack)
            pack.seek(0)
            git("index-pack", "--stdin", stdin=pack)
    ref = f"refs/heads/{name}"
    git("update-ref", "--no-deref", "-m", f"farhand apply {workspace}", ref, tip, existing or "")
    return [path.removeprefix(target.prefix) for path in changed], builder.left_out


@contextmanager
def quarantine(git: Git) -> Iterator[History]:
    """It reads the repository's objects, and writes new ones to a temporary folder."""
    with TemporaryDirectory(prefix="farhand-objects-") as name:
        folder = Path(name).absolute()
        for part in ("info", "pack"):
            (folder / part).mkdir()
        objects = git.folder / git.line("rev-parse", "--git-path", "objects")
        (folder / "info/alternates").write_bytes(bytes(objects) + b"\n")
        yield History(git.using(GIT_OBJECT_DIRECTORY=folder), folder / "index")


def _check_not_in_use(git: Git, name: str, existing: str | None) -> None:
    worktrees = git("worktree", "list", "--porcelain").split(b"\n")
    # Git will not even set a branch to where it stands while a rebase or a bisection is using it.
    if os.fsencode(f"branch refs/heads/{name}") in worktrees or (
        existing and git.run("branch", "--force", "--no-track", name, existing).returncode
    ):
        raise refusal(f"the branch {name} is checked out", advice=_OTHER_NAME)
