"""A worker's settings, checked. docs/cli.md gives the defaults and the price of a wrong value."""

import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from farhand_protocol.errors import InvalidInput
from farhand_protocol.names import check_identifier
from farhand_protocol.units import parse_count, parse_duration

MOST_SLOTS = 10_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    slots: int
    queues: tuple[str, ...]
    lease: float
    heartbeat: float
    workdir: str
    drain_timeout: float | None

    @classmethod
    def parse(
        cls,
        *,
        name: str | None,
        slots: int | None,
        queues: Sequence[str],
        lease: str,
        heartbeat: str,
        workdir: str,
        drain_timeout: str | None,
    ) -> "Settings":
        if not os.path.isdir(workdir):
            raise InvalidInput(f"--workdir: {workdir!r} is not a directory")
        return cls(
            name=check_identifier(_default_name() if name is None else name, "--name"),
            slots=parse_count(_cores() if slots is None else slots, "--slots", 1, MOST_SLOTS),
            queues=tuple(dict.fromkeys(check_identifier(queue, "--queue") for queue in queues)),
            lease=_at_least(1, lease, "--lease"),
            heartbeat=_at_least(0.05, heartbeat, "--heartbeat"),
            workdir=os.path.abspath(workdir),
            drain_timeout=_optional(drain_timeout, "--drain-timeout"),
        )


def _at_least(least: float, value: str, what: str) -> float:
    if (seconds := parse_duration(value, what)) < least:
        raise InvalidInput(f"{what}: the duration must be at least {least:g}s")
    return seconds


def _optional(value: str | None, what: str) -> float | None:
    return None if value is None else parse_duration(value, what, zero=True)


def _default_name() -> str:
    return re.sub(r"[^\w-]", "-", socket.gethostname().split(".")[0], flags=re.ASCII) or "worker"


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
