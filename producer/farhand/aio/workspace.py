"""A handle on a workspace."""

import builtins
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, Unpack, cast, overload

from farhand.aio.backend import Backend
from farhand.aio.feed import feed_and_read
from farhand.aio.job import AsyncJob, input_bytes
from farhand.aio.operations.download import check_folder
from farhand.aio.operations.references import local_path
from farhand.aio.scope import Scope
from farhand.aio.session import AsyncSession, AsyncShell
from farhand.aio.workspaces import files
from farhand.aio.workspaces.checkpoint import checkpoint, take_snapshot
from farhand.aio.workspaces.create import Recipe, get_or_create, sync_again
from farhand.aio.workspaces.long_text import shorten
from farhand.aio.workspaces.remove import remove
from farhand.aio.workspaces.stop import stop
from farhand.aio.workspaces.tail import read_tail
from farhand.results.result import Result
from farhand.submission.keywords import (
    JobOptions,
    RunOptions,
    SessionOptions,
    ShellOptions,
    parse_sandbox,
)
from farhand.submission.options import Command, as_list
from farhand.submission.sessions import define_agent, define_shell
from farhand_protocol.model.errors import InvalidInput, RequestRefused
from farhand_protocol.model.names import check_identifier
from farhand_protocol.model.option import parse_switch
from farhand_protocol.model.sandbox import parse_user
from farhand_protocol.model.spec import Word
from farhand_protocol.model.status import SnapshotStatus, WorkspaceStatus
from farhand_protocol.model.units import LARGEST, Size, parse_size

if TYPE_CHECKING:
    from farhand.aio.workspaces.apply import Applied

Options = TypeVar("Options", bound=Mapping[str, Any])
User = str | int | None  # Of the workspace's image. None is the one that its jobs have.


class _Fleet(Protocol):
    """What a workspace needs of its client."""

    _backend: Backend
    _scope: Scope | None

    async def run(self, *command: Any, **options: Any) -> Result[Any]: ...
    async def submit(self, *command: Any, **options: Any) -> AsyncJob: ...
    def stream(self, *command: Any, **options: Any) -> AbstractAsyncContextManager[AsyncJob]: ...
    def exec(self, *command: Any, **options: Any) -> AbstractAsyncContextManager[AsyncJob]: ...


def in_workspace(name: str, options: Options) -> Options:
    if options.get("workspace") not in (None, name):
        raise InvalidInput(f"workspace {name} cannot start a job in another workspace")
    return cast(Options, {**options, "workspace": name})


