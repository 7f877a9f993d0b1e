"""Joins a Lua script with the modules that it requires. No file's text is changed."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from farhand_protocol import keys

# Scripts that come in runs. A run is sent as one call, since each call builds its functions anew.
BUNDLES = {"submit": ("submit",), **dict.fromkeys(("finish", "claim"), ("finish", "claim"))}

_FOLDER = Path(__file__).with_name("lua")
_CALLERS = ("client", "worker", "shared")
_REQUIRE = re.compile(r"require '([\w/]+)'")


class Script(NamedTuple):
    source: str
    sha: str


@cache
def script(name: str) -> Script:
    return assemble(_read_script(name))


@cache
def bundle(names: tuple[str, ...]) -> Script:
    """It takes what lua/lib/bundle.lua says."""
    bodies = "".join(f"{name} = function(ARGV)\n{_read_script(name)}end,\n" for name in names)
    ending = _read("lib/shared_calls") + _read("lib/bundle")
    return assemble(f"local SCRIPTS = {{\n{bodies}}}\n{ending}")


def read_all() -> None:
    """For a daemon, which may later have no descriptor to spare, or be upgraded while it runs."""
    for path in _FOLDER.rglob("*.lua"):
        _read(str(path.relative_to(_FOLDER).with_suffix("")))
        if path.parent.name in _CALLERS:
            _read_script(path.stem)


@cache
def _read_script(name: str) -> str:
    found = (caller for caller in _CALLERS if (_FOLDER / caller / f"{name}.lua").exists())
    return _read(f"{next(found, 'client')}/{name}")


@cache
def _read(name: str) -> str:
    return (_FOLDER / f"{name}.lua").read_text(encoding="utf-8")


def assemble(text: str) -> Script:
    """Put the constants and the modules that `text` requires ahead of it."""
    modules: dict[str, str] = {}
    wanted = _REQUIRE.findall(text)
    while wanted:
        if (name := wanted.pop()) not in modules:
            modules[name] = _read(f"lib/{name}")
            wanted += _REQUIRE.findall(modules[name])
    library = "".join(
        f"modules['{name}'] = function()\n{each}end\n" for name, each in modules.items()
    )
    source = _constants() + _read("lib/base") + library + text
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


@cache
def _constants() -> str:
    def table(names: dict[str, str]) -> str:
        return "{" + ", ".join(f"{name} = {json.dumps(key)}" for name, key in names.items()) + "}"

    return (
        f"local KEY = {table(keys.KEY)}\nlocal RQ = {table(keys.RQ)}\n"
        f"local QUEUE_PREFIX, FORMAT_VERSION = '{keys.QUEUE_PREFIX}', {keys.FORMAT_VERSION}\n"
    )
