"""Inspect AI's sandbox provider `farhand`: a workspace for each sample."""

import asyncio
import errno
import hashlib
import os
import re
import socket
import tomllib
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import anyio
import psutil
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from farhand import AsyncClient, AsyncWorkspace, FarhandError, InvalidInput
from farhand.integrations._commands import JOB_OPTIONS, read_end
from farhand.integrations._workspaces import WorkspaceOptions, discard, new_name
from farhand.submission.options import current_user

__all__ = ["FarhandConfig", "FarhandSandboxEnvironment"]

T = TypeVar("T")

_PREFIX = "inspect"
_NAME = re.compile(rf"{_PREFIX}-[0-9a-f]{{12}}(?:-([0-9a-f]{{6}}))?")


class FarhandConfig(WorkspaceOptions):
    """For `SandboxEnvironmentSpec("farhand", ...)`. A `farhand.toml` has the same keys."""


class _Eval:
    """What the samples of one run share."""

    def __init__(self) -> None:
        self.fleet = AsyncClient()
        self.names: set[str] = set()  # Of the workspaces that may exist.

    async def remove(self, *names: str) -> None:
        await asyncio.gather(*(discard(self.fleet, name) for name in names))
        self.names.difference_update(names)


_evals: dict[asyncio.AbstractEventLoop, _Eval] = {}


@sandboxenv(name="farhand")
class FarhandSandboxEnvironment(SandboxEnvironment):
    def __init__(self, workspace: AsyncWorkspace, config: FarhandConfig) -> None:
        super().__init__()
        self.workspace = workspace
        self._own_user = ["root", "0"] if config.image else None

    @classmethod
    def config_files(cls) -> list[str]:
        return ["farhand.toml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> FarhandConfig:
        return FarhandConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _load(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        options, run = _load(config), _current_eval()
        name = f"{new_name(_PREFIX)}-{_mark(os.getpid())}"
        run.names.add(name)
        try:
            space = await _cancel_once(run.fleet.workspace(name, **options.keywords()))
        except BaseException:
            with anyio.CancelScope(shield=True):
                await run.remove(name)
            raise
        return {"default": cls(space, options)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        names = [each.as_type(cls).workspace.name for each in environments.values()]
        with anyio.CancelScope(shield=True):
            await _current_eval().remove(*names)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        """Inspect calls this when the whole run is over."""
        if run := _evals.pop(asyncio.get_running_loop(), None):
            async with run.fleet:
                if cleanup:
                    await run.remove(*run.names)
            for name in sorted(run.names):
                print(f"Kept workspace {name}: `inspect sandbox cleanup farhand {name}` removes it")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as fleet:
            for name in [id] if id else await _left_over(fleet):
                await fleet._workspace(name).remove(force=True)
                print(f"Removed workspace {name}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        await self._check_user(user)
        running = self.workspace.run(
            cmd,
            input=input,
            tail=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
            slot=concurrency,
            **JOB_OPTIONS | {"cwd": cwd, "env": env, "timeout": timeout or None},
        )
        try:
            ended = read_end(result := await _cancel_once(running))
        except InvalidInput:
            raise
        except FarhandError as error:
            raise SandboxUnavailableError(str(error)) from error
        if ended.code is None:
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, ended.text or None, reason="command")
        if result.reason == "cannot_execute" and os.strerror(errno.EACCES) in ended.text:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        stdout, stderr = (each.decode(errors="replace") for each in (ended.stdout, ended.stderr))
        return ExecResult(ended.code == 0, ended.code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self._check_user(user)
        if file.endswith("/"):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), file)
        await _on_file(file, self.workspace.write(file, contents))

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...
    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...
    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        await self._check_user(user)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        content = await _on_file(file, self.workspace.read(file, max_size=limit))
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        await self._check_user(user)
        command = f"farhand exec -w {self.workspace.name} -it bash -l"
        return SandboxConnection(type="farhand", command=command)

    async def _check_user(self, user: str | None) -> None:
        if user is None:
            return
        if self._own_user is None:
            found = await self.exec(["/bin/sh", "-c", "id -un; id -u"], concurrency=False)
            self._own_user = found.stdout.split()
        if user not in self._own_user:
            own = " or ".join(self._own_user)
            raise SandboxUserUnsupportedError(f"a Farhand sandbox has one user, {own}, not {user}")


def _mark(pid: int) -> str:
    """The end of a workspace's name, which says which process of which machine made it."""
    return hashlib.sha256(f"{socket.gethostname()} {pid}".encode()).hexdigest()[:6]


async def _left_over(fleet: AsyncClient) -> list[str]:
    """The caller's own samples, except those that an eval may still use."""
    alive = {_mark(pid) for pid in psutil.pids() if pid != os.getpid() or _evals}
    names = []
    for space in await fleet.workspaces():
        if (found := _NAME.fullmatch(space.name)) and space.user in (None, current_user()):
            if found[1] in alive or space.running:
                advice = f"`inspect sandbox cleanup farhand {space.name}` removes it"
                print(f"Kept workspace {space.name}, whose eval may still run: {advice}")
            else:
                names.append(space.name)
    return names


def _current_eval() -> _Eval:
    if (loop := asyncio.get_running_loop()) not in _evals:
        _evals[loop] = _Eval()
    return _evals[loop]


def _load(config: SandboxEnvironmentConfigType | None) -> FarhandConfig:
    if config is None or isinstance(config, FarhandConfig):
        return config or FarhandConfig()
    if not (isinstance(config, str) and config.endswith(".toml")):
        raise InvalidInput(f"farhand takes a FarhandConfig or a .toml file, not {config!r:.200}")
    try:
        loaded = FarhandConfig(**tomllib.loads(Path(config).read_text()))
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot use {config}: {error}") from None
    return loaded.model_copy(update={"sync": loaded.sync and Path(config).parent / loaded.sync})


async def _on_file(file: str, work: Coroutine[None, None, T]) -> T:
    try:
        return await _cancel_once(work)
    except OSError as error:
        if error.errno == errno.EFBIG:
            limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(limit, None) from None
        # Inspect tells the model `strerror` and `filename`.
        number = errno.EACCES if isinstance(error, PermissionError) else error.errno or errno.EIO
        raise OSError(number, os.strerror(error.errno or number), file) from None
    except InvalidInput:
        raise
    except FarhandError as error:
        raise SandboxUnavailableError(str(error)) from error


async def _cancel_once(work: Coroutine[None, None, T]) -> T:
    """AnyIO cancels every await again, which would also cancel the kill of an interrupted job."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(task, return_exceptions=True)
        raise
