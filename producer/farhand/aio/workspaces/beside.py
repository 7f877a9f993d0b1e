"""The asynchronous client's methods that reach into a running job or a workspace."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Unpack

from farhand.aio.backend import Backend
from farhand.aio.job import AsyncJob
from farhand.aio.operations.questions import for_passwords
from farhand.aio.scope import Scope
from farhand.aio.submit import launch_held
from farhand.aio.workspaces.forward import forward
from farhand.aio.workspaces.place import find_place
from farhand.submission.keywords import EXEC_KEYWORDS, HasId, JobOptions
from farhand.submission.options import Command, refuse_unknown
from farhand_protocol.model.units import Size, parse_count


class AsyncBeside:
    _backend: Backend
    _scope: Scope | None

    @asynccontextmanager
    async def exec(
        self,
        command: Command,
        *,
        job: HasId | str | None = None,
        max_unread: Size | None = None,
        **options: Unpack[JobOptions],
    ) -> AsyncIterator[AsyncJob]:
        """As `stream`, but beside a running job or in a workspace, and without a slot."""
        refuse_unknown(options, EXEC_KEYWORDS, "exec")
        place = await find_place(self._backend, job, options.get("workspace"))
        submission = place.submission(self._backend, command, options)
        if self._scope:
            submission = self._scope.enrol(submission)
        responder = for_passwords(options.get("on_askpass"))
        inherits = options.get("stdin") == "inherit"
        async with launch_held(
            self._backend, submission, responder, max_unread, inherits_stdin=inherits
        ) as started:
            yield started

    @asynccontextmanager
    async def forward(
        self,
        port: int,
        *,
        job: HasId | str | None = None,
        workspace: str | None = None,
        local_port: int = 0,
    ) -> AsyncIterator[int]:
        """Within the block, a port of 127.0.0.1 leads to `port` on the worker's loopback.

        Gives that local port, which by default is any free one.
        """
        port = parse_count(port, "the port", 1, 65535)
        local_port = parse_count(local_port, "the local port", 0, 65535)
        place = await find_place(self._backend, job, workspace)
        async with forward(self._backend, place, port, local_port) as listening:
            yield listening
