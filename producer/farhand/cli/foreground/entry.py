"""The ways into a job's foreground."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

import click

from farhand import AsyncClient
from farhand.cli.foreground.attachment import Attachment
from farhand.cli.foreground.context import Role
from farhand.cli.foreground.piped_input import has_piped_input
from farhand.cli.render.screen import STDOUT, mention_unread_input


def run_in_foreground(
    url: str | None,
    command: str | list[str],
    options: dict[str, Any],
    watch: float | None,
    out: str | None,
) -> int:
    async def run(fleet: AsyncClient, session: Attachment) -> int:
        if options["askpass"]:
            options["on_askpass"] = session.on_askpass
        opening = fleet.stream(command, max_unread=_max_unread(), **options)
        tty, stdin = options["tty"], options["stdin"] is True
        return await session.run(opening, tty=tty, stdin=stdin, watch=watch, out=out)

    return _perform(url, Role.OWNER, run)


def run_beside(
    url: str | None, job: str | None, command: str | list[str], options: dict[str, Any]
) -> int:
    async def run(fleet: AsyncClient, session: Attachment) -> int:
        if options["askpass"]:
            options["on_askpass"] = session.on_askpass
        opening = fleet.exec(command, job=job, max_unread=_max_unread(), **options)
        return await session.run(opening, tty=options["tty"], stdin=options["stdin"] is True)

    return _perform(url, Role.OWNER, run)


def run_in_shell(
    url: str | None, key: str, text: str, setup: dict[str, Any], options: dict[str, Any]
) -> int:
    async def run(fleet: AsyncClient, session: Attachment) -> int:
        if has_piped_input():
            options["stdin"] = "inherit"
        opening = fleet.shell(key, **setup).stream(text, max_unread=_max_unread(), **options)
        return await session.run(opening, tty=False, stdin=False)

    return _perform(url, Role.OWNER, run)


def attach_to(url: str | None, reference: str, *, read_only: bool) -> int:
    async def attach(fleet: AsyncClient, session: Attachment) -> int:
        job = await fleet.job(reference)
        status = await job.status()
        if not (status.stdin or read_only):
            mention_unread_input("it was started without -i")
        held = job.attach(max_unread=_max_unread(), on_askpass=session.on_askpass)
        opening = nullcontext(job) if read_only else held
        return await session.run(opening, tty=status.tty, stdin=status.stdin and not read_only)

    return _perform(url, Role.WATCHER if read_only else Role.GUEST, attach)


def _max_unread() -> str | None:
    """A terminal is slow, and what is on its way there delays the effect of Ctrl-C."""
    return "128k" if os.isatty(STDOUT) else None


def _perform(
    url: str | None, role: Role, work: Callable[[AsyncClient, Attachment], Awaitable[int]]
) -> int:
    async def perform() -> int:
        async with AsyncClient(url) as fleet:
            session = Attachment(fleet, role)
            status = await work(fleet, session)
        if session.was_interrupted and status == 128 + signal.SIGINT:
            raise click.Abort
        return status

    return asyncio.run(perform())
