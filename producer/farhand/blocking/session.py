"""`AsyncSession` and `AsyncShell`, for callers that block."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, Unpack, overload

from farhand.aio.client import AsyncClient
from farhand.aio.session import AsyncHandle, AsyncSession, AsyncShell, call_back
from farhand.blocking.facade import Facade, awaited, entered, iterated, signed_as
from farhand.blocking.job import Job
from farhand.blocking.portal import Portal
from farhand.results.result import Result
from farhand.results.turn import OnPermission, Turn
from farhand.submission.keywords import AskOptions, TurnOptions
from farhand.submission.options import check_callback
from farhand_protocol.model.events import Event

H = TypeVar("H", bound=AsyncHandle)


class Handle(Facade[H]):
    """Nothing is stored or started before the first turn."""

    def __init__(self, portal: Portal, handle: H) -> None:
        super().__init__(portal, handle)
        self.key = handle.key

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key!r}>"

    status = awaited(AsyncHandle.status)
    interrupt = awaited(AsyncHandle.interrupt)
    close = awaited(AsyncHandle.close)
    log = iterated(AsyncHandle.log)

    def _after_fork(self, inherited: H, client: AsyncClient) -> H:
        inherited._backend = client._backend
        return inherited


class Session(Handle[AsyncSession]):
    submit = awaited(AsyncSession.submit, Job)
    approve = awaited(AsyncSession.approve)
    deny = awaited(AsyncSession.deny)

    def ask(
        self,
        text: str,
        *,
        on_delta: Callable[[str], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        on_permission: OnPermission | None = None,
        **options: Unpack[AskOptions],
    ) -> Turn:
        """Take a turn, or raise `TurnError`. Interrupting this interrupts it, unless it steers."""
        if on_delta is None and on_event is None:
            return self._call(lambda agent: agent.ask(text, on_permission=on_permission, **options))
        check_callback(on_delta, "on_delta")
        check_callback(on_event, "on_event")
        # So that the callbacks run in the caller's thread, where they may block or use this client.
        with self._portal.enter(self._twin._stream(text, on_permission, options)) as held:
            job = Job(self._portal, held)
            for event in job.events(follow=True):
                list(call_back(event, on_delta, on_event))
            return job.turn()


class Shell(Handle[AsyncShell]):
    stream = entered(AsyncShell.stream, Job)
    submit = awaited(AsyncShell.submit, Job)

    @overload
    def run(
        self,
        command: str,
        *,
        text: Literal[False] = False,
        check: bool = False,
        **options: Unpack[TurnOptions],
    ) -> Result[bytes]: ...
    @overload
    def run(
        self,
        command: str,
        *,
        text: Literal[True],
        check: bool = False,
        **options: Unpack[TurnOptions],
    ) -> Result[str]: ...
    @signed_as(AsyncShell.run)
    def run(self, *arguments: Any, **keywords: Any) -> Any:
        """Run a command and return all of its output. Interrupting this ends it, not the shell."""
        return self._call(lambda shell: shell.run(*arguments, **keywords))
