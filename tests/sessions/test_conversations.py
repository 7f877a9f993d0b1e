"""A conversation is given up when the caller says so or it is gone, and at no other time."""

import json

import pytest

from farhand import InvalidInput, RequestRefused, SessionBusy, TurnError
from farhand_worker.sessions.failures import classify
from tests.support.agents import ACP, FAKE, failure
from tests.support.waiting import until


@pytest.mark.parametrize(("command", "dialect"), [(FAKE, "claude"), (ACP, "acp")])
def test_passing_failure_at_resume_keeps_it(fleet, key, tmp_path, command, dialect):
    agent = fleet.session(key, command, dialect=dialect, cwd=tmp_path)
    first = agent.ask("pineapple")
    fleet.job(agent.status().job).kill()
    (tmp_path / "hiccup").touch()
    with pytest.raises(TurnError) as caught:
        agent.ask("hello")
    later = agent.ask("history")
    assert (caught.value.reason, later.session_id) == ("overloaded", first.session_id)
    assert "pineapple" in later.text


def test_acp_agent_that_can_resume_but_not_load(fleet, key, tmp_path):
    agent = fleet.session(key, ACP, dialect="acp", cwd=tmp_path, env={"WAY_BACK": "resume"})
    agent.ask("one")
    fleet.job(agent.status().job).kill()
    turn = agent.ask("two")
    assert (turn.text, turn.context_lost) == ("so far: one two", False)


def test_fresh_ignores_the_conversation_that_the_command_names(fleet, key, tmp_path):
    (tmp_path / "old.transcript").write_text("pineapple\n")
    agent = fleet.session(key, [*FAKE, "--resume", "old"], cwd=tmp_path, fresh=True)
    assert agent.ask("history").text == "pineapple"
    assert agent.ask("history", fresh=True).text == ""
    assert fleet.session(key).ask("history", fresh=True).text == ""


def test_refused_turn_does_not_use_up_fresh(fleet, key, tmp_path):
    busy = fleet.session(key, FAKE, cwd=tmp_path).submit(f"gate {tmp_path}/go")
    agent = fleet.session(key, fresh=True)
    with pytest.raises(SessionBusy):
        agent.ask("history", wait=False)
    (tmp_path / "go").touch()
    busy.wait()
    assert agent.ask("history").text == ""


def test_slips_do_not_replace_the_agent(fleet, cli, key, tmp_path):
    pid = fleet.session(key, FAKE, cwd=tmp_path).ask("hi", idempotency_key=key).pid
    assert b"put TEXT in quotes" in cli("session", "ask", key, "Fix", "the", "bug").stderr
    assert b"an agent, not a shell" in cli("shell", key, "--cwd", "/", "pwd").stderr
    with pytest.raises(InvalidInput, match="different spec"):
        fleet.session(key, FAKE, system_prompt="other").ask("hi", idempotency_key=key)
    assert fleet.session(key).ask("hi").pid == pid


@pytest.mark.slow
def test_agent_that_hangs_in_its_handshake_is_replaced(fleet, key, tmp_path):
    (tmp_path / "hang").touch()
    agent = fleet.session(key, ACP, dialect="acp", cwd=tmp_path)
    job = agent.submit("hello")
    until(lambda: not (tmp_path / "hang").exists())
    job.kill(grace=0)
    assert agent.ask("again").text == "so far: again"


@pytest.mark.parametrize(
    ("text", "status", "reason"),
    [
        ("Rate limit reached. See https://x.example/billing", 429, "rate_limit"),
        ("OAuth session has expired, run /login", 401, "auth"),
        ("Your credit balance is too low", 400, "billing"),
    ],
)
def test_status_counts_for_more_than_a_word_in_passing(text, status, reason):
    assert classify(text, status) == reason


