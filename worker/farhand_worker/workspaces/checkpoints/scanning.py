"""Finds what has changed in a workspace since its index, without reading any file."""

import marshal
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from farhand_worker.workspaces.checkpoints.conversations import DRAFT, is_unmasked
from farhand_worker.workspaces.checkpoints.index import Index, Listing, Totals, decode, encode
from farhand_worker.workspaces.checkpoints.parts import (
    HOME,
    SAVED,
    TMP,
    UPPER,
    Parts,
    is_opaque,
    open_own_files,
    read_attributes,
)

# Git never changes a file in these, so they differ only if their own times do.
OBJECTS = re.compile(r"(?:^baseline|\.git)/objects/[0-9a-f]{2}$")
# Where Claude keeps its transcripts, if its own folder lies among the files.
_TRANSCRIPTS = re.compile(r"/projects/-[^/]*$")
_KINDS = stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR, stat.S_IFIFO
_UNLINKED = stat.S_IFDIR, stat.S_IFCHR
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# In nanoseconds. Linux stamps files by a clock that moves on at least this often.
_TICK = 10_000_000
_OVERHEAD = 512  # What an entry adds to a layer.
_HIDING = -2  # The size in the stamp of a folder that hides one of the image's.

_Inode = tuple[str, int, int]  # With the part that it lies in.


class Entry(NamedTuple):
    name: str  # In a layer.
    path: str
    found: os.stat_result | None  # None if it has been deleted.
    is_opaque: bool = False

    @property
    def size(self) -> int:
        """At most, in a layer."""
        return _OVERHEAD + (
            min(self.found.st_size, 512 * self.found.st_blocks) if self.found else 0
        )

    @property
    def is_deletion(self) -> bool:
        """Also of a file of the image."""
        return not self.found or stat.S_ISCHR(self.found.st_mode)

    @property
    def inode(self) -> _Inode | None:
        """For a file that has several names. Whiteouts have, but only to save room."""
        if not (it := self.found) or it.st_nlink < 2 or stat.S_IFMT(it[0]) in _UNLINKED:
            return None
        return self.name.partition("/")[0], it.st_dev, it.st_ino


class _Folder(NamedTuple):
    name: str
    path: str | None  # None if only `lower` has it.
    changed: str | None  # See `Part`. It is "" where nothing differs from the base.
    lower: str | None = None
    image: str | None = None
    is_new: bool = False  # Unpacking it empties it first, so all of it must be packed.


