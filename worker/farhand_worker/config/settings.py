"""A worker's settings, checked. docs/reference/cli.md gives each default and its trade-off."""

import math
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import check_identifier, check_labels
from farhand_protocol.model.resources import Amounts, check_resources, parse_cpus
from farhand_protocol.model.sandbox import parse_mounts
from farhand_protocol.model.units import MIB, parse_count, parse_duration, parse_memory, parse_size
from farhand_worker.config.account import Account, check_access, find_account
from farhand_worker.config.machine import choose_gpus, find_cpus, find_memory

MOST_SLOTS = 10_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    slots: int
    cpus: float
    memory: int
    gpus: tuple[str, ...]
    resources: Amounts
    sessions: int
    queues: tuple[str, ...]
    lease: float
    heartbeat: float
    workdir: str
    data: Path
    drain_timeout: float | None
    labels: dict[str, str]
    burst: bool
    keep: float
    max_data: int
    defaults: frozenset[str]  # The options that were not given. For those two, the fleet's count.
    cache: int
    keep_files: int
    run_as: Account | None
    require_sandbox: bool
    mounts: list[str]  # With `require_sandbox`, all that a job may ask for.
    secrets: Path | None
    image_cache: int
    metrics: tuple[str, int] | None
    log_format: str

    @classmethod
    def parse(cls, **given: Any) -> "Settings":
        """`given` has a value for each field, as the command line passes it."""
        name, workdir, slots = given["name"], given["workdir"], given["slots"]
        if not os.path.isdir(workdir):
            raise InvalidInput(f"--workdir: {workdir!r} is not a directory")
        name = check_identifier(_default_name() if name is None else name, "--name")
        if "worker" in given["labels"]:
            raise InvalidInput("--label: the label `worker` is the worker's name; use --name")
        if (most_bytes := parse_size(given["max_data"], "--max-data")) < MIB:
            raise InvalidInput("--max-data: the size must be at least 1M")
        if account := None if given["run_as"] is None else find_account(given["run_as"]):
            check_access(account, os.path.abspath(workdir))
        usable_cpus, memory = find_cpus(), given["memory"]
        cpus = usable_cpus if given["cpus"] is None else parse_cpus(given["cpus"], "--cpus")
        if slots is None:
            slots = min(math.ceil(max(usable_cpus, cpus)), MOST_SLOTS)
        return cls(
            name=name,
            slots=parse_count(slots, "--slots", 1, MOST_SLOTS),
            cpus=cpus,
            memory=find_memory() if memory is None else parse_memory(memory, "--memory"),
            gpus=() if given["gpus"] is None else choose_gpus(given["gpus"]),
            resources=check_resources(given["resources"], "--resource"),
            sessions=parse_count(given["sessions"], "--sessions", 0, MOST_SLOTS),
            queues=tuple({check_identifier(queue, "--queue"): None for queue in given["queues"]}),
            lease=_at_least(1, given["lease"], "--lease"),
            heartbeat=_at_least(0.05, given["heartbeat"], "--heartbeat"),
            workdir=os.path.abspath(workdir),
            data=Path(os.path.abspath(given["data"] or state_folder() / "workers")),
            drain_timeout=_optional(given["drain_timeout"], "--drain-timeout"),
            labels=check_labels({**given["labels"], "worker": name}),
            burst=given["burst"],
            keep=_at_least(1, given["keep"], "--keep"),
            max_data=most_bytes,
            defaults=frozenset(given.get("defaults", ())),
            cache=parse_size(given["cache"], "--cache"),
            keep_files=parse_size(given["keep_files"], "--keep-files"),
            run_as=account,
            require_sandbox=given["require_sandbox"],
            mounts=parse_mounts(given["mounts"], "--mount"),
            secrets=_secrets(given["secrets"]),
            image_cache=parse_size(given["image_cache"], "--image-cache"),
            metrics=None if given["metrics"] is None else _endpoint(given["metrics"]),
            log_format=given["log_format"],
        )


def _secrets(folder: str | None) -> Path | None:
    if folder is not None and not (os.path.isdir(folder) and os.access(folder, os.R_OK | os.X_OK)):
        raise InvalidInput(f"--secrets: {folder!r} is not a directory that the worker can read")
    return None if folder is None else Path(os.path.abspath(folder))


def _at_least(least: float, value: str, what: str) -> float:
    if (seconds := parse_duration(value, what)) < least:
        raise InvalidInput(f"{what}: the duration must be at least {least:g}s")
    return seconds


def _optional(value: str | None, what: str) -> float | None:
    return None if value is None else parse_duration(value, what, zero=True)


def _endpoint(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", text)
    if not found or not 0 < int(found[2]) < 65536:
        raise InvalidInput(f"--metrics: {text!r:.60} is not HOST:PORT (try 127.0.0.1:9100)")
    return found[1], int(found[2])


def state_folder() -> Path:
    """By default it has the data of this user's workers, and their local cluster."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "farhand")


def _default_name() -> str:
    return re.sub(r"[^\w-]", "-", socket.gethostname().split(".")[0], flags=re.ASCII) or "worker"
