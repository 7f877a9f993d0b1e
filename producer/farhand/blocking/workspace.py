"""`AsyncWorkspace`, for callers that block."""

import builtins
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from farhand.aio.client import AsyncClient
from farhand.aio.scope import Scope
from farhand.aio.workspace import AsyncWorkspace, in_workspace
from farhand.aio.workspaces.create import Recipe
from farhand.blocking.job import Job
from farhand.blocking.portal import Portal, T
from farhand.blocking.session import Session, Shell
from farhand.results.result import Result
from farhand.submission.keywords import JobOptions, RunOptions, SessionOptions, ShellOptions
from farhand.submission.options import Command
from farhand.submission.sessions import define_agent, define_shell
from farhand_protocol.model.spec import Word
from farhand_protocol.model.status import WorkspaceStatus
from farhand_protocol.model.units import Size

if TYPE_CHECKING:
    from farhand.aio.workspaces.apply import Applied


class Workspace:
    """A folder on one worker that outlives its jobs. Get one from a `Client`."""

    def __init__(self, portal: Portal, scope: Scope | None, name: str, recipe: Recipe) -> None:
        self.name = name
        self._portal = portal
        self._scope = scope
        self._recipe = recipe

    def __repr__(self) -> str:
        return f"<Workspace {self.name}>"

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
    def run(
        self,
        command: Command,
        *,
        text: Any = False,
        tail: Size | None = None,
        slot: bool = True,
        **options: Unpack[RunOptions],
    ) -> Result[Any]:
        """As the client's `run`. Shell text may have any length.

        With `tail` the result has only so much of each stream's end. Without a `slot` the command
        starts at once, as with `exec`.
        """
        result: Result[Any] = self._call(
            lambda space: space.run(command, text=text, tail=tail, slot=slot, **options)
        )
        return result

    def submit(self, command: Command, **options: Unpack[JobOptions]) -> Job:
        return Job(self._portal, self._call(lambda space: space.submit(command, **options)))

    @contextmanager
    def stream(
        self, command: Command, *, max_unread: Size | None = None, **options: Unpack[JobOptions]
    ) -> Iterator[Job]:
        """As the client's `stream`."""
        with self._portal.enter(
            lambda aio: self._on(aio).stream(command, max_unread=max_unread, **options)
        ) as job:
            yield Job(self._portal, job)

    def session(
        self, key: str, command: Sequence[Word] | None = None, **options: Unpack[SessionOptions]
    ) -> Session:
        """As the client's `session`. Without a command it stays where it was set up."""
        options = options if command is None else in_workspace(self.name, options)
        return Session(self._portal, self._scope, define_agent(key, command, options))

    def shell(self, key: str, **options: Unpack[ShellOptions]) -> Shell:
        return Shell(self._portal, self._scope, define_shell(key, in_workspace(self.name, options)))

    def write(self, path: Word, data: bytes | str) -> None:
        """Replace a file in one step, and make its folders. Text is written as UTF-8."""
        self._call(lambda space: space.write(path, data))

    def read(self, path: Word, *, max_size: Size | None = None) -> bytes:
        """A file over `max_size` is refused, with the `errno` EFBIG."""
        return self._call(lambda space: space.read(path, max_size=max_size))

    def list(self, path: Word = ".") -> builtins.list[str]:
        """The names in a folder, sorted."""
        return self._call(lambda space: space.list(path))

    def upload(self, local: Word, remote: Word = ".") -> None:
        """Copy a file or a folder there, as `cp -r` would."""
        self._call(lambda space: space.upload(local, remote))

    def download(self, remote: Word, local: Word = ".") -> None:
        """Copy a file or a folder here, as `cp -r` would. Nothing is written through a link."""
        self._call(lambda space: space.download(remote, local))

    def sync(self, folder: Word | None = None, *, force: bool = False) -> None:
        """Send what has changed in `folder`: by default the one given as `sync`, else this one."""
        self._call(lambda space: space.sync(folder, force=force))

    def diff(self, paths: Word | Iterable[Word] = (), *, stat: bool = False) -> bytes:
        """A git patch of all that it has changed since it was synced, or only of these paths."""
        return self._call(lambda space: space.diff(paths, stat=stat))

    def apply(
        self, folder: Word | None = None, *, branch: str | None = None, source: str | None = None
    ) -> builtins.list[str]:
        """Merge its changes into `folder`, chosen as for `sync`. Returns the changed paths."""
        return self._call(lambda space: space.apply(folder, branch=branch, source=source))

    def _apply(self, folder: Word | None, branch: str | None, source: str | None) -> "Applied":
        return self._call(lambda space: space._apply(folder, branch, source))

    def fork(self, name: str) -> "Workspace":
        """A new workspace on the same worker, with a copy of all that this one holds now."""
        self._call(lambda space: space.fork(name))
        return Workspace(self._portal, self._scope, name, self._recipe)

    def status(self) -> WorkspaceStatus:
        return self._call(AsyncWorkspace.status)

    def checkpoint(self) -> WorkspaceStatus:
        """Return once Redis has its files as they are now."""
        return self._call(AsyncWorkspace.checkpoint)

    def stop(self) -> None:
        """End its jobs, its sessions' processes and its background processes. Its files stay."""
        self._call(AsyncWorkspace.stop)

    def remove(self, *, force: bool = False) -> None:
        """End all that runs there, and delete it.

        Without `force` it is refused if it has work that was never applied, or is another user's.
        """
        self._call(lambda space: space.remove(force=force))

    def _call(self, work: Callable[[AsyncWorkspace], Awaitable[T]]) -> T:
        return self._portal.call(lambda aio: work(self._on(aio)))

    def _on(self, client: AsyncClient) -> AsyncWorkspace:
        return AsyncWorkspace(client._within(self._scope), self.name, self._recipe)
