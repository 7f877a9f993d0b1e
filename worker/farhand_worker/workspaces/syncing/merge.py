"""Decides what the caller's changes mean for the workspace's files, and carries that out."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from functools import cache
from itertools import accumulate

from farhand_protocol.changes.sides import Changed, who_changed
from farhand_protocol.changes.transaction import Transaction, look_at
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.syncing import Offer
from farhand_worker.workspaces.baseline import Manifest
from farhand_worker.workspaces.syncing.applied import Applied, Content, content_of
from farhand_worker.workspaces.syncing.blobs import Arrival, identify

_ROOM_FOR_NAMES = 3000  # In bytes. The client keeps only the end of a longer message.
_NO_FILE = (0, "")  # A folder, a named pipe or a socket.


class Merge:
    """It plans as if the caller won every conflict. Only `carry_out` changes anything."""

    def __init__(
        self,
        root: bytes,
        base: Manifest,
        offer: Offer,
        arrivals: Mapping[bytes, Arrival],
        deleted: Set[bytes],
        applied: Applied,
    ) -> None:
        self._root = root + b"/"
        self._base = base
        self._offer = offer
        self._applied = applied
        self._seen: dict[bytes, os.stat_result | None] = {}
        self._content = cache(self._read_content)
        self._removals: set[bytes] = set()
        self._new_folders: set[bytes] = set()
        self.writes: dict[bytes, Arrival] = {}
        self.conflicts: set[bytes] = set()
        # Deletions come first, since they make room for the rest.
        for name in deleted:
            self._plan_deletion(name)
        for name, arrival in arrivals.items():
            self._plan_write(name, arrival)
        for name in offer.folders.keys() - base.folders:
            self._plan_folder(name)

    @property
    def changed(self) -> set[bytes]:
        return self._removals | self.writes.keys()

    def refuse_conflicts(self, workspace: str) -> None:
        if self.conflicts:
            raise FarhandError(
                f"nothing was synced, since both sides changed {name_files(self.conflicts)}; "
                f"`farhand apply {workspace}` fetches the workspace's changes, and "
                f"`farhand workspace sync {workspace} --force` overwrites them"
            )

    def carry_out(self, changes: Transaction) -> None:
        # Jobs go on running during a sync, so all that the plan rests on is looked at again.
        for name in filter(self._is_folder, list(self._seen)):
            self._check_unchanged(name)
        for name in sorted(self._removals, reverse=True):
            if not self._is_folder(name):
                self._check_unchanged(name)
            elif name not in self.conflicts and any(self._files_below(name)):
                raise _changing(name)
            changes.remove(self._root + name)
        for name in sorted(self._new_folders):
            mode = self._offer.folders.get(name, 0o777) & 0o777 | stat.S_IRWXU
            changes.make_folder(self._root + name, mode)
        for name, arrival in self.writes.items():
            if name not in self._removals:
                self._check_unchanged(name)
            changes.put(arrival.draft, self._root + name)

    def remove_empty_folders(self) -> None:
        """Those that the caller no longer has."""
        self._seen.clear()
        for name in sorted(set(self._base.folders) - self._offer.folders.keys(), reverse=True):
            if self._is_folder(name):
                with suppress(OSError):
                    os.rmdir(self._root + name)

    def _plan_deletion(self, name: bytes) -> None:
        if self._is_folder(name) and name in self._offer.folders:
            return
        changed = self._who_changed(name, None)
        if changed in (Changed.CALLER, Changed.BOTH):
            self._removals.add(name)
        if changed is Changed.BOTH:
            self.conflicts.add(name)

    def _plan_write(self, name: bytes, arrival: Arrival) -> None:
        new = content_of(arrival.entry)
        if new == content_of(self._base.files.get(name)):  # It was only touched.
            return
        if (changed := self._who_changed(name, new)) in (Changed.NEITHER, Changed.REMOTE):
            return
        if self._is_folder(name):
            # A folder that the caller's deletions leave empty is no change of the workspace's.
            if self._agreed(name, new) or not self._removals.issuperset(self._files_below(name)):
                self.conflicts.add(name)
            self._removals.add(name)
        elif changed is Changed.BOTH:
            self.conflicts.add(name)
        self._plan_folder(os.path.dirname(name))
        self.writes[name] = arrival

    def _who_changed(self, name: bytes, new: Content) -> Changed:
        return who_changed(self._agreed(name, new), new, self._content(name))

    def _agreed(self, name: bytes, new: Content) -> Content:
        """The last version that both sides had. After an `apply`, that is the one it merged."""
        base = content_of(self._base.files.get(name))
        return base if self._content(name) == base else self._applied.get((name, new), base)

    def _plan_folder(self, name: bytes) -> None:
        while name and name not in self._new_folders and not self._is_folder(name):
            self._new_folders.add(name)
            if self._look_at(name) and name not in self._removals:
                self.conflicts.add(name)
                self._removals.add(name)
            name = os.path.dirname(name)

    def _look_at(self, name: bytes) -> os.stat_result | None:
        """What lies behind a link is not in the workspace."""
        if name not in self._seen:
            self._seen[name] = None
            if not (parent := os.path.dirname(name)) or self._is_folder(parent):
                self._seen[name] = look_at(self._root + name)
        return self._seen[name]

    def _is_folder(self, name: bytes) -> bool:
        found = self._look_at(name)
        return found is not None and stat.S_ISDIR(found.st_mode)

    def _read_content(self, name: bytes) -> Content:
        if (found := self._look_at(name)) is None:
            return None
        if stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
            return _NO_FILE
        return identify(self._root + name, found)

    def _files_below(self, folder: bytes) -> Iterator[bytes]:
        for entry in os.listdir(self._root + folder):
            name = folder + b"/" + entry
            yield from self._files_below(name) if self._is_folder(name) else [name]

    def _check_unchanged(self, name: bytes) -> None:
        if _version(look_at(self._root + name)) != _version(self._look_at(name)):
            raise _changing(name)


def _changing(name: bytes) -> FarhandError:
    return FarhandError(f"nothing was synced, since a job is changing {name_files([name])}")


def name_files(names: Iterable[bytes]) -> str:
    quoted = [repr(os.fsdecode(name)) for name in sorted(names)]
    fitting = sum(end < _ROOM_FOR_NAMES for end in accumulate(len(q.encode()) + 2 for q in quoted))
    shown = quoted[: max(fitting, 1)]
    rest = len(quoted) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def _version(found: os.stat_result | None) -> tuple[int, ...] | None:
    if found and stat.S_ISDIR(found.st_mode):
        return (found.st_ino, stat.S_IFDIR)
    return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_mode) if found else None
