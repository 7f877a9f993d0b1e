"""The line splitter and the agents' dialects, under conversations that are almost right."""

import json
from itertools import pairwise

import hiredis
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from farhand_protocol.model.answers import Answer
from farhand_protocol.model.spec import Spec
from farhand_protocol.store.worker import Seat
from farhand_worker.sessions.activity import shorten
from farhand_worker.sessions.dialects.acp import Acp
from farhand_worker.sessions.dialects.base import (
    AskPermission,
    Delta,
    Done,
    Send,
    Spent,
    ToolEnded,
    ToolStarted,
    WakeAfter,
    Withdrawn,
)
from farhand_worker.sessions.dialects.claude import Claude
from farhand_worker.sessions.dialects.values import BadOutput
from farhand_worker.sessions.failures import classify
from farhand_worker.sessions.lines import Lines
from tests.fuzz.strategies import altered, as_json, near, peak_memory

LIMIT = 2**20


def read(pieces, limit):
    lines, messages = Lines(), []
    try:
        for piece in pieces:
            for message in lines.feed(piece, limit):
                messages.append(json.dumps(message))
    except BadOutput as error:
        messages.append(str(error))
    return messages


@given(
    st.lists(near({"a": ["é", 1]}) | st.binary(max_size=8), max_size=5).map(b"\n".join),
    st.lists(st.integers(0, 100)),
    st.sampled_from([20, LIMIT]),
)
def test_lines_do_not_depend_on_where_reads_end(data, cuts, limit):
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert read(pieces, limit) == read([data], limit)


def test_endless_line_takes_no_more_memory_than_the_limit():
    pieces = [b"x" * 65536] * 1000
    assert read(pieces, LIMIT) == ["printed a line of more than 1 MiB"]
    assert peak_memory(read, pieces, LIMIT) < 2 * LIMIT


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b" \t"])
def test_huge_integer_does_not_cost_the_line(start):
    assert read([start + b'{"a": 1, "b": %s}\r\n' % (b"9" * 5000)], LIMIT) == [
        '{"a": 1, "b": Infinity}'
    ]


def strict_json(value):
    return json.dumps(value, allow_nan=False)


class Conversation(RuleBasedStateMachine):
    """Plays the session. Whatever a dialect hands on must be fit for Redis, argv and JSON."""

    @initialize(resumes=st.booleans())
    def start(self, resumes):
        self.seat = Seat("key", "host", resumes, "old" if resumes else None, 0.25 * resumes)
        self.launch()
        self.begin()

    def launch(self):
        self.dialect, self.lines = self.make_dialect(), Lines()
        self.sent, self.asked, self.in_turn = [], [], False
        Spec(argv=self.dialect.command(["agent"]))
        self.act(self.dialect.open())

    def store(self):
        session_id, cost = self.dialect.session_id, self.dialect.total_cost
        hiredis.pack_command(("HSET", session_id or "", "" if cost is None else cost))
        assert cost is None or 0 <= cost <= 1e12
        self.seat = Seat("key", "host", True, session_id, cost or 0)

    def act(self, actions):
        for action in actions:
            match action:
                case Send(data=data):
                    assert data.index(b"\n") == len(data) - 1
                    self.sent.append(json.loads(data, parse_constant=pytest.fail))
                case Delta(text=text):
                    assert (type(text), self.in_turn) == (str, True)
                case AskPermission(tool=tool, input=given):
                    assert type(tool) is str
                    strict_json(given)
                    self.asked.append(action.request)
                case ToolStarted(id=name, tool=tool, input=given):
                    assert type(name) is type(tool) is str
                    strict_json(shorten(given, 20)).encode()
                case ToolEnded(id=name, text=text):
                    assert type(name) is type(text) is str
                case Spent(cost=cost):
                    assert self.dialect.other_currency if cost is None else 0 <= cost <= 1e12
                case Withdrawn(request=request):
                    self.asked = [each for each in self.asked if each is not request]
                case WakeAfter():
                    self.act(self.dialect.wake())
                case Done():
                    self.end_turn(action)

    def end_turn(self, done):
        answer = done.answer
        stored = strict_json(msgspec.to_builtins(answer))
        assert msgspec.convert(json.loads(stored), Answer).cost == answer.cost
        assert answer.cost is None or answer.cost >= 0
        assert answer.status is None or 100 <= answer.status <= 599
        assert classify(done.error or "", answer.status)
        self.in_turn = False
        self.store()
        if done.is_fatal:
            self.launch()

    def hear(self, line):
        try:
            for message in self.lines.feed(line + b"\n", LIMIT):
                self.act(self.dialect.feed(message))
        except BadOutput as error:
            assert str(error).isprintable()  # noqa: PT017
            self.crash()

    @precondition(lambda self: not self.in_turn)
    @rule()
    def begin(self):
        self.in_turn = True
        self.act(self.dialect.begin("text"))

    @rule(data=st.data())
    def hear_a_good_message(self, data):
        self.hear(as_json(data.draw(st.sampled_from(self.messages()))))

    @rule(data=st.data())
    def hear_an_odd_message(self, data):
        self.hear(as_json(data.draw(st.sampled_from(self.messages()).flatmap(altered))))

    @rule(data=st.data())
    def hear_an_odd_reply(self, data):
        self.hear(as_json(data.draw(altered(self.messages()[0]))))

    @rule(data=st.data())
    def hear_a_broken_line(self, data):
        self.hear(data.draw(st.sampled_from(self.messages()).flatmap(near)))

    @precondition(lambda self: self.asked)
    @rule(allowed=st.booleans())
    def permit(self, allowed):
        self.act(self.dialect.permit(self.asked.pop(), allowed))
        assert allowed or "allow" not in self.verdict(self.sent[-1])

    @precondition(lambda self: self.in_turn)
    @rule()
    def interrupt(self):
        self.act(self.dialect.interrupt())

    @precondition(lambda self: self.in_turn)
    @rule()
    def steer(self):
        self.act(self.dialect.steer("more"))

    def crash(self):
        self.store()
        self.launch()

    def teardown(self):
        """After all that, a new process that behaves gets through a turn."""
        if hasattr(self, "dialect"):
            self.crash()
            self.begin()
            for _ in range(3):
                self.hear(as_json(self.messages()[0]))
            assert not self.in_turn


