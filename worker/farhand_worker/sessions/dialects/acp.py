"""The Agent Client Protocol, as a client that offers neither files nor terminals."""

from collections.abc import Callable

from farhand_protocol.model.answers import Answer
from farhand_worker.sessions.dialects.acp_tools import ToolCalls, tool_name
from farhand_worker.sessions.dialects.base import (
    Action,
    AskPermission,
    ContextLost,
    Delta,
    Dialect,
    Done,
    Message,
    Spent,
    WakeAfter,
    Withdrawn,
    send,
)
from farhand_worker.sessions.dialects.values import (
    BadOutput,
    as_text,
    check_passable,
    field,
    read_cost,
    read_session_id,
    read_stop_reason,
    read_usage,
)
from farhand_worker.sessions.failures import classify, explain_stop

_VERSION = 1
_MAY_PASS = {"auth", "billing", "rate_limit", "overloaded", "server_error", "timeout"}
_NO_SUCH_METHOD, _AUTH_REQUIRED = -32601, -32000
# Some agents replay a conversation only after they have said that it is loaded. The prompt waits
# this many seconds for such a replay to begin, and then until it has paused for so long.
_REPLAY_BEGINS, _REPLAY_PAUSES = 1.0, 0.25
_MOST_LOGINS = 8
_LONGEST_CURRENCY = 200


