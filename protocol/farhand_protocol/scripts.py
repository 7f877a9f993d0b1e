"""Joins the Lua files into one library of Redis Functions. No file's text is changed."""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from farhand_protocol import keys
from farhand_protocol.scheduling import rules

_FOLDER = Path(__file__).with_name("lua")
_MODULE = re.compile(r"^function ([A-Z]\w*)\.", re.MULTILINE)

# While a library loads, Redis hides nearly all of Lua from it. So it is defined at its first call.
_FRAME = """#!lua name={name}
local function define()
{definitions}return main
end
local main
local function run(_, calls)
  main = main or define()
  return main(calls)
end
redis.register_function{{function_name = '{name}', callback = run, flags = {{'allow-oom'}}}}
redis.register_function('{name}_adding', run)
"""


# For lua/shared/transact.lua: a Redis command, or one of the steps that it names.
Step = tuple[str | bytes | int | float, ...]


def flatten(steps: Iterable[Step]) -> Step:
    return tuple(word for name, *rest in steps for word in (name, len(rest), *rest))


class Library(NamedTuple):
    """Its name is a digest of its text, so that each version and key prefix has its own."""

    source: str
    function: bytes
    adding: bytes  # The same function, but Redis refuses it at maxmemory.


@cache
def library() -> Library:
    files = {path: path.read_text(encoding="utf-8") for path in sorted(_FOLDER.rglob("*.lua"))}
    base = files.pop(_FOLDER / "lib/base.lua")
    modules = [files.pop(path) for path in list(files) if path.parent.parent != _FOLDER]
    scripts = {path.stem: text for path, text in files.items()}
    names = sorted({name for text in modules for name in _MODULE.findall(text)})
    definitions = "".join(
        [
            f"local KEY = {_in_lua(keys.KEY)}\nlocal RQ = {_in_lua(keys.RQ)}\n",
            f"local RULE = {_in_lua({k: v for k, v in vars(rules).items() if k.isupper()})}\n",
            f"local QUEUE_PREFIX, FORMAT_VERSION = '{keys.QUEUE_PREFIX}', {keys.FORMAT_VERSION}\n",
            *(f"local {name} = {{}}\n" for name in names),
            base,
            *(f"do\n{text}end\n" for text in modules),
            *(f"function scripts.{name}(ARGV)\n{text}end\n" for name, text in scripts.items()),
        ]
    )
    name = f"farhand_{hashlib.sha256(definitions.encode()).hexdigest()[:16]}"
    source = _FRAME.format(name=name, definitions=definitions)
    return Library(source, name.encode(), f"{name}_adding".encode())


def _in_lua(value: object) -> str:
    if isinstance(value, set):
        value = dict.fromkeys(sorted(value), True)
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{" + ", ".join(f"['{key}'] = {_in_lua(each)}" for key, each in value.items()) + "}"