class TestMemory:
    def test_a_new_key_keeps_the_conversation(self, fleet, key, tmp_path):
        def with_key(value, **options):
            return fleet.session(key, FAKE, cwd=tmp_path, env={"KEY": value}, **options)

        first = with_key("1").ask("one")
        with pytest.raises(RequestRefused, match="give --keep-context"):
            with_key("2", keep_context=False).ask("never", require_context=True)
        turn = with_key("2").ask("history")
        assert (turn.text, turn.context_lost, turn.pid != first.pid) == ("one", False, True)
        assert fleet.session(key).ask("env KEY").text == "2"
        assert with_key("3").ask("history", keep_context=False).context_lost

    def test_a_changed_variable_at_the_command_line(self, cli, key, tmp_path):
        def ask(text, *options):
            return cli("session", "ask", key, text, "--cwd", tmp_path, *options, "--", *FAKE).stdout

        ask("one", "-e", "A=1")
        assert ask("history", "-e", "A=2") == b"one\n"
        assert ask("history", "-e", "A=3", "--no-keep-context") == b""

    @pytest.mark.parametrize(("command", "dialect"), [(FAKE, "claude"), (ACP, "acp")])
    def test_a_set_up_that_cannot_resume_it_is_undone(self, fleet, key, tmp_path, command, dialect):
        (tmp_path / "other").mkdir()
        fleet.session(key, command, dialect=dialect, cwd=tmp_path).ask("one")
        moved = fleet.session(key, command, dialect=dialect, cwd=tmp_path / "other")
        error = failure(moved, "never")
        assert (error.reason, "--fresh" in str(error)) == ("session_expired", True)
        turn = fleet.session(key).ask("history")
        assert ("one" in turn.text, "never" in turn.text, turn.context_lost) == (True, False, False)
        assert "one" not in moved.ask("history", fresh=True).text

    def test_an_agent_that_can_never_resume_goes_on(self, fleet, key, tmp_path):
        for value in "12":
            env = {"WAY_BACK": "none", "KEY": value}
            turn = fleet.session(key, ACP, dialect="acp", cwd=tmp_path, env=env).ask(value)
        assert (turn.text, turn.context_lost) == ("so far: 2", True)

    def test_a_new_command_may_name_its_conversation(self, agent, fleet, tmp_path):
        agent.ask("one")
        (tmp_path / "old.transcript").write_text("pineapple\n")
        named = fleet.session(agent.key, [*FAKE, "--model=m", "--resume", "old"], cwd=tmp_path)
        assert named.ask("history").text == "pineapple"

    @pytest.mark.parametrize("options", [{"sandbox": True}, {"dialect": "acp"}])
    def test_a_set_up_that_it_cannot_follow_is_refused(self, agent, fleet, options):
        pid = agent.ask("one").pid
        with pytest.raises(RequestRefused, match="give --fresh"):
            fleet.session(agent.key, FAKE, **options).ask("two")
        assert fleet.session(agent.key).ask("history").pid == pid

    def test_a_command_that_hangs_costs_one_turn(self, agent, fleet):
        agent.ask("one")
        hangs = fleet.session(agent.key, ["sh", "-c", "sleep 300"])
        assert failure(hangs, "two", timeout=0.1, grace=0).reason == "timeout"
        assert fleet.session(agent.key).ask("history").text == "one"

    @pytest.mark.parametrize("kind", ["agent", "acp"])
    def test_required_context_fails_and_is_not_given_up(self, request, kind, fleet, tmp_path):
        agent = request.getfixturevalue(kind)
        transcript = tmp_path / f"{agent.ask('one').session_id}.transcript"
        fleet.job(agent.status().job).kill()
        transcript.rename(tmp_path / "away")
        assert failure(agent, "never", require_context=True).reason == "session_expired"
        (tmp_path / "away").rename(transcript)
        turn = agent.ask("history", require_context=True)
        assert ("one" in turn.text, "never" in turn.text, turn.context_lost) == (True, False, False)

    @pytest.mark.parametrize(
        ("command", "cwd", "reason"),
        [(["clade"], ".", "not_found"), (FAKE, "typo", "bad_cwd"), (["false"], ".", "unknown")],
    )
    def test_a_typo_costs_one_turn(self, agent, fleet, tmp_path, command, cwd, reason):
        agent.ask("one")
        typo = fleet.session(agent.key, command, cwd=tmp_path / cwd)
        assert failure(typo, "two").reason == reason
        turn = fleet.session(agent.key).ask("history")
        assert (turn.text, turn.context_lost, agent.status().command) == ("one", False, FAKE)

    @pytest.mark.parametrize(("kind", "dialect"), [("agent", "claude"), ("acp", "acp")])
    def test_a_typo_is_not_kept_with_the_context(self, request, kind, dialect, fleet, tmp_path):
        agent = request.getfixturevalue(kind)
        agent.ask("one")
        typo = fleet.session(agent.key, ["false"], cwd=tmp_path, dialect=dialect)
        failure(typo, "two")
        assert "one" in fleet.session(agent.key).ask("history").text

    def test_a_set_up_that_has_worked_outlasts_a_crash(self, agent, fleet, tmp_path):
        agent.ask("one")
        rekeyed = fleet.session(agent.key, FAKE, cwd=tmp_path, env={"KEY": "2"})
        failure(rekeyed, "exit 1")
        assert fleet.session(agent.key).ask("env KEY").text == "2"

    @pytest.mark.slow
    def test_a_first_turn_outlasts_its_worker(self, cluster, tmp_path):
        worker = cluster.worker()
        agent = cluster.fleet.session("a", FAKE, cwd=tmp_path)
        job = agent.submit("hang")
        until(lambda: agent.status().session_id, "the conversation's id")
        cluster.lose(worker)
        cluster.worker()
        assert job.wait().reason == "worker_lost"
        turn = agent.ask("history")
        assert (turn.text, turn.context_lost) == ("hang", False)

    def test_a_sandbox_that_was_asked_for_is_not_undone(self, agent, fleet):
        agent.ask("one")
        typo = fleet.session(agent.key, ["clade"], sandbox=True)
        assert failure(typo, "two", fresh=True).reason == "not_found"
        assert failure(fleet.session(agent.key), "three").reason == "not_found"

    def test_a_typo_in_the_first_turn_leaves_no_session(self, fleet, key):
        assert failure(fleet.session(key, ["clade"]), "one").reason == "not_found"
        assert fleet.session(key).status() is None

    @pytest.mark.parametrize(
        ("given", "fresh", "kept"),
        [(["-c"], False, ["--continue", "--fork-session"]), (["-c"], True, [])],
    )
    def test_short_flags_are_known(self, fleet, key, tmp_path, given, fresh, kept):
        wrapped = ["sh", "-c", 'exec "$@"', "sh", *FAKE, *given]
        agent = fleet.session(key, wrapped, cwd=tmp_path)
        first = agent.ask("argv", fresh=fresh)
        about = {"-c", "--continue", "--fork-session", "--resume"}
        assert [word for word in json.loads(first.text) if word in about] == kept
        fleet.job(agent.status().job).kill()
        assert about & set(json.loads(agent.ask("argv").text)) == {"--resume"}

    @pytest.mark.slow
    def test_acp_logs_in_and_ignores_a_late_replay(self, acp, fleet, tmp_path):
        (tmp_path / "locked").touch()
        assert acp.ask("one").text == "so far: one"
        fleet.job(acp.status().job).kill()
        (tmp_path / "late").touch()
        assert acp.ask("two").text == "so far: one two"