class Acp(Dialect):
    def __init__(self, cwd: str, resume: str | None, cost: float, had_context: bool) -> None:
        self._place = {"cwd": cwd, "mcpServers": []}
        self.session_id, self.total_cost = resume, cost or None
        self._had_context = had_context
        self._calls = 0
        self._on_response: Callable[[Message], list[Action]] | None = None
        self._is_ready = self._is_prompted = self._is_abandoned = False
        self._text: str | None = None
        self._deltas: list[str] = []
        self._cost_before = cost
        self._other_cost: Message = {}  # For `usage`, if the cost is not in US dollars.
        self._has_replayed = self._awaits_replay = False
        self._logins: list[str] = []  # The ways to authenticate that have yet to be tried.
        self._tools = ToolCalls()
        self._requests: list[Message] = []  # For permission.
        self._steering: list[str] = []
        self._is_cancelled = False
        self._message_id: object = None  # Of the last text. A tool call ends a message too.

    @property
    def conversation(self) -> str | None:
        return self.session_id if self._is_ready else None

    def open(self) -> list[Action]:
        hello = {"protocolVersion": _VERSION, "clientCapabilities": {}}
        return [self._call("initialize", hello, self._on_initialized)]

    def begin(self, text: str) -> list[Action]:
        self._text, self._deltas, self._is_abandoned, self._steering = text, [], False, []
        return self._prompt()

    def steer(self, text: str) -> list[Action]:
        """The protocol has no such call. So once no tool runs, the prompt makes way for another."""
        if self._text is not None:
            self._text += f"\n\n{text}"
            return []
        self._steering.append(text)
        return self._make_way()

    def wake(self) -> list[Action]:
        self._awaits_replay, self._is_ready = False, True
        return self._prompt()

    def feed(self, message: Message) -> list[Action]:
        match message:
            case {"method": "session/update", "params": {"update": dict() as update}}:
                return self._on_update(update)
            case {"method": _, "id": _}:
                return self._on_request(message)
            case {"id": self._calls} if self._on_response:
                on_response, self._on_response = self._on_response, None
                return on_response(message)
        return []

    def interrupt(self) -> list[Action]:
        self._is_abandoned = True  # Before its prompt it ends with the handshake, or by a kill.
        return self._cancel() if self._is_prompted else []

    def permit(self, request: Message, allowed: bool) -> list[Action]:
        self._requests = [each for each in self._requests if each is not request]
        # Never an `_always` option, which would also answer questions that nobody has seen.
        chosen = _option(request, "allow_once" if allowed else "reject_once")
        outcome = (
            {"outcome": "cancelled"}
            if chosen is None
            else {"outcome": "selected", "optionId": chosen}
        )
        return [_send(id=request["id"], result={"outcome": outcome})]

    def _make_way(self) -> list[Action]:
        is_due = self._steering and self._is_prompted and not self._is_cancelled
        return self._cancel() if is_due and not (self._tools or self._requests) else []

    def _cancel(self) -> list[Action]:
        requests, self._requests, self._is_cancelled = self._requests, [], True
        actions = [_send(method="session/cancel", params={"sessionId": self.session_id})]
        for request in requests:
            cancelled = _send(id=request["id"], result={"outcome": {"outcome": "cancelled"}})
            actions += [cancelled, Withdrawn(request)]
        return actions

    def _on_initialized(self, response: Message) -> list[Action]:
        if "error" in response:
            return [self._failure(response, is_fatal=True)]
        self._logins = _ways_to_log_in(response.get("result"))
        abilities = field(response.get("result"), "agentCapabilities", dict)
        if field(abilities, "loadSession", bool):
            method = "session/load"
        elif field(field(abilities, "sessionCapabilities", dict), "resume", dict) is not None:
            method, self._has_replayed = "session/resume", True  # It replays nothing.
        else:
            self.can_resume = False
            return self._start_afresh()
        if not self.session_id:
            return self._start_afresh()
        return [self._call(method, self._place | {"sessionId": self.session_id}, self._on_loaded)]

    def _on_loaded(self, response: Message) -> list[Action]:
        if "error" not in response:
            self._awaits_replay = not self._has_replayed
            return [WakeAfter(_REPLAY_BEGINS)] if self._awaits_replay else self.wake()
        # Agents have no one way to say that a session is unknown, so other errors count as that.
        failure = self._failure(response, is_fatal=True)
        may_pass = classify(failure.error or "", failure.answer.status) in _MAY_PASS
        return [failure] if may_pass else self._start_afresh()

    def _start_afresh(self) -> list[Action]:
        self.session_id, self.total_cost, self._cost_before = None, None, 0
        lost: list[Action] = [ContextLost()] if self._had_context else []
        return [*lost, self._call("session/new", self._place, self._on_created)]

    def _on_created(self, response: Message) -> list[Action]:
        self.session_id = read_session_id(response.get("result"), "sessionId")
        self._is_ready = self.session_id is not None
        return self._prompt() if self._is_ready else [self._failure(response, is_fatal=True)]

    def _prompt(self) -> list[Action]:
        if self._text is None or not self._is_ready:
            return []
        if self._is_abandoned:
            self._text = None
            return [Done(Answer())]
        prompt = {"sessionId": self.session_id, "prompt": [{"type": "text", "text": self._text}]}
        self._text, self._is_prompted, self._is_cancelled = None, True, False
        self._tools, self._message_id = ToolCalls(), object()
        return [self._call("session/prompt", prompt, self._on_answered)]

    def _on_update(self, update: Message) -> list[Action]:
        match update:
            case {"sessionUpdate": "usage_update", "cost": dict() as cost}:
                return self._on_cost(cost)
            case {"sessionUpdate": str() as kind} if not self._is_prompted:
                # Loading a session replays its messages.
                if kind.endswith("_chunk") or kind.startswith("tool_call"):
                    self._has_replayed = True
                    return [WakeAfter(_REPLAY_PAUSES)] if self._awaits_replay else []
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str() as text}}:
                named = field(update, "messageId", str)
                is_new, self._message_id = named != self._message_id, named
                self._deltas.append("\n\n" * (is_new and bool(self._deltas)) + text)
                return [Delta(self._deltas[-1])]
            case {"sessionUpdate": "tool_call" | "tool_call_update" as kind}:
                self._message_id = object() if kind == "tool_call" else self._message_id
                return [*self._tools.update(update)[1], *self._make_way()]
        return []

    def _on_cost(self, cost: Message) -> list[Action]:
        if (amount := read_cost(cost.get("amount"))) is None:
            return []
        currency = (field(cost, "currency", str) or "an unnamed currency")[:_LONGEST_CURRENCY]
        if currency.upper() == "USD":
            self.total_cost = amount
            return [Spent(self._own_cost() or 0)] if self._is_prompted else []
        if not amount:
            return []
        self.other_currency = currency
        self._other_cost = {"cost": {"amount": amount, "currency": currency}}
        return [Spent(None)] if self._is_prompted else []

    def _on_request(self, request: Message) -> list[Action]:
        number = check_passable(request["id"], "a request's id")
        if request["method"] != "session/request_permission":
            error = {"code": _NO_SUCH_METHOD, "message": "Method not found"}
            return [_send(id=number, error=error)]
        change = field(request.get("params"), "toolCall", dict) or {}
        call, actions = self._tools.update(change, is_needed=True)
        if not (tool := tool_name(call)):
            raise BadOutput("asked for permission without naming a tool")
        given = check_passable(call.get("rawInput"), "a tool's input")
        if self._is_cancelled:
            return [_send(id=number, result={"outcome": {"outcome": "cancelled"}})]
        self._requests.append(request)
        can_allow_once = _option(request, "allow_once") is not None
        return [*actions, AskPermission(request, tool, given, can_allow_once)]

    def _own_cost(self) -> float | None:
        total, before = self.total_cost, self._cost_before
        return None if total is None else round(total - before if total >= before else total, 10)

    def _on_answered(self, response: Message) -> list[Action]:
        self._is_prompted, result = False, field(response, "result", dict)
        if self._steering and not self._is_abandoned and (result or self._is_cancelled):
            self._text, self._steering = "\n\n".join(self._steering), []
            return self._prompt()
        cost, self._cost_before = self._own_cost(), self.total_cost or 0
        if result is None:
            return [self._failure(response, is_fatal=False)]
        answer = Answer(
            text="".join(self._deltas),
            usage=read_usage(result) | self._other_cost,
            cost=cost,
            stop_reason=read_stop_reason(result, "stopReason"),
        )
        reason, error = explain_stop(answer.stop_reason)
        return [Done(answer, error, reason=reason)]

    def _failure(self, response: Message, *, is_fatal: bool) -> Done:
        error = field(response, "error", dict) or {"message": "its answer is malformed"}
        text = " ".join(filter(None, (as_text(error.get(name)) for name in ("message", "data"))))
        status = 401 if _needs_login(response) else None
        return Done(
            Answer(text="".join(self._deltas), status=status), text or "error", is_fatal=is_fatal
        )

    def _call(
        self, method: str, params: Message, on_response: Callable[[Message], list[Action]]
    ) -> Action:
        """If the agent wants a login first, each way that it offers is tried."""

        def check(response: Message) -> list[Action]:
            if not (_needs_login(response) and self._logins) or self._is_abandoned:
                return on_response(response)

            def go_on(login: Message) -> list[Action]:
                has_failed = "error" in login or self._is_abandoned
                return check(response) if has_failed else [self._call(method, params, on_response)]

            return [self._send_call("authenticate", {"methodId": self._logins.pop(0)}, go_on)]

        return self._send_call(method, params, check)

    def _send_call(
        self, method: str, params: Message, on_response: Callable[[Message], list[Action]]
    ) -> Action:
        self._calls, self._on_response = self._calls + 1, on_response
        return _send(id=self._calls, method=method, params=params)


def _option(request: Message, kind: str) -> str | None:
    """The id of the option of this kind in a request for permission."""
    options = field(request["params"], "options", list) or []
    ids = (field(each, "optionId", str) for each in options if field(each, "kind", str) == kind)
    return next(ids, None)


def _needs_login(response: Message) -> bool:
    """JSON-RPC servers also use this code for any error, so its words may say otherwise."""
    error = field(response, "error", dict)
    if field(error, "code", int) != _AUTH_REQUIRED:
        return False
    return classify(field(error, "message", str) or "", None) in ("auth", "unknown")


def _ways_to_log_in(hello: object) -> list[str]:
    """Those by a key come first, since the others may wait for a browser."""
    offered = (field(hello, "authMethods", list) or [])[:_MOST_LOGINS]
    names = [field(each, "id", str) for each in offered if field(each, "type", str) != "terminal"]
    return sorted(filter(None, names), key=lambda name: "key" not in name.lower())


def _send(**fields: object) -> Action:
    return send({"jsonrpc": "2.0", **fields})
