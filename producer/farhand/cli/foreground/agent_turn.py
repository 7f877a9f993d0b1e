"""An agent's turn at the command line: its text as it comes, and its requests for permission."""

import asyncio
import json
import os
import signal
import termios
from contextlib import aclosing, suppress
from typing import Any

import click

from farhand import AsyncClient, AsyncJob, Job, Notice, Permission, Turn, TurnError
from farhand.cli.foreground.password import read_line
from farhand.cli.foreground.terminal import has_controlling_terminal
from farhand.cli.render.conversation import Conversation
from farhand.cli.render.exit_status import TIMED_OUT
from farhand.cli.render.screen import STDERR, STDOUT, emit_json, say, write_all
from farhand.results.text import printable

_STDERR_LINES = 10


def ask_and_print(
    url: str | None,
    key: str,
    command: list[str] | None,
    setup: dict[str, Any],
    text: str,
    options: Any,
    *,
    as_json: bool,
) -> int:
    conversation = Conversation(with_text=not as_json)
    signals: list[int] = []
    # Whoever has said `allow` or `deny` does not want to be asked.
    asks = has_controlling_terminal() and options["permissions"] not in ("allow", "deny")
    # Ask now: once a terminal has been closed, isatty() denies that it is one.
    terminals = [each for each in (STDOUT, STDERR) if os.isatty(each)]

    def on_signal(number: int, task: asyncio.Task[Any]) -> None:
        signals.append(number)
        task.cancel()

    async def take_turn() -> Turn | None:
        loop, hung_up = asyncio.get_running_loop(), asyncio.Event()
        task: Any = asyncio.current_task()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, on_signal, number, task)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            loop.add_signal_handler(signal.SIGHUP, hung_up.set)
        async with AsyncClient(url) as fleet:
            agent = fleet.session(key, command, **setup)
            async with agent._stream(text, _ask_permission if asks else None, options) as job:
                if await _show_until_hangup(job, conversation, hung_up, terminals):
                    return await job.turn()
                await job.detach()
                say(f"turn {job.id} goes on; `farhand session result {job.id}` gives its answer")
                return None

    try:
        if turn := asyncio.run(take_turn()):
            return _print_turn(turn, conversation, as_json=as_json)
        return 128 + signal.SIGHUP
    except TurnError as error:
        conversation.end_line()
        return _print_failure(error, as_json=as_json)
    except asyncio.CancelledError:
        if signals[0] == signal.SIGINT:
            raise click.Abort from None
        return 128 + signals[0]


async def _show_until_hangup(
    job: AsyncJob, conversation: Conversation, hung_up: asyncio.Event, terminals: list[int]
) -> bool:
    """Whether the turn has ended. False if the terminal was closed first."""

    async def show() -> None:
        async with aclosing(job.events(follow=True)) as events:
            async for event in events:
                conversation.show(event)

    showing = asyncio.create_task(show())
    waiting = asyncio.create_task(hung_up.wait())
    waiting.add_done_callback(lambda _: showing.cancel())
    try:
        await showing
    except asyncio.CancelledError:
        if not waiting.done():
            raise
        return False
    except click.ClickException:
        # A write to a closed terminal can fail before the signal comes, or without any.
        if all(map(os.isatty, terminals)):
            raise
        return False
    finally:
        waiting.cancel()
    return True


def print_result(job: Job, *, as_json: bool) -> int:
    """The turn may be waiting for this very user. Only a terminal is also shown its tools."""
    if is_followed := not job.status().state.final:
        activity = Conversation(with_text=False)
        for event in job.events(follow=True):
            if isinstance(event, Notice) or os.isatty(STDERR):
                activity.show(event)
    try:
        turn, failure = job.turn(), None
    except TurnError as error:
        turn, failure = error.turn, error
    if not is_followed:
        _mention_losses(turn)
    if failure:
        return _print_failure(failure, as_json=as_json)
    return _print_turn(turn, Conversation(), as_json=as_json)


def _print_turn(turn: Turn, shown: Conversation, *, as_json: bool) -> int:
    emit_json(turn.to_dict()) if as_json else shown.finish(turn.text)
    return 0


def _print_failure(error: TurnError, *, as_json: bool) -> int:
    if as_json:
        failure = {"reason": error.reason, "status": error.status, "stderr": error.stderr}
        emit_json(error.turn.to_dict() | failure | {"error": str(error)})
    for line in error.stderr.splitlines()[-_STDERR_LINES:]:
        say(f"agent: {line}")
    say(str(error))
    return {"timeout": TIMED_OUT, "aborted": 128 + signal.SIGTERM}.get(error.reason, 1)


def _mention_losses(turn: Turn) -> None:
    """For a turn whose notices have not been shown."""
    if turn.restored:
        say(
            "its workspace was restored from a checkpoint, without what was done after that "
            f"(`farhand events {turn.id}` gives the time)"
        )
    if turn.context_lost:
        say("the session has started afresh, and its earlier context is lost")


async def _ask_permission(request: Permission) -> bool:
    """A terminal that has been closed gives no answer, so that the question stays open."""
    with suppress(OSError, termios.error), open("/dev/tty", "r+b", buffering=0) as terminal:
        os.set_blocking(descriptor := terminal.fileno(), False)
        termios.tcflush(descriptor, termios.TCIFLUSH)  # What was typed ahead is no consent.
        wish = printable(f"{request.tool} {json.dumps(request.input, ensure_ascii=False)}")
        write_all(descriptor, f"\nfarhand: allow {wish}? [y/N] ".encode())
        if (line := await read_line(descriptor)) or os.isatty(descriptor):
            return line.strip().lower() in (b"y", b"yes")
    return await asyncio.Future[bool]()
