"""Builds the `.git` that a plain job's tree carries. Any worker unpacks it like other files."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from farhand.submission.history import Packer
from farhand.submission.repository import read_repository
from farhand.submission.synced import Synced
from farhand_protocol.archive.packing import Member
from farhand_protocol.archive.patterns import Finder
from farhand_protocol.changes.git import ON_CLIENT
from farhand_protocol.changes.transaction import Journal
from farhand_protocol.checkout.builder import Checkout
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.syncing import Commits


def build_git_folder(
    folder: str,
    synced: Synced,
    limit: int,
    scratch: str,
    collect: Sequence[str],
    cwd: str,
    files: list[Member],
) -> list[Member]:
    """`scratch` is an empty folder, in which the new members then lie."""
    repository = read_repository(folder)
    if repository is None or repository.prefix:
        raise InvalidInput("--git-depth needs the top folder of a repository")
    shipped = {os.fsencode(member.name): os.fsencode(member.path) for member in files}
    root = os.fsencode(os.path.abspath(scratch))
    checkout = Checkout(root, ON_CLIENT, repository)
    with Journal(root, root + b"/stage").transaction() as changes:
        commits, pack = Commits(), None
        if history := checkout.ask(synced.git_depth or 0):
            packer = Packer(folder, repository, shipped.keys(), synced.exclude)
            with open(pack := changes.draft(), "x+b") as file:
                commits = packer.pack(history, file, limit)
            for notice in packer.notices:
                logging.getLogger("farhand").warning("%s", notice)
        checkout.prepare(changes, commits, pack, shipped.__getitem__)
        checkout.write_index(changes)
        checkout.move_refs(changes)
    _refuse_collecting(scratch, collect, cwd)
    names = (str(path.relative_to(scratch)) for path in Path(scratch).rglob("*"))
    # Reflogs hold the time, which would make each tree a new one.
    paths = {name: f"{scratch}/{name}" for name in names if not name.startswith(".git/logs")}
    return [Member(name, path, os.lstat(path)) for name, path in paths.items()]


def _refuse_collecting(scratch: str, patterns: Sequence[str], cwd: str) -> None:
    """The job's `.git` would come back on top of the caller's."""
    finder = Finder(scratch, "/".join(Path(cwd).parts))
    for pattern in patterns:
        # A batch's item could be anything.
        forms = [pattern.replace("{}", item) for item in (".", ".git")]
        if finder.contents(finder.select(forms)[0], set()):
            raise InvalidInput(f"with --git-depth, --collect {pattern!r} could bring back .git")
