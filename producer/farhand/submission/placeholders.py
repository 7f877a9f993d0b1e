"""What each {placeholder} of a batch stands for. No I/O.

A placeholder is either filled in or refused. Programs use braces too, so where a text could be
either, the caller has to say which, with `fill` or `literal`.
"""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from farhand.submission.options import as_list
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.option import parse_switch

Row = tuple[str, ...]

# After `$`, a name in braces is the shell's.
PLACEHOLDER = re.compile(r"\{\}|(?<!\$)\{[^{}\n]{1,200}\}")
# Stands for an item that is appended. No command can hold a NUL, so it clashes with nothing.
APPENDED = "{\0}"

_NUMBERS = "{shard}", "{shards}"
_EXTENSION = re.compile(r"\.[^/.]*\Z")
_PARTS: dict[str, Callable[[str], str]] = {
    "": str,
    "/.": lambda path: _EXTENSION.sub("", posixpath.basename(path)),
    "//": lambda path: posixpath.dirname(path.rstrip("/") or path) or ".",
    "/": posixpath.basename,
    ".": lambda path: _EXTENSION.sub("", path),
}
_NAME = re.compile(r"\{(\w[\w-]*)(?:/\.|//|/|\.)?\}")
# GNU parallel's other forms, and our own names in another case or with a format such as `:03d`.
# This pattern and the next are compiled on first use, since only a batch needs them.
_UNSUPPORTED = r"""(?x)
        \{(?: \d*(?: \#\#? | 0\# | 0?% | =.*= | \+(?:/|\.{1,3}) | /?\.{2,3} )
            | -\d+[/.]{0,2}
            | (?i:item|shards?)(?:[/.]{0,2}|:[\d.<>]*[dfs]?) )\}"""
# Programs that put names of their own in place of `{}`.
_FILLS_BRACES = r"""(?x)
        \s-(?:exec|ok)(?:dir)?\s[^;]{0,2000}\{\}
      | \bxargs\s[^;|]{0,200}(?:-I|--replace=)\s*['"]?\{\}
      | (?:^|[;&|(]\s*)parallel\s[^;|]{0,2000}\{\}"""
# What a regular expression's `{3}` usually follows, and all that it can follow.
_CHARACTER_CLASS = re.compile(r"(?:\[[^][{}]+\]|\\[dsw])\Z")
_REPEATABLE = re.compile(r"[^\W_]\Z|[]).@^]\Z")


class Braces(NamedTuple):
    """What the caller has said of braces that could be either placeholders or text."""

    fill: str | Sequence[str] | None = None
    literal: str | Sequence[str] | None = None
    path_parts: bool = False


class Place(NamedTuple):
    """Which of a row's values a placeholder takes, and which part of each."""

    columns: tuple[int, ...]
    part: str

    def take(self, row: Row) -> list[str]:
        return [_PARTS[self.part](row[column]) for column in self.columns]


def fold(name: str) -> str:
    return name.strip().casefold()


def names_in(texts: Iterable[str]) -> set[str]:
    """Whatever these could mean as a column's name, folded."""
    found = [token[1:-1] for text in texts for token in PLACEHOLDER.findall(text)]
    names = {fold(each.removesuffix(part)) for each in found for part in _PARTS}
    return {name for name in names if name and not name.isdigit()}


