"""What a job asks for and a worker offers: cores, memory, GPUs and whatever else is counted."""

import json
import math
import re
from collections.abc import Mapping

from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import MOST_PAIRS
from farhand_protocol.model.units import parse_count, show_value

# By name. They are whole numbers, so that sums are exact: a core counts 1,000, and memory is bytes.
Amounts = dict[str, int]

CORE = 1000
MOST = 10**9
BUILT_IN = ("cpus", "memory", "gpus")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_AMOUNT = re.compile(r"([^=,]+)=([0-9]{1,18})")


def parse_cpus(value: float | str, what: str) -> float:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", value):
        value = float(value)
    if isinstance(value, bool | str) or not (isinstance(value, int | float) and 0 < value <= 10**6):
        raise InvalidInput(f"{what}: {show_value(value)} is not a number of cores (try 2 or 0.5)")
    return math.ceil(round(value * CORE, 6)) / CORE or 1 / CORE


def parse_priority(value: int, what: str) -> int:
    return parse_count(value, what, -(10**6), 10**6)


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{what}: the name {show_value(name)} is not allowed; "
            "use up to 64 letters, digits, '_', '.' or '-'"
        )
    return name


def check_resources(resources: Mapping[str, int], what: str) -> Amounts:
    for name, amount in _items(resources, what):
        if name in BUILT_IN:
            raise InvalidInput(f"{what}: {name} has an option of its own, --{name}")
        if amount is None:
            raise InvalidInput(f"{what}: {name} needs an amount, as in {name}=1")
        parse_count(amount, f"{what} {name}", 0, MOST)
    return dict(sorted(resources.items()))


def parse_resources(resources: Mapping[str, int], what: str) -> str | None:
    checked = check_resources(resources, f"{what} (--resource)")
    return json.dumps(checked) if checked else None


def parse_limits(limits: Mapping[str, int | None], what: str) -> str | None:
    for name, most in _items(limits, what := f"{what} (--limit)"):
        if most is not None:
            parse_count(most, f"{what} {name}", 0, MOST)
    return json.dumps(dict(sorted(limits.items()))) if limits else None


def _items(counts: Mapping[str, int | None], what: str) -> list[tuple[str, int | None]]:
    if not isinstance(counts, Mapping):
        raise InvalidInput(f"{what} must be a mapping, not {type(counts).__name__}")
    if len(counts) > MOST_PAIRS:
        raise InvalidInput(f"{what}: {len(counts)} names are over the limit of {MOST_PAIRS}")
    return [(check_name(name, what), count) for name, count in counts.items()]


def format_amounts(amounts: Mapping[str, int]) -> str:
    """As they are stored."""
    return ",".join(f"{name}={amount}" for name, amount in sorted(amounts.items()) if amount > 0)


def read_amounts(text: str) -> Amounts:
    return {name: int(amount) for name, amount in _AMOUNT.findall(text)}


def from_user_units(amounts: Mapping[str, float]) -> Amounts:
    return {name: round(each * (CORE if name == "cpus" else 1)) for name, each in amounts.items()}


def in_user_units(amounts: Mapping[str, int]) -> dict[str, float]:
    """With `cpus` in cores."""
    return {name: amount / CORE if name == "cpus" else amount for name, amount in amounts.items()}
