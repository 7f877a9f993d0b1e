"""Finds what patterns name, as bash does with `globstar` and `extglob`.

A link to a folder is entered where bash enters it, but only if that folder is inside the root.
A name is a path from the root, and "" is the root itself. A folder stands for all that it holds.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import bracex
from wcmatch import fnmatch

from farhand_protocol.model.errors import InvalidInput

_MOST_ALTERNATIVES = 10_000


class Finder:
    """Patterns are relative to the folder `start`. They can climb from there as far as `root`.

    What is found through a link has its real name, or `as_spelled` the one that bash gives it.
    """

    def __init__(self, root: str, start: str = "", *, as_spelled: bool = False) -> None:
        self._as_spelled = as_spelled
        self._root = root
        self._start = start
        self.warnings: list[str] = []
        self.has_climbed = False  # Whether a pattern that selects has left `start`.

    def select(self, patterns: Sequence[str]) -> tuple[set[str], set[str]]:
        """What the patterns name, and what those that begin with `!` take away."""
        chosen, unwanted = set(), []
        for pattern in patterns:
            if self._is_negation(pattern):
                unwanted.append(pattern[1:])
            elif matched := self._match(pattern):
                chosen |= matched
            else:
                self.warnings.append(f"no file matches {pattern!r}")
        if unwanted and len(unwanted) == len(patterns):
            self.warnings.append("a pattern with '!' only takes away; add one that selects, as '*'")
        return chosen, self.exclude(unwanted)

    def exclude(self, patterns: Sequence[str]) -> set[str]:
        """Here wildcards match hidden names too, as in bash's GLOBIGNORE."""
        quiet = Finder(self._root, self._start, as_spelled=self._as_spelled)
        return {name for pattern in patterns for name in quiet._match(pattern, hidden=True)}

    def contents(self, names: Iterable[str], unwanted: Set[str]) -> set[str]:
        """These names and all that is below them."""
        found = set()
        pending = [name for name in names if not is_within(name, unwanted)]
        while pending:
            if (name := pending.pop()) not in found and name not in unwanted:
                found.add(name)
                if self.is_folder(name):
                    pending += (os.path.join(name, entry.name) for entry in self._list(name))
        return found - {""}

    def is_folder(self, name: str) -> bool:
        path = os.path.join(self._root, name)
        return os.path.isdir(path) and not os.path.islink(path)

    def _is_negation(self, pattern: str) -> bool:
        first = os.path.join(self._root, self._start, pattern.partition("/")[0])
        return pattern[:1] == "!" and pattern[:2] != "!(" and not os.path.lexists(first)

    def _match(self, pattern: str, hidden: bool = False) -> set[str]:
        matched = set()
        for alternative in _alternatives(pattern):
            names = {self._start}
            parts = [part for part in alternative.split("/") if part not in ("", ".")]
            for position, part in enumerate(parts, 1):
                if part == "..":
                    names = {os.path.dirname(it) for name in names if (it := self._real(name))}
                    self.has_climbed |= not all(is_within(it, {self._start}) for it in names)
                elif part == "**":
                    names = self._folders_below(names, hidden)
                    if 1 < position < len(parts):  # There bash lets it end in a link, too.
                        names |= set(self._step(names, "*", hidden, wants_folder=True))
                else:
                    goes_on = position < len(parts)
                    wants_folder = goes_on or (alternative[-1] == "/" and fnmatch.is_magic(part))
                    names = set(self._step(names, part, hidden, wants_folder))
            if alternative.endswith(("/", "/.", "**")):
                names = {each for name in names for each in self._behind_link(name)}
            if parts or alternative.startswith("."):
                matched |= names
        return matched

    def _step(
        self, folders: Set[str], part: str, hidden: bool, wants_folder: bool
    ) -> Iterator[str]:
        flags = fnmatch.EXTMATCH | fnmatch.CASE | (fnmatch.DOTMATCH if hidden else 0)
        matcher = fnmatch.compile(part, flags=flags)
        for folder in folders:
            for entry in self._list(folder):
                if entry.name == part or matcher.match(entry.name):
                    name = os.path.join(folder, entry.name)
                    if not wants_folder or entry.is_dir(follow_symlinks=False):
                        yield name
                    else:
                        yield from self._enter(name)

    def _real(self, name: str) -> str:
        real = os.path.realpath(os.path.join(self._root, name))
        return "" if (name := os.path.relpath(real, os.path.realpath(self._root))) == "." else name

    def _enter(self, link: str) -> list[str]:
        """The name of the folder that it leads to, if that is inside the root."""
        if not os.path.isdir(os.path.join(self._root, link)):
            return []
        if (real := self._real(link)).partition("/")[0] == "..":
            self.warnings.append(f"did not enter {link!r}, which is a link out of the tree")
            return []
        return [link if self._as_spelled else real]

    def _behind_link(self, name: str) -> list[str]:
        """`link/` names what is in the link's folder, and not the link."""
        if not os.path.islink(os.path.join(self._root, name)):
            return [name]
        return [os.path.join(it, each.name) for it in self._enter(name) for each in self._list(it)]

    def _folders_below(self, folders: Set[str], hidden: bool) -> set[str]:
        found, pending = set(), list(folders)
        while pending:
            if (folder := pending.pop()) not in found:
                found.add(folder)
                pending += (
                    os.path.join(folder, entry.name)
                    for entry in self._list(folder)
                    if entry.is_dir(follow_symlinks=False) and (hidden or entry.name[0] != ".")
                )
        return found

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(os.path.join(self._root, folder)) as listing:
                return list(listing)
        except OSError as error:
            self.warnings.append(f"cannot look into {folder or '.'!r}: {error.strerror}")
            return []


def is_within(name: str, names: Set[str]) -> bool:
    """Whether it is one of them, or lies below one."""
    while name and name not in names:
        name = name.rpartition("/")[0]
    return name in names


def _alternatives(pattern: str) -> set[str]:
    """The pattern itself is one, since a file's name can hold braces."""
    try:
        # `[{]` is how `map` quotes a brace in an item.
        quoted = pattern.replace("[{]", r"[\{]")
        expanded = bracex.expand(quoted, keep_escapes=True, limit=_MOST_ALTERNATIVES)
    except bracex.ExpansionLimitException:
        raise InvalidInput(
            f"the braces in {pattern!r:.80} give more than {_MOST_ALTERNATIVES} patterns"
        ) from None
    return {each for each in (pattern, *expanded) if not each.startswith("/")}


class _Listed(NamedTuple):
    name: str
    has_entries: bool

    def is_dir(self, *, follow_symlinks: bool) -> bool:
        return self.has_entries

    def is_symlink(self) -> bool:
        return False

    def __fspath__(self) -> str:
        return os.devnull


class _ListFinder(Finder):
    """Looks in a list of files, which need not be on any disk."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(os.devnull)
        self._folders = defaultdict[str, set[_Listed]](set)
        for name in names:
            has_entries = False
            while name:
                name, _, last = name.rpartition("/")
                self._folders[name].add(_Listed(last, has_entries))
                has_entries = True

    def matches(self, patterns: Sequence[str]) -> set[str]:
        return {name for pattern in patterns for name in self._match(pattern, hidden=True)}

    def _list(self, folder: str) -> list[Any]:
        return list(self._folders[folder])


def excluded_among(paths: Collection[bytes], patterns: Sequence[str]) -> set[bytes]:
    """Those that `Finder.exclude` would leave out if they were files."""
    if not patterns:
        return set()
    matched = _ListFinder(map(os.fsdecode, paths)).matches(patterns)
    return {path for path in paths if is_within(os.fsdecode(path), matched)}
