"""Chooses the files that come back from a job, and what to note about each."""

import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from farhand_protocol.archive.links import target_inside
from farhand_protocol.archive.notes import Note, digest_at
from farhand_protocol.archive.packing import Member
from farhand_protocol.archive.patterns import Finder
from farhand_protocol.model.errors import FarhandError
from farhand_worker.files.new_files import new_files

_MOST_WARNINGS = 10
_TICK, _SECOND = 10_000_000, 1_000_000_000


class Selection:
    """`names` start at `root`, and nothing outside that is read. Those that come back, at `top`."""

    def __init__(
        self, root: str, top: str, names: Collection[str], warnings: list[str], since: int = 0
    ) -> None:
        """Files that were last changed before `since` are left out."""
        self._root = root
        self._top = top
        self._places = {os.path.join(root, name) for name in names}
        # A link whose file does not come back is among the members, with that file's content.
        self.members: list[Member] = []
        self.bare_links: list[str] = []
        self._targets: dict[str, str] = {}
        self._real_names: dict[str, str] = {}  # Of the files that were reached through a link.
        self._entered: dict[str, str] = {}  # Those links, with their targets.
        self._since = since
        self._real_folder = cache(os.path.realpath)
        prefix = os.path.join(top, "")
        for place in sorted(self._places):
            name = place.removeprefix(prefix)
            if problem := self._add(name, place):
                warnings.append(f"left out {name!r}, which {problem}")
        self.warnings = list(dict.fromkeys(warnings))
        if (more := len(self.warnings) - _MOST_WARNINGS) > 0:
            self.warnings[_MOST_WARNINGS:] = [f"and {more} more like these"]

    def notes(self, members: Sequence[Member]) -> Iterator[Note]:
        """For an archive that holds these of its members."""
        for name, path, found in sorted(members):
            # With the digest, a client can tell whether it has the file that the link needs.
            link = self._targets.get(name)
            digest = digest_at(path) if link else None
            yield Note(name, found.st_mtime_ns, digest, link, self._real_names.get(name))
        links = self._entered | {name: self._targets[name] for name in self.bare_links}
        yield from (Note(name, link=target) for name, target in links.items())

    def _add(self, name: str, place: str) -> str | None:
        """Return why it cannot come back, if so."""
        with suppress(OSError):
            parent, last = os.path.split(place)
            real_place = os.path.join(folder := self._real_folder(parent), last)
            is_link = stat.S_ISLNK((found := os.lstat(real_place)).st_mode)
            path = os.path.realpath(place) if is_link else real_place
            if not _is_inside(path, self._root):
                return "is not a file inside the job's directory"
            if _is_older(found, self._since) and _is_older(os.lstat(path), self._since):
                return "was there before the job, and may be another's"
            target = None
            if folder != parent:
                self._note_entered(name, real_place)
            elif is_link and (target := target_inside(self._top, name)):
                self._targets[name] = target
            leads_to = target and os.path.normpath(os.path.join(folder, target))
            if target and ({leads_to, path} <= self._places or not os.path.isfile(path)):
                self.bare_links.append(name)
                return None
            if stat.S_ISREG((found := os.lstat(path) if is_link else found).st_mode):
                if not os.access(path, os.R_OK):
                    return "cannot be read"
                self.members.append(Member(name, path, found))
                return None
        return "is not a file inside the job's directory"

    def _note_entered(self, name: str, real_place: str) -> None:
        if Path(real_place).is_relative_to(self._top):
            self._real_names[name] = os.path.relpath(real_place, self._top)
            link = next(str(it) for it in Path(name).parents[::-1] if (self._top / it).is_symlink())
            if target := target_inside(self._top, link):
                self._entered[link] = target


def _is_inside(path: str, folder: str) -> bool:
    """Both are real paths. `pathlib` would take longer than reading a small file does."""
    return f"{path}/".startswith(os.path.join(folder, ""))


def _is_older(found: os.stat_result, since: int) -> bool:
    """The kernel's clock for files lags by a tick, and some file systems keep whole seconds."""
    return found.st_ctime_ns + (_TICK if found.st_ctime_ns % _SECOND else 2 * _SECOND) < since


def select_files(
    folder: str, tree: str | None, patterns: Sequence[str], since: int = 0
) -> Selection:
    """Names start at `folder`, or at the top of its `tree` if a pattern leaves the folder."""
    folder = os.path.realpath(folder)
    if not Path(folder).is_relative_to(root := tree or folder):
        raise FarhandError("a link leads from its directory out of its tree")
    finder = Finder(root, "" if folder == root else os.path.relpath(folder, root), as_spelled=True)
    names = [it for it in finder.contents(*finder.select(patterns)) if not finder.is_folder(it)]
    return Selection(root, root if finder.has_climbed else folder, names, finder.warnings, since)


def select_new_files(folder: str, tree: str, since: int) -> Selection:
    """Names start at `folder`, or at the top of the `tree` if any of the files is elsewhere."""
    folder, names = os.path.realpath(folder), list(new_files(tree, since))
    is_top = _is_inside(folder, tree) and all(_is_inside(f"{tree}/{it}", folder) for it in names)
    return Selection(tree, folder if is_top else tree, names, [])