class Placeholders:
    """`width` is the number of values in a row, or None where items are plain words."""

    def __init__(
        self, width: int | None = None, columns: Sequence[str] = (), braces: Braces | None = None
    ) -> None:
        fill, literal, path_parts = braces or Braces()
        self.is_plain = width is None
        self._all = tuple(range(width or 1))
        self._columns = columns
        self._fill, self._literal = _tokens(fill, "--fill"), _tokens(literal, "--literal")
        if both := self._fill & self._literal:
            raise InvalidInput(f"{min(both)} is given to both --fill and --literal")
        self._has_path_parts = parse_switch(path_parts or False, "path_parts") or bool(width)
        self._indexes = {str(index + 1): index for index in self._all}
        self._indexes |= {fold(name): index for index, name in enumerate(columns)}
        self._indexes |= {name: index for index, name in enumerate(columns)}
        self._places: dict[str, Place | None] = dict.fromkeys(self._literal)
        self._places[APPENDED] = Place(self._all, "")

    def find(self, token: str) -> Place | None:
        if token not in self._places:
            self._places[token] = self._find(token[1:-1])
        return self._places[token]

    def places_in(self, text: str) -> list[Place]:
        return list(filter(None, map(self.find, PLACEHOLDER.findall(text))))

    def is_number(self, token: str) -> bool:
        return token in _NUMBERS and token not in self._literal

    def varies(self, text: str) -> bool:
        return any(self.find(each) or self.is_number(each) for each in PLACEHOLDER.findall(text))

    def fill(
        self, text: str, row: Row | None, shard: int, shards: int, quote: Callable[[str], str] = str
    ) -> str:
        """In one pass, so that a value is never taken for a placeholder.

        Without a row, only the job's number and the number of jobs are filled in.
        """

        def put(found: re.Match[str]) -> str:
            if row and (place := self.find(found[0])):
                return quote(" ".join(place.take(row)))
            if self.is_number(found[0]):
                return str(shard if found[0] == "{shard}" else shards)
            return found[0]

        return PLACEHOLDER.sub(put, text)

    def review(self, words: Sequence[str], where: str, *, is_option: bool = False) -> None:
        """Refuse what looks like a placeholder but is none, or could as well be plain text."""
        shares_braces = is_option or bool(re.search(_FILLS_BRACES, " ".join(words)))
        for found in (each for word in words for each in PLACEHOLDER.finditer(word)):
            token, before = found[0], found.string[max(found.start() - 80, 0) : found.start()]
            if token in self._literal:
                continue
            if not (place := self.find(token)):
                problem = None if token in _NUMBERS else self._why_none(token, before)
            elif token in self._fill:
                continue
            elif token == "{}":
                problem = _doubt(token, "write {item}" * is_option) if shares_braces else None
            else:
                problem = self._doubt_about(token, place, before, is_option)
            if problem:
                raise self._refusal(token, where, problem)

    def refuse_any(self, text: str, where: str) -> None:
        """For a text that is the same for all the jobs."""
        for token in PLACEHOLDER.findall(text):
            is_meant = self.find(token) or _NAME.match(token) or re.match(_UNSUPPORTED, token)
            if is_meant and token not in self._literal:
                problem = (
                    "cannot be filled in, since all the jobs share that. Placeholders go in the "
                    "command, --collect, -e, --cwd, --name, -w and other tags"
                )
                raise self._refusal(token, where, problem)

    def _find(self, inner: str) -> Place | None:
        for part in filter(inner.endswith, _PARTS):
            name = inner.removesuffix(part)
            index = self._indexes.get(name, self._indexes.get(fold(name)))
            if name and index is not None and (name == name.strip() or self._columns):
                return Place((index,), part)
            if name in ("", "item"):
                return Place(self._all, part)
        return None

    def _doubt_about(self, token: str, place: Place, before: str, is_option: bool) -> str | None:
        name = token[1:-1].removesuffix(place.part)
        if place.part and not self._has_path_parts:
            return _doubt(token, "add --path-parts" * (not name))
        is_second_name = name == "item" and name not in self._indexes and "{}" not in self._literal
        if (is_second_name and not is_option) or (name == "1" and self.is_plain):
            return _doubt(token, f"write {{{'item' * is_option}{place.part}}}")
        return _doubt(token) if name.isdigit() and _CHARACTER_CLASS.search(before) else None

    def _why_none(self, token: str, before: str) -> str | None:
        if re.match(_UNSUPPORTED, token):
            hint = "The job's number is {shard}" if "#" in token else "Those are {}, {1}, {shard}"
            more = "" if "#" in token else ", {shards}, {.}, {/}, {//} and {/.}"
            return f"is none of Farhand's placeholders. {hint}{more}"
        if_asked = "has no value. Names need the header of --csv" if token in self._fill else None
        if not (found := _NAME.match(token)):
            return if_asked
        if found[1].isdigit():
            if not if_asked and (_REPEATABLE if self.is_plain else _CHARACTER_CLASS).search(before):
                return None
            if self.is_plain:
                return "has no value: an item is one value, {}. For several, use ::: or --csv"
            return f"has no value: an item's values are {{1}} to {{{len(self._all)}}}"
        if not self._columns:
            return if_asked
        close = get_close_matches(fold(found[1]), list(map(fold, self._columns)), 1, 0.75)
        columns = ", ".join(f"{name!r:.40}" for name in self._columns[:20])
        hint = f"; did you mean {{{close[0]}}}?" if close else ""
        return f"is not a column: the header has {columns}{hint}"

    def _refusal(self, token: str, where: str, problem: str) -> InvalidInput:
        then = ", and write {item} wherever you mean the item" * (token == "{}")
        literal = f"To keep it as text, add --literal {shlex.quote(token)}{then}"
        return InvalidInput(f"in {where}, {token} {problem}{'.' * (problem[-1] != '?')} {literal}")


def _doubt(token: str, other_way: str = "") -> str:
    ways = " or ".join(filter(None, [other_way, f"add --fill {shlex.quote(token)}"]))
    return f"could be a placeholder or the program's own text. To fill it in, {ways}"


def _tokens(given: str | Sequence[str] | None, flag: str) -> set[str]:
    for token in (tokens := as_list(given)):
        if not isinstance(token, str) or not PLACEHOLDER.fullmatch(token):
            raise InvalidInput(f"{flag} takes one placeholder, such as '{{1}}', not {token!r:.40}")
    return set(tokens)
