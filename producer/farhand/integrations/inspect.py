"""Inspect AI's sandbox provider `farhand`: a workspace for each sample."""

import asyncio
import errno
import hashlib
import os
import re
import shlex
import socket
import tomllib
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import anyio
import psutil
import yaml
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_compose_yaml,
    is_dockerfile,
    sandboxenv,
)

from farhand import AsyncClient, AsyncWorkspace, FarhandError, InvalidInput, JobFailed, JobOptions
from farhand.integrations._commands import JOB_OPTIONS, read_end, start_entrypoint
from farhand.integrations._compose import NeedsSample, Service, read_compose
from farhand.integrations._workspaces import WorkspaceOptions, discard, new_name
from farhand.submission.options import current_user

__all__ = ["FarhandConfig", "FarhandSandboxEnvironment"]

T = TypeVar("T")
_Metadata = dict[str, str] | None  # A sample's. None before there is one.

_PREFIX = "inspect"
_FOR_DOCKER = (
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    "Dockerfile",
)
_HEALTHY_WITHIN, _CHECK_HEALTH_EVERY = 120, 0.5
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
    def __init__(
        self, workspace: AsyncWorkspace, config: FarhandConfig, service: Service | None = None
    ) -> None:
        super().__init__()
        self.workspace = workspace
        self._has_image = config.has_image
        self._service = service or Service()
        self._own_user: list[str] | None = None

    @classmethod
    def config_files(cls) -> list[str]:
        return ["farhand.toml", *_FOR_DOCKER]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> FarhandConfig:
        return FarhandConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        with suppress(NeedsSample):
            _load(config, None)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        (options, service), run = _load(config, metadata), _current_eval()
        name = f"{new_name(_PREFIX)}-{_mark(os.getpid())}"
        run.names.add(name)
        try:
            space = await _cancel_once(run.fleet.workspace(name, **options.keywords()))
            environment = cls(space, options, service)
            if service:
                await _cancel_once(environment._start_service())
        except BaseException:
            with anyio.CancelScope(shield=True):
                await run.remove(name)
            raise
        return {"default": environment}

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
        options = JOB_OPTIONS | {"cwd": self._path(cwd), "env": env, "timeout": timeout or None}
        running = self.workspace.run(
            cmd,
            input=input,
            tail=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
            slot=concurrency,
            **options | {"run_as": await self._run_as(user)},
        )
        try:
            ended = read_end(result := await _cancel_once(running))
        except InvalidInput:
            raise
        except FarhandError as error:
            if isinstance(error, JobFailed) and error.result.reason == "no_user":
                raise SandboxUserUnsupportedError(str(error.result.status.message)) from error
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
        run_as = await self._checked(user)
        if file.endswith("/"):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), file)
        await _on_file(
            file, self.workspace.write(self._path(file) or file, contents, run_as=run_as)
        )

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
        run_as, limit = await self._checked(user), SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        content = await _on_file(
            file, self.workspace.read(self._path(file) or file, max_size=limit, run_as=run_as)
        )
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        flag = f" --run-as {shlex.quote(run_as)}" if (run_as := await self._checked(user)) else ""
        command = f"farhand exec -w {self.workspace.name}{flag} -it bash -l"
        return SandboxConnection(type="farhand", command=command)

    async def _start_service(self) -> None:
        service = self._service
        options: JobOptions = {"cwd": service.cwd, "run_as": service.user}
        if service.cwd:
            await self.workspace.run(["mkdir", "-p", service.cwd], slot=False, run_as="0")
        await start_entrypoint(self.workspace, service.entrypoint, service.command, options)
        with anyio.move_on_after(_HEALTHY_WITHIN):
            while (
                service.health and not (await self.exec(service.health, concurrency=False)).success
            ):
                await anyio.sleep(_CHECK_HEALTH_EVERY)
            return
        raise SandboxUnavailableError(f"its service is not healthy after {_HEALTHY_WITHIN}s")

    def _path(self, given: str | None) -> str | None:
        """From the service's `working_dir`, if it has one."""
        return os.path.join(self._service.cwd, given or "") if self._service.cwd else given

    async def _checked(self, user: str | None) -> str | None:
        """For a call that would not tell a missing user from other faults."""
        if user is not None and self._has_image:
            await self.exec(["/bin/sh", "-c", ":"], user=user, concurrency=False)
        return await self._run_as(user)

    async def _run_as(self, user: str | None) -> str | None:
        if user is None or self._has_image:
            return user or self._service.user
        if self._own_user is None:
            found = await self.exec(["/bin/sh", "-c", "id -un; id -u"], concurrency=False)
            self._own_user = found.stdout.split()
        if user not in self._own_user:
            own = " or ".join(self._own_user)
            raise SandboxUserUnsupportedError(
                f"without an image it has one user, {own}, not {user}"
            )
        return None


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


def _load(
    config: SandboxEnvironmentConfigType | None, metadata: _Metadata
) -> tuple[FarhandConfig, Service | None]:
    """With the service that Docker would start, for a Dockerfile or a Compose file."""
    if config is None or isinstance(config, FarhandConfig):
        return config or FarhandConfig(), None
    try:
        if isinstance(config, ComposeConfig):
            compose = config.model_dump(by_alias=True, exclude_none=True)
            options, service = read_compose(compose, Path.cwd(), metadata)
            return FarhandConfig(**options), service
        if isinstance(config, str) and config.endswith(".toml"):
            return _load_toml(Path(config).absolute(), metadata)
        if isinstance(config, str) and (is_dockerfile(config) or is_compose_yaml(config)):
            options, service = _read_for_docker(Path(config).absolute(), metadata)
            return FarhandConfig(**options), service
    except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise InvalidInput(f"cannot use {config!s:.200}: {error}") from None
    kinds = "a FarhandConfig, a .toml file, a Dockerfile or a Compose file"
    raise InvalidInput(f"farhand takes {kinds}, not {config!r:.200}")


def _load_toml(path: Path, metadata: _Metadata) -> tuple[FarhandConfig, Service | None]:
    """A file that names no image adds to the Dockerfile or Compose file beside it."""
    own: dict[str, Any] = tomllib.loads(path.read_text("utf-8-sig"))
    own |= {name: path.parent / own[name] for name in ("sync", "dockerfile") if name in own}
    beside = next(filter(Path.exists, (path.with_name(name) for name in _FOR_DOCKER)), None)
    if not beside or own.keys() & {"image", "dockerfile", "sandbox"}:
        return FarhandConfig(**own), None
    options, service = _read_for_docker(beside, metadata)
    options |= {"network": None} if "allow_hosts" in own else {}
    return FarhandConfig(**options | own | {"env": options["env"] | own.get("env", {})}), service


def _read_for_docker(path: Path, metadata: _Metadata) -> tuple[dict[str, Any], Service]:
    if not is_dockerfile(str(path)):
        return read_compose(yaml.safe_load(path.read_bytes()), path.parent, metadata)
    # As Inspect's own provider runs a Dockerfile.
    service = {
        "build": {"dockerfile": path.name},
        "command": "tail -f /dev/null",
        "network_mode": "none",
    }
    return read_compose({"services": {"default": service}}, path.parent, {})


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
