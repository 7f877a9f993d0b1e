"""Moves a checkout's refs within a transaction, and moves them back when that is rolled back."""

import os
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum

import msgspec

from farhand_protocol.changes.git import Git, GitFailed, GitMissing
from farhand_protocol.changes.transaction import Transaction
from farhand_protocol.checkout.objects import in_dot_git

# An object's id, the name of the ref that a symbolic one leads to, or None for no ref.
Value = bytes | None
# Each ref's old value and its new one.
_Moves = dict[bytes, tuple[Value, Value]]


def read_refs(git: Git) -> dict[bytes, bytes]:
    """With HEAD."""
    lines = git("for-each-ref", "--format=%(refname) %(objectname) %(symref)").splitlines()
    refs = {name: target or oid for name, oid, target in (line.split(b" ") for line in lines)}
    return refs | {b"HEAD": git.current_branch() or (git.find_commit("HEAD") or "").encode()}


def move(
    git: Git, refs: Mapping[bytes, bytes], updates: Mapping[bytes, Value], changes: Transaction
) -> None:
    """Git checks the old values in `refs`, so a commit that a job has just made is not lost."""
    moves = {name: (refs.get(name), new) for name, new in updates.items() if refs.get(name) != new}
    if moves:
        changes.note(msgspec.msgpack.encode(moves))
        _write(git, moves)


class Undone(IntEnum):
    """The larger it is, the more of the repository a rollback must leave."""

    NOTHING = 0  # No ref had moved yet.
    ALL = 1  # The reflogs still name the new commits.
    PART = 2  # A job has moved one of the refs on since.


def move_back(git: Git, note: bytes) -> Undone:
    """Undo a `move`, however far it got."""
    moves = msgspec.msgpack.decode(note, type=_Moves)
    try:
        for name, (_, new) in moves.items():
            _drop_own_lock(in_dot_git(git, os.fsdecode(name) + ".lock"), new)
        refs = read_refs(git)
        back = {name: (new, old) for name, (old, new) in moves.items() if refs.get(name) == new}
        _write(git, back)
    except (GitFailed, GitMissing):
        return Undone.PART
    if any(refs.get(name) not in values for name, values in moves.items()):
        return Undone.PART
    return Undone.ALL if back else Undone.NOTHING


def _drop_own_lock(path: bytes, value: Value) -> None:
    """A git that is killed leaves its lock, which holds the value that it was writing."""
    with suppress(OSError), open(path, "rb") as lock:
        if lock.read().removeprefix(b"ref: ").strip() == value:
            os.unlink(path)


def _write(git: Git, moves: _Moves) -> None:
    lines, symbolic = [], []
    for name, (old, new) in moves.items():
        if any(each and each.startswith(b"refs/") for each in (old, new)):
            symbolic.append((name, new))
        elif new and old:
            lines.append(b"update %s\0%s\0%s\0" % (name, new, old))
        else:
            lines.append(b"%s %s\0%s\0" % (b"create" if new else b"delete", name, new or old))
    if lines:
        options = ("-m", "farhand sync", "--no-deref", "-z", "--stdin")
        git("update-ref", *options, stdin=b"".join(lines))
    for name, new in symbolic:
        if new and new.startswith(b"refs/"):
            git("symbolic-ref", name, new)
        else:
            git("update-ref", "--no-deref", *([name, new] if new else ["-d", name]))
