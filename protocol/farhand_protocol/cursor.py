"""Turns a job's stored entries into events. No I/O.

Gaps are not stored. A reader knows how many bytes of each stream it has had, and every entry says
how many came before it, so a gap is exact whenever and by whomever the bytes were dropped.
"""

import codecs
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from farhand_protocol import entries, events
from farhand_protocol.entries import LAST_NUMBER, Entry, FinishedEntry, OutputEntry
from farhand_protocol.errors import InvalidInput
from farhand_protocol.events import Event, Gap, Output
from farhand_protocol.requests import Stream
from farhand_protocol.status import from_milliseconds

_STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")
_COUNT, _HEX = r"(\d{1,15})", r"((?:[0-9a-f]{2}){0,3})"
_CURSOR = re.compile("-".join([_COUNT] * 4) + rf"(?:-{_HEX}x{_HEX})?", re.ASCII)
# The entries that become an event with the same fields.
_SHOWN_OF_AN_END = ("final", "state", "reason", "message", "exit_code", "signal", "leftovers")
_PLAIN: dict[type, type[Event]] = {
    entries.StartedEntry: events.Started,
    entries.HeartbeatEntry: events.Heartbeat,
    entries.PausedEntry: events.Paused,
    entries.ResumedEntry: events.Resumed,
    entries.NoticeEntry: events.Notice,
}
_decode_entry = msgspec.json.Decoder(Entry).decode


class Stored(NamedTuple):
    attempt: int
    number: int
    milliseconds: int
    header: bytes
    data: bytes


class Cursor:
    """A reader's place in a job's stream."""

    def __init__(self, attempt: int = 1) -> None:
        self._begin(attempt)

    def _begin(self, attempt: int) -> None:
        self.attempt = attempt
        self._next_number = 0
        self._offsets: dict[Stream, int] = dict.fromkeys(_STREAMS, 0)
        self._carried: dict[Stream, bytes] = dict.fromkeys(_STREAMS, b"")

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if not isinstance(text, str) or not (found := _CURSOR.fullmatch(text)):
            raise InvalidInput(f"{text!r:.60} is not a cursor; take one from an event")
        cursor = cls(int(found[1]))
        cursor._next_number = int(found[2])
        cursor._offsets = {"stdout": int(found[3]), "stderr": int(found[4])}
        cursor._carried = {
            "stdout": bytes.fromhex(found[5] or ""),
            "stderr": bytes.fromhex(found[6] or ""),
        }
        return cursor

    @classmethod
    def before(cls, output: Stored) -> "Cursor":
        """The place just before an entry of output. What came earlier is no gap."""
        entry = msgspec.json.decode(output.header, type=OutputEntry)
        cursor = cls(output.attempt)
        cursor._next_number = output.number
        cursor._offsets = {"stdout": entry.stdout, "stderr": entry.stderr}
        return cursor

    def __str__(self) -> str:
        text = f"{self.next_id}-{self._offsets['stdout']}-{self._offsets['stderr']}"
        if any(self._carried.values()):
            text += f"-{self._carried['stdout'].hex()}x{self._carried['stderr'].hex()}"
        return text

    @property
    def next_id(self) -> str:
        """The lowest entry id that has not been read."""
        return f"{self.attempt}-{self._next_number}"

    @property
    def position(self) -> int:
        """How many bytes of this attempt's output lie behind the reader."""
        return sum(self._offsets.values())

    def is_past(self, attempt: int) -> bool:
        return (self.attempt, self._next_number) > (attempt, LAST_NUMBER)

    def advance(self, stored: Stored) -> Iterator[Event]:
        if stored.attempt != self.attempt:
            self._begin(stored.attempt)
        try:
            entry = _decode_entry(stored.header)
        except msgspec.ValidationError:
            entry = None  # A type from a later release.
        time = from_milliseconds(stored.milliseconds)
        if isinstance(entry, OutputEntry | FinishedEntry):
            yield from self._catch_up(entry, time)
        self._next_number = stored.number + 1
        match entry:
            case OutputEntry():
                yield self._output(entry.stream, stored.data, time)
            case FinishedEntry():
                fields = {name: getattr(entry, name) for name in _SHOWN_OF_AN_END}
                yield events.Finished(**fields, **self._stamp(time))
            case msgspec.Struct():
                yield _PLAIN[type(entry)](**msgspec.structs.asdict(entry), **self._stamp(time))

    def _catch_up(self, entry: OutputEntry | FinishedEntry, time: datetime) -> Iterator[Event]:
        for stream, written in zip(_STREAMS, (entry.stdout, entry.stderr), strict=True):
            missed = written - self._offsets[stream]
            if self._carried[stream] and (missed > 0 or isinstance(entry, FinishedEntry)):
                yield self._output(stream, b"", time)  # The character will never be completed.
            if missed > 0:
                self._offsets[stream] = written
                yield Gap(stream=stream, bytes=missed, **self._stamp(time))

    def _output(self, stream: Stream, data: bytes, time: datetime) -> Output:
        offset, carried = self._offsets[stream], self._carried[stream]
        self._offsets[stream] += len(data)
        self._carried[stream] = _unfinished_character(carried + data[-3:]) if data else b""
        return Output(
            stream=stream, offset=offset, data=data, _carried=carried, **self._stamp(time)
        )

    def _stamp(self, time: datetime) -> dict[str, Any]:
        return {"cursor": str(self), "attempt": self.attempt, "time": time}


def _unfinished_character(ending: bytes) -> bytes:
    ending = ending[-3:]
    return ending[codecs.utf_8_decode(ending, "replace", False)[1] :]
