"""The tools for jobs. A model reads their docstrings and the descriptions of their arguments."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from farhand import AsyncJob, Diagnosis, FarhandError, Reply, SessionBusy, State
from farhand.mcp import reach
from farhand.mcp.output import record
from farhand.mcp.pages import both_ends
from farhand.mcp.place import Place
from farhand.mcp.views import JobId, JobLine, JobList, JobView, StartedJob, process_lines, where
from farhand.results.text import printable

Cmd = Annotated[str, Field(description="Shell text, run by bash")]
Cwd = Annotated[str | None, Field(description="The directory to run in")]
Env = Annotated[dict[str, str] | None, Field(description="Variables to add")]
Timeout = Annotated[float | None, Field(gt=0, description="Kill the job after this many seconds")]
Stdin = Annotated[bool, Field(description="False gives it /dev/null, for programs that test stdin")]
Tty = Annotated[bool, Field(description="Give it a terminal, for a REPL, or for view_screen")]
Detach = Annotated[bool, Field(description="Let it outlive this server")]
Wait = Annotated[float, Field(ge=0, le=3600, description="The most seconds to block. Never kills")]
Until = Annotated[str | None, Field(description="Return when new output matches this regex")]
Cursor = Annotated[str | None, Field(description="Give the output after this earlier cursor")]

_PROGRESS_EVERY = 1.0
_MOST_HANDLES = 10_000


@dataclass
class _Reader:
    """A job, and how far the model has read its output."""

    job: AsyncJob
    cursor: str | None = None
    is_own: bool = False


class JobTools:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._readers: dict[str, _Reader] = {}
        # By job and cursor: the start of an escape or a character, which the next reply completes.
        self._unfinished: dict[tuple[str, str | None], bytes] = {}

    @property
    def all(self) -> list[Callable[..., Awaitable[Any]]]:
        return [
            *(self.run_command, self.start_job, self.list_jobs, self.view_job),
            *(self.wait_job, self.send_input, self.signal_job, self.stop_job, self.shell),
        ]

    async def run_command(
        self,
        context: Context[None, Any],
        cmd: Cmd,
        cwd: Cwd = None,
        wait: Wait = 10,
        timeout: Timeout = None,
        env: Env = None,
        stdin: Stdin = True,
        tty: Tty = False,
        detach: Detach = False,
    ) -> JobView:
        """Run a command and return its output and exit code.

        If it wants input, or has not ended after `wait` seconds, it keeps running, and you get its
        job_id, the output so far and what it is doing.
        """
        reader = await self._start(
            cmd, detach, cwd=cwd, timeout=timeout, env=env, stdin=stdin, tty=tty
        )
        return await self._interact(context, reader, wait=wait)

    async def start_job(
        self,
        cmd: Cmd,
        cwd: Cwd = None,
        name: str | None = None,
        timeout: Timeout = None,
        env: Env = None,
        stdin: Stdin = True,
        tty: Tty = False,
        detach: Detach = False,
    ) -> StartedJob:
        """Start a command in the background, such as a server, and return its job_id at once."""
        reader = await self._start(
            cmd, detach, cwd=cwd, name=name, timeout=timeout, env=env, stdin=stdin, tty=tty
        )
        status = await reader.job.status()
        return StartedJob(**JobLine.of(status).model_dump() | where(self._place, status))

    async def shell(
        self,
        context: Context[None, Any],
        cmd: Cmd,
        key: Annotated[
            str | None, Field(description="Names a shell that outlives this server")
        ] = None,
        wait: Wait = 10,
        timeout: Timeout = None,
        fresh: Annotated[bool, Field(description="Start with a new shell")] = False,
    ) -> JobView:
        """Run a command in a bash that keeps its directory, variables and functions between calls.

        It has no stdin, and runs one command at a time. One that has not ended after `wait` seconds
        keeps running: use wait_job or stop_job, which leaves the shell as it is.
        """
        _require_command(cmd)
        try:
            shell = await self._place.shell(key)
            job = await shell.submit(
                cmd, wait=False, timeout=timeout, fresh=fresh, tags=self._place.tags
            )
        except SessionBusy as error:
            advice = "wait_job or stop_job that job, or use run_command"
            raise ToolError(printable(f"{error}; {advice}")) from None
        view = await self._interact(context, self._remember(job, is_own=True), wait=wait)
        if (await job.status()).context_lost:
            view.summary += "; this is a new shell, without the directory and variables of the old"
        return view

    async def list_jobs(
        self, unfinished: bool = False, limit: Annotated[int, Field(ge=1, le=200)] = 20
    ) -> JobList:
        """List the newest jobs: the fleet's, or only your own if you work in a sandbox."""
        states = [state for state in State if not (unfinished and state.final)]
        found = await reach.list_jobs(self._place, states, limit)
        return JobList(jobs=[JobLine.of(status) for status in found])

    async def view_job(self, job_id: JobId, cursor: Cursor = None) -> JobView:
        """Say at once what a job and each of its processes is doing, with its output so far."""
        job = await reach.find_job(self._place, job_id)
        diagnosis = await job.why()
        view = await self._view(job, cursor, await job.interact(wait=0, since=cursor), diagnosis)
        return view.model_copy(update={"reason": None, "processes": process_lines(diagnosis)})

    async def wait_job(
        self,
        context: Context[None, Any],
        job_id: JobId,
        wait: Wait = 30,
        until: Until = None,
        cursor: Cursor = None,
    ) -> JobView:
        """Block until a job ends, prints a match or wants input, and return its new output."""
        return await self._interact(
            context, await self._find(job_id), wait=wait, until=until, since=cursor
        )

    async def send_input(
        self,
        context: Context[None, Any],
        job_id: JobId,
        text: str = "",
        newline: Annotated[bool, Field(description="Press Enter, unless text ends a line")] = True,
        eof: Annotated[bool, Field(description="Then close its stdin")] = False,
        wait: Wait = 10,
        until: Until = None,
    ) -> JobView:
        """Type at a job, then block as wait_job does."""
        if newline and not text.endswith("\n") and (text or not eof):
            text += "\n"
        reader = await self._find(job_id)
        if not (reader.is_own or reader.cursor):  # What it printed earlier is no answer.
            reader.cursor = (await reader.job.interact(wait=0)).cursor
        return await self._interact(context, reader, input=text, eof=eof, wait=wait, until=until)

    async def signal_job(
        self,
        job_id: JobId,
        signal: Annotated[str | int, Field(description="Such as INT (Ctrl-C), TERM or HUP")],
    ) -> JobLine:
        """Send a signal to a job's process group."""
        job = (await self._find(job_id)).job
        await job.send_signal(signal)
        return JobLine.of(await job.status())

    async def stop_job(
        self,
        context: Context[None, Any],
        job_id: JobId,
        grace: Annotated[float, Field(ge=0, le=600, description="Seconds from TERM to KILL")] = 5,
    ) -> JobView:
        """End a job and every process that it started, and return its last output."""
        reader = await self._find(job_id)
        await reader.job.kill(grace)
        return await self._interact(context, reader, wait=0)

    async def _start(self, cmd: str, detach: bool, **options: Any) -> _Reader:
        _require_command(cmd)
        options["cwd"] = options["cwd"] or None
        if options["tty"]:  # The terminal is the server's emulator, not the one that started it.
            options["env"] = {"TERM": "xterm"} | (options["env"] or {})
        job = await self._place.submit(cmd, detach=detach, merge_stderr=True, **options)
        return self._remember(job, is_own=True)

    async def _find(self, job_id: str) -> _Reader:
        if (reader := self._readers.get(job_id)) and reader.is_own:
            return reader
        return self._remember(await reach.find_job(self._place, job_id))

    def _remember(self, job: AsyncJob, *, is_own: bool = False) -> _Reader:
        if len(self._readers) >= _MOST_HANDLES:
            del self._readers[next(iter(self._readers))]
        return self._readers.setdefault(job.id, _Reader(job, is_own=is_own))

    async def _interact(
        self, context: Context[None, Any], reader: _Reader, since: str | None = None, **options: Any
    ) -> JobView:
        job, since = reader.job, reader.cursor if since is None else since
        reporting = asyncio.create_task(_report_progress(context, job, options["wait"]))
        try:
            reply = await job.interact(since=since, **options)
        finally:
            reporting.cancel()
        view = await self._view(job, since, reply, await job.why())
        reader.cursor = view.cursor
        return view

    async def _view(
        self, job: AsyncJob, since: str | None, reply: Reply, diagnosis: Diagnosis
    ) -> JobView:
        """The reply's own output is cut before a terminal has seen it, so it is read again."""
        status = reply.status
        recording = await record(job, status.attempt, since, reply.cursor)
        recording.prepend(self._unfinished.get((job.id, since), b""))
        if not status.state.final and (start := recording.take_unfinished()):
            if len(self._unfinished) >= _MOST_HANDLES:
                del self._unfinished[next(iter(self._unfinished))]
            self._unfinished[job.id, recording.cursor] = start
        output, is_cut = await asyncio.to_thread(lambda: both_ends(recording.text(tty=status.tty)))
        cursor, truncated = recording.cursor or reply.cursor, is_cut or recording.has_gap
        reply = replace(reply, output=output, cursor=cursor, truncated=truncated)
        return JobView.of(reply, diagnosis, where(self._place, status, recording.notices))


def _require_command(cmd: str) -> None:
    if not cmd.strip():
        raise ToolError('`cmd` is empty; give the shell text to run, as in {"cmd": "ls -l"}')


async def _report_progress(context: Context[None, Any], job: AsyncJob, wait: float) -> None:
    began = time.monotonic()
    while True:
        # Less often as it goes on: some clients show the model every message.
        await asyncio.sleep(min(max((time.monotonic() - began) / 2, _PROGRESS_EVERY), 10))
        with suppress(FarhandError):
            summary = printable(f"job {job.id}: {(await job.why()).summary}")
            await context.report_progress(time.monotonic() - began, wait, summary)
