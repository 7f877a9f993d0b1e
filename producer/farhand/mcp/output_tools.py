"""The tools that look at a job's output again. A model reads their docstrings."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from pydantic import Field

from farhand import InvalidInput
from farhand.mcp.output import record
from farhand.mcp.pages import LinePattern, Page, both_ends, count_lines, page_of
from farhand.mcp.place import Place
from farhand.mcp.reach import find_job
from farhand.mcp.terminal import TERMINAL, Size, screen
from farhand.mcp.views import Column, JobId, Lines, ScreenView, TextPage, where
from farhand.results.text import printable

_OTHER_SIZE = "Of the job's terminal, if another program has set it"


class OutputTools:
    def __init__(self, place: Place) -> None:
        self._place = place

    @property
    def all(self) -> list[Callable[..., Awaitable[Any]]]:
        return [self.read_output, self.view_screen]

    async def read_output(
        self,
        job_id: JobId,
        first_line: Annotated[int, Field(description="From 1; -N for the last N lines")] = 1,
        lines: Lines = 200,
        pattern: Annotated[
            str | None, Field(max_length=2000, description="Only lines that match this regex")
        ] = None,
        column: Column = 1,
        raw: Annotated[bool, Field(description="Show escapes and binary data as \\xNN")] = False,
    ) -> TextPage:
        """Read any range of a job's whole output, or the lines that match, with their numbers."""
        wanted = None if pattern is None else await asyncio.to_thread(LinePattern, pattern)
        job = await find_job(self._place, job_id)
        recording = await record(job, (status := await job.status()).attempt)

        def select() -> tuple[Page, int, int]:
            text = recording.text(tty=status.tty, raw=raw)
            total = count_lines(data := text.encode())
            first = max(first_line + (total + 1) * (first_line < 0), 1)
            if wanted:
                return wanted.matches(text, first, lines), first, total
            return page_of(data, first, column, lines), first, total

        page, first, total = await asyncio.to_thread(select)
        summary = f"job {status.state}" + "; no line matches" * bool(wanted and not page.text)
        summary += "; Redis no longer has a part of its output" * recording.has_gap
        return TextPage.of(
            page, first, total, summary, where(self._place, status, recording.notices)
        )

    async def view_screen(
        self,
        job_id: JobId,
        rows: Annotated[int, Field(ge=1, le=100, description=_OTHER_SIZE)] = TERMINAL.rows,
        columns: Annotated[int, Field(ge=1, le=300, description=_OTHER_SIZE)] = TERMINAL.columns,
    ) -> ScreenView:
        """Show the screen of a job that has a terminal, as a person would see it now.

        For editors, pagers and menus. Press keys with send_input and newline=false: Enter is \\r,
        Escape is \\u001b, and the arrows up and down are \\u001bOA and \\u001bOB.
        """
        job = await find_job(self._place, job_id)
        if not (status := await job.status()).tty:
            raise InvalidInput(
                f"job {job.id} has no terminal; start it with tty=true, or use read_output"
            )
        recording = await record(job, status.attempt)
        output = recording.data.decode(errors="replace")
        shown = await asyncio.to_thread(screen, output, Size(rows, columns))
        lost = ["Redis no longer has a part of the output, so the screen may lack something"]
        return ScreenView(
            job_id=printable(job.id),
            state=status.state,
            screen=both_ends(shown.text)[0],
            cursor_row=shown.cursor_row,
            cursor_column=shown.cursor_column,
            highlighted_rows=shown.highlighted_rows,
            **where(self._place, status, recording.notices + lost * recording.has_gap),
        )
