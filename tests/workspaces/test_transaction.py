"""The journal that makes a sync and an apply all or nothing."""

import os
import signal
from itertools import count
from pathlib import Path

import pytest

from farhand_protocol.changes.sides import Changed, who_changed
from farhand_protocol.changes.transaction import Journal
from tests.workspaces.changes_support import snapshot, write

FILES = {"edited": "old", "deleted": "old", "file": "old", "folder/a": "old"}


def journal_of(root, **keywords):
    return Journal(bytes(root), bytes(root / "stage"), **keywords)


def change(root, changes):
    changes.remove(bytes(root / "deleted"))
    changes.remove(bytes(root / "file"))
    changes.make_folder(bytes(root / "file"))
    for name in ("file/in", "folder", "edited", "new"):
        changes.write(bytes(root / name), b"new!")


def is_killed(work, renames):
    """Runs it in a child, which gets KILL just before or after one of its renames."""
    if not (pid := os.fork()):
        rename, moments = os.rename, count()

        def maybe_die():
            if next(moments) == renames:
                os.kill(os.getpid(), signal.SIGKILL)

        os.rename = lambda *paths: (maybe_die(), rename(*paths), maybe_die())
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def whole_change(root):
    with journal_of(root).transaction() as changes:
        change(root, changes)


@pytest.mark.parametrize(
    ("caller", "remote", "changed"),
    [
        *((0, 0, Changed.NEITHER), (1, 1, Changed.NEITHER), (1, 0, Changed.CALLER)),
        *((0, None, Changed.REMOTE), (1, None, Changed.BOTH)),
    ],
)
def test_who_changed(caller, remote, changed):
    assert who_changed(0, caller, remote) is changed


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kill_at_any_step_is_rolled_back_even_if_the_rollback_is_killed_too(tmp_path):
    before = snapshot(write(tmp_path, FILES))
    for moment in count():
        if not is_killed(lambda: whole_change(tmp_path), moment):
            break
        while is_killed(journal_of(tmp_path).recover, 1):
            pass
        assert snapshot(tmp_path) == before
        assert not (tmp_path / "stage").exists()
    assert moment == 14
    assert snapshot(tmp_path) == dict.fromkeys(
        ["file/in", "folder", "edited", "new"], (b"new!", False)
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_recovery_keeps_what_was_edited_since_the_kill(tmp_path):
    root = write(tmp_path / "root", FILES)
    assert is_killed(lambda: whole_change(root), 13)
    mine = dict.fromkeys(["edited", "deleted", "new", "file/mine"], "mine, later")
    root = write(root, mine).rename(tmp_path / "moved")
    (journal := journal_of(root)).recover()
    saved = Path(os.fsdecode(journal.saved_in)).rename(tmp_path / "saved") / "files"
    assert snapshot(saved) == dict.fromkeys(["edited", "deleted", "file"], (b"old", False))
    assert snapshot(root) == snapshot(write(tmp_path / "wanted", mine | {"folder/a": "old"}))


def test_failure_takes_back_files_and_noted_steps_in_reverse(tmp_path):
    before, undone = snapshot(write(tmp_path, FILES)), []

    def fail():
        with journal_of(tmp_path, undo=undone.append).transaction() as changes:
            changes.note(b"first"), change(tmp_path, changes), changes.note(b"\xff\n")
            changes.remove(bytes(tmp_path / "missing"))

    with pytest.raises(FileNotFoundError):
        fail()
    assert (snapshot(tmp_path), undone) == (before, [b"\xff\n", b"first"])
