"""Sorts an agent's failures into the kinds that a caller can act on. No I/O."""

import re

from farhand_protocol.model.answers import FailureReason

# An agent that stops for one of these has not finished, even if it reports no error.
_STOPS: dict[str | None, tuple[FailureReason, str]] = {
    "refusal": ("refusal", "the agent refused to go on"),
    "max_tokens": ("max_tokens", "the agent reached its limit of tokens"),
    "max_turn_requests": ("max_turn_requests", "the agent reached its limit of calls to its model"),
    "model_context_window_exceeded": ("context_overflow", "the agent's context window is full"),
    "cancelled": ("aborted", "the agent aborted the turn"),
}
# These failures come with any HTTP status, so the message's words decide.
_BY_WORDS_FIRST: dict[FailureReason, str] = {
    "context_overflow": r"(prompt|input) is too long|context[ _](window|length|limit)",
    "billing": r"credit balance|billing.error|payment required|insufficient.(funds|credit|quota)",
    "max_tokens": r"output token maximum",
    "session_expired": r"no conversation found|session.{0,60}not found",
}
_BY_STATUS: dict[int, FailureReason] = {
    **dict.fromkeys([401, 403], "auth"),
    **dict.fromkeys([400, 422], "format"),
    **dict.fromkeys([408, 504], "timeout"),
    **dict.fromkeys([503, 529], "overloaded"),
    402: "billing",
    404: "model_not_found",
    410: "session_expired",
    413: "context_overflow",
    429: "rate_limit",
}
_BY_WORDS: dict[FailureReason, str] = {
    "rate_limit": r"rate.?limit|too many requests|usage limit|\b429\b",
    "overloaded": r"overloaded|\b(503|529)\b",
    "auth": r"api.?key|unauthori[sz]ed|authenticat|not logged in|/login|\b40[13]\b",
    "billing": r"billing",
    "session_expired": r"session.{0,60}expired",
    "model_not_found": r"model.{0,80}(not.?found|not exist)|(unknown|invalid) model",
    "server_error": r"internal server error|bad gateway|api error: 5\d\d",
    "timeout": r"timed out",
    "format": r"invalid.request|error parsing|answer is malformed",
}
# A message can be as long as a line, and the worker's loop waits for the search.
SEARCHED = 64 * 1024


def explain_stop(stop_reason: str | None) -> tuple[FailureReason | None, str | None]:
    """The failure and its message, if the agent stopped before it had finished."""
    return _STOPS.get(stop_reason, (None, None))


def classify(text: str, status: int | None) -> FailureReason:
    text = text[:SEARCHED].lower()

    def by_words(patterns: dict[FailureReason, str]) -> FailureReason | None:
        return next((kind for kind, words in patterns.items() if re.search(words, text)), None)

    by_status = _BY_STATUS.get(status or 0) or ("server_error" if (status or 0) >= 500 else None)
    return by_words(_BY_WORDS_FIRST) or by_status or by_words(_BY_WORDS) or "unknown"
