"""The OpenAI Agents SDK's sandbox client: a workspace for each session."""

import asyncio
import io
import shlex
import uuid
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Literal

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import (
    BaseSandboxSession,
    SandboxSession,
    SandboxSessionState,
    pty_types,
)
from agents.sandbox.session.dependencies import Dependencies
from agents.sandbox.session.manager import Instrumentation
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.session.tar_workspace import shell_tar_exclude_args
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util import tar_utils

from farhand import AsyncClient, AsyncWorkspace, FarhandError, InvalidInput, JobOptions
from farhand.integrations._commands import JOB_OPTIONS, TAIL, read_end
from farhand.integrations._workspaces import WorkspaceOptions, discard, new_name, release, reopen
from farhand.integrations._yielding import YieldingCommand

__all__ = ["FarhandSandboxClient", "FarhandSandboxClientOptions"]


class FarhandSandboxClientOptions(BaseSandboxClientOptions, WorkspaceOptions):
    type: Literal["farhand"] = "farhand"
    sandbox: Literal[True] = True  # The SDK's paths are absolute, which only a sandbox allows.
    exposed_ports: tuple[int, ...] = ()


class FarhandSandboxSessionState(SandboxSessionState):
    type: Literal["farhand"] = "farhand"
    workspace: str
    options: FarhandSandboxClientOptions