class AsyncWorkspace:
    """A folder on one worker that outlives its jobs. Get one from an `AsyncClient`."""

    def __init__(self, fleet: _Fleet, name: str, recipe: Recipe) -> None:
        self.name = check_identifier(name, "workspace")
        self._fleet = fleet
        self._backend = fleet._backend
        self._recipe = recipe

    def __repr__(self) -> str:
        return f"<AsyncWorkspace {self.name}>"

    @overload
    async def run(
        self,
        command: Command,
        *,
        text: Literal[False] = False,
        tail: Size | None = None,
        slot: bool = True,
        **options: Unpack[RunOptions],
    ) -> Result[bytes]: ...
    @overload
    async def run(
        self,
        command: Command,
        *,
        text: Literal[True],
        tail: Size | None = None,
        slot: bool = True,
        **options: Unpack[RunOptions],
    ) -> Result[str]: ...
    async def run(
        self,
        command: Command,
        *,
        text: bool = False,
        tail: Size | None = None,
        slot: bool = True,
        **options: Unpack[RunOptions],
    ) -> Result[Any]:
        """As the client's `run`. Shell text may have any length.

        With `tail` the result has only so much of each stream's end. Without a `slot` the command
        starts at once, as with `exec`.
        """
        options = await self._for_job(options)
        start = self._fleet.stream if parse_switch(slot, "slot") else self._fleet.exec
        if not slot and options.get("sandbox") and self._recipe.isolation:
            del options["sandbox"]  # `exec` takes none, and never makes a workspace.
        if tail is None and slot:
            command = await self._shorten(command, options)
            return await self._fleet.run(command, text=text, **options)
        most = LARGEST if tail is None else parse_size(tail, "tail")
        given, out = options.pop("input", None), options.pop("out", None)
        check, root = options.pop("check", False), None if out is None else check_folder(out)
        data = input_bytes(b"" if given is None else given)
        if given is not None:
            options["stdin"] = True
        async with start(await self._shorten(command, options), **options) as job:
            read = partial(read_tail, job, most)
            fed = data if options.get("stdin") is True else None
            status, kept = await feed_and_read(job, fed, read)
            if root and status.collected:  # While it is held, so that `rm` cannot come between.
                await job._get_collected(root)
        return kept.result(status, text=text, check=check)

    async def submit(self, command: Command, **options: Unpack[JobOptions]) -> AsyncJob:
        """Queue a command in this workspace."""
        options = await self._for_job(options)
        return await self._fleet.submit(await self._shorten(command, options), **options)

    @asynccontextmanager
    async def stream(
        self, command: Command, *, max_unread: Size | None = None, **options: Unpack[JobOptions]
    ) -> AsyncIterator[AsyncJob]:
        """As the client's `stream`."""
        options = await self._for_job(options)
        command = await self._shorten(command, options)
        async with self._fleet.stream(command, max_unread=max_unread, **options) as job:
            yield job

    def session(
        self, key: str, command: Sequence[Word] | None = None, **options: Unpack[SessionOptions]
    ) -> AsyncSession:
        """As the client's `session`. Without a command it stays where it was set up."""
        options = options if command is None else in_workspace(self.name, options)
        return AsyncSession(self._backend, self._fleet._scope, define_agent(key, command, options))

    def shell(self, key: str, **options: Unpack[ShellOptions]) -> AsyncShell:
        """A shell session in this workspace."""
        definition = define_shell(key, in_workspace(self.name, options))
        return AsyncShell(self._backend, self._fleet._scope, definition)

    async def write(self, path: Word, data: bytes | str, *, run_as: User = None) -> None:
        """Replace a file in one step, and make its folders. Text is written as UTF-8."""
        await files.write_file(self._place(run_as), path, data)

    async def read(self, path: Word, *, max_size: Size | None = None, run_as: User = None) -> bytes:
        """A file over `max_size` is refused, with the `errno` EFBIG."""
        return await files.read_file(self._place(run_as), path, max_size)

    async def list(self, path: Word = ".", *, run_as: User = None) -> builtins.list[str]:
        """The names in a folder, sorted."""
        return await files.list_folder(self._place(run_as), path)

    async def upload(self, local: Word, remote: Word = ".", *, run_as: User = None) -> None:
        """Copy a file or a folder there, as `cp -r` would."""
        await files.upload(self._place(run_as), local, remote)

    async def download(self, remote: Word, local: Word = ".", *, run_as: User = None) -> None:
        """Copy a file or a folder here, as `cp -r` would. Nothing is written through a link."""
        await files.download(self._place(run_as), remote, local)

    async def sync(self, folder: Word | None = None, *, force: bool = False) -> None:
        """Send what has changed in `folder`: by default the one given as `sync`, else this one."""
        recipe = self._recipe._replace(sync=self._choose(folder))
        await sync_again(self._backend, self.name, recipe, force=parse_switch(force, "force"))

    async def diff(self, paths: Word | Iterable[Word] = (), *, stat: bool = False) -> bytes:
        """A git patch of all that it has changed since it was synced, or only of these paths."""
        from farhand.aio.workspaces.diff import diff  # Slow to import.

        wanted = [local_path(each, "a path") for each in as_list(paths)]
        return await diff(self._backend, self.name, wanted, stat=stat)

    async def apply(
        self, folder: Word | None = None, *, branch: str | None = None, source: str | None = None
    ) -> builtins.list[str]:
        """Merge its changes into `folder`, chosen as for `sync`. Returns the changed paths."""
        return (await self._apply(folder, branch, source)).changed

    async def _apply(
        self, folder: Word | None, branch: str | None, source: str | None
    ) -> "Applied":
        """The command line also prints the rest of the result."""
        from farhand.aio.workspaces.apply import apply  # Slow to import.

        chosen = self._choose(folder)
        return await apply(self._backend, self.name, chosen, branch=branch, source=source)

    async def fork(self, name: str) -> "AsyncWorkspace":
        """A new workspace with a copy of all that this one holds now."""
        fork = AsyncWorkspace(self._fleet, name, self._recipe)
        await get_or_create(
            self._backend, name, Recipe(source=self.name, needs_whole=self._recipe.needs_whole)
        )
        return fork

    async def snapshot(self, name: str) -> SnapshotStatus:
        """Keep all that it holds now under this name, as a `source` for workspaces and jobs."""
        return await take_snapshot(self._backend, self.name, name)

    async def status(self) -> WorkspaceStatus:
        """Read from Redis at each call."""
        return (await self._backend.store.workspaces.find(self.name)).status

    async def checkpoint(self) -> WorkspaceStatus:
        """Return once all that it holds now is saved outside its worker."""
        return await checkpoint(self._backend, self.name)

    async def stop(self) -> None:
        """End its jobs, its sessions' processes and its background processes. Its files stay."""
        await stop(self._backend, self.name)

    async def remove(self, *, force: bool = False) -> None:
        """End all that runs there, and delete it.

        Without `force` it is refused if it has work that was never applied, or is another user's.
        """
        await remove(self._backend, self.name, force=parse_switch(force, "force"))

    async def _for_job(self, options: Options) -> Options:
        """A handle that asked for a sandbox never runs a job without it, nor in a lesser one.

        Its workspace may have been removed, and another made with the same name.
        """
        options = in_workspace(self.name, options)
        if not self._recipe.isolation or parse_sandbox(self._recipe.isolation)[0] is None:
            return options
        if not await self._backend.store.workspaces.read(self.name):
            raise RequestRefused(f"workspace {self.name} has been removed")
        return cast(Options, {**options, "sandbox": True})

    def _place(self, run_as: User) -> files.FilePlace:
        user = None if run_as is None else parse_user(run_as, "run_as")
        return files.FilePlace(self._backend, self.name, user)

    def _choose(self, folder: Word | None) -> str:
        chosen = next(each for each in (folder, self._recipe.sync, ".") if each is not None)
        return local_path(chosen, "the folder")

    async def _shorten(self, command: Command, options: JobOptions) -> Command:
        once = not options.get("retries") and options.get("idempotency_key") is None
        return await shorten(
            self._backend,
            self.name,
            command,
            once=once,
            run_as=self._place(options.get("run_as")).run_as,
        )
