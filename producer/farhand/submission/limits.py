"""A client's limits, which variables of the environment can change."""

import os
from typing import NamedTuple

from farhand_protocol.model.units import LARGEST, parse_duration, parse_size
from farhand_protocol.scheduling.rules import SMALLEST_WINDOW


class Limits(NamedTuple):
    spec: int
    unread: int
    hold_timeout: float
    agent_line: int
    turn: int
    sync: int
    collect: int

    @classmethod
    def from_environment(cls, *, has_store: bool = False) -> "Limits":
        def setting(name: str, default: str) -> tuple[str, str]:
            return os.environ.get(name) or default, name

        for_files = str(LARGEST) if has_store else "256M"  # Otherwise they must fit in Redis.
        return cls(
            spec=parse_size(*setting("FARHAND_MAX_SPEC", "1M")),
            unread=max(parse_size(*setting("FARHAND_MAX_UNREAD", "8M")), SMALLEST_WINDOW),
            hold_timeout=parse_duration(*setting("FARHAND_HOLD_TIMEOUT", "30s")),
            agent_line=max(parse_size(*setting("FARHAND_MAX_AGENT_LINE", "64M")), 1),
            turn=max(parse_size(*setting("FARHAND_MAX_TURN", "256M")), 1),
            sync=parse_size(*setting("FARHAND_MAX_SYNC", for_files)),
            collect=max(parse_size(*setting("FARHAND_MAX_COLLECT", for_files)), 1),
        )
