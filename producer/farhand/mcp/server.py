"""The server's life, and the errors that a model gets."""

import asyncio
import logging
import os
import signal
from contextlib import AsyncExitStack, suppress
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from farhand import AsyncClient, FarhandError, JobNotFound, __version__
from farhand.mcp.file_tools import FileTools
from farhand.mcp.job_tools import JobTools
from farhand.mcp.output_tools import OutputTools
from farhand.mcp.place import Place
from farhand.mcp.searchers import runs_a_searcher
from farhand.results.text import printable

_INSTRUCTIONS = (
    "Runs shell commands as jobs. Begin with run_command: a command that is slow, or wants input, "
    "keeps running, and you get its job_id and what it is doing. Then block with wait_job rather "
    "than poll, type with send_input, or end it with stop_job. These return only new output; "
    "read_output has all of it, and view_screen shows a full-screen program. read_file, write_file "
    "and edit_file work on the files that the commands see, which may be on another machine."
)
_READ_ONLY = {
    *("list_jobs", "view_job", "wait_job", "read_output", "view_screen"),
    *("read_file", "workspace_diff"),
}
_LONGEST_ERROR = 4000
# The kills are stored by then, and a client gives its server little longer.
_EXIT_TIMEOUT = 1.5


class _Server(MCPServer[None]):
    place: Place

    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        # The SDK would ignore a misspelt `cwd`, and the command would run somewhere else.
        for tool in await self.list_tools():
            known = list(tool.input_schema.get("properties", {}))
            if tool.name == name and (unknown := arguments.keys() - known):
                raise ToolError(f"{name} has no argument {min(unknown)!r}; use {', '.join(known)}")
        if name in ("run_command", "start_job") and not arguments.get("tty"):
            arguments = _with_default_stdin(arguments)
        try:
            await self.place.look_for_a_sandbox()
            return await super().call_tool(name, arguments, context)
        except (ToolError, FarhandError) as error:
            cause = error.__cause__ if isinstance(error, ToolError) else error
            if isinstance(cause, FarhandError):
                hint = "; list_jobs shows the job_id of each" * isinstance(cause, JobNotFound)
                message = printable(f"{cause}{hint}")[:_LONGEST_ERROR]
                raise ToolError("\n".join([message, *self.place.notices.take()])) from None
            raise


def _with_default_stdin(arguments: dict[str, Any]) -> dict[str, Any]:
    """Here, since a tool cannot tell a default from an argument that was given."""
    if isinstance(cmd := arguments.get("cmd"), str) and runs_a_searcher(cmd):
        return {"stdin": False} | arguments
    return arguments


def serve(url: str | None, options: dict[str, Any]) -> None:
    asyncio.run(_serve(url, options))


async def _serve(url: str | None, options: dict[str, Any]) -> None:
    server = _Server(
        "farhand", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING"
    )
    async with AsyncClient(url) as fleet, AsyncExitStack() as scope:
        place = Place(fleet, await scope.enter_async_context(fleet.scope()), options)
        server.place = place
        logging.getLogger("farhand").addHandler(place.notices)
        for tool in (*JobTools(place).all, *OutputTools(place).all, *FileTools(place).all):
            hints = ToolAnnotations(read_only_hint=tool.__name__ in _READ_ONLY)
            server.add_tool(tool, annotations=hints)
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        serving = asyncio.create_task(server.run_stdio_async())
        await asyncio.wait(
            [serving, asyncio.create_task(signalled.wait())], return_when="FIRST_COMPLETED"
        )
        with suppress(TimeoutError, FarhandError):  # The scope's lease then ends the jobs.
            await asyncio.wait_for(asyncio.gather(scope.aclose(), place.close()), _EXIT_TIMEOUT)
        if signalled.is_set():
            os._exit(0)  # The SDK's thread that reads stdin cannot be cancelled.
        await serving
