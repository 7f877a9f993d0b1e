"""Changes a set of files below one folder: all of them, or none.

New files are written in full in a staging folder, and then only renamed. Each step is added to a
journal there before it is taken. A failure is rolled back from that journal at once. If the process
is killed, `recover` or the next transaction rolls it back.
"""

import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from tempfile import mkdtemp
from typing import IO, Literal

import msgspec

from farhand_protocol.model.errors import FarhandError

_JOURNAL = b"journal"


class _Step(msgspec.Struct, array_like=True):
    """Its paths are relative, since a sandbox shows the same folder under another name."""

    kind: Literal["put", "remove", "folder", "note"]
    subject: bytes  # The path from the root, or the note.
    old: bytes = b""  # Where the earlier file is, in the staging folder.
    draft: bytes = b""  # Where the new one was.
    stamp: tuple[int, ...] = ()  # What the new one looked like.


class Transaction:
    """Its methods take whole paths, which begin with the root."""

    def __init__(self, root: bytes, stage: bytes, journal: IO[bytes]) -> None:
        self._root, self._stage = os.path.join(root, b""), os.path.join(stage, b"")
        self._journal = journal
        self._numbers = count()

    def draft(self) -> bytes:
        """A free path on the root's file system. What stays there is deleted."""
        return b"%s%d" % (self._stage, next(self._numbers))

    def put(self, draft: bytes, path: bytes) -> bytes | None:
        """Returns where the file that it replaced lies until the transaction ends."""
        old, link = None, b""
        if os.path.lexists(path):
            try:
                # With a second name for the old file, nobody ever finds the path empty.
                os.link(path, old := self.draft(), follow_symlinks=False)
                link = old
            except OSError:  # It is a folder, or the file system has no hard links.
                old = self.remove(path)
        self._record("put", path, link, draft, _stamp(os.lstat(draft)))
        try:
            os.rename(draft, path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        return old

    def write(self, path: bytes, content: bytes) -> None:
        with open(draft := self.draft(), "xb") as file:
            file.write(content)
        self.put(draft, path)

    def remove(self, path: bytes) -> bytes:
        """Returns where the file or folder lies until the transaction ends."""
        self._record("remove", path, old := self.draft())
        os.rename(path, old)
        return old

    def make_folder(self, path: bytes, mode: int = 0o777) -> None:
        if not os.path.lexists(path):
            self._record("folder", path)
            with suppress(FileExistsError):
                os.mkdir(path, mode)

    def note(self, note: bytes) -> None:
        """Call this before a step that is not a file's. A rollback passes the note to `undo`."""
        self._append(_Step("note", note))

    def _record(
        self,
        kind: Literal["put", "remove", "folder"],
        path: bytes,
        old: bytes = b"",
        draft: bytes = b"",
        stamp: tuple[int, ...] = (),
    ) -> None:
        old, draft = old.removeprefix(self._stage), draft.removeprefix(self._stage)
        self._append(_Step(kind, path.removeprefix(self._root), old, draft, stamp))

    def _append(self, step: _Step) -> None:
        line = msgspec.json.encode(step) + b"\n"
        while line:  # On a full disk the first write is short, and only the second fails.
            line = line[self._journal.write(line) :]


class Journal:
    """`stage` is the staging folder, which exists only while a transaction is unfinished.

    `undo` takes back the step that a note describes. That step may never have been taken, or
    may have been taken back already. `allows` limits the paths that a rollback touches.
    """

    def __init__(
        self,
        root: bytes,
        stage: bytes,
        *,
        undo: Callable[[bytes], object] = lambda note: None,
        allows: Callable[[bytes], bool] = lambda name: True,
    ) -> None:
        self._root, self._stage = root, stage
        self._undo, self._allows = undo, allows
        self.has_rolled_back = False
        # A rollback leaves a file that somebody has changed since. Its earlier version is here.
        self.saved_in: bytes | None = None

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """The changes stand once the block has ended without an exception."""
        with self._locked() as journal:
            self._roll_back(journal)
            # Git must not record the copies of files here, but a listing must reveal the folder.
            _write_ignore_rules(self._stage, b"*\n!/.gitignore\n")
            try:
                yield Transaction(self._root, self._stage, journal)
                journal.truncate(0)
            finally:
                self._roll_back(journal)

    def recover(self) -> None:
        """Waits for a transaction that is under way, and rolls back one that was killed."""
        if os.path.lexists(self._stage):
            with self._locked() as journal:
                self._roll_back(journal)

    @contextmanager
    def _locked(self) -> Iterator[IO[bytes]]:
        path = os.path.join(self._stage, _JOURNAL)
        while (journal := self._try_to_lock(path)) is None:
            pass
        with journal:
            try:
                yield journal
            finally:
                if not os.fstat(journal.fileno()).st_size:
                    with suppress(OSError):
                        os.unlink(path)
                        os.rmdir(self._stage)
                fcntl.flock(journal, fcntl.LOCK_UN)  # A forked child may share the descriptor.

    def _try_to_lock(self, path: bytes) -> IO[bytes] | None:
        """None if the last holder of the lock has removed the journal meanwhile."""
        with suppress(FileExistsError):
            os.mkdir(self._stage, 0o700)
        if os.path.islink(self._stage):
            raise FarhandError(f"{os.fsdecode(self._stage)!r} is a link: remove it")
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        except FileNotFoundError:
            return None
        journal = os.fdopen(descriptor, "r+b", buffering=0)
        fcntl.flock(journal, fcntl.LOCK_EX)
        if (found := look_at(path)) and os.path.samestat(found, os.fstat(descriptor)):
            return journal
        journal.close()
        return None

    def _roll_back(self, journal: IO[bytes]) -> None:
        """It goes by what it finds, so it can itself be killed and run again."""
        journal.seek(0)
        # A last line without its end belongs to a step that was never taken.
        lines = journal.read().split(b"\n")[:-1]
        try:
            for line in reversed(lines):
                self._take_back(msgspec.json.decode(line, type=_Step))
        except (OSError, msgspec.DecodeError) as error:
            raise FarhandError(
                f"an unfinished change cannot be rolled back: {error}. The earlier files are in"
                f" {os.fsdecode(self._stage)!r}: remove the cause and try again, or remove that"
                " folder to keep the files as they are"
            ) from error
        self.has_rolled_back |= bool(lines)
        journal.truncate(0)
        for entry in os.scandir(self._stage):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path, ignore_errors=True)
            elif entry.name != _JOURNAL:
                os.unlink(entry.path)

    def _take_back(self, step: _Step) -> None:
        if step.kind == "note":
            self._undo(step.subject)
            return
        if not (_is_relative(step.subject) and self._allows(step.subject)):
            return
        path = _below(self._root, step.subject)
        old, draft = _below(self._stage, step.old), _below(self._stage, step.draft)
        old = old if old and os.path.lexists(old) else None
        found = look_at(path) if path else None
        match step.kind:
            case "folder" if path:
                with suppress(OSError):  # It stays if somebody has put a file in it.
                    os.rmdir(path)
            case "remove" if old and path and not found:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.rename(old, path)
            case "put" if not draft or os.path.lexists(draft):
                pass  # It was never put in place, or has been taken back.
            case "put" if path and draft and found and _stamp(found) == step.stamp:
                if old:
                    os.rename(old, path)
                elif not step.old:
                    os.rename(path, draft)
            case _ if old:
                self._save(old, step.subject)

    def _save(self, old: bytes, name: bytes) -> None:
        if self.saved_in is None:
            folder, prefix = os.path.split(self._stage)
            self.saved_in = mkdtemp(prefix=prefix + b"-saved-", dir=folder)
            _write_ignore_rules(self.saved_in, b"*\n")
        path = os.path.join(self.saved_in, b"files", name)
        if os.path.isdir(old) and not os.path.islink(old) and os.path.isdir(path):
            shutil.copytree(os.fsdecode(old), os.fsdecode(path), symlinks=True, dirs_exist_ok=True)
        else:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.rename(old, path)


def look_at(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is_relative(name: bytes) -> bool:
    return b"\0" not in name and {b"", b".", b".."}.isdisjoint(name.split(b"/"))


def _below(folder: bytes, name: bytes) -> bytes | None:
    """None if a link or a file now stands where the path needs a folder."""
    if not _is_relative(name):
        return None
    for part in name.split(b"/")[:-1]:
        found = look_at(folder := os.path.join(folder, part))
        if found and not stat.S_ISDIR(found.st_mode):
            return None
    return os.path.join(folder, os.path.basename(name))


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    """A folder's time and size change with each step inside it, so they do not count."""
    if stat.S_ISDIR(found.st_mode):
        return (stat.S_IFDIR,)
    return found.st_mode, found.st_size, found.st_mtime_ns


def _write_ignore_rules(folder: bytes, rules: bytes) -> None:
    with open(os.path.join(folder, b".gitignore"), "wb") as file:
        file.write(rules)
