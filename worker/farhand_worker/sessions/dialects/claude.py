"""Claude Code's stream-json."""

import uuid
from enum import Enum, auto

from farhand_protocol.model.agent_flags import has_flag, with_long_flags, without_flags
from farhand_protocol.model.answers import Answer, FailureReason
from farhand_protocol.store.worker import Seat
from farhand_worker.sessions.dialects.base import (
    Action,
    AskPermission,
    ContextLost,
    Delta,
    Dialect,
    Done,
    Message,
    Spent,
    ToolEnded,
    ToolStarted,
    Withdrawn,
    send,
)
from farhand_worker.sessions.dialects.values import (
    BadOutput,
    as_text,
    check_passable,
    field,
    informative,
    read_cost,
    read_session_id,
    read_status,
    read_stop_reason,
    read_text,
    read_usage,
)
from farhand_worker.sessions.failures import classify, explain_stop

_NEEDED = [
    ["--input-format", "stream-json"],
    ["--output-format", "stream-json"],
    ["--verbose"],
    ["--include-partial-messages"],
    ["--replay-user-messages"],
    ["--permission-prompt-tool", "stdio"],
]
# The ids of our requests for the cost: that with which a process starts, and that so far.
_FIRST_COST, _COST = "farhand-first-cost", "farhand-cost"
_BY_SUBTYPE: dict[str, FailureReason] = {
    "error_max_turns": "max_turn_requests",
    "error_max_budget_usd": "max_cost",
}


class _Start(Enum):
    AS_GIVEN = auto()  # With the command's own flags.
    RESUMING = auto()
    NOT_FOUND = auto()  # It has said so of the conversation, and is about to exit.
    AFRESH = auto()


