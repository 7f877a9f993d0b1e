"""Runs a new workspace's set-up. It is a job that outlives this client, and its end settles it."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from io import BytesIO

from farhand.aio.backend import Backend
from farhand.aio.job import AsyncJob
from farhand.aio.workspaces.channel import log_notice, operation, run_unlisted, without_slot
from farhand.aio.workspaces.long_text import check_shell_text, shorten
from farhand.results.text import plain, printable
from farhand.submission.options import Command
from farhand_protocol.model.errors import FarhandError, RequestRefused
from farhand_protocol.model.events import Output
from farhand_protocol.model.states import State

OnOutput = Callable[[Output], Awaitable[None]]

_TAIL_CHARACTERS, _TAIL_LINES = 2000, 10


class NoSandbox(Exception):
    """The set-up did not start, since the worker cannot give the workspace its sandbox."""


def digest_of(text: str) -> str:
    return hashlib.sha256(check_shell_text(text, "the set-up")).hexdigest()[:16]


def removed_meanwhile(name: str) -> RequestRefused:
    return RequestRefused(f"workspace {name} was removed while it was being created")


async def keep(backend: Backend, name: str, text: str) -> Command:
    """Have the worker keep the text for a rebuild. Returns the command that runs it now."""
    async with operation(backend, name, "keep_setup") as channel:
        await channel.send_file(BytesIO(check_shell_text(text, "the set-up")))
    return await shorten(backend, name, text, once=True)


async def start_set_up(backend: Backend, name: str, token: str, command: Command) -> None:
    """Its job stays, for `logs`."""
    submission = without_slot(backend, name, command, {})
    if not await backend.store.workspaces.settle(name, token, "creating", setup_job=submission.id):
        raise removed_meanwhile(name)
    await backend.store.submit([submission], None)


async def set_up(
    backend: Backend, name: str, token: str, command: Command, on_output: OnOutput | None
) -> None:
    """Raises unless it succeeds. Cancelling this kills it."""
    store = backend.store.workspaces
    submission = without_slot(backend, name, command, {"merge_stderr": on_output is None})
    if not await store.settle(name, token, "creating", setup_job=submission.id):
        raise removed_meanwhile(name)
    try:
        async with run_unlisted(backend, submission) as job:
            tail, status = await _follow(job, on_output), await job.status()
            found = await store.read(name)  # While the job exists, which says how it went.
    except BaseException as error:
        cause = f"could not be run: {error}" if isinstance(error, Exception) else "was interrupted"
        with suppress(FarhandError):
            await store.settle(name, token, "failed", f"its set-up {cause}")
        raise
    if status.state == State.SUCCEEDED:
        return
    if status.reason == "no_sandbox":
        raise NoSandbox(status.message)
    if not found:
        raise removed_meanwhile(name)
    lines = [printable(line) for line in plain(tail).split("\n") if line.strip()]
    ending = f"; it ended with: {' | '.join(lines[-_TAIL_LINES:])}" if lines else ""
    raise RequestRefused(f"workspace {name}: {found[0].status.message}{ending}")


async def _follow(job: AsyncJob, on_output: OnOutput | None) -> str:
    """Returns the end of the output that nobody has been shown."""
    tail = ""
    async with aclosing(job.events(follow=True)) as events:
        async for event in events:
            log_notice(event)
            if isinstance(event, Output) and on_output:
                await on_output(event)
            elif isinstance(event, Output):
                tail = (tail + event.text)[-_TAIL_CHARACTERS:]
    return tail
