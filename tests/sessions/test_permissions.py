"""Who answers an agent's request for permission, and how."""

import asyncio

import pytest
from textual.app import App

from farhand import (
    AsyncClient,
    RequestRefused,
)
from farhand.cli.top import sessions as top
from tests.support.agents import FAKE, failure, question_of, story
from tests.support.shell import Shell
from tests.support.waiting import until


class TestPermissions:
    @pytest.mark.parametrize("policy", ["allow", "deny"])
    def test_a_policy_answers_without_an_asker(self, agent, policy):
        job = agent.submit("tool", permissions=policy)
        assert (job.turn().text, story(job)[1]) == (policy, f"Bash {policy == 'allow'} policy")
        assert agent.ask("tool", permissions=policy).text == policy

    @pytest.mark.parametrize("on_permission", [None, lambda _: 1 / 0])
    def test_a_caller_who_cannot_answer_gets_a_failure(self, agent, fleet, on_permission):
        error = failure(agent, "tool", on_permission=on_permission)
        assert (error.reason, error.status, error.turn.text) == ("no_permission", 403, "deny")
        assert story(fleet.job(error.turn.id))[1] == "Bash False nobody"
        assert agent.ask("history").text == "tool"

    def test_a_script_without_a_terminal_is_told_what_to_give(self, cli, key, tmp_path):
        done = cli("session", "ask", key, "tool", "--cwd", tmp_path, "--", *FAKE)
        assert (done.returncode, b"--permissions allow, deny or wait" in done.stderr) == (1, True)

    def test_detach_waits_for_an_answer(self, fleet, cli, key, tmp_path):
        done = cli("session", "ask", key, "tool", "--detach", "--cwd", tmp_path, "--", *FAKE)
        job = fleet.job(done.stdout.decode().strip())
        until(lambda: any("waits for permission" in str(each) for each in job.events()))
        fleet.session(key).approve()
        assert job.turn().text == "allow"

    def test_an_approval_is_never_widened(self, acp):
        error = failure(acp, "tool allow_always reject_once", permissions="allow")
        assert (error.reason, error.turn.text) == ("no_permission", "reject_once")
        job = acp.submit("tool allow_always reject_always")
        question_of(acp)
        with pytest.raises(RequestRefused, match="just once"):
            acp.approve()
        assert story(job)[-2:] == ["Edit False agent", "cancelled"]

    def test_a_denial_is_never_widened(self, acp):
        assert acp.ask("tool allow_once reject_always", permissions="deny").text == "cancelled"

    def test_an_asker_goes_first(self, agent):
        assert agent.ask("tool", permissions="allow", on_permission=lambda _: False).text == "deny"

    @pytest.mark.parametrize(("verb", "answer"), [("approve", "allow"), ("deny", "deny")])
    def test_a_detached_turn_waits_for_anyone(self, agent, cli, verb, answer):
        job = agent.submit("tool", idle_timeout=60)
        asked = question_of(agent)
        assert (asked.tool, asked.input) == ("Bash", {"command": "ls"})
        assert "permission to use Bash" in job.why().summary
        assert b"asks: Bash ls" in cli("session", "ls").stdout
        done = cli("session", verb, agent.key, env={"FARHAND_USER": "ann"})
        assert done.stdout.endswith(b": Bash ls\n")
        assert (job.turn().text, story(job)[1]) == (answer, f"Bash {verb == 'approve'} user:ann")
        assert b"is not waiting" in cli("session", verb, agent.key).stderr

    def test_an_answer_is_for_the_question_that_was_seen(self, agent):
        agent.submit("tool", permissions="wait")
        agent.deny(first := question_of(agent))
        second = agent.submit("tool", permissions="wait")
        question_of(agent)
        with pytest.raises(RequestRefused, match="no longer waits for that"):
            agent.approve(first)
        second.kill()
        assert agent.status().permission is None

    def test_a_withdrawn_question_is_closed(self, agent, tmp_path):
        job = agent.submit(f"withdraws {tmp_path}/now", permissions="wait")
        question_of(agent)
        (tmp_path / "now").touch()
        until(lambda: agent.status().permission is None)
        assert job.status().state == "running"
        job.kill()
        assert story(job)[1:] == ["Bash False withdrawn"]

    def test_an_interrupt_cancels_an_acp_question(self, acp, tmp_path):
        job = acp.submit("edit", permissions="wait")
        question_of(acp)
        assert acp.status().tool == "Edit a"
        host = acp.status().job
        job.kill()
        assert ((tmp_path / "outcome").read_text(), acp.status().job) == ("cancelled", host)

    def test_top_answers_with_a_key(self, cluster, tmp_path):
        cluster.worker()
        agent = cluster.fleet.session("[/]fix", FAKE, permissions="wait")
        job = agent.submit("tool")
        question_of(agent)
        shell = Shell(cluster.cli.env, tmp_path)
        cluster.callback(shell.close)
        shell.start("farhand top")
        shell.expect("Sessions")
        shell.type("s")
        shell.expect(r"\[/\]fix asks to use Bash")
        shell.type("y")
        assert job.turn().text == "allow"

    def test_top_goes_on_to_the_next_question_and_lets_it_be_read(self, cluster, monkeypatch):
        cluster.worker()
        agents = [cluster.fleet.session(each, FAKE, permissions="wait") for each in "ab"]
        first, second = (each.submit("tool") for each in agents)
        list(map(question_of, agents))

        async def press_keys():
            async with AsyncClient(cluster.url) as fleet, App().run_test() as pilot:
                await pilot.app.push_screen(screen := top.SessionsScreen(fleet))
                panel = screen.query_one("VerticalScroll")
                for asker in "ab":
                    while f"{asker} asks" not in str(panel.border_title):
                        await pilot.pause(0.02)
                    await pilot.press("y")
                monkeypatch.setattr(top, "_TIME_TO_READ", 0)
                await pilot.press("n")
                await (await fleet.job(second.id)).wait()

        monkeypatch.setattr(top, "_TIME_TO_READ", 300)
        asyncio.run(press_keys())
        assert (first.turn().text, second.turn().text) == ("allow", "deny")
