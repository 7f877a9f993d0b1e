"""Refuses a value that a shell inside a batch's command would read as code. No I/O.

Farhand quotes a value for the command itself. The text of an inner `sh -c`, and arithmetic, are
parsed a second time, with the value in them.
"""

import re
import shlex
from contextlib import suppress

from farhand.submission.placeholders import PLACEHOLDER, Place, Placeholders, Row
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.shell_text import DOCUMENT, QUOTED_DOCUMENT, replace_words

# One of a shell's options, with its value if it takes one.
_OPTION = r"(?: (?:[-+][a-zA-Z]*[oO][a-zA-Z]*|--rcfile|--init-file) \s+ \S+ | [-+][\w-]* ) \s+"
_INNER_SHELL = re.compile(
    rf"""(?<![\w.-]) (?:ba|da|a|k|z)?sh \s+ (?:{_OPTION}){{0,9}}? (?=-[a-zA-Z]*c)
        (?:{_OPTION}){{1,9}}+ ((?: '[^']*' | "(?:\\.|[^"\\])*+" | \\. | [^\s;&|()'"\\] )++)""",
    re.VERBOSE | re.DOTALL,
)
_ARITHMETIC = re.compile(r"\(\((?:[^()]|\([^()]*\))*+\)\)")

# The characters that mean something to a shell, by the quotes that they stand in.
_UNQUOTED = re.compile(r"""[\s'"\\$`;&|<>()*?[{]|\A[#~]""")
_IN_QUOTES = {
    "'": re.compile("'"),
    "$'": re.compile(r"['\\]"),
    '"': re.compile(r'["\\$`]'),
    DOCUMENT: re.compile(r"[\\$`\n]"),
    QUOTED_DOCUMENT: re.compile(r"\n"),
}
_SUBSCRIPT = re.compile(r"\[")  # In arithmetic, bash runs the command of `a[$(command)]`.


class NestedShells:
    def __init__(self, command: str | list[str] | None, names: Placeholders) -> None:
        self._names = names
        self._hazards: set[tuple[Place, re.Pattern[str]]] = set()
        text = command if isinstance(command, str) else shlex.join(command or ())
        for word in _INNER_SHELL.findall(text):
            with suppress(ValueError):  # The shell will report the open quote.
                script = "".join(shlex.split(word))
                if not PLACEHOLDER.fullmatch(script):  # `sh -c {}` asks for the item to be run.
                    replace_words(script, PLACEHOLDER.pattern, self._note)
        for expression in _ARITHMETIC.findall(text) if isinstance(command, str) else ():
            self._hazards |= {(place, _SUBSCRIPT) for place in names.places_in(expression)}

    def check(self, row: Row) -> None:
        for place, special in self._hazards:
            for value in filter(special.search, place.take(row)):
                if special is _SUBSCRIPT:
                    raise InvalidInput(f"the shell's arithmetic would run {value!r:.60} as code")
                raise InvalidInput(
                    f"the command's own `sh -c` would read {value!r:.60} as code. To pass it as "
                    """text, use map's -c, or write sh -c '... "$1"' sh {}; to run it, """
                    """write eval "$1" there"""
                )

    def _note(self, token: str, inside: str) -> str:
        if place := self._names.find(token):
            self._hazards.add((place, _IN_QUOTES.get(inside, _UNQUOTED)))
        return token
