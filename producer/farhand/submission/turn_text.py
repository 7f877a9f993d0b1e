"""Reads a turn's text from a stream that may never end."""

import io

from farhand.submission.limits import Limits
from farhand.submission.saved_files import decode
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.units import format_size
from farhand_protocol.store.payload import HARD_LIMIT

_WIDEST_CHARACTER = 4  # In bytes, in UTF-8 and in UTF-16.


def read_turn_text(file: io.BufferedIOBase) -> str:
    limit = min(Limits.from_environment().spec, HARD_LIMIT)
    # One read, so that one Ctrl-D ends it at a terminal.
    data = file.read((most := _WIDEST_CHARACTER * limit) + 1)
    if len(data) > most or len(text := "".join(decode([data]))) > limit:
        raise InvalidInput(
            f"the text is too large: the limit is {format_size(limit)} (FARHAND_MAX_SPEC); "
            "send it as a file, with --sync or `farhand cp`"
        )
    return text
