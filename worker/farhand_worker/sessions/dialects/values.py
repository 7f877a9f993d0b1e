"""Checks the values in an agent's messages, before anything else sees them.

An odd value that is only informative is dropped. One that is needed raises `BadOutput`.
"""

import json
import math
from typing import Any

from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import LONGEST_TEXT, check_text

# Far below Python's recursion limit, which the encoders of the worker and its clients are under.
_DEEPEST = 100
_MOST_VALUES = 1_000_000
_HIGHEST_COST = 1e12


class BadOutput(Exception):
    """The conversation cannot go on. The message completes "the agent ..."."""


def field(message: object, name: str, kind: type) -> Any:
    """None unless it is there and of exactly that type, so `true` is no number."""
    value = message.get(name) if isinstance(message, dict) else None
    return value if type(value) is kind else None


def read_session_id(message: object, name: str) -> str | None:
    """It is stored in Redis, shown to people, and handed to the agent's next process."""
    value: Any = message.get(name) if isinstance(message, dict) else None
    if value is None or value == "":
        return None
    try:
        return check_text(value, "its session id")
    except InvalidInput as error:
        raise BadOutput(f"cannot be resumed: {error}") from None


def read_cost(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 <= value <= _HIGHEST_COST else None


def read_status(message: object, name: str) -> int | None:
    status = field(message, name, int)
    return status if status and 100 <= status <= 599 else None


def read_stop_reason(message: object, name: str) -> str | None:
    reason = field(message, name, str)
    return reason if reason and len(reason) <= LONGEST_TEXT else None


def read_usage(message: object) -> dict[str, Any]:
    usage = field(message, "usage", dict)
    return usage if usage and not _flaw(usage) else {}


def as_text(value: object) -> str:
    """For part of an error's message. As JSON, since the masking of secrets knows its escapes."""
    if not value or _flaw(value):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_text(content: object) -> str:
    """Of a string, or of a list of content blocks. A block that is no text shows as its type."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    blocks = (field(each, "content", dict) or each for each in content)
    return "\n".join(
        text if (text := field(each, "text", str)) is not None else f"[{field(each, 'type', str)}]"
        for each in blocks
    )


def informative(value: Any) -> Any:
    return None if _flaw(value) else value


def check_passable(value: Any, what: str) -> Any:
    """For a value that has to be passed on as JSON, unchanged."""
    if flaw := _flaw(value):
        raise BadOutput(f"sent {what} that {flaw}")
    return value


def _flaw(value: object) -> str | None:
    level, count = [value], 0
    for _ in range(_DEEPEST):
        if (count := count + len(level)) > _MOST_VALUES:
            return f"holds more than {_MOST_VALUES} values"
        below: list[object] = []
        for each in level:
            if isinstance(each, dict):
                below += each.values()
            elif isinstance(each, list):
                below += each
            elif isinstance(each, float) and not math.isfinite(each):
                return "holds a number that is not finite"
        if not (level := below):
            return None
    return f"is nested more than {_DEEPEST} deep"
