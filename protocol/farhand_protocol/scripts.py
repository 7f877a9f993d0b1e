"""Puts the Lua transitions together, with their includes and the key names."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from farhand_protocol import keys

# Scripts that come in runs. A run is sent as one call, since each call builds all functions anew.
BUNDLES = {"submit": ("submit",), **dict.fromkeys(("finish", "claim"), ("finish", "claim"))}

_FOLDER = Path(__file__).with_name("lua")
_INCLUDE = re.compile(r"^--#include (\w+)$", re.MULTILINE)
_COMMENT = re.compile(r"^ *--.*\n", re.MULTILINE)
_FUNCTION = re.compile(r"^(local function .*\n(?:(?: .*)?\n)*end\n)", re.MULTILINE)
_WORD = re.compile(r"\w+")
_CONSTANT = re.compile(r"\b(?:(?:KEY|RQ)\.\w+|FORMAT_VERSION|QUEUE_PREFIX)")


class Script(NamedTuple):
    source: str
    sha: str


@cache
def script(name: str) -> Script:
    return _finish(_expand(_read(name), set()))


@cache
def bundle(names: tuple[str, ...]) -> Script:
    """It takes what lua/include/bundle.lua says."""
    sources = {name: _read(name) for name in names}
    includes = "".join(
        f"--#include {each}\n" for each in _INCLUDE.findall("".join(sources.values()))
    )
    bodies = "".join(
        f"{name} = function(ARGV)\n{_INCLUDE.sub('', source)}end,\n"
        for name, source in sources.items()
    )
    text = f"{includes}local SCRIPTS = {{\n{bodies}}}\n--#include bundle\n"
    return _finish(_expand(text, set()))


def _read(name: str) -> str:
    return (_FOLDER / f"{name}.lua").read_text(encoding="utf-8")


def _expand(source: str, included: set[str]) -> str:
    def include(line: re.Match[str]) -> str:
        if line[1] in included:
            return ""
        included.add(line[1])
        return _expand(_read(f"include/{line[1]}"), included)

    return _INCLUDE.sub(include, source)


def _finish(expanded: str) -> Script:
    source = _CONSTANT.sub(_value, _without_unused(_COMMENT.sub("", expanded)))
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


def _value(constant: re.Match[str]) -> str:
    table, _, name = constant[0].partition(".")
    value = getattr(keys, table)
    return json.dumps(value[name] if name else value)


def _without_unused(source: str) -> str:
    used, kept = set[str](), []
    # A function is defined before its uses, so one pass from the end finds them all.
    for piece in reversed(_FUNCTION.split(source)):
        if not piece.startswith("local function ") or _WORD.findall(piece[:60])[2] in used:
            used.update(_WORD.findall(piece))
            kept.append(piece)
    return "".join(reversed(kept))
