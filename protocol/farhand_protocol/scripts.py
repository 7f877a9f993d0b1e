"""Loads the Lua transitions, with their includes and the key names."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from farhand_protocol import keys

_FOLDER = Path(__file__).with_name("lua")
_INCLUDE = re.compile(r"^--#include (\w+)$", re.MULTILINE)


class Script(NamedTuple):
    source: str
    sha: str


@cache
def script(name: str) -> Script:
    source = _constants() + _expand(_FOLDER / f"{name}.lua", set())
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


def _constants() -> str:
    def table(names: dict[str, str]) -> str:
        return "{" + ",".join(f"{name}={json.dumps(key)}" for name, key in names.items()) + "}"

    return (
        f"local RQ, KEY = {table(keys.RQ)}, {table(keys.KEY)}\n"
        f"local FORMAT_VERSION, QUEUE_PREFIX = {keys.FORMAT_VERSION}, '{keys.QUEUE_PREFIX}'\n"
    )


def _expand(path: Path, included: set[str]) -> str:
    def include(line: re.Match[str]) -> str:
        if line[1] in included:
            return ""
        included.add(line[1])
        return _expand(_FOLDER / "include" / f"{line[1]}.lua", included)

    return _INCLUDE.sub(include, path.read_text(encoding="utf-8"))
