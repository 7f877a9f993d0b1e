"""Declares a job option, as an annotation of the field that stores it.

The command line's flag, its help and the check of a caller's value all follow from that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from farhand_protocol.model.errors import InvalidInput

# How the command line takes it. `single` refuses a second value, where `value` takes the last.
Form = Literal["value", "single", "integer", "switch", "list", "pairs", "counts", "variables"]


@dataclass(frozen=True)
class Option:
    """`usage` is the flags and the value's name, as in "-q --queue QUEUE"; "" for Python alone.

    `parse` gets a value other than None, as text from the command line, and the option's name. It
    returns the field or raises `InvalidInput`. Without it, `farhand.submission.options` must fill
    the field. `keyword` is the field's name unless given.
    """

    usage: str
    help: str
    parse: Callable[[Any, str], object] | None = None
    form: Form = "value"
    keyword: str | None = None

    @property
    def flag(self) -> str:
        """The first of its flags, for messages."""
        return self.usage.partition(" ")[0]


def parse_switch(value: object, what: str) -> bool:
    # Someone who knows `subprocess` may pass a file or DEVNULL, which would count as true.
    if not isinstance(value, bool):
        raise InvalidInput(f"{what} must be True or False, not {type(value).__name__}")
    return value
