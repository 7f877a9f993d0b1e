"""Harbor's environment: a workspace for each trial.

harbor run --env farhand.integrations.harbor:FarhandEnvironment ...
"""

import posixpath
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.models.task.config import NetworkMode

from farhand import AsyncClient, AsyncWorkspace, InvalidInput, JobOptions
from farhand.integrations._commands import JOB_OPTIONS, TAIL, read_end, start_entrypoint
from farhand.integrations._workspaces import WorkspaceOptions, discard, new_name

__all__ = ["FarhandEnvironment"]

_MIB = 1024 * 1024
_ROOT = "0"  # Files are copied as root, as `docker cp` does.


class FarhandEnvironment(BaseEnvironment):
    """Its keywords (`--ek`) are a workspace's options, and take the place of the task's own."""

    workspace: AsyncWorkspace

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        own = keywords.keys() & WorkspaceOptions.model_fields.keys() - {"mounts", "env"}
        self._given = {name: keywords.pop(name) for name in own}
        self._fleet: AsyncClient | None = None
        self._name = new_name("harbor")
        super().__init__(*arguments, **keywords)

    @staticmethod
    def type() -> str:
        return "farhand"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True,
            cpu_request=True,
            memory_limit=True,
            memory_request=True,
            fractional_cpus=True,
        )

    def _validate_definition(self) -> None:
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise InvalidInput(f"Farhand cannot run a task that has a {COMPOSE_FILE_NAME}")
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def start(self, force_build: bool) -> None:
        options, self._fleet = self._options(force_build), self._fleet or AsyncClient()
        self.workspace = await self._fleet.workspace(self._name, **options.keywords())
        if workdir := self.task_env_config.workdir:
            await self._make_folder(workdir)
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await start_entrypoint(self.workspace, None, ["sh", "-c", "sleep infinity"], {})
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if fleet := self._fleet:
            self._fleet = None
            async with fleet:
                if delete or not hasattr(self, "workspace"):
                    await discard(fleet, self._name)
                else:
                    await self.workspace.stop()
                    self.logger.info(f"Kept workspace {self._name}")

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        options: JobOptions = {
            "cwd": cwd or self.task_env_config.workdir,
            "env": self._merge_env(env),
        }
        options |= {"timeout": timeout_sec or None, "run_as": self._resolve_user(user)}
        # Harbor's Docker environment, too, gives both streams as stdout.
        options |= {"merge_stderr": True}
        ended = read_end(
            await self.workspace.run(["bash", "-c", command], tail=TAIL, **JOB_OPTIONS | options)
        )
        if ended.code is None:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=ended.text or None, stderr=None, return_code=ended.code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.workspace.upload(source_path, target_path, run_as=_ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._make_folder(target_dir)
        await self.workspace.upload(f"{source_dir}/.", target_dir, run_as=_ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.workspace.download(source_path, target_path, run_as=_ROOT)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        await self.workspace.download(posixpath.join(source_dir, "."), target_dir, run_as=_ROOT)

    async def _make_folder(self, path: str) -> None:
        await self.workspace.run(["mkdir", "-p", path], slot=False, check=True, run_as=_ROOT)

    def _options(self, force_build: bool) -> WorkspaceOptions:
        task, policy = self.task_env_config, self.network_policy
        memory = self._effective_memory_mb
        options: dict[str, Any] = {
            "env": self._startup_env(),
            "cpus": self._effective_cpus,
            "memory": memory and memory * _MIB,
            "disk": task.storage_mb and task.storage_mb * _MIB,
            "network": "public" if policy.network_mode == NetworkMode.PUBLIC else None,
            "allow_hosts": tuple(policy.allowed_hosts) or None,
        }
        if should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=task.docker_image, force_build=force_build
        ):
            options["image"] = task.docker_image
        else:
            options |= {
                "dockerfile": self.environment_dir / DOCKERFILE_NAME,
                "build_network": "public",
            }
        return WorkspaceOptions(**options | self._given)
