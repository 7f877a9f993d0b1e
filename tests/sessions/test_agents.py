"""Turns of scripted agents."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from farhand import AsyncClient, Client, InvalidInput, Permission, RequestRefused, TurnError
from tests.support.agents import FAKE, failure
from tests.support.cluster import child
from tests.support.shell import Shell
from tests.support.waiting import processes_of, until, wait_for_output


def crash(fleet, agent, pid):
    host = fleet.job(agent.status().job)
    psutil.Process(pid).kill()
    host.wait()


def test_turns_share_a_process_and_have_their_own_cost(agent, fleet):
    deltas = []
    first = agent.ask("é", on_delta=deltas.append)
    second = fleet.session(agent.key).ask("history")
    assert (first.text, "".join(deltas), second.text) == ("you said é", "you said é", "é")
    assert (second.pid, second.session_id) == (first.pid, first.session_id)
    assert (first.cost, second.cost, second.usage, second.context_lost) == (
        0.25,
        0.25,
        {"n": 1},
        False,
    )
    assert fleet.job(second.id).turn() == second
    with pytest.raises(RequestRefused, match="new turn"):
        fleet.job(second.id).retry()


def test_ten_producers_at_once_get_one_process(shared, key):
    def ask(number):
        with Client(shared.url) as fleet:
            return fleet.session(key, FAKE).ask(f"n{number}")

    with ThreadPoolExecutor(10) as pool:
        turns = list(pool.map(ask, range(10)))
    assert [turn.text for turn in turns] == [f"you said n{number}" for number in range(10)]
    assert len({turn.pid for turn in turns}) == 1


def test_turns_keep_their_order_and_outlive_their_caller(shared, key):
    with Client(shared.url) as fleet:
        for word in "abcde":
            fleet.session(key, FAKE).submit(word)
    assert shared.fleet.session(key).ask("history").text == "a b c d e"


def test_missing_flags_are_added(fleet, key):
    command = [*FAKE, "--output-format=stream-json", "--verbose"]
    argv = json.loads(fleet.session(key, command, system_prompt="Be brief").ask("argv").text)
    assert (argv.count("--verbose"), "--output-format" in argv) == (1, False)
    assert "--input-format stream-json" in " ".join(argv)
    assert argv[-2:] == ["--append-system-prompt", "Be brief"]


@pytest.mark.parametrize(
    ("words", "options", "restarts"),
    [
        (["--resume", "x", "--session-id=y"], {}, False),
        ([], {"idle_expiry": "1h"}, False),
        (["--model", "m"], {}, True),
        ([], {"system_prompt": "s"}, True),
        ([], {"cwd": "."}, True),
        ([], {"env": {"A": "b"}}, True),
        ([], {"fingerprint": "f"}, True),
        ([], {"fresh": True}, True),
    ],
)
def test_what_restarts_the_process(fleet, key, words, options, restarts):
    first = fleet.session(key, FAKE).ask("a")
    changed = fleet.session(key, [*FAKE, *words], **options)
    second = changed.ask("history")
    assert (second.pid != first.pid, second.text) == (restarts, "" if "fresh" in options else "a")
    assert not second.context_lost
    assert psutil.pid_exists(first.pid) != restarts
    assert changed.ask("b").pid == second.pid


def test_own_fingerprint_stands_in_for_temporary_paths(fleet, key):
    def pid(path, **options):
        command = [*FAKE, "--mcp-config", path, path, f"--plugin-dir={path}"]
        return fleet.session(key, command, **options).ask("a").pid

    assert pid("/t/1") != pid("/t/2")
    assert pid("/t/1", fingerprint="f") == pid("/t/2", fingerprint="f")


def test_noise_and_foreign_results_are_skipped(agent):
    assert agent.ask("noise").text == "ours \ud83d"


def test_line_of_7_mb_arrives_whole_and_apart_from_the_output(agent):
    assert len(agent.ask("big 7000000", max_output=100).text) == 7_000_000


def test_last_line_without_a_newline_counts(agent):
    assert agent.ask("last").text == "no newline"
    assert agent.ask("history").text == "last"


@pytest.mark.parametrize(
    ("variable", "text"), [("FARHAND_MAX_AGENT_LINE", "big 2000000"), ("FARHAND_MAX_TURN", "flood")]
)
def test_size_limits(shared, key, monkeypatch, variable, text):
    monkeypatch.setenv(variable, "1M")
    with Client(shared.url) as fleet:
        error = failure(fleet.session(key, FAKE), text)
        assert (error.reason, "1 MiB" in str(error)) == ("format", True)
        assert fleet.session(key).ask("a").text == "you said a"


def test_failures_are_classified(agent):
    pid = agent.ask("a").pid
    for text, reason, status in [
        ("401 no", "auth", 401),
        ("0 Invalid API key", "auth", 401),
        ("400 Your credit balance is too low", "billing", 400),
        ("429 slow", "rate_limit", 429),
        ("529 x", "overloaded", 529),
        ("502 x", "server_error", 502),
        ("400 prompt is too long", "context_overflow", 400),
        ("404 x", "model_not_found", 404),
        ("0 No conversation found", "session_expired", 410),
        ("400 x", "format", 400),
        ("0 x", "unknown", None),
    ]:
        error = pickle.loads(pickle.dumps(failure(agent, f"fail {text}")))
        assert (error.reason, error.status, error.turn.pid) == (reason, status, pid)


@pytest.mark.parametrize("status", [0, 3])
def test_exit_in_mid_turn_is_an_error_and_the_next_turn_resumes(agent, status):
    error = failure(agent, f"exit {status} Not logged in")
    assert (error.reason, f"exit code {status}" in str(error)) == ("auth", True)
    assert (len(error.stderr), error.stderr[-9:]) == (65536, "logged in")
    resumed = agent.ask("history")
    assert (resumed.text[:4], resumed.context_lost) == ("exit", False)


def test_command_that_cannot_start(fleet, key):
    assert "command not found" in str(failure(fleet.session(key, ["no-such-agent"]), "a"))
    assert "exit code 1" in str(failure(fleet.session(key, ["false"]), "a"))


def test_lost_conversation_is_reported_once(agent, fleet, tmp_path):
    first = agent.ask("a")
    crash(fleet, agent, first.pid)
    assert agent.ask("b").cost == 0.25
    crash(fleet, agent, agent.ask("c").pid)
    (tmp_path / f"{first.session_id}.transcript").unlink()
    turn = agent.ask("history")
    assert (turn.text, turn.context_lost, turn.session_id != first.session_id) == ("", True, True)
    assert not agent.ask("d").context_lost


@pytest.mark.parametrize(("text", "keeps_process"), [("hang", True), ("deaf", False)])
@pytest.mark.parametrize("how", ["timeout", "idle_timeout", "interrupt"])
def test_aborted_turn_leaves_nothing_for_the_next(agent, how, text, keeps_process):
    pid, deltas = agent.ask("a").pid, []
    grace = 30 if keeps_process else 0.5  # An agent that answers too late is killed.
    job = agent.submit(text, grace=grace, **{} if how == "interrupt" else {how: 0.3})
    if how == "interrupt":
        wait_for_output(job, b"thinking")
        agent.interrupt()
    after = agent.ask("b", on_delta=deltas.append)
    with pytest.raises(TurnError) as caught:
        job.turn()
    assert caught.value.reason == ("aborted" if how == "interrupt" else "timeout")
    assert ("".join(deltas), after.pid == pid, after.context_lost) == (
        "you said b",
        keeps_process,
        False,
    )


def test_cancelling_ask_interrupts_the_turn(shared, key):
    async def scenario():
        async with AsyncClient(shared.url) as fleet:
            agent, began = await fleet.session(key, FAKE), asyncio.Event()
            asking = asyncio.create_task(agent.ask("hang", on_delta=lambda _: began.set()))
            await began.wait()
            asking.cancel()
            await asyncio.wait([asking])
            return await agent.ask("history", wait=False)

    assert asyncio.run(scenario()).text == "hang"


def test_permissions(agent):
    asked = []
    assert (
        agent.ask("tool", on_permission=lambda request: not asked.append(request)).text == "allow"
    )
    assert asked == [Permission(tool="Bash", input={"command": "ls"})]
    for refusal in (lambda _: False, lambda _: "deny"):
        assert agent.ask("tool", on_permission=refusal).text == "deny"


def test_close_ends_everything_and_forgets(agent, fleet):
    running, waiting = agent.submit("deaf"), agent.submit("a")
    wait_for_output(running, b"thinking")
    host = agent.status().job
    assert agent.close()
    assert [job.status().reason for job in (running, waiting)] == ["session_closed"] * 2
    assert (processes_of(host), agent.status(), agent.close()) == ([], None, False)
    with pytest.raises(InvalidInput, match="needs a command"):
        fleet.session(agent.key).ask("a")
    assert not agent.ask("a").context_lost


@pytest.mark.parametrize(
    ("command", "options", "text"),
    [
        ("claude", {}, "a"),
        ([], {}, "a"),
        (FAKE, {}, " "),
        (FAKE, {"dialect": "gpt"}, "a"),
        (FAKE, {"dialect": "acp", "system_prompt": "s"}, "a"),
        (FAKE, {"idle_expiry": "soon"}, "a"),
        (None, {"cwd": "/"}, "a"),
    ],
)
def test_bad_input_stores_nothing(fleet, key, command, options, text):
    with pytest.raises(InvalidInput):
        fleet.session(key, command, **options).ask(text)
    assert fleet.session(key).status() is None


def test_acp(fleet, key, tmp_path):
    agent, deltas = fleet.session(key, child("acp_agent"), dialect="acp", cwd=tmp_path), []
    first = agent.ask("a", on_delta=deltas.append)
    assert (first.text, "".join(deltas), first.stop_reason) == (
        "so far: a",
        "so far: a",
        "end_turn",
    )
    assert (
        agent.ask("tool", on_permission=lambda asked: asked.input == {"path": "a"}).text
        == "allow_once"
    )
    assert agent.ask("tool", permissions="deny").text == "reject_once"
    assert failure(agent, "login").reason == "auth"
    wait_for_output(agent.submit("hang"), b"hang")
    agent.interrupt()
    assert agent.ask("b").pid == first.pid
    crash(fleet, agent, first.pid)
    resumed = agent.ask("c")
    assert (resumed.text, resumed.context_lost) == ("so far: a tool tool login hang b c", False)
    crash(fleet, agent, resumed.pid)
    (tmp_path / f"{first.session_id}.transcript").unlink()
    afresh = agent.ask("d")
    assert (afresh.text, afresh.context_lost) == ("so far: d", True)


@pytest.mark.slow
def test_command_line(shared, cli, key, tmp_path):
    assert cli("session", "ask", key, "hi", "--", *FAKE).stdout == b"you said hi\n"
    job_id = cli("session", "ask", key, "history", "--detach").stdout.decode().strip()
    assert cli("session", "result", job_id).stdout == b"hi\n"
    failed = cli("session", "ask", key, "fail 429 slow", "--json")
    assert (failed.returncode, json.loads(failed.stdout)["reason"]) == (1, "rate_limit")
    listed = {each["key"]: each for each in json.loads(cli("session", "ls", "--json").stdout)}
    assert (listed[key]["state"], listed[key]["turns"]) == ("idle", 3)

    terminal = Shell(cli.env, tmp_path)
    terminal.start(f"farhand session ask {key} tool")
    terminal.expect(r'allow Bash \{"command": "ls"\}\? \[y/N\] ')
    terminal.type("y\n")
    assert "allow" in terminal.prompt()
    terminal.start(f"farhand session ask {key} hang")
    terminal.expect("thinking")
    terminal.type("\x03")
    assert terminal.status() == 130
    terminal.close()
    until(lambda: shared.fleet.session(key).status().state == "idle")
    assert [cli("session", "close", key).returncode for _ in range(2)] == [0, 125]
