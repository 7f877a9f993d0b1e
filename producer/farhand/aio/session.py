"""Handles on live sessions."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    suppress,
)
from typing import Any, Literal, Self, Unpack, overload

from farhand.aio.backend import Backend
from farhand.aio.job import AsyncJob
from farhand.aio.operations import steering
from farhand.aio.operations.dockerfile import sending_dockerfile
from farhand.aio.operations.questions import NOBODY_TO_ASK, Responder, for_permissions
from farhand.aio.operations.wait import wait_until_ended
from farhand.aio.scope import Scope
from farhand.aio.submit import launch, launch_held
from farhand.aio.workspaces.create import Recipe, get_or_create
from farhand.results.result import Result
from farhand.results.turn import OnPermission, Turn
from farhand.submission.keywords import AskOptions, TurnOptions
from farhand.submission.options import check_callback
from farhand.submission.sessions import Definition, Process, build_process, build_turn
from farhand_protocol.model.errors import InvalidInput, JobNotFound
from farhand_protocol.model.events import Event, Output
from farhand_protocol.model.option import parse_switch
from farhand_protocol.model.status import Permission, SessionStatus
from farhand_protocol.model.submission import Submission
from farhand_protocol.model.units import Size


class AsyncHandle:
    """Nothing is stored or started before the first turn."""

    def __init__(self, backend: Backend, scope: Scope | None, definition: Definition) -> None:
        self.key = definition.key
        self._backend = backend
        self._scope = scope
        self._definition = definition
        self._wants_fresh = bool(definition.options.get("fresh"))
        self._built: tuple[object, Process] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key!r}>"

    def __await__(self) -> Generator[None, None, Self]:
        """So that `await client.session(...)` reads like the client's other methods."""
        yield from ()
        return self

    async def status(self) -> SessionStatus | None:
        """None if there is no such session."""
        return next(iter(await self._backend.store.sessions.read(self.key)), None)

    async def interrupt(self) -> bool:
        """End the running turn, and return whether there was one."""
        if not ((status := await self.status()) and status.turn):
            return False
        await AsyncJob(self._backend, status.turn).kill()
        return True

    async def close(self) -> bool:
        """End its turns and its process, and forget it. Return whether it existed."""
        job_ids = await self._backend.store.sessions.close(self.key)
        await wait_until_ended(self._backend, job_ids or [])
        return job_ids is not None

    async def log(self, *, follow: bool = False) -> AsyncGenerator[tuple[str, Event]]:
        """The events of its turns, each with its job's id. With `follow`, until it is idle."""
        async with aclosing(steering.turn_ids(self._backend, self.key, follow=follow)) as ids:
            async for job_id in ids:
                with suppress(JobNotFound):  # It has been removed.
                    job = AsyncJob(self._backend, job_id)
                    async with aclosing(job.events(follow=follow)) as events:
                        async for event in events:
                            yield job_id, event

    async def _launch(
        self, text: str, options: TurnOptions, responder: Responder | None
    ) -> AsyncJob:
        if options.get("stdin") is not None:
            raise InvalidInput("stdin is for a shell's `run` and `stream`")
        async with self._next_turn(text, options) as turn:
            [job] = await launch(self._backend, [turn], responder)
        return job

    @asynccontextmanager
    async def _launch_held(
        self,
        text: str,
        options: TurnOptions,
        responder: Responder | None,
        max_unread: Size | None,
        *,
        waits_at_once: bool = False,
    ) -> AsyncIterator[AsyncJob]:
        async with AsyncExitStack() as block:
            async with self._next_turn(text, options) as turn:
                held = launch_held(
                    self._backend,
                    turn,
                    responder,
                    max_unread,
                    waits_at_once=waits_at_once,
                    inherits_stdin=options.get("stdin") == "inherit",
                )
                job = await block.enter_async_context(held)
            yield job

    @asynccontextmanager
    async def _next_turn(self, text: str, options: TurnOptions) -> AsyncIterator[Submission]:
        """A turn that is refused does not use up the handle's `fresh`."""
        backend, wanted_fresh, self._wants_fresh = self._backend, self._wants_fresh, False
        if wanted_fresh:
            options["fresh"] = True
        try:
            async with sending_dockerfile(backend, self._definition.options) as packed:
                definition = self._definition.with_dockerfile(packed)
                turn = build_turn(
                    definition, self._process(definition), text, options, backend.limits
                )
                await self._sync()
            yield self._scope.enrol(turn) if self._scope else turn
        except BaseException:
            self._wants_fresh |= wanted_fresh
            raise

    async def _sync(self) -> None:
        options = self._definition.options
        if options.get("sync") is not None and (name := options.get("workspace")):
            await get_or_create(self._backend, name, Recipe.for_job(options))

    def _process(self, definition: Definition) -> Process:
        caller = self._backend.caller()
        depends_on = caller, definition.options.get("dockerfile")
        if self._built is None or self._built[0] != depends_on:
            self._built = depends_on, build_process(definition, caller, self._backend.limits.spec)
        return self._built[1]


