"""Finds the images that a Dockerfile names, so that the worker can pull them before the build."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from farhand_worker.sandbox.images.manifests import ARCHITECTURE

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^}]*))?\})")
_HEREDOC = re.compile(r"""(?:^|\s)[0-9]*<<(-?)(["']?)([A-Za-z_][\w.-]*)\2""")
_QUOTED = re.compile(r"""(<<-?["'][\w.-]+["'])|"(?:\\.|[^"\\])*"|'[^']*'""")
_SOURCE = re.compile(r"""^--from=["']?([^"']+)|^--mount=(?:.*,)?from=([^,]+)""")
_BUILT_IN = {
    f"{side}{name}": value
    for side in ("BUILD", "TARGET")
    for name, value in {
        "OS": "linux",
        "ARCH": ARCHITECTURE,
        "PLATFORM": f"linux/{ARCHITECTURE}",
    }.items()
}


def find_bases(text: str) -> dict[str, str]:
    """Those of its FROM lines and of `--from`, by how they are written. Stages are left out."""
    arguments, stages, bases = dict(_BUILT_IN), {"scratch"}, dict[str, str]()
    has_begun = False

    def note(written: str) -> None:
        if (name := _expand(written, arguments)).lower() not in stages and not name.isdecimal():
            bases[written] = name

    for verb, *words in map(str.split, _instructions(text)):
        match verb.upper():
            case "ARG" if not has_begun:
                with suppress(ValueError):  # The builder will name the fault.
                    for name, _, value in (
                        it.partition("=") for it in shlex.split(" ".join(words))
                    ):
                        arguments[name] = _expand(value, arguments) or arguments.get(name, "")
            case "FROM" if names := [word for word in words if not word.startswith("--")]:
                has_begun = True
                note(names[0].strip("\"'"))
                stages.update(map(str.lower, names[2:3]))
            case "COPY" | "RUN":
                for word in words:
                    if not word.startswith("--"):
                        break
                    if found := _SOURCE.match(word):
                        note(found[1] or found[2])
    return bases


def _instructions(text: str) -> Iterator[str]:
    """Each on one line, without comments and without the bodies of its here-documents."""
    escape = re.match(r"(?i)(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*`", text) and "`"
    lines, instruction = iter(text.split("\n")), ""
    for line in map(str.rstrip, lines):
        if not line or line.lstrip().startswith("#"):
            continue
        instruction += line.removesuffix(escape or "\\")
        if line.endswith(escape or "\\") or not instruction.strip():
            continue
        yield instruction
        unquoted = _QUOTED.sub(lambda found: found[1] or "", instruction)
        for strips_tabs, _, end in _HEREDOC.findall(unquoted):
            for body in lines:
                if (body.lstrip("\t") if strips_tabs else body).rstrip("\r") == end:
                    break
        instruction = ""
    if instruction.strip():
        yield instruction


def _expand(text: str, arguments: dict[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        value = arguments.get(found[1] or found[2], "")
        return (value and found[4]) if found[3] == "+" else value or found[4] or ""

    return _VARIABLE.sub(value_of, text)
