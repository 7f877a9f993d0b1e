"""Reads the one service of a Compose file as the options of a workspace."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dotenv.variables import parse_variables

from farhand import InvalidInput

# These change nothing that a command in the service could notice.
_HARMLESS = {
    *("init", "stop_grace_period", "tty", "stdin_open", "restart", "pull_policy", "container_name"),
    *("ports", "expose", "labels", "platform", "shm_size", "mem_reservation", "memswap_limit"),
}
_READ = {
    *("image", "build", "command", "entrypoint", "working_dir", "user", "environment"),
    *("network_mode", "networks", "mem_limit", "cpus", "deploy", "healthcheck"),
}


class Service(NamedTuple):
    """What a service has beside its workspace's options. None means the image's own."""

    entrypoint: list[str] | None = None
    command: list[str] | None = None
    cwd: str | None = None
    user: str | None = None
    health: list[str] | None = None  # The command that succeeds once it is ready.


def read_compose(
    compose: Any, folder: Path, variables: Mapping[str, str]
) -> tuple[dict[str, Any], Service]:
    """`compose` is the parsed file. A key that cannot be honoured is refused, not ignored."""
    services = compose.get("services") if isinstance(compose, dict) else None
    if not (isinstance(services, dict) and len(services) == 1):
        count = len(services) if isinstance(services, dict) else 0
        raise InvalidInput(f"Farhand runs a Compose file with one service, and this has {count}")
    [service] = _interpolate(services, {**os.environ, **variables}).values()
    if unknown := {key for key in service if not key.startswith("x-")} - _READ - _HARMLESS:
        raise InvalidInput(f"Farhand cannot give a Compose service its `{min(unknown)}`")
    limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
    options = _image(service, folder) | {
        "network": _network(service, compose.get("networks") or {}),
        "env": _environment(service.get("environment") or {}),
        "memory": _size(service.get("mem_limit") or limits.get("memory")),
        "cpus": service.get("cpus") or limits.get("cpus"),
    }
    return options, Service(
        _words(service.get("entrypoint")),
        _words(service.get("command")),
        service.get("working_dir"),
        None if service.get("user") is None else str(service["user"]),
        _health(service.get("healthcheck") or {}),
    )


def _interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _interpolate(each, variables) for key, each in value.items()}
    if isinstance(value, list):
        return [_interpolate(each, variables) for each in value]
    if not isinstance(value, str):
        return value
    # dotenv reads only `${NAME}` and `${NAME:-default}`.
    parts = (re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", part) for part in value.split("$$"))
    parts = (re.sub(r"\$\{(\w+)-", r"${\1:-", part) for part in parts)
    return "$".join(
        "".join(it.resolve(variables) for it in parse_variables(part)) for part in parts
    )


def _image(service: dict[str, Any], folder: Path) -> dict[str, Any]:
    if (build := service.get("build")) is None:
        if not service.get("image"):
            raise InvalidInput("its Compose service has neither `image` nor `build`")
        return {"image": service["image"]}
    build = {"context": build} if isinstance(build, str) else build
    if unknown := build.keys() - {"context", "dockerfile", "no_cache", "pull"}:
        raise InvalidInput(f"Farhand cannot give a Compose build its `{min(unknown)}`")
    context = folder / build.get("context", ".")
    dockerfile = context / build.get("dockerfile", "Dockerfile"), context
    return {"dockerfile": dockerfile, "build_network": "public"}


def _network(service: dict[str, Any], networks: dict[str, Any]) -> str | None:
    if (mode := service.get("network_mode", "bridge")) not in ("bridge", "none", "host"):
        raise InvalidInput(f"Farhand cannot give a Compose service the network_mode {mode!r:.60}")
    joined = (networks.get(name) or {} for name in service.get("networks") or ["default"])
    if mode == "none" or all(each.get("internal") for each in joined):
        return None
    return "host" if mode == "host" else "public"


def _environment(given: list[str] | dict[str, Any]) -> dict[str, str]:
    """A name without a value passes the caller's on."""
    if isinstance(given, list):
        given = {
            name: value if sign else None
            for name, sign, value in (it.partition("=") for it in given)
        }
    values = {name: os.environ.get(name) if it is None else it for name, it in given.items()}
    return {
        k: str(v).lower() if isinstance(v, bool) else str(v)
        for k, v in values.items()
        if v is not None
    }


def _size(given: object) -> int | None:
    if given is None:
        return None
    if not (found := re.fullmatch(r"(?i)([0-9]*\.?[0-9]+) ?([kmgt]?)i?b?", str(given))):
        raise InvalidInput(
            f"its Compose service has the memory limit {given!r:.60}, which is no size"
        )
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2].lower() or " "))


def _words(given: str | list[Any] | None) -> list[str] | None:
    return (
        None
        if given is None
        else shlex.split(given)
        if isinstance(given, str)
        else [*map(str, given)]
    )


def _health(check: dict[str, Any]) -> list[str] | None:
    match None if check.get("disable") else check.get("test"):
        case str() as text:
            return ["/bin/sh", "-c", text]
        case ["CMD-SHELL", *words]:
            return ["/bin/sh", "-c", " ".join(words)]
        case ["CMD", *words]:
            return [*map(str, words)]
    return None
