"""Builds the `.git` that a plain job's tree carries. Any worker unpacks it like other files."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from farhand.submission.history import pack_commits, pack_tags
from farhand.submission.repository import left_out, read_repository
from farhand_protocol.archive.packing import Member
from farhand_protocol.archive.patterns import Finder
from farhand_protocol.changes.git import callers_git
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.syncing import History, Repository


def build_git_folder(
    folder: str, depth: int, scratch: str, collect: Sequence[str], cwd: str, files: list[Member]
) -> list[Member]:
    """`scratch` is an empty folder, in which the new members then lie."""
    shipped = {os.fsencode(member.name) for member in files}
    repository = read_repository(folder)
    if repository is None or repository.prefix:
        raise InvalidInput("--git-depth needs the top folder of a repository")
    callers_git(scratch)(
        "init", "--quiet", "--template=", f"--object-format={repository.object_format}"
    )
    for name, value in repository.settings.items():
        callers_git(scratch)("config", "--", name, os.fsdecode(value))
    if repository.branch:
        callers_git(scratch)("symbolic-ref", "HEAD", os.fsdecode(repository.branch))
    if repository.head:
        _add_history(folder, repository, depth, scratch)
        callers_git(scratch)("read-tree", "HEAD")
        tracked = set(callers_git(scratch)("ls-files", "-z").split(b"\0"))
        absent = b"".join(name + b"\0" for name in left_out(folder, shipped) if name in tracked)
        callers_git(scratch)("update-index", "--skip-worktree", "-z", "--stdin", stdin=absent)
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


def _add_history(folder: str, repository: Repository, depth: int, scratch: str) -> None:
    with tempfile.TemporaryFile() as pack:
        shallow = pack_commits(folder, repository, History(depth, [], []), pack)
        pack.seek(0)
        callers_git(scratch)("index-pack", "--stdin", stdin=pack.read())
    if shallow:
        Path(scratch, ".git/shallow").write_text("".join(f"{each}\n" for each in sorted(shallow)))
    callers_git(scratch)(
        "update-ref",
        *([] if repository.branch else ["--no-deref"]),
        "HEAD",
        str(repository.head),
    )
    targets = "".join(f"{target}\n" for _, target in repository.tags.values()).encode()
    present = set(
        callers_git(scratch)("cat-file", "--batch-check=%(objectname)", stdin=targets).splitlines()
    )
    tags = {name: ids for name, ids in repository.tags.items() if ids[1].encode() in present}
    with tempfile.TemporaryFile() as pack:
        pack_tags(folder, tags.values(), pack)
        pack.seek(0)
        callers_git(scratch)("index-pack", "--stdin", stdin=pack.read())
    lines = (b"create %s\0%s\0" % (name, ids[0].encode()) for name, ids in tags.items())
    callers_git(scratch)("update-ref", "-z", "--stdin", stdin=b"".join(lines))