class Scan:
    """`hidden` names the folders of Claude's transcripts, which may hold secrets."""

    def __init__(self, parts: Parts, index: Index, hidden: Collection[str] = ()) -> None:
        self.entries: list[Entry] = []
        self.unreadable: dict[str, str] = {}  # With the cause.
        self._index, self._hidden = index, hidden
        self._listings = dict(index.changed)
        self._folders: dict[str, Entry] = {}
        self._links = defaultdict[_Inode, list[Entry]](list)
        self._skipped: list[_Folder] = []
        self._doubted: set[str] = set()
        self._added = self._dropped = 0
        self._began = time.time_ns()
        pending = [_Folder("", *parts.root)]
        pending += (_Folder(name, *part) for name, part in parts.of_sandbox.items())
        for name in parts.of_sandbox.keys() & {HOME, TMP}:
            self._visit_top(name, parts.of_sandbox[name].path)
        while pending:
            pending += self._visit(pending.pop())
        self._find_other_names()
        # A file that changes again within the same tick would keep its stamp.
        newest = max((it.found.st_ctime_ns for it in self.entries if it.found), default=0)
        time.sleep(min(max(newest + _TICK - time.time_ns(), 0), _TICK) / 1e9)

    @property
    def index(self) -> Index:
        """As it will be once the entries have been packed."""
        _, live, dead, tail = self._index.totals
        live, dead = live + self._added - self._dropped, dead + self._dropped
        totals = Totals(self._began, live, dead, tail + sum(each.size for each in self.entries))
        return self._index._replace(totals=totals, changed=self._listings)

    def with_folders(self, entries: Iterable[Entry]) -> list[Entry]:
        """In a layer's order, with the folders above them, whose times and modes they need.

        A file comes with all its names, since a hard link cannot reach into another layer.
        """
        found = {each.name: each for each in entries}
        for inode in filter(None, {each.inode for each in found.values()}):
            found |= {each.name: each for each in self._links[inode]}
        for name in list(found):
            while (name := name.rpartition("/")[0]) not in found and name in self._folders:
                found[name] = self._folders[name]
        return [found[name] for name in sorted(found)]

    def doubt(self, name: str) -> None:
        """Have the next scan take this entry for changed, and so the folders that lead to it."""
        while name and name not in self._doubted:
            self._doubted.add(name)
            name, _, own = name.rpartition("/")
            if own in (listing := decode(self._listings.get(name) or self._index.listing(name))):
                listing[own] = 0, 0, 0, listing[own][3]
                self._listings[name] = encode(listing)

    def _visit_top(self, name: str, path: str) -> None:
        """HOME or /tmp itself. As the root of a fork's overlay it has a change time of its own."""
        entry = self._folders[name] = Entry(name, path, found := os.stat(path))
        stamp = found.st_mode, found.st_mtime_ns, sorted(read_attributes(path).items())
        if (encoded := marshal.dumps(stamp, 2)) != self._index.listing("/" + name):
            self._listings["/" + name] = encoded
            self.entries.append(entry)

    def _find_other_names(self) -> None:
        """A file whose folder was renamed may have another name in a folder that is unchanged."""
        links = ((it.found.st_nlink, it.inode) for it in self.entries if it.found)
        if any(inode and len(self._links[inode]) < count for count, inode in links):
            while self._skipped:
                below = self._visit(self._skipped.pop())
                self._skipped += below

    def _visit(self, folder: _Folder) -> list[_Folder]:
        """Returns the folders in it that may have changed."""
        try:
            found, places = self._list(folder)
        except (FileNotFoundError, NotADirectoryError):  # The next scan sees what took its place.
            self.doubt(folder.name)
            return []
        except OSError as error:
            if isinstance(error, PermissionError) and self._gain_access():
                return self._visit(folder)
            self.unreadable[folder.name] = error.strerror or "it cannot be listed"
            self.doubt(folder.name)
            return []
        is_folder = stat.S_ISDIR
        listing = {
            name: (it.st_ino, it.st_ctime_ns, it.st_mtime_ns, -1 if is_folder(it[0]) else it[6])
            for name, it in found.items()
        }
        prefix, stored = folder.name and folder.name + "/", self._index.listing(folder.name)
        folders = {}
        for name in [name for name, it in found.items() if it[3] > 1 or is_folder(it[0])]:
            if is_folder(found[name].st_mode):
                entry, folders[name] = self._enter(folder, prefix + name, name, found[name], places)
                self._folders[entry.name] = entry
                if entry.is_opaque:
                    listing[name] = *listing[name][:3], _HIDING
                continue
            entry = Entry(prefix + name, f"{places.get(name, folder.path)}/{name}", found[name])
            if entry.inode:
                self._links[entry.inode].append(entry)
        old = listing if (encoded := encode(listing)) == stored else decode(stored)
        below = []
        for name, inner in folders.items():
            if folder.is_new or (name in old and old[name][3] != listing[name][3]):
                below.append(inner._replace(is_new=True))
            elif old.get(name) == listing[name] and self._cannot_have_changed(inner, found[name]):
                self._skipped.append(inner)
            else:
                below.append(inner)
        if folder.is_new or (old is not listing and old != listing):
            self._listings[folder.name] = encoded
            self._forget(prefix, old, listing)
            for name, stamp in listing.items():
                if folder.is_new or old.get(name) != stamp:
                    path = f"{places.get(name, folder.path)}/{name}"
                    self._add(Entry(prefix + name, path, found[name]))
        return below

    def _gain_access(self) -> bool:
        return not open_own_files.cache_info().currsize and open_own_files()

    def _add(self, entry: Entry) -> None:
        if folder := self._folders.get(entry.name):
            self.entries.append(folder)
        elif entry.found:
            self._added += entry.found.st_size
            self.entries.append(entry)

    def _cannot_have_changed(self, folder: _Folder, found: os.stat_result) -> bool:
        """For one whose own stamp is as it was."""
        if folder.changed == "" or folder.path is None:
            return True
        is_settled = found.st_ctime_ns + _TICK < self._index.totals.taken_at
        return is_settled and bool(OBJECTS.search(folder.name))

    def _forget(self, prefix: str, old: Listing, new: Listing) -> None:
        pending = []
        for name, stamp in old.items():
            if (now := new.get(name)) is None:
                self.entries.append(Entry(prefix + name, "", None))
            if stamp[3] >= 0 and now != stamp:
                self._dropped += stamp[3]
            elif stamp[3] < 0 and (now is None or now[3] >= 0):
                pending.append(prefix + name)
        while pending:
            listing = decode(self._index.listing(folder := pending.pop()))
            self._listings[folder] = None
            self._dropped += sum(stamp[3] for stamp in listing.values() if stamp[3] > 0)
            pending += (f"{folder}/{name}" for name, stamp in listing.items() if stamp[3] < 0)

    def _list(self, folder: _Folder) -> tuple[dict[str, os.stat_result], dict[str, str]]:
        """Its entries, and the folder of those that lie in `lower`."""
        found, places = _stat_all(folder.path) if folder.path else {}, {}
        if folder.lower:
            below = _stat_all(folder.lower)
            places = dict.fromkeys(below.keys() - found.keys(), folder.lower)
            found = below | found
        for name in [name for name, it in found.items() if it[0] & 0o170000 not in _KINDS]:
            # Over an image, a device 0:0 is a whiteout: it says that the image's file is deleted.
            is_whiteout = stat.S_ISCHR(found[name].st_mode) and not found[name].st_rdev
            if not (is_whiteout and folder.image and os.path.lexists(f"{folder.image}/{name}")):
                del found[name]
        for name in self._unwanted(folder, found):
            del found[name]
        return found, places

    def _unwanted(self, folder: _Folder, names: Collection[str]) -> list[str]:
        if not folder.name:
            return [name for name in names if name not in SAVED]
        if folder.name.startswith("conversations/"):
            return [name for name in names if name.startswith(DRAFT)]
        if "/.git/" in folder.name + "/":  # A lock would be stale wherever it arrived.
            return [name for name in names if name.endswith(".lock")]
        if self._hidden and folder.name in (TMP, f"{UPPER}/tmp"):
            return [name for name in names if name.startswith("claude-")]  # Its tools' raw output.
        if folder.name.endswith("/projects"):  # They may hold secrets. A masked copy is saved.
            return [name for name in names if self._is_transcripts(folder, name)]
        return []

    def _is_transcripts(self, folder: _Folder, name: str) -> bool:
        whole = f"{folder.name}/{name}"
        return whole in self._hidden or bool(
            _TRANSCRIPTS.search(whole) and is_unmasked(f"{folder.path}/{name}")
        )

    def _enter(
        self, parent: _Folder, whole: str, name: str, found: os.stat_result, places: dict[str, str]
    ) -> tuple[Entry, _Folder]:
        path = f"{places.get(name, parent.path)}/{name}"
        if not whole.startswith(UPPER + "/"):
            changed = parent.changed and (_folder_in(parent.changed, name) or "")
            return Entry(whole, path, found), _Folder(whole, path, changed)
        own, hides = None if name in places else path, is_opaque(path)
        lower = None if own and hides else _folder_in(parent.lower, name)
        if own and parent.lower and not hides:
            hides = is_opaque(lower) if lower else os.path.lexists(f"{parent.lower}/{name}")
        # Where the image has no folder, a source and its copy need not agree on the mark.
        image = _folder_in(parent.image, name)
        inner = _Folder(whole, own, None, lower, None if hides else image)
        return Entry(whole, path, found, hides and bool(image)), inner


def _folder_in(parent: str | None, name: str) -> str | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if parent and stat.S_ISDIR(os.lstat(path := f"{parent}/{name}").st_mode):
            return path
    return None


def _stat_all(path: str) -> dict[str, os.stat_result]:
    folder, lstat, found = os.open(path, _FOLDER), os.lstat, {}
    try:
        for name in os.listdir(folder):
            try:  # noqa: SIM105 (`suppress` would double the time of a scan.)
                found[name] = lstat(name, dir_fd=folder)
            except FileNotFoundError:
                pass
    finally:
        os.close(folder)
    return found