class FarhandSandboxSession(BaseSandboxSession):
    """Its workspace exists from `start` until `shutdown`."""

    state: FarhandSandboxSessionState

    def __init__(self, state: FarhandSandboxSessionState, url: str | None) -> None:
        self.state = state
        self._url = url
        self._space: AsyncWorkspace | None = None
        self._fleet: AsyncClient | None = None
        self._options: JobOptions = {}
        self._until_shutdown = AsyncExitStack()
        self._commands: dict[int, YieldingCommand] = {}
        self._is_released = False
        self._ports: dict[int, int] = {}

    @property
    def workspace(self) -> AsyncWorkspace:
        if self._space is None:
            raise FarhandError("the session is not running: start it first")
        return self._space

    async def start(self) -> None:
        try:
            await super().start()
        except BaseException:  # `async with` closes nothing that it could not enter.
            if not self._workspace_state_preserved_on_start():
                await self._close(is_unused=True)
            raise

    async def running(self) -> bool:
        return self._space is not None and await self._state() == "ready"

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _refuse_user(user)
        found = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self.workspace.read(found))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except FarhandError as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _refuse_user(user)
        content = coerce_write_payload(path=path, data=data).stream.read()
        found = await self._validate_path_access(path, for_write=True)
        try:
            await self.workspace.write(found, content)
        except FarhandError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        root, archive = self._workspace_root_path(), f"/tmp/.snapshot-{uuid.uuid4().hex}"
        skipped = " ".join(shell_tar_exclude_args(self._persist_workspace_skip_relpaths()))
        # Through a file, since secrets are masked in output. 1 says that a file changed meanwhile.
        script = (
            f"tar -c -f {archive} {skipped} --transform 's|^[.]|root|S' "
            f"-C {shlex.quote(str(root))} . || [ $? = 1 ]"
        )
        try:
            await self.workspace.run(script, check=True, slot=False)
            content = io.BytesIO(await self.workspace.read(archive))
            await self.workspace.run(["rm", archive], slot=False)
        except FarhandError as error:
            raise errors.WorkspaceArchiveReadError(path=root, cause=error) from error
        return tar_utils.strip_tar_member_prefix(
            content, prefix="root", relativize_symlinks_under=root
        )

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        content = coerce_write_payload(path=root, data=data).stream.read()
        try:
            tar_utils.validate_tar_bytes(content, allow_external_symlink_targets=False)
            content = tar_utils.prepare_tar_bytes_for_hydration(content)
            unpack = ["tar", "-x", "--no-same-owner", "-C", str(root)]
            await self.workspace.run(unpack, input=content, check=True, slot=False)
        except (FarhandError, tar_utils.UnsafeTarMemberError) as error:
            raise errors.WorkspaceArchiveWriteError(path=root, cause=error) from error

    async def _ensure_backend_started(self) -> None:
        state = self.state
        self._is_released = False
        if self._fleet is None:
            client = await self._until_shutdown.enter_async_context(AsyncClient(self._url))
            # In a scope, so that a command that has yielded does not outlive a caller that dies.
            self._fleet = await self._until_shutdown.enter_async_context(client.scope())
        is_there = await self._state() in ("ready", "unreachable")
        self._set_start_state_preserved(is_there)
        if is_there:
            self._space = await reopen(self._fleet, state.workspace, state.options)
        else:
            state.workspace_root_ready = False
            await discard(self._fleet, state.workspace)  # Its creator may have died.
            self._space = await self._fleet.workspace(state.workspace, **state.options.keywords())
        env = await state.manifest.environment.resolve()
        self._options = JOB_OPTIONS | {"env": env, "cwd": state.manifest.root}

    async def _prepare_backend_workspace(self) -> None:
        root = self.state.manifest.root
        made = await self.workspace.run(["mkdir", "-p", root], text=True, slot=False)
        if made.returncode != 0:
            cause = made.status.message or made.stderr.strip()
            raise errors.WorkspaceStartError(path=Path(root), message=f"no root: {cause}")

    async def _shutdown_backend(self) -> None:
        await self._close(is_unused=False)

    async def _close(self, *, is_unused: bool) -> None:
        self._fleet = self._space = None
        self._ports.clear()
        try:
            await self._until_shutdown.aclose()
        finally:
            if not self._is_released:  # The SDK shuts a session down, and then deletes it.
                async with AsyncClient(self._url) as fleet:
                    synced = None if is_unused else self.state.options.sync
                    await release(fleet, self.state.workspace, synced)
                self._is_released = True

    @property
    def _needs_slot(self) -> bool:
        """A command that has yielded may hold the worker's last slot until the next one has run."""
        return not any(each.is_running for each in self._commands.values())

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        options = self._options | {"timeout": timeout or None}
        try:
            running = self.workspace.run(list(command), tail=TAIL, slot=self._needs_slot, **options)
            ended = read_end(await running)
        except InvalidInput as error:  # The model's own fault, such as a NUL byte.
            return ExecResult(stdout=b"", stderr=f"{error}\n".encode(), exit_code=1)
        except FarhandError as error:
            raise errors.ExecTransportError(command=command, message=str(error)) from error
        if ended.code is None:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        return ExecResult(stdout=ended.stdout, stderr=ended.stderr, exit_code=ended.code)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        argv, space = self._prepare_exec_command(*command, shell=shell, user=user), self.workspace
        options = self._options | {"timeout": timeout or None, "merge_stderr": True}
        options |= {"tty": tty, "stdin": tty, "workspace": space.name}
        assert self._fleet
        starting = (space.stream if self._needs_slot else self._fleet.exec)(argv, **options)
        number = pty_types.allocate_pty_process_id(set(self._commands))
        self._commands[number] = started = YieldingCommand(starting, tty=tty)
        wait = int(1000 * (10 if yield_time_s is None else yield_time_s))
        try:
            return await self._look(
                number, pty_types.clamp_pty_yield_time_ms(wait), max_output_tokens
            )
        except asyncio.CancelledError:  # Nobody will learn its number.
            self._commands.pop(number, None)
            await started.end()
            raise

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        command = self._resolve_pty_session_entry(
            pty_processes=self._commands, session_id=session_id
        )
        if not command.tty and chars not in ("", "\x03"):
            raise RuntimeError("stdin is not available for this process")  # The SDK's own words.
        try:
            if chars:
                await command.type(chars)
        except InvalidInput as error:  # A line that its terminal would cut.
            return pty_types.PtyExecUpdate(session_id, f"{error}\n".encode(), None, None)
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(1000 * (yield_time_s or 0)), input_empty=not chars
        )
        return await self._look(session_id, wait, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        commands, self._commands = self._commands, {}
        await asyncio.gather(*(each.end() for each in commands.values()))

    async def _look(
        self, number: int, milliseconds: int, max_tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        command = self._resolve_pty_session_entry(pty_processes=self._commands, session_id=number)
        try:
            text, code = await command.read(milliseconds / 1000)
        except InvalidInput as error:  # The model's own fault, such as a NUL byte.
            text, code = f"{error}\n", 1
        except FarhandError as error:
            raise errors.ExecTransportError(command=(), message=str(error)) from error
        if code is not None:
            self._commands.pop(number, None)
        text, tokens = pty_types.truncate_text_by_tokens(text, max_tokens)
        return pty_types.PtyExecUpdate(
            number if code is None else None, text.encode(), code, tokens
        )

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _refuse_user(user)
        return super()._prepare_exec_command(*command, shell=shell, user=None)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        """In the sandbox, so that no link leads past the manifest's grants."""
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        name = self.workspace.name
        if self._fleet and port not in self._ports:
            forward = self._fleet.forward(port, workspace=name)
            self._ports[port] = await self._until_shutdown.enter_async_context(forward)
        return ExposedPortEndpoint(host="127.0.0.1", port=self._ports[port])

    async def _state(self) -> str | None:
        if self._fleet is None:
            return None
        try:
            return (await self._fleet._workspace(self.state.workspace).status()).state
        except InvalidInput:
            return None


class FarhandSandboxClient(BaseSandboxClient[FarhandSandboxClientOptions | None]):
    """Uses `url`, else FARHAND_URL, else the local cluster."""

    backend_id = "farhand"
    supports_default_options = True

    def __init__(
        self,
        url: str | None = None,
        *,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self._url = url
        self._instrumentation = instrumentation
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: FarhandSandboxClientOptions | None = None,
    ) -> SandboxSession:
        session_id, options = uuid.uuid4(), options or FarhandSandboxClientOptions()
        state = FarhandSandboxSessionState(
            session_id=session_id,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            exposed_ports=options.exposed_ports,
            workspace=new_name("openai"),
            options=options.model_copy(update={"sync": options.sync and options.sync.resolve()}),
        )
        return await self.resume(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Its start finds the workspace again, or makes a new one from the snapshot."""
        if not isinstance(state, FarhandSandboxSessionState):
            raise TypeError(f"cannot resume a session of {state.type} on Farhand")
        state.assert_path_grants_rebound()
        session = FarhandSandboxSession(state, self._url)
        return self._wrap_session(session, instrumentation=self._instrumentation)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if not isinstance(session._inner, FarhandSandboxSession):
            raise TypeError(f"cannot delete a session of {session.state.type} on Farhand")
        await session._inner.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, FarhandSandboxSessionState)


def _refuse_user(user: str | User | None) -> None:
    if user is not None:
        name = user.name if isinstance(user, User) else user
        raise InvalidInput(f"this client has one user, so nothing can run as {name}")
