"""Cuts a process's output into JSON objects, one a line. No I/O."""

import json
from collections.abc import Iterator
from contextlib import suppress

from farhand_worker.sessions.dialects.base import Message


class LineTooLong(Exception):
    pass


class Lines:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes, limit: int) -> Iterator[Message]:
        """Lines that are no JSON object are skipped."""
        for number, piece in enumerate(data.split(b"\n")):
            if number:
                line, self._unfinished = self._unfinished, bytearray()
                if message := _parse(line):
                    yield message
            self._unfinished += piece
            if len(self._unfinished) > limit:
                self._unfinished.clear()
                raise LineTooLong


def _parse(line: bytearray) -> Message | None:
    with suppress(ValueError, RecursionError):
        if line and isinstance(message := json.loads(line.decode("utf-8-sig", "replace")), dict):
            return message
    return None