class ClaudeConversation(Conversation):
    def make_dialect(self):
        dialect = Claude(None, self.seat)
        assert not (self.seat.agent_id or "").startswith("-")
        return dialect

    def verdict(self, answer):
        return answer["response"]["response"]["behavior"]

    def messages(self):
        """The first is the one that a turn waits for."""
        turn = next((each["uuid"] for each in reversed(self.sent) if "uuid" in each), "none")
        result = {"type": "result", "session_id": "s", "user_message_uuid": turn}
        figures = {"usage": {"n": 1}, "total_cost_usd": 0.5, "stop_reason": "end_turn"}
        failed = {"is_error": True, "errors": ["No conversation found"], "subtype": "error"}
        request = {"subtype": "can_use_tool", "tool_name": "Bash", "input": {"command": "ls"}}
        use = {"type": "tool_use", "id": "t", "name": "Bash", "input": {"a": ["b"]}}
        used = {"type": "tool_result", "tool_use_id": "t", "content": [{"text": "a"}]}
        usage = {"request_id": "farhand-cost", "response": {"session": {"total_cost_usd": 0.75}}}
        return [
            result | figures | {"result": "text", "api_error_status": None},
            result | failed | {"api_error_status": 429, "user_message_uuids": [turn]},
            result | failed | {"startup_failure_reason": "x"},
            {"type": "system", "subtype": "init", "session_id": "s"},
            {"type": "user", "uuid": turn},
            {"type": "stream_event", "event": {"type": "message_start"}},
            {"type": "stream_event", "event": {"delta": {"text": "a"}}},
            {"type": "control_request", "request_id": "r", "request": request},
            {"type": "control_cancel_request", "request_id": "r"},
            {"type": "assistant", "message": {"content": [use]}},
            {"type": "user", "message": {"content": [used]}},
            {"type": "control_response", "response": usage},
            {"type": "control_request", "request_id": "r", "request": {"subtype": "other"}},
        ]


class AcpConversation(Conversation):
    def make_dialect(self):
        return Acp("/", self.seat.agent_id, self.seat.cost, self.seat.had_context)

    def verdict(self, answer):
        return answer["result"]["outcome"].get("optionId", "")

    def messages(self):
        """The first is the one that a turn waits for."""
        call = next(each for each in reversed(self.sent) if {"id", "method"} <= each.keys())
        logins = [{"id": "key"}]
        result = {
            "initialize": {"agentCapabilities": {"loadSession": True}, "authMethods": logins},
            "authenticate": {},
            "session/new": {"sessionId": "s"},
            "session/load": {},
            "session/prompt": {"stopReason": "end_turn", "usage": {"n": 1}},
        }[call["method"]]
        options = [{"kind": kind, "optionId": kind} for kind in ("allow_once", "reject_once")]
        asking = {"toolCall": {"title": "Edit", "rawInput": {"path": "a"}}, "options": options}
        updates = [
            {"sessionUpdate": "usage_update", "cost": {"amount": 0.5}},
            {"sessionUpdate": "agent_message_chunk", "content": {"text": "a"}},
            {"sessionUpdate": "tool_call", "toolCallId": "t", "title": "Edit", "rawInput": [1]},
            {"sessionUpdate": "tool_call_update", "toolCallId": "t", "status": "failed"}
            | {"content": [{"content": {"text": "a"}}], "rawOutput": {"a": 1}},
        ]
        return [
            {"id": call["id"], "result": result},
            {"id": call["id"], "error": {"code": -32000, "message": "auth", "data": {"a": 1}}},
            {"id": 7, "method": "session/request_permission", "params": asking},
            {"id": 8, "method": "fs/read_text_file"},
            *({"method": "session/update", "params": {"update": each}} for each in updates),
        ]


TestClaude, TestAcp = ClaudeConversation.TestCase, AcpConversation.TestCase
# A conversation is many messages, so fewer of them take as long as the other tests do.
TestClaude.settings = TestAcp.settings = settings(
    max_examples=settings().max_examples // 3, stateful_step_count=25
)
