"""Jobs and their output as text for people. No I/O."""

import re
import shlex
from collections.abc import Mapping, Sequence

from farhand_protocol.model.shell_text import with_values
from farhand_protocol.model.units import format_duration as format_duration
from farhand_protocol.model.units import format_size as format_size
from farhand_protocol.model.units import parse_duration as parse_duration

_ESCAPE_SEQUENCE = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]?"
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"
    r"|\x1b[ -/]*[0-~]?"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(output: str) -> str:
    """About what a terminal would leave on the screen: no escapes, and no overwritten progress."""
    lines = _ESCAPE_SEQUENCE.sub("", output).split("\n")
    return _CONTROL.sub("", "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(map(_escape, text))


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character if character.isprintable() else ascii(character)[1:-1]


def show_command(command: Sequence[str]) -> str:
    match command:
        case ["sh", "-c", text]:
            return with_values(text)
    return shlex.join(command)


def show_pairs(pairs: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in pairs.items())


def show_list(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def show_amount(resource: str, amount: float) -> str:
    if resource == "memory" and amount:
        return format_size(int(amount))
    return f"{amount:.3f}".rstrip("0").removesuffix(".")


def show_needs(resources: Mapping[str, float]) -> str:
    """As in `2 cores, 4 GiB of memory and 1 GPU`."""
    parts = []
    for name, amount in resources.items():
        noun = {"cpus": "core", "gpus": "GPU"}.get(name)
        unit = f"of {name}" if noun is None else noun if amount == 1 else f"{noun}s"
        parts.append(f"{show_amount(name, amount)} {unit}")
    return show_list(parts)


def show_load(in_use: Mapping[str, float], offered: Mapping[str, float]) -> str:
    """As in `cpus=2/8,memory=1GiB/16GiB`: one word, for a table's column."""
    return ",".join(
        f"{name}={show_amount(name, in_use.get(name, 0))}/{show_amount(name, amount)}"
        for name, amount in offered.items()
    ).replace(" ", "")


def show_count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def show_enforced(ways: Mapping[str, str]) -> str:
    """How a worker enforces limits, as in "memory+cpus by cgroup v2, disk by polling"."""
    limits: dict[str, list[str]] = {}
    for limit, way in ways.items():
        limits.setdefault(way, []).append(limit)
    return ", ".join(f"{'+'.join(names)} by {way}" for way, names in limits.items())
