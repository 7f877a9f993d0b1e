"""A turn succeeds only if its agent has finished, and outlasts the terminal that asked for it."""

import json
import os
import signal

import pytest

from tests.support.agents import failure, question_of
from tests.support.shell import Shell
from tests.support.waiting import is_alive, until


@pytest.mark.parametrize("reason", ["refusal", "max_tokens", "max_turn_requests"])
def test_acp_turn_that_stops_early_fails(acp, reason):
    error = failure(acp, f"stop {reason}")
    assert (error.reason, error.turn.stop_reason, error.turn.text) == (reason, reason, "half")
    assert acp.ask("more").text == f"so far: stop {reason} more"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"stop_reason": "refusal"}, "refusal"),
        ({"stop_reason": "max_tokens"}, "max_tokens"),
        ({"stop_reason": "model_context_window_exceeded"}, "context_overflow"),
        ({"subtype": "error_max_turns"}, "max_turn_requests"),
        ({"subtype": "error_max_budget_usd"}, "max_cost"),
        ({"subtype": "error_during_execution"}, "unknown"),
    ],
)
def test_claude_turn_that_stops_early_fails_without_is_error(agent, tmp_path, fields, reason):
    (tmp_path / "fields").write_text(json.dumps(fields)[1:-1])
    assert failure(agent, "ends fields").reason == reason


def test_turn_goes_on_after_hup(agent, fleet, cli, tmp_path):
    agent.ask("one")
    asking = cli.start("session", "ask", agent.key, "gate open")
    assert asking.stdout.read(8) == b"thinking"
    job = fleet.job(agent.status().turn)
    asking.send_signal(signal.SIGHUP)
    assert f"farhand session result {job.id}".encode() in asking.communicate()[1]
    assert asking.returncode == 129
    (tmp_path / "open").touch()
    assert job.turn().text == "through"


def test_turn_goes_on_when_a_write_finds_the_terminal_closed(agent, fleet, cli, tmp_path):
    first = agent.submit("gate first")
    screen, terminal = os.openpty()
    asking = cli.start("session", "ask", agent.key, "gate second", stdout=terminal)
    os.close(terminal)
    until(lambda: (status := agent.status()).turn and status.waiting)
    os.close(screen)
    (tmp_path / "first").touch()
    assert (asking.wait(), first.turn().text) == (129, "through")
    job = fleet.job(agent.status().turn)
    (tmp_path / "second").touch()
    assert job.turn().text == "through"


@pytest.mark.slow
def test_question_stays_open_when_its_terminal_is_closed(agent, fleet, cli, tmp_path):
    agent.ask("one")
    shell = Shell(cli.env, tmp_path)
    shell.start(f"farhand session ask {agent.key} tool")
    shell.expect(r"\[y/N\] ")
    asking = shell.bash.children()
    shell.terminal.ptyproc.fileobj.close()
    until(lambda: not any(map(is_alive, asking)))
    job = fleet.job(agent.status().turn)
    until(lambda: any("waits for permission" in str(each) for each in job.events()))
    agent.approve(question_of(agent))
    assert job.turn().text == "allow"
