"""How a batch's job is named, and how it ended, in few words. No I/O."""

import re
from typing import Any

from farhand.results.result import BatchResult, Result
from farhand.results.text import plain, show_command
from farhand_protocol.model.states import State
from farhand_protocol.model.status import JobStatus

END_OF_OUTPUT = 4096
_NUMBER = re.compile(r"\b(?:0x)?[0-9a-f]*\d[0-9a-f]*\b|\d+")


def item_of(result: Result[Any]) -> str:
    """A job that has no item goes by its command."""
    if isinstance(result, BatchResult):
        return result.item
    return result.status.item or show_command(result.status.command)


def show_ending(status: JobStatus) -> str:
    """Without the job's id, so that it is the same for jobs that ended alike."""
    if status.reason in (None, "exit_code", "signal"):
        ending = status.signal or f"exit code {status.exit_code}"
    else:
        ending = "timed out" if status.state == State.TIMED_OUT else str(status.state)
    return f"{ending}: {status.message}" if status.message else ending


def last_line(stdout: bytes, stderr: bytes) -> str:
    """Of stderr, else of stdout."""
    for output in (stderr, stdout):
        if text := plain(output[-END_OF_OUTPUT:].decode(errors="replace")).strip():
            return text.rpartition("\n")[2].strip()
    return ""


def likeness(line: str, item: str) -> str:
    """What is left of a line without the job's own item and any numbers."""
    if item and item in line:
        line = re.sub(rf"(?<!\w){re.escape(item)}(?!\w)", "0", line)
    return _NUMBER.sub("0", line)
