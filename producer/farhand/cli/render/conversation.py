"""An agent's turn as lines for people."""

import json
import os
from typing import Any

from farhand import (
    Event,
    Gap,
    Notice,
    Output,
    PermissionDecision,
    Prompt,
    SessionStatus,
    ToolCall,
    ToolResult,
)
from farhand.cli.render.screen import STDERR, STDOUT, emit, terminal_size
from farhand.results.text import printable, show_command

_LONGEST_LINE = 200
# Of a tool's input, the field that says most.
_TELLING = "command", "file_path", "path", "pattern", "url", "query", "description"
_BY = {
    "asker": "by the asker",
    "policy": "by --permissions",
    "nobody": "since nobody was there to ask (see --permissions)",
    "agent": "since the agent offers no way to allow it just once",
}


def show_input(given: Any) -> str:
    """All that bears on what the tool will do, for someone who is to allow it."""
    if given is None:
        return ""
    if isinstance(given, dict) and given.keys() - {"description"} == {"command"}:
        given = given["command"]
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


def show_cost(cost: float | None) -> str | None:
    return None if cost is None else f"${cost:.2f}" if cost >= 0.1 or not cost else f"${cost:.4f}"


def show_doing(session: SessionStatus) -> str:
    """Its open question, or else its tool, or else its command."""
    if asked := session.permission:
        return f"asks: {asked.tool} {show_input(asked.input)}".rstrip()
    return f"uses: {session.tool}" if session.tool else show_command(session.command)


class Conversation:
    """Prints the agent's text on stdout, and a line on `descriptor` for each thing that it does."""

    def __init__(self, descriptor: int = STDERR, *, with_text: bool = True) -> None:
        self._descriptor = descriptor
        self._with_text = with_text
        self._tools: dict[str, str] = {}
        self._is_mid_line = self._has_broken_line = False
        self._printed: list[str] = []  # Of the turn's text.

    def show(self, event: Event) -> None:
        if isinstance(event, Output):
            if self._with_text:
                self._printed.append(event.text)
                self._write(event.text)
        elif line := self._describe(event):
            self.line(line, whole=isinstance(event, Notice))

    def finish(self, answer: str) -> None:
        """An agent that does not stream its text gives it only now."""
        if not "".join(self._printed).strip().endswith(answer.strip()):
            self.end_line()
            self._write(answer)
        self.end_line()
        self._printed = []

    def end_line(self) -> None:
        if self._is_mid_line:
            emit("\n")
            self._is_mid_line = False

    def line(self, text: str, *, whole: bool = False) -> None:
        # Where stdout goes elsewhere, it gets the agent's text and nothing else.
        if self._descriptor == STDOUT or (os.isatty(STDOUT) and os.isatty(STDERR)):
            self.end_line()
            self._has_broken_line = True
        size = terminal_size() if os.isatty(self._descriptor) else None
        longest, text = size[1] if size and size[1] > 20 else _LONGEST_LINE, printable(text)
        if len(text) > longest and not whole:
            text = text[: longest - 3] + "..."
        emit(text + "\n", self._descriptor)

    def prompt(self, event: Prompt) -> None:
        for line in event.text.strip("\n").split("\n"):
            self.line(f"> {line}", whole=True)

    def _write(self, text: str) -> None:
        if self._has_broken_line:  # The break between two messages has been made already.
            text = text.lstrip("\n")
        if text:
            if os.isatty(STDOUT):  # A model's text must not drive the terminal.
                text = "".join(each if each in "\n\t" else printable(each) for each in text)
            emit(text.encode(errors="replace"))
            self._is_mid_line, self._has_broken_line = not text.endswith("\n"), False

    def _describe(self, event: Event) -> str | None:
        match event:
            case ToolCall(tool=tool, input=given):
                self._tools[event.id] = tool
                fields = given if isinstance(given, dict) else {}
                telling = next((fields[name] for name in _TELLING if name in fields), given)
                return f"[{tool}] {_squeeze(show_input(telling))}".rstrip()
            case ToolResult(is_error=is_error, text=text):
                tool, verdict = self._tools.pop(event.id, "tool"), "failed" if is_error else "ok"
                return f"[{tool}] {verdict}" + (f": {_squeeze(text)}" if text.strip() else "")
            case PermissionDecision(tool=tool, by="withdrawn"):
                return f"[{tool}] the request for permission was withdrawn"
            case PermissionDecision(tool=tool, allowed=allowed, by=by):
                who = _BY.get(by) or f"by {by.removeprefix('user:')}"
                return f"[{tool}] {'allowed' if allowed else 'denied'} {who}"
            case Notice(message=message):
                return f"farhand: {message}"
            case Gap():
                return f"farhand: {event.bytes} bytes of its text were dropped here"
        return None


def _squeeze(text: str) -> str:
    return " ".join(text.split())
