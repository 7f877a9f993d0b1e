"""Decides whether a collected file may replace the one that the caller synced. No Redis here."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from farhand_protocol.archive.links import target_inside
from farhand_protocol.archive.notes import ORIGIN, Note, digest_at
from farhand_protocol.archive.unpacking import read_digests
from farhand_protocol.changes.sides import Changed, who_changed

# Lets the files of a job's later attempt replace those of its earlier one.
_WRITTEN_BY = "user.farhand.collected"


class EditGuard:
    """Compares three versions of each file: as shipped, as the job left it, and as it is here.

    `folder` is where the files go, inside the tree. `since` is when the job was submitted.
    """

    def __init__(
        self, job_id: str, shipped: Mapping[str, Note], folder: str, since: float, files: IO[bytes]
    ) -> None:
        self._job_id = job_id
        self._shipped = shipped
        self._root = shipped[ORIGIN].link or ""
        self._folder = folder
        self._since = since
        self._digests = read_digests(files)
        self._allowed: list[str] = []
        self.conflicts: list[str] = []

    def allows(self, note: Note) -> bool:
        path = os.path.join(self._folder, note.name)
        name = os.path.relpath(path, self._root)
        before = self._shipped.get(name, Note(name))
        shipped, here = _link(before.link) or before.digest, self._version_at(path)
        theirs = self._version_of(note, name)
        changed = who_changed(shipped, here, theirs)
        is_touched = not before.link and note.time not in (0, before.time)
        if changed is Changed.CALLER or (theirs == shipped and not is_touched):
            return False  # The job left it alone.
        if changed is Changed.BOTH and self._is_callers_edit(path, shipped, here):
            self.conflicts.append(note.name)
            return False
        self._allowed.append(note.name)
        return True

    def mark_written(self) -> None:
        for name in self._allowed:
            with suppress(OSError, AttributeError):  # Not every system has extended attributes.
                mark = self._mark(self._digests.get(name))
                path = os.path.join(self._folder, name)
                os.setxattr(path, _WRITTEN_BY, mark, follow_symlinks=False)

    def _is_callers_edit(self, path: str, shipped: str | None, here: str | None) -> bool:
        # A file that was not shipped, such as an ignored one, counts if it is newer than the job.
        if shipped is None and os.lstat(path).st_ctime <= self._since:
            return False
        return not self._is_from_this_job(path, here)

    def _version_of(self, note: Note, name: str) -> str | None:
        if note.link:
            # If the job wrote through a link whose file is not collected, the content is its work.
            is_new = note.digest not in (None, self._shipped_behind(name, note.link))
            return note.digest if is_new else _link(note.link)
        # A link arrives as its file if it leaves the job's directory.
        digest, link = self._digests.get(note.name), self._shipped.get(name, note).link
        return _link(link) if link and digest == self._shipped_behind(name, link) else digest

    def _shipped_behind(self, name: str, link: str) -> str | None:
        """The digest of the shipped file that this link leads to."""
        path = os.path.realpath(os.path.join(self._root, os.path.dirname(name), link))
        target = self._shipped.get(os.path.relpath(path, self._root))
        return target.digest if target else None

    def _version_at(self, path: str) -> str | None:
        if os.path.islink(path):
            name = os.path.relpath(path, self._root)
            return _link(target_inside(self._root, name) or os.readlink(path))
        return digest_at(path) or ("no file" if os.path.lexists(path) else None)

    def _is_from_this_job(self, path: str, version: str | None) -> bool:
        with suppress(OSError, AttributeError):
            return os.getxattr(path, _WRITTEN_BY, follow_symlinks=False) == self._mark(version)
        return False

    def _mark(self, version: str | None) -> bytes:
        return os.fsencode(f"{self._job_id} {version}")


def _link(target: str | None) -> str | None:
    return target and f"-> {target}"
