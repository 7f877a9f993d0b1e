"""`AsyncWorkspace`, for callers that block."""

from typing import Any, Literal, Self, Unpack, overload

from farhand.aio.client import AsyncClient
from farhand.aio.scope import Scope
from farhand.aio.workspace import AsyncWorkspace
from farhand.aio.workspaces.create import Recipe
from farhand.blocking.facade import Facade, awaited, called, entered, signed_as
from farhand.blocking.job import Job
from farhand.blocking.portal import Portal
from farhand.blocking.session import Session, Shell
from farhand.results.result import Result
from farhand.submission.keywords import RunOptions
from farhand.submission.options import Command
from farhand_protocol.model.units import Size


class Workspace(Facade[AsyncWorkspace]):
    """A folder on one worker that outlives its jobs. Get one from a `Client`."""

    def __init__(self, portal: Portal, scope: Scope | None, name: str, recipe: Recipe) -> None:
        super().__init__(portal, AsyncWorkspace(portal.client._within(scope), name, recipe))
        self.name = name

    def __repr__(self) -> str:
        return f"<Workspace {self.name}>"

    submit = awaited(AsyncWorkspace.submit, Job)
    stream = entered(AsyncWorkspace.stream, Job)
    session = called(AsyncWorkspace.session, Session)
    shell = called(AsyncWorkspace.shell, Shell)
    write = awaited(AsyncWorkspace.write)
    read = awaited(AsyncWorkspace.read)
    list = awaited(AsyncWorkspace.list)
    upload = awaited(AsyncWorkspace.upload)
    download = awaited(AsyncWorkspace.download)
    sync = awaited(AsyncWorkspace.sync)
    diff = awaited(AsyncWorkspace.diff)
    apply = awaited(AsyncWorkspace.apply)
    _apply = awaited(AsyncWorkspace._apply)
    snapshot = awaited(AsyncWorkspace.snapshot)
    status = awaited(AsyncWorkspace.status)
    checkpoint = awaited(AsyncWorkspace.checkpoint)
    stop = awaited(AsyncWorkspace.stop)
    remove = awaited(AsyncWorkspace.remove)

    @overload
    def run(
        self,
        command: Command,
        *,
        text: Literal[False] = False,
        tail: Size | None = None,
        slot: bool = True,
        **options: Unpack[RunOptions],
    ) -> Result[bytes]: ...
    @overload
    def run(
        self,
        command: Command,
        *,
        text: Literal[True],
        tail: Size | None = None,
        slot: bool = True,
        **options: Unpack[RunOptions],
    ) -> Result[str]: ...
    @signed_as(AsyncWorkspace.run)
    def run(self, *arguments: Any, **keywords: Any) -> Any:
        """As the client's `run`. Shell text may have any length.

        With `tail` the result has only so much of each stream's end. Without a `slot` the command
        starts at once, as with `exec`.
        """
        return self._call(lambda space: space.run(*arguments, **keywords))

    def fork(self, name: str) -> "Workspace":
        """A new workspace with a copy of all that this one holds now."""
        return self._around(self._portal, self._call(lambda space: space.fork(name)))

    @classmethod
    def _around(cls, portal: Portal, twin: AsyncWorkspace) -> Self:
        return cls(portal, twin._fleet._scope, twin.name, twin._recipe)

    def _after_fork(self, inherited: AsyncWorkspace, client: AsyncClient) -> AsyncWorkspace:
        return AsyncWorkspace(client._within(inherited._fleet._scope), self.name, inherited._recipe)
