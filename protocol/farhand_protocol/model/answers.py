"""What an agent's turn came to. It is stored apart from the turn's output."""

from typing import Any, Literal

from msgspec import Struct

FailureReason = Literal[
    "auth",
    "billing",
    "rate_limit",
    "overloaded",
    "server_error",
    "timeout",
    "context_overflow",
    "model_not_found",
    "session_expired",
    "format",
    "aborted",
    "max_cost",
    "no_permission",
    "refusal",
    "max_tokens",
    "max_turn_requests",
    "unknown",
]

# For a failure that no HTTP response caused.
USUAL_STATUS: dict[str, int] = {
    "auth": 401,
    "billing": 402,
    "rate_limit": 429,
    "overloaded": 503,
    "server_error": 500,
    "timeout": 408,
    "context_overflow": 413,
    "model_not_found": 404,
    "session_expired": 410,
    "format": 400,
    "aborted": 499,
    "max_cost": 402,
    "no_permission": 403,
}

# A listener's reply to a request for permission when it has nobody to ask. Any other value allows.
CANNOT_ASK = b"cannot ask"


class Answer(Struct, omit_defaults=True):
    text: str = ""
    session_id: str | None = None
    usage: dict[str, Any] = {}
    cost: float | None = None
    stop_reason: str | None = None
    pid: int | None = None
    status: int | None = None  # Of the response that failed it.
    stderr: str = ""
    obstacle: str | None = None  # For a queue timeout, unless the session was merely busy.
