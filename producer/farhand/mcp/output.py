"""A job's stored output, as text."""

import codecs
import re
from contextlib import aclosing
from dataclasses import dataclass, field

from farhand import AsyncJob, Gap, Notice, Output
from farhand.mcp.binary import split_binary
from farhand.mcp.terminal import transcript
from farhand.results.text import printable

_OPEN_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")
_LONGEST_ESCAPE = 4096


@dataclass
class Recording:
    """`parts` are bytes, and between them the sizes of what Redis no longer has."""

    cursor: str | None
    parts: list[bytearray | int] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def has_gap(self) -> bool:
        return any(isinstance(part, int) for part in self.parts)

    @property
    def data(self) -> bytes:
        return b"".join(part for part in self.parts if not isinstance(part, int))

    def prepend(self, data: bytes) -> None:
        match self.parts[:1]:
            case [bytearray() as first]:
                first[:0] = data
            case [] if data:
                self.parts.append(bytearray(data))

    def take_unfinished(self) -> bytes:
        """Remove the start of an escape sequence or a character from the end, and return it."""
        if not (self.parts and isinstance(last := self.parts[-1], bytearray)):
            return b""
        end = bytes(last[-_LONGEST_ESCAPE:])
        escape = _OPEN_ESCAPE.search(end)
        start = end[escape.start() if escape else codecs.utf_8_decode(end, "replace", False)[1] :]
        del last[len(last) - len(start) :]
        return start

    def text(self, *, tty: bool, raw: bool = False) -> str:
        """Slow for much output, so call it in a thread."""
        shown = []
        for part in self.parts:
            if isinstance(part, int):
                shown.append(f"\n[... {part} bytes omitted, which Redis no longer has ...]\n")
            elif raw:
                lines = part.decode(errors="surrogateescape").split("\n")
                shown.append("\n".join(map(printable, lines)))
            else:
                shown += (
                    transcript(each, tty=tty)
                    if isinstance(each, str)
                    else f"[{each} bytes of binary output]"
                    for each in split_binary(bytes(part))
                )
        return "".join(shown)


async def record(
    job: AsyncJob, attempt: int, since: str | None = None, until: str | None = None
) -> Recording:
    """From a cursor, else the attempt's start, up to another, else as far as the job has come."""
    recording = Recording(since)
    if since is not None and since == until:
        return recording
    events = job.events(attempt=max(attempt, 1)) if since is None else job.events(since=since)
    async with aclosing(events):
        async for event in events:
            match event, recording.parts[-1:]:
                case Output(data=data), [bytearray() as last]:
                    last += data
                case Output(data=data), _:
                    recording.parts.append(bytearray(data))
                case Gap(bytes=size), _:
                    recording.parts.append(size)
                case Notice(message=message), _:
                    recording.notices.append(message)
            recording.cursor = event.cursor
            if event.cursor == until:
                break
    return recording
