"""Changes a set of the caller's files: all of them, or none."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from farhand.aio.workspaces.changes.receiving import parents, refusal
from farhand.submission.half_applied import journal_of, report_saved
from farhand_protocol.changes.export import EXECUTABLE, LINK
from farhand_protocol.changes.transaction import Transaction, look_at


class Write(NamedTuple):
    path: bytes
    found: os.stat_result | None  # The file or link that the merge saw there.
    mode: int | None  # None deletes it.
    data: bytes


def write_all(
    folder: Path, writes: list[Write], is_cancelled: Callable[[], bool] = lambda: False
) -> None:
    """Every new file is written aside first, so that a full disk is met before any change."""
    if not writes:
        return
    root, journal = os.path.join(bytes(folder), b""), journal_of(folder)

    def go_on() -> None:
        if is_cancelled():
            raise refusal("it was interrupted")

    try:
        with journal.transaction() as changes:
            drafts = {each.path: changes.draft() for each in writes if each.mode is not None}
            for write in writes:
                go_on()
                if write.mode is not None:
                    _stage(write, drafts[write.path])
            # Deletions go first, since a folder may take the place of a file, or the reverse.
            for write in sorted(writes, key=lambda each: each.mode is not None):
                go_on()
                if write.mode is None:
                    _check_unchanged(write, changes.remove(root + write.path))
                else:
                    _put_in_place(root, write, drafts[write.path], changes)
    finally:
        report_saved(journal)
    _remove_emptied_folders(root, [each.path for each in writes if each.mode is None])


def _stage(write: Write, path: bytes) -> None:
    if write.mode == LINK:
        if b"\0" in write.data:
            raise refusal("this link has no valid target", [write.path])
        os.symlink(write.data, path)
    elif write.mode is not None:
        rights = 0o777 if write.mode == EXECUTABLE else 0o666
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, rights), "wb") as file:
            file.write(write.data)
        if write.found and stat.S_ISREG(write.found.st_mode):  # A private file stays private.
            rights = write.found.st_mode & 0o777
            if write.mode != EXECUTABLE:
                rights &= 0o666
            elif not rights & stat.S_IXUSR:
                rights |= (rights & 0o444) >> 2
            os.chmod(path, rights)


def _put_in_place(root: bytes, write: Write, draft: bytes, changes: Transaction) -> None:
    # Checked anew: where names ignore case, a link `a` that was just made is also the folder `A`.
    for parent in parents(write.path):
        if not (found := look_at(root + parent)):
            changes.make_folder(root + parent)
        elif not stat.S_ISDIR(found.st_mode):
            raise refusal("this is in the way of a folder", [parent])
    _check_unchanged(write, changes.put(draft, root + write.path))


def _check_unchanged(write: Write, replaced: bytes | None) -> None:
    found = os.lstat(replaced) if replaced else None
    if replaced and found and stat.S_ISDIR(found.st_mode) and not _holds_files(replaced):
        found = None
    if _identity(found) != _identity(write.found):
        raise refusal("this file changed meanwhile", [write.path], "try again")


def _holds_files(folder: bytes) -> bool:
    with os.scandir(folder) as entries:
        return any(not e.is_dir(follow_symlinks=False) or _holds_files(e.path) for e in entries)


def _remove_emptied_folders(root: bytes, deleted: list[bytes]) -> None:
    """As git does, it spares the one that the caller stands in."""
    with suppress(OSError):
        here = os.getcwdb()
        for parent in sorted({each for path in deleted for each in parents(path)}, reverse=True):
            # What was a folder may now be a link, which must not be followed.
            if os.path.realpath(path := root + parent) == path != here:
                with suppress(OSError):
                    os.rmdir(path)


def _identity(found: os.stat_result | None) -> tuple[int, ...] | None:
    return (found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns) if found else None