class AsyncSession(AsyncHandle):
    async def ask(
        self,
        text: str,
        *,
        on_delta: Callable[[str], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        on_permission: OnPermission | None = None,
        **options: Unpack[AskOptions],
    ) -> Turn:
        """Take a turn, or raise `TurnError`. Cancelling this interrupts it, unless it steers."""
        check_callback(on_delta, "on_delta")
        check_callback(on_event, "on_event")
        async with self._stream(text, on_permission, options) as job:
            if on_delta or on_event:
                async with aclosing(job.events(follow=True)) as events:
                    async for event in events:
                        for result in call_back(event, on_delta, on_event):
                            if inspect.isawaitable(result):
                                await result
            return await job.turn()

    async def submit(
        self,
        text: str,
        *,
        on_permission: OnPermission | None = None,
        **options: Unpack[AskOptions],
    ) -> AsyncJob:
        """Queue a turn. The job's output is its deltas, and `job.turn()` gives its result."""
        check_callback(on_permission, "on_permission")
        steered = await self._steer(text, options)
        return steered or await self._launch(text, options, for_permissions(on_permission))

    async def approve(self, permission: Permission | None = None) -> Permission:
        """Allow what it is asking for, and return that. Given `permission`, only that."""
        return await steering.answer(self._backend, self.key, permission, allowed=True)

    async def deny(self, permission: Permission | None = None) -> Permission:
        """Refuse what it is asking for, and return that. Given `permission`, only that."""
        return await steering.answer(self._backend, self.key, permission, allowed=False)

    @asynccontextmanager
    async def _stream(
        self, text: str, on_permission: OnPermission | None, options: AskOptions
    ) -> AsyncIterator[AsyncJob]:
        check_callback(on_permission, "on_permission")
        if steered := await self._steer(text, options):
            yield steered
            return
        responder = for_permissions(on_permission)
        policy = options.get("permissions") or self._definition.options.get("permissions")
        if policy in (None, "ask"):
            responder = responder or NOBODY_TO_ASK
        async with self._launch_held(text, options, responder, None) as job:
            yield job

    async def _steer(self, text: str, options: AskOptions) -> AsyncJob | None:
        """The running turn, if that has taken the text."""
        if not parse_switch(options.get("steer", False), "steer"):
            return None
        if options.get("fresh"):
            raise InvalidInput("--steer adds to the running turn, so it cannot be --fresh")
        # For its checks, which must not depend on whether a turn happens to run.
        build_turn(
            self._definition, self._process(self._definition), text, options, self._backend.limits
        )
        job_id = await steering.steer(self._backend, self.key, text)
        return AsyncJob(self._backend, job_id) if job_id else None


def call_back(
    event: Event,
    on_delta: Callable[[str], object] | None,
    on_event: Callable[[Event], object] | None,
) -> Iterator[object]:
    if on_delta and isinstance(event, Output) and event.text:
        yield on_delta(event.text)
    if on_event:
        yield on_event(event)


class AsyncShell(AsyncHandle):
    @overload
    async def run(
        self,
        command: str,
        *,
        text: Literal[False] = False,
        check: bool = False,
        **options: Unpack[TurnOptions],
    ) -> Result[bytes]: ...
    @overload
    async def run(
        self,
        command: str,
        *,
        text: Literal[True],
        check: bool = False,
        **options: Unpack[TurnOptions],
    ) -> Result[str]: ...
    async def run(
        self,
        command: str,
        *,
        text: bool = False,
        check: bool = False,
        **options: Unpack[TurnOptions],
    ) -> Result[Any]:
        """Run a command and return all of its output. Cancelling this ends it, not the shell."""
        async with self._launch_held(command, options, None, None, waits_at_once=True) as job:
            status, collector = await job._wait(None, output=True)
        return collector.result(status, text=text, check=check)

    def stream(
        self, command: str, *, max_unread: Size | None = None, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[AsyncJob]:
        """As the client's `stream`."""
        return self._launch_held(command, options, None, max_unread)

    async def submit(self, command: str, **options: Unpack[TurnOptions]) -> AsyncJob:
        return await self._launch(command, options, None)
