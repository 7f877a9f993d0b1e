"""Puts an item and its number into a batch's command and options. No I/O."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from farhand.submission.keywords import OPTIONS, Forwarded
from farhand.submission.options import as_list, check_variables
from farhand.submission.placeholders import APPENDED, PLACEHOLDER, Place, Placeholders, Row
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.option import parse_switch
from farhand_protocol.model.shell_text import (
    QUOTED_DOCUMENT,
    VARIABLE,
    assign,
    refer_to,
    replace_words,
)
from farhand_protocol.model.spec import from_word

_ENDS_A_COMMAND = re.compile(r"(?<!\\)[;&|(`]\Z")
_BARE_VARIABLE = re.compile(r"\$\$|\$([A-Za-z_][A-Za-z0-9_]*)")

FLAGS = {"env": "-e", "cwd": "--cwd", "tags": "--tag", "name": "--name", "workspace": "-w"}
# These reach the job's process, where a name and a tag only describe it.
SEEN_BY_JOB = "env", "cwd", "workspace"


class Template:
    """With no command, an item is shell text. `appends` adds the item where it has no place."""

    def __init__(
        self, command: str | list[str] | None, *, appends: bool, names: Placeholders | None = None
    ) -> None:
        self._command = command
        self._names = names or Placeholders()
        self._variables: dict[Place, str] = {}
        if isinstance(command, str):
            self._command = self._refer(command)
            if appends and not self._variables:
                self._command = self._append(command.rstrip())
        elif command and appends and not any(map(self._names.places_in, command)):
            self._command = [*command, APPENDED]

    def fill(self, item: str | Row, shard: int, shards: int) -> str | list[str]:
        row = (item,) if isinstance(item, str) else item
        match self._command:
            case None:
                return row[0]
            case str() as text:
                values = {name: place.take(row)[0] for place, name in self._variables.items()}
                return assign(values) + self._names.fill(text, None, shard, shards)
            case argv:
                return [each for word in argv for each in self._fill_word(word, row, shard, shards)]

    def _fill_word(self, word: str, row: Row, shard: int, shards: int) -> list[str]:
        if "{" not in word:
            return [word]
        if PLACEHOLDER.fullmatch(word) and (place := self._names.find(word)):
            return place.take(row)
        return [self._names.fill(word, row, shard, shards)]

    def _append(self, command: str) -> str:
        """Only as an argument: after `;` it would be run."""
        text = self._refer(f"{command} {APPENDED}")
        is_last = any(text.endswith(refer_to(name)) for name in self._variables.values())
        last_line = re.escape(command.rpartition("\n")[2].strip())
        ends_document = "\n" in command and re.search(rf"""<<-?\s*['"\\]?{last_line}""", command)
        if not is_last or ends_document or _ENDS_A_COMMAND.search(command):
            raise InvalidInput(
                "the item cannot be appended to this shell text; put {} where it goes"
            )
        return text

    def _refer(self, text: str) -> str:
        found = {token: self._names.find(token) for token in PLACEHOLDER.findall(text)}
        places = {token: place for token, place in found.items() if place}

        def put(token: str, inside: str) -> str:
            if inside == QUOTED_DOCUMENT:
                raise InvalidInput(
                    f"{token} cannot stand in a here-document with a quoted delimiter"
                )
            if token == "${}":  # The shell has no such form, so it is a dollar sign and the item.
                return ("$" if inside in ("'", "$'") else "\\$") + put("{}", inside)
            columns, part = places[token]
            names = [self._variable(Place((column,), part)) for column in columns]
            return " ".join(refer_to(name, inside) for name in names)

        words = [r"(?<!\$)" * (token != "{}") + re.escape(token) for token in places]
        words += [r"\$\{\}"] * ("{}" in places)
        return replace_words(text, "|".join(words), put) if places else text

    def _variable(self, place: Place) -> str:
        is_whole = self._names.is_plain and not place.part
        name = VARIABLE if is_whole else f"{VARIABLE}_{len(self._variables) + 1}"
        return self._variables.setdefault(place, name)


class OptionTemplate:
    """The options that differ from job to job."""

    def __init__(self, options: Mapping[str, Any], names: Placeholders) -> None:
        self._names = names
        self._expands = parse_switch(options.get("expand_env") or False, "expand_env")
        self._texts = [each for each in option_texts(options) if names.varies(each[2])]
        self.gives_value = any(
            keyword in SEEN_BY_JOB and names.places_in(text) for keyword, _, text in self._texts
        )

    def fill(self, row: Row, shard: int, shards: int) -> dict[str, Any]:
        filled: dict[str, Any] = {}
        for keyword, key, text in self._texts:
            value = self._fill_text(keyword, text, row, shard, shards)
            filled[keyword] = value if key is None else {**filled.get(keyword, {}), key: value}
        return filled

    def _fill_text(self, keyword: str, text: str, row: Row, shard: int, shards: int) -> str:
        """With `expand_env`, the worker must expand only what stands in the option itself."""
        fill = partial(self._names.fill, row=row, shard=shard, shards=shards)
        if self._expands and keyword == "env":
            # In braces, or a value would lengthen the name before it.
            text = _BARE_VARIABLE.sub(lambda found: f"${{{found[1]}}}" if found[1] else "$$", text)
            return fill(text, quote=lambda value: value.replace("$", "$$"))
        filled = fill(text)
        is_exposed = self._expands and keyword == "cwd" and filled[:1] == "~" != text[:1]
        return f"./{filled}" if is_exposed else filled


def option_texts(options: Mapping[str, Any]) -> Iterator[tuple[str, str | None, str]]:
    """Each text that may hold a placeholder, after its keyword and its key, if it has one."""
    env = options.get("env") or {}
    for key, text in check_variables(env).items():
        if not isinstance(env.get(key), Forwarded):
            yield "env", key, text
    if isinstance(tags := options.get("tags"), Mapping):
        for key, text in tags.items():
            if isinstance(text, str) and key != "batch":  # That one is what the jobs share.
                yield "tags", key, text
    if options.get("cwd") is not None:
        yield "cwd", None, from_word(options["cwd"], "the directory")
    for keyword in ("name", "workspace"):
        if isinstance(options.get(keyword), str):
            yield keyword, None, options[keyword]


def fixed_texts(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each text of the options that no placeholder is filled into, after its flag."""
    for keyword, given in options.items():
        texts = as_list(given) if isinstance(given, list | tuple | Mapping) else [given]
        if keyword == "tags" and isinstance(given, Mapping):
            texts.append(given.get("batch"))
        elif keyword in (*FLAGS, "collect") and not isinstance(given, Mapping):
            continue
        elif keyword != "env" and isinstance(given, Mapping):
            texts += given.values()
        for text in texts:
            if keyword in OPTIONS and isinstance(text, str | bytes | os.PathLike):
                yield OPTIONS[keyword].flag, os.fsdecode(text)


def fill_pattern(pattern: str, names: Placeholders, row: Row, shard: int, shards: int) -> str:
    filled = names.fill(pattern, row, shard, shards, quote=_quote_in_pattern)
    return f"./{filled}" if filled[:1] == "!" != pattern[:1] else filled


def _quote_in_pattern(value: str) -> str:
    return re.sub(r"[*?[{(]", r"[\g<0>]", value).replace("\\", r"[\\]")
