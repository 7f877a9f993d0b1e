"""A caller's regular expression, which must not be able to stall the client. No I/O."""

import re

from farhand.text import plain
from farhand_protocol.errors import InvalidInput

# The event loop, and with it every lease and hold, waits for a search.
_PATIENCE = 0.5


class Pattern:
    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        import regex  # Unlike `re` it has a timeout. Slow to import.

        text, flags = (
            (pattern.pattern, pattern.flags) if isinstance(pattern, re.Pattern) else (pattern, 0)
        )
        if not isinstance(text, str):
            raise InvalidInput(f"until must be a pattern for text, not {pattern!r:.60}")
        same_flags = sum(regex.RegexFlag[flag.name or ""] for flag in re.RegexFlag(flags))
        try:
            self._compiled = regex.compile(text, same_flags)
        except (regex.error, OverflowError, RecursionError) as error:
            raise InvalidInput(
                f"until: {text!r:.60} is not a regular expression: {error}"
            ) from None

    def is_in(self, output: str) -> bool:
        """With or without the output's escape sequences."""
        try:
            return any(
                self._compiled.search(each, timeout=_PATIENCE) for each in {output, plain(output)}
            )
        except TimeoutError:
            raise InvalidInput(
                f"until: searching this output for {self._compiled.pattern!r:.60} takes too long; "
                "leave out a leading .* and nested repeats"
            ) from None
