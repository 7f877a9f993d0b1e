"""Steering an agent that is at work, limiting its cost, and ending it."""

import json
import os
import uuid

import pytest

from farhand import (
    InvalidInput,
)
from tests.support.agents import FAKE, failure, question_of, story
from tests.support.waiting import wait_for_output


class TestSteering:
    def test_a_message_joins_the_running_turn(self, agent, tmp_path):
        job = agent.submit(f"gate {tmp_path}/open")
        wait_for_output(job, b"thinking")
        assert agent.submit("more", steer=True).id == job.id
        (tmp_path / "open").touch()
        assert (job.turn().text, job.turn().cost) == ("you said more", 0.5)
        assert story(job)[1:3] == ["thinking", "> more"]
        assert agent.ask("idle", steer=True).id != job.id

    def test_acp_is_prompted_again(self, acp):
        wait_for_output(job := acp.submit("hang"), b"so far")
        turn = acp.ask("more", steer=True)
        assert (turn.id, turn.text.endswith("late\n\nso far: hang more")) == (job.id, True)

    def test_acp_first_finishes_its_tool(self, acp, tmp_path):
        job = acp.submit("edit", permissions="wait")
        question_of(acp)
        acp.submit("more", steer=True)
        acp.approve()
        assert job.turn().text.endswith("so far: edit more")
        assert (tmp_path / "outcome").read_text() == "selected"

    def test_a_budget_lasts_until_it_is_raised(self, agent, fleet):
        agent.ask("one", max_cost=0.5)
        fleet.session(agent.key).ask("two")
        fleet.job(agent.status().job).kill()
        error = failure(agent, "three")
        assert (error.reason, "spent $0.5, and its --max-cost is $0.5" in str(error)) == (
            "max_cost",
            True,
        )
        assert agent.ask("history", max_cost=1).text == "one two"
        assert (agent.status().cost, agent.status().max_cost) == (0.75, 1)

    def test_a_budget_stops_a_running_turn(self, acp):
        error = failure(acp, "spend", max_cost=2)
        assert (error.reason, error.turn.cost, acp.status().cost) == ("max_cost", 3, 3)

    def test_yen_are_not_dollars(self, acp):
        turn = acp.ask("yen")
        assert (turn.cost, acp.status().cost) == (None, None)
        assert turn.usage["cost"] == {"amount": 150, "currency": "JPY"}

    def test_a_budget_that_cannot_be_checked_stops_the_session(self, acp):
        error = failure(acp, "spend GBP", max_cost=4)
        assert (error.reason, "counts its cost in GBP" in str(error)) == ("max_cost", True)
        assert failure(acp, "never").reason == "max_cost"
        assert acp.ask("on", max_cost=float("inf")).text == "so far: spend GBP on"
        assert acp.status().max_cost is None

    def test_a_failed_turn_is_paid_for_once(self, acp):
        assert failure(acp, "waste").turn.cost == 2
        assert (acp.ask("hi").cost, acp.status().cost) == (0, 2)

    def test_result_refuses_what_is_no_turn_without_waiting(self, agent, cli):
        agent.ask("hi")
        assert b"is not a turn" in cli("session", "result", agent.status().job).stderr
        assert b"is a session" in cli("session", "result", agent.key).stderr

    def test_result_tells_a_terminal_that_the_turn_waits_for_permission(self, agent, cli):
        job = agent.submit("tool", permissions="wait")
        screen, terminal = os.openpty()
        with open(screen, "rb") as lines, open(terminal, "wb") as stderr:
            watched = cli.start("session", "result", job.id, stderr=stderr)
            assert any(b"it waits for permission to use Bash" in line for line in lines)
            agent.approve()
            assert (watched.communicate()[0], watched.returncode) == (b"allow\n", 0)

    def test_result_tells_a_script_too(self, agent, cli):
        scripted = cli.start("session", "result", agent.submit("tool").id)
        assert b"it waits for permission to use Bash" in scripted.stderr.readline()
        agent.deny()
        assert scripted.communicate() == (b"deny\n", b"")

    def test_close_by_tag(self, fleet, cli, key, tmp_path):
        tags, keys = {"run": uuid.uuid4().hex}, [f"{key}-{n}" for n in range(3)]
        for each in keys:
            fleet.session(each, FAKE, cwd=tmp_path).ask("hi", tags=tags)
        fleet.session(keys[0]).close()
        fleet.shell(keys[0]).run("true")  # Another session, under the same key.
        done = cli("session", "close", "--tag", f"run={tags['run']}", "--json")
        assert json.loads(done.stdout) == keys[1:]
        assert [fleet.session(each).close() for each in keys] == [True, False, False]
        assert cli("session", "close").returncode == 125

    @pytest.mark.parametrize(
        "options",
        [
            {"permissions": "yes"},
            {"max_cost": 0},
            {"max_cost": float("nan")},
            {"max_cost": "5"},
            {"keep_context": True, "fresh": True},
            {"steer": True, "fresh": True},
            {"steer": "yes"},
        ],
    )
    def test_bad_options(self, agent, options):
        with pytest.raises(InvalidInput):
            agent.ask("hi", **options)
        assert agent.status() is None
