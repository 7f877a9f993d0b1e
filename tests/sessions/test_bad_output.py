"""Whatever an agent prints costs one turn at most."""

import json
import threading

import pytest

from farhand import Heartbeat, TurnError
from tests.support.agents import FAKE

DEEP, TOO_DEEP = ("[" * depth + "]" * depth for depth in (500, 100_000))
BAD_IDS = [
    (r'"a\udc80"', "not UTF-8"),
    (r'"a\u0000b"', "control character"),
    (f'"{"a" * 200_000}"', "over the limit"),
    ("[1]", "must be a string"),
]
BAD_COSTS = ["true", "NaN", "Infinity", "-1", "1e300", "9" * 400, "9" * 5000, '"1"']


@pytest.fixture
def claude(fleet, key, tmp_path):
    return fleet.session(key, FAKE, cwd=tmp_path)


@pytest.fixture
def script(tmp_path):
    """Writes what the agent is to print, and returns the file's name."""

    def write(text, name="odd"):
        (tmp_path / name).write_text(text)
        return name

    return write


def refusal(agent, text, **options):
    with pytest.raises(TurnError) as caught:
        agent.ask(text, timeout=30, **options)
    assert (caught.value.reason, caught.value.status) == ("format", 400)
    return str(caught.value)


def claude_request(tool='"Bash"', given="{}", number='"r"', subtype="can_use_tool"):
    request = f'{{"subtype": "{subtype}", "tool_name": {tool}, "input": {given}}}'
    return f'{{"type": "control_request", "request_id": {number}, "request": {request}}}'


def acp_request(tool='"Edit"', given="{}", number='"r"'):
    params = f'{{"toolCall": {{"title": {tool}, "rawInput": {given}}}}}'
    return f'{{"method": "session/request_permission", "id": {number}, "params": {params}}}'


def bad_requests(request):
    return [
        (request(tool="null"), "without naming a tool"),
        (request(tool='{"a": []}'), "without naming a tool"),
        (request(given=DEEP), "input that is nested more than 100 deep"),
        (request(given="[1e999]"), "not finite"),
        (request(number="NaN"), "id that holds a number that is not finite"),
        (request(given=TOO_DEEP), "nested too deeply"),
        (request(given=f'"{"x" * 2**24}"'), "16 MiB of permission requests"),
        ("\n".join([request()] * 5000), "more than 256 permissions"),
    ]


def test_bad_session_id_from_claude_ends_only_that_turn(claude, script):
    first = claude.ask("a")
    for value, cause in [*BAD_IDS, ('"--help"', "starts with '-'")]:
        init = f'{{"type": "system", "subtype": "init", "session_id": {value}}}'
        assert cause in refusal(claude, f"odd {script(init)}")
        assert cause in refusal(claude, "ends " + script(f'"session_id": {value}'))
    after = claude.ask("history")
    assert (after.text[:5], after.session_id) == ("a odd", first.session_id)
    assert not after.context_lost


def test_bad_session_id_is_not_stored(claude, script):
    init = r'{"type": "system", "subtype": "init", "session_id": "a\udc80"}'
    assert "session id" in refusal(claude, f"odd {script(init)}")
    assert claude.status().session_id.isascii()
    assert claude.ask("b").text == "you said b"


@pytest.mark.slow
def test_bad_session_id_from_acp_ends_only_that_turn(acp, script):
    for value, cause in [*BAD_IDS[:3], ("null", "malformed")]:
        script(f'{{"id": 2, "result": {{"sessionId": {value}}}}}', "created")
        assert cause in refusal(acp, "a")
        assert acp.status().session_id is None
    assert acp.ask("b").text == "so far: b"


def test_odd_figures_from_claude_are_dropped(claude, script):
    pid = claude.ask("a").pid
    for fields in [
        *(f'"total_cost_usd": {cost}' for cost in BAD_COSTS),
        *(f'"usage": {{"n": {value}}}' for value in ("NaN", DEEP)),
        f'"stop_reason": "{"x" * 2000}"',
    ]:
        turn = claude.ask(f"ends {script(fields)}", timeout=30)
        assert (turn.text, turn.cost, turn.usage, turn.stop_reason) == ("ended", None, {}, None)
    for status in ("true", "-1", "9" * 30):
        with pytest.raises(TurnError) as caught:
            claude.ask("ends " + script(f'"is_error": true, "api_error_status": {status}'))
        assert (caught.value.reason, caught.value.status) == ("unknown", None)
    after = claude.ask("b")  # The fake's total rises by 0.25 a turn, and 15 have not been counted.
    assert (after.pid, after.cost) == (pid, 3.75)


def test_odd_costs_from_acp_are_dropped(acp, script):
    def cost_with(amount):
        cost = f'{{"amount": {amount}, "currency": "USD"}}'
        update = f'{{"sessionUpdate": "usage_update", "cost": {cost}}}'
        script(f'{{"method": "session/update", "params": {{"update": {update}}}}}')
        return acp.ask("odd").cost

    assert [cost_with(amount) for amount in BAD_COSTS] == [None] * len(BAD_COSTS)
    assert cost_with("0.5") == 0.5


def test_bad_requests_from_claude(claude, script):
    for lines, cause in bad_requests(claude_request):
        assert cause in refusal(claude, f"asks {script(lines)}")
    assert claude.ask("tool", on_permission=lambda _: True).text == "allow"


@pytest.mark.slow
def test_bad_requests_from_acp(acp, script):
    for lines, cause in bad_requests(acp_request):
        script(lines)
        assert cause in refusal(acp, "odd")
    assert acp.ask("tool", on_permission=lambda _: True).text == "allow_once"


def test_agent_that_never_reads_its_answers(claude, script):
    request = claude_request(subtype="other", number=f'"{"x" * 100_000}"')
    assert "without reading the answers" in refusal(claude, f"nags {script(request)}")
    assert claude.ask("a").text == "you said a"


def test_tool_whose_name_is_not_utf8_can_be_asked_about(claude, script):
    asked, answer = [], threading.Event()

    def on_permission(request):
        asked.append(request.tool)
        return answer.wait(30)

    request = script(claude_request(tool=r'"a\udc80"'))
    job = claude.submit(f"asks {request}", on_permission=on_permission)
    next(event for event in job.events(follow=True) if isinstance(event, Heartbeat) and asked)
    assert "permission to use a?" in json.dumps(job.why().to_dict())
    answer.set()
    assert ('"allow"' in job.turn().text, asked) == (True, ["a\udc80"])


BROKEN_DIALECT = """
import sys

if "worker" in sys.orig_argv:
    from farhand_worker.sessions.dialects.claude import Claude

    feed = Claude.feed
    Claude.feed = lambda self, message: 1 / 0 if "bug" in message else feed(self, message)
    Claude.permit = lambda *_: {}["bug"]
"""


def test_exception_out_of_a_dialect_ends_only_that_turn(cluster, script, tmp_path):
    script(BROKEN_DIALECT, "sitecustomize.py")
    worker = cluster.worker(env={"PYTHONPATH": str(tmp_path)})
    agent = cluster.fleet.session("k", FAKE, cwd=tmp_path)
    assert "ZeroDivisionError" in refusal(agent, "odd " + script('{"bug": 1}'))
    assert "KeyError" in refusal(agent, "tool")
    assert agent.ask("history").text == "odd odd tool"
    assert "could not be handled" in worker.log
