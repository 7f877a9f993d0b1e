"""Reads the one service of a Compose file as the options of a workspace."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dotenv import dotenv_values

from farhand import InvalidInput

_OF_SAMPLE = "SAMPLE_METADATA_"
# These change nothing that a command in the service could notice.
_HARMLESS = {
    *("init", "stop_grace_period", "tty", "stdin_open", "restart", "pull_policy", "container_name"),
    *("ports", "expose", "labels", "platform", "shm_size", "mem_reservation", "memswap_limit"),
}
_READ = {
    *("image", "build", "command", "entrypoint", "working_dir", "user", "environment"),
    *("network_mode", "networks", "mem_limit", "cpus", "deploy", "healthcheck"),
}
# A default may hold one more level of variables. Any other `${` is refused.
_VARIABLE = re.compile(
    r"\$\$|\$(?P<bare>[A-Za-z_]\w*)|\$\{(?P<name>\w+)"
    r"(?:(?P<sign>:?[-+?])(?P<word>(?:\$\{[^{}]*\}|\$(?!\{)|[^}$])*))?\}|\$\{"
)


class NeedsSample(Exception):
    """The service depends on the metadata of a sample, and none was given."""


class Service(NamedTuple):
    """What a service has beside its workspace's options. None means the image's own."""

    entrypoint: list[str] | None = None
    command: list[str] | None = None
    cwd: str | None = None
    user: str | None = None
    health: list[str] | None = None  # The command that succeeds once it is ready.


def read_compose(
    compose: Any, folder: Path, metadata: Mapping[str, object] | None
) -> tuple[dict[str, Any], Service]:
    """`compose` is the parsed file. A key that cannot be honoured is refused, not ignored."""
    services = compose.get("services") if isinstance(compose, dict) else None
    if not (isinstance(services, dict) and len(services) == 1):
        count = len(services) if isinstance(services, dict) else 0
        raise InvalidInput(f"Farhand runs a Compose file with one service, and this has {count}")
    [service] = services.values()
    if unknown := {key for key in service if not key.startswith("x-")} - _READ - _HARMLESS:
        raise InvalidInput(f"Farhand cannot give a Compose service its `{min(unknown)}`")
    if metadata is None and _OF_SAMPLE in str(service):
        raise NeedsSample
    variables = {name: it or "" for name, it in dotenv_values(folder / ".env").items()} | os.environ
    variables |= {_OF_SAMPLE + name.upper(): str(it) for name, it in (metadata or {}).items()}
    service = _interpolate(service, variables)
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
    return _VARIABLE.sub(lambda found: _substitute(found, variables), value)


def _substitute(found: re.Match[str], variables: Mapping[str, str]) -> str:
    if found[0] == "$$":
        return "$"
    if not (name := found["bare"] or found["name"]):
        raise InvalidInput(f"Farhand cannot read a variable in {found.string!r:.80}")
    value, sign = variables.get(name), found["sign"] or ""
    is_set = bool(value) if ":" in sign else value is not None
    if "?" in sign and not is_set:
        raise InvalidInput(f"its Compose file needs the variable {name}: {found['word']:.80}")
    if ("-" in sign and not is_set) or ("+" in sign and is_set):
        return str(_interpolate(found["word"], variables))
    return value or ""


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