class Claude(Dialect):
    def __init__(self, system_prompt: str | None, seat: Seat) -> None:
        self._system_prompt = system_prompt
        self.session_id = seat.agent_id
        self.total_cost: float = seat.cost  # As of the last turn's end.
        self._start = _Start.AFRESH if seat.afresh else _Start.AS_GIVEN
        if seat.agent_id:
            self._start = _Start.RESUMING
        self._is_fresh = seat.fresh
        self._lost_context = seat.had_context and not seat.agent_id
        self._has_started = self._is_conversing = self._has_used_model = self._resumes = False
        # Some versions echo the uuid of our message. One that has done so once always does.
        self._names_messages = self._is_ours = self._interrupted = False
        self._unanswered: dict[str, Message] = {}  # The turn's messages, by uuid.
        self._echoed: set[str] = set()
        self._requests: dict[str, Message] = {}  # For permission.
        self._deltas: list[str] = []
        self._new_paragraph = False

    @property
    def conversation(self) -> str | None:
        return self.session_id if self._is_conversing else None

    def command(self, argv: list[str]) -> list[str]:
        argv = with_long_flags(argv)
        if self._start != _Start.AS_GIVEN:
            argv = without_flags(argv, "--resume", "--session-id", "--continue", "--fork-session")
        elif self._is_fresh:
            argv = without_flags(argv, "--continue")
        if has_flag(argv, "--resume", "--continue"):
            self._lost_context = False  # The caller's own flag resumes a conversation.
        added = [word for flag in _NEEDED if not has_flag(argv, flag[0]) for word in flag]
        # The folder's latest conversation may be another session's, which must not share it.
        if has_flag(argv, "--continue") and not has_flag(argv, "--fork-session"):
            added.append("--fork-session")
        if self._system_prompt is not None:
            added += ["--append-system-prompt", self._system_prompt]
        if self._start == _Start.RESUMING:
            added += ["--resume", str(self.session_id)]
        self._resumes = has_flag([*argv, *added], "--resume", "--continue")
        return [*argv, *added]

    def open(self) -> list[Action]:
        actions: list[Action] = [ContextLost()] if self._lost_context else []
        # Otherwise it resumes with the conversation's first system prompt, and ignores a new one.
        # Not by its flag, at which versions without such snapshots would exit.
        if self._start == _Start.RESUMING:
            actions.append(_request("farhand-hello", "initialize", systemPromptSnapshot=False))
        # It resumes with the total of its last clean exit, which may be above or below ours.
        actions += [_request(_FIRST_COST, "get_usage")] if self._resumes else []
        return [*actions, *map(send, self._unanswered.values())]

    def begin(self, text: str) -> list[Action]:
        self._is_ours, self._interrupted, self._deltas = not self._names_messages, False, []
        self._unanswered, self._echoed = {}, set()
        return self.steer(text)

    def steer(self, text: str) -> list[Action]:
        name = str(uuid.uuid4())
        message: Message = {"type": "user", "message": {"role": "user", "content": text}}
        # Or it reads `@/a/file` without asking. Not always, since this also turns off /commands.
        message |= {"uuid": name, "client_composed": True} if "@" in text else {"uuid": name}
        self._unanswered[name] = message
        return [send(message)]

    def feed(self, message: Message) -> list[Action]:
        match message:
            case {"type": "system", "subtype": "init"}:
                self._has_started = True
                self._note_session_id(message)
            case {"type": "user", "uuid": str() as named} if named in self._unanswered:
                self._names_messages = self._is_ours = True
                self._echoed.add(named)
            case {"type": "assistant" | "user", "message": {"content": list() as blocks}}:
                self._has_used_model = True
                if self._unanswered and self._is_ours:
                    return [action for block in blocks if (action := _on_block(block))]
            case {"type": "stream_event", "event": event} if not message.get("parent_tool_use_id"):
                return self._on_event(event)
            case {"type": "control_request"}:
                return [self._on_request(message)]
            case {"type": "control_cancel_request", "request_id": str() as named}:
                return [Withdrawn(request)] if (request := self._requests.pop(named, None)) else []
            case {"type": "control_response", "response": {"request_id": name, "response": facts}}:
                return self._on_usage(name, field(facts, "session", dict))
            case {"type": "result"}:
                return self._on_result(message)
        return []

    def interrupt(self) -> list[Action]:
        self._interrupted = True
        return [_request(str(uuid.uuid4()), "interrupt", cancel_queued=True)]

    def ask_cost(self) -> list[Action]:
        return [_request(_COST, "get_usage")]

    def permit(self, request: Message, allowed: bool) -> list[Action]:
        self._requests.pop(field(request, "request_id", str), None)
        allow = {"behavior": "allow", "updatedInput": request["request"].get("input")}
        deny = {"behavior": "deny", "message": "Permission was not given."}
        return [_respond(request, "success", response=allow if allowed else deny)]

    def restarts(self) -> bool:
        if self._start != _Start.NOT_FOUND or self._interrupted:
            return False
        self._start, self._lost_context = _Start.AFRESH, True
        self.session_id, self.total_cost = None, 0
        return True

    def _note_session_id(self, message: Message) -> None:
        reported = read_session_id(message, "session_id")
        if reported and reported.startswith("-"):  # After --resume it would be taken for a flag.
            raise BadOutput(f"cannot be resumed: its session id {reported!r:.60} starts with '-'")
        self.session_id, self._is_conversing = reported or self.session_id, True

    def _on_event(self, event: object) -> list[Action]:
        self._has_started = self._has_used_model = True
        if field(event, "type", str) == "message_start":
            self._new_paragraph = bool(self._deltas)
        text = field(field(event, "delta", dict), "text", str)
        if not (text and self._unanswered and self._is_ours):
            return []
        self._deltas.append("\n\n" * self._new_paragraph + text)
        self._new_paragraph = False
        return [Delta(self._deltas[-1])]

    def _on_request(self, message: Message) -> Action:
        name = check_passable(message.get("request_id"), "a request's id")
        request = field(message, "request", dict)
        if field(request, "subtype", str) != "can_use_tool":
            return _respond(message, "error", error="Farhand does not handle this request")
        if not (tool := field(request, "tool_name", str)):
            raise BadOutput("asked for permission without naming a tool")
        given = check_passable(request.get("input"), "a tool's input")
        if isinstance(name, str):
            self._requests[name] = message
        return AskPermission(message, tool, given)

    def _on_usage(self, name: object, session: Message | None) -> list[Action]:
        if (total := read_cost(session and session.get("total_cost_usd"))) is None:
            return []
        if name == _FIRST_COST and not self._has_used_model:
            self.total_cost = total
        return [Spent(self._own_cost(total))] if name == _COST and self._unanswered else []

    def _on_result(self, result: Message) -> list[Action]:
        failed = bool(result.get("is_error"))
        errors = "; ".join(map(as_text, field(result, "errors", list) or []))
        is_resuming = self._start == _Start.RESUMING and not self._has_started
        if failed and is_resuming and classify(errors, None) == "session_expired":
            self._start = _Start.NOT_FOUND
            return []
        if not self._take_answered(result):
            self._deltas.clear()
            return []
        is_fatal = "startup_failure_reason" in result
        self._has_started = self._has_used_model = True
        if not is_fatal:
            self._note_session_id(result)
        total = read_cost(result.get("total_cost_usd"))
        cost = None if total is None else self._own_cost(total)
        if self._unanswered and not (self._interrupted or is_fatal):
            return [] if cost is None else [Spent(cost)]  # It goes on with a steering message.
        self._unanswered, self._requests, text = {}, {}, field(result, "result", str)
        self.total_cost = self.total_cost if total is None else total
        answer = Answer(
            text="".join(self._deltas) if failed or text is None else text,
            usage=read_usage(result),
            cost=cost,
            stop_reason=read_stop_reason(result, "stop_reason"),
            status=read_status(result, "api_error_status"),
        )
        reason, error = explain_stop(answer.stop_reason)
        subtype = as_text(result.get("subtype"))
        if failed or subtype.startswith("error"):  # Some versions set no `is_error` at a limit.
            reason = _BY_SUBTYPE.get(subtype, reason)
            error = text or errors or error or subtype or "the agent reported an error"
        return [Done(answer, error, is_fatal=is_fatal, reason=reason)]

    def _take_answered(self, result: Message) -> bool:
        """False for the result of a turn that a background task has started by itself."""
        named = field(result, "user_message_uuids", list) or [result.get("user_message_uuid")]
        if any(named):
            answered = [name for name in self._unanswered if name in named]
        else:
            answered = list(self._unanswered)[:1] if self._is_ours else []
        for name in {*answered, *self._echoed} if answered else ():
            self._unanswered.pop(name, None)
        return bool(answered)

    def _own_cost(self, total: float) -> float:
        # A version that cannot be asked for its first total may have resumed behind ours.
        return round(total - self.total_cost if total >= self.total_cost else total, 10)


def _on_block(block: object) -> Action | None:
    match block:
        case {"type": "tool_use", "id": str() as call, "name": str() as tool, **rest}:
            return ToolStarted(call, tool, informative(rest.get("input")))
        case {"type": "tool_result", "tool_use_id": str() as call, **rest}:
            return ToolEnded(call, rest.get("is_error") is True, read_text(rest.get("content")))
    return None


def _request(name: str, subtype: str, **fields: object) -> Action:
    request = {"subtype": subtype, **fields}
    return send({"type": "control_request", "request_id": name, "request": request})


def _respond(request: Message, subtype: str, **fields: object) -> Action:
    response = {"subtype": subtype, "request_id": request.get("request_id"), **fields}
    return send({"type": "control_response", "response": response})
