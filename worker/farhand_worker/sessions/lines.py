"""Cuts a process's output into JSON objects, one a line. No I/O."""

import json
import sys
from collections.abc import Iterator

from farhand_protocol.model.units import format_size
from farhand_worker.sessions.dialects.base import Message
from farhand_worker.sessions.dialects.values import BadOutput


class Lines:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes, limit: int) -> Iterator[Message]:
        """Lines that are no JSON object are skipped."""
        for number, piece in enumerate(data.split(b"\n")):
            if number:
                line, self._unfinished = self._unfinished, bytearray()
                if line and (message := _parse(line)):
                    yield message
            self._unfinished += piece
            if len(self._unfinished) > limit:
                self._unfinished.clear()
                raise BadOutput(f"printed a line of more than {format_size(limit)}")


def _parse(line: bytearray) -> Message | None:
    text = line.decode("utf-8-sig", "replace").lstrip()
    if not text.startswith("{"):
        return None
    try:
        message: Message = _decode(text)
    except ValueError:
        return None
    except RecursionError:
        # It may be the turn's result, so to skip it could leave the turn waiting for ever.
        raise BadOutput("printed a line that is nested too deeply") from None
    return message


def _parse_integer(digits: str) -> int | float:
    """Python refuses a very long integer, which would cost the whole line."""
    return int(digits) if len(digits) < sys.int_info.str_digits_check_threshold else float(digits)


_decode = json.JSONDecoder(parse_int=_parse_integer).decode
