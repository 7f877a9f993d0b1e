"""Turns a job's stored entries into events. No I/O.

Gaps are not stored. A reader knows how many bytes of each stream it has had, and every entry says
how many came before it, so a gap is exact whenever and by whomever the bytes were dropped.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, get_args

import msgspec

from farhand_protocol.model import entries, events
from farhand_protocol.model.entries import LAST_NUMBER, Entry, FinishedEntry, OutputEntry
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.events import Event, Gap, Output
from farhand_protocol.model.requests import Stream
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.status import from_milliseconds

_STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")
_COUNT, _HEX = r"(\d{1,15})", r"((?:[0-9a-f]{2}){0,3})"
_CURSOR = re.compile("-".join([_COUNT] * 4) + rf"(?:-{_HEX}x{_HEX})?", re.ASCII)
_FINISHED_FIELDS = ("final", "state", "reason", "message", "exit_code", "signal", "leftovers")
# The entries that become an event with the same fields.
_PLAIN: dict[type, type[Event]] = {
    entries.StartedEntry: events.Started,
    entries.HeartbeatEntry: events.Heartbeat,
    entries.PausedEntry: events.Paused,
    entries.ResumedEntry: events.Resumed,
    entries.NoticeEntry: events.Notice,
    entries.PromptEntry: events.Prompt,
    entries.ToolCallEntry: events.ToolCall,
    entries.ToolResultEntry: events.ToolResult,
    entries.PermissionEntry: events.PermissionDecision,
}
_KNOWN_TYPES = {kind.__struct_config__.tag for kind in get_args(Entry)}
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_LATEST_TIME = 10**14  # In milliseconds, and well within what a datetime can hold.


class _AnyEntry(msgspec.Struct):
    type: str


_decode_entry = msgspec.json.Decoder(Entry).decode
_decode_any_entry = msgspec.json.Decoder(_AnyEntry).decode


class Stored(NamedTuple):
    attempt: int
    number: int
    milliseconds: int
    header: bytes
    data: bytes

    @classmethod
    def from_reply(cls, entry_id: bytes, fields: list[bytes]) -> "Stored":
        """From an item of XRANGE's reply. A field that is missing is taken as empty."""
        attempt, number = map(int, entry_id.split(b"-"))
        named = dict(pairs(fields))
        time = named.get(b"time", b"")
        milliseconds = int(time) if time.isdigit() and len(time) < 20 else 0
        return cls(attempt, number, milliseconds, named.get(b"event", b""), named.get(b"data", b""))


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
        cursor = cls(output.attempt)
        cursor._next_number = output.number
        if isinstance(entry := _read_entry(output), OutputEntry):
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
        entry, milliseconds = _read_entry(stored), stored.milliseconds
        time = from_milliseconds(milliseconds if 0 <= milliseconds <= _LATEST_TIME else 0)
        if isinstance(entry, OutputEntry | FinishedEntry):
            yield from self._catch_up(entry, time)
        self._next_number = stored.number + 1
        match entry:
            case OutputEntry():
                yield self._output(entry.stream, stored.data, time)
            case FinishedEntry():
                fields = {name: getattr(entry, name) for name in _FINISHED_FIELDS}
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


def _read_entry(stored: Stored) -> Entry | None:
    """None for an unknown type, and a notice in place of what is damaged."""
    with suppress(*_UNREADABLE):
        entry: Entry = _decode_entry(stored.header)
        return entry
    with suppress(*_UNREADABLE):
        if _decode_any_entry(stored.header).type not in _KNOWN_TYPES:
            return None
    place = f"{stored.attempt}-{stored.number}"
    return entries.NoticeEntry(f"entry {place} of the job's events cannot be read")


def _unfinished_character(ending: bytes) -> bytes:
    ending = ending[-3:]
    return ending[codecs.utf_8_decode(ending, "replace", False)[1] :]
