import json
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farhand import InvalidInput
from farhand_worker.streams.masking import Masker
from tests.sandbox.conftest import SECRETS
from tests.support.agents import failure, question_of
from tests.support.cluster import Cluster, child
from tests.support.stored import everything_in
from tests.support.waiting import until, wait_for_output

KEY = SECRETS["API_KEY"]


@pytest.fixture(scope="module")
def vault(tmp_path_factory, place):
    folder = tmp_path_factory.mktemp("vault")
    with Cluster(folder, "--appendonly", "yes", "--appendfsync", "always") as cluster:
        cluster.worker("--secrets", place / "secrets")
        yield cluster
        written = b"".join(path.read_bytes() for path in (folder / "redis").rglob("*.aof"))
        assert b"API_KEY" in written
        assert KEY.encode() not in written


@pytest.mark.parametrize("sandbox", [False, True])
def test_a_job_has_the_value_and_its_output_does_not(vault, sandbox):
    text = 'echo ${#API_KEY} "<$API_KEY>" "$OTHER"; echo $API_KEY >&2; printf ${API_KEY:0:5}'
    result = vault.fleet.run(text, secrets=["API_KEY", "OTHER"], sandbox=sandbox, text=True)
    assert (result.stdout, result.stderr) == (f"{len(KEY)} <***> ***\n{KEY[:5]}", "***\n")
    assert vault.fleet.run("echo ${API_KEY-unset}", sandbox=sandbox).stdout == b"unset\n"


def test_a_value_that_is_split_between_two_writes(vault):
    text = "printf 'a %s' ${API_KEY:0:7}; echo half >&2; read; echo ${API_KEY:7} b"
    job = vault.fleet.submit(text, secrets="API_KEY", stdin=True)
    wait_for_output(job, b"half")
    job.write(b"\n")
    assert job.wait().stdout == b"a *** b\n"


def test_terminals_shells_probes_and_agents(vault):
    fleet = vault.fleet
    assert fleet.run('echo "$OTHER"', secrets="OTHER", tty=True).stdout == b"***\r\n"
    assert fleet.shell("s", secrets="API_KEY").run("echo $API_KEY").stdout == b"***\n"
    job = fleet.submit("echo armed; exec sh -c 'sleep 300; :' $API_KEY", secrets="API_KEY")
    wait_for_output(job, b"armed")
    assert "***" in str(job.why().to_dict())
    assert vault.cli("exec", job.id, "printenv", "API_KEY").stdout == b"***\n"
    job.kill()
    deltas = []
    agent = fleet.session("a", child("fake_claude"), secrets="API_KEY")
    assert agent.ask("env API_KEY", on_delta=deltas.append).text == "".join(deltas) == "***"


def test_every_field_that_an_agent_fills(vault, place):
    use = {"type": "tool_use", "id": KEY, "name": KEY, "input": {KEY: [KEY]}}
    used = {"type": "tool_result", "tool_use_id": KEY, "content": KEY}
    request = {"subtype": "can_use_tool", "tool_name": KEY, "input": {"command": KEY}}
    result = {"is_error": True, "errors": [{"a": KEY}], "usage": {KEY: KEY}, "stop_reason": KEY}
    messages = [
        {"type": "assistant", "message": {"content": [use]}},
        {"type": "user", "message": {"content": [used]}},
        {"type": "control_request", "request_id": "r", "request": request},
    ]
    (place / "question").write_text("\n".join(map(json.dumps, messages)))
    (place / "result").write_text(json.dumps(result)[1:-1])
    agent = vault.fleet.session("fields", child("fake_claude"), secrets="API_KEY", cwd=place)
    job = agent.submit("asks question")
    assert (question_of(agent).tool, KEY.encode() in everything_in(vault.redis)) == ("***", False)
    agent.approve()
    assert "***" in job.turn().text
    assert failure(agent, "ends result").turn.usage == {"***": "***"}
    assert KEY.encode() not in everything_in(vault.redis)


def test_a_workspace_gives_its_own_to_every_job(vault):
    space = vault.fleet.workspace("w", secrets="API_KEY", setup="echo ${#API_KEY} > length")
    assert (space.read("length"), space.status().secrets) == (b"%d\n" % len(KEY), ["API_KEY"])
    assert space.fork("w2").run("echo $API_KEY").stdout == b"***\n"


def test_files_are_never_masked(cluster, place):
    cluster.worker("--secrets", place / "secrets")
    space = cluster.fleet.workspace("w", secrets="API_KEY", setup="echo $API_KEY > a")
    assert space.read("a") == KEY.encode() + b"\n"


@pytest.mark.parametrize("saved", [b"value", b"value\r\n", b"\xef\xbb\xbfvalue\n\n"])
def test_a_job_waits_for_a_worker_that_has_it(vault, place, saved):
    name = f"S{uuid.uuid4().hex}"
    job = vault.fleet.submit(f'[ "${name}" = value ]', secrets=name)
    assert f"worker w1 has no secret {name}" in job.why().summary
    until(lambda: not vault.redis.exists("farhand:contested"), "the scheduler to pass it over")
    (place / "draft").write_bytes(saved)
    (place / "draft").rename(place / "secrets" / name)
    assert job.wait().returncode == 0


def test_bad_names_and_files(vault, place):
    for name in ("../x", "A=sk-value", ""):
        with pytest.raises(InvalidInput, match="secrets") as refused:
            vault.fleet.submit("true", secrets=name)
        assert "sk-value" not in str(refused.value)
    (place / "secrets/WIDE").write_text("value", encoding="utf-16")
    status = vault.fleet.run("true", secrets="WIDE").status
    assert (status.reason, "not UTF-16" in status.message) == ("no_secret", True)


_TEXT = st.text("ab\n", max_size=40).map(str.encode)


@given(st.lists(st.text("ab", min_size=4, max_size=7).map(str.encode), max_size=3), st.lists(_TEXT))
def test_masking_does_not_depend_on_how_output_is_cut(secrets, pieces):
    def masked(pieces, **options):
        masker = Masker(secrets, **options)
        return b"".join(masker.feed("stdout", each) for each in pieces) + masker.flush("stdout")

    whole = b"".join(pieces)
    assert masked(pieces) == Masker(secrets).hide(whole.decode()).encode()
    assert not any(each in masked(pieces, is_terminal=True) for each in secrets)
    if not any(each in whole for each in secrets):
        assert masked(pieces, is_terminal=True) == whole


def test_a_terminal_shows_a_typed_letter_at_once():
    masker = Masker([b"secret"], is_terminal=True)
    assert [masker.feed("stdout", key) for key in (b"s", b"ecr", b"et!")] == [b"s", b"", b"***!"]


def test_a_value_whose_lines_have_been_joined(vault):
    assert vault.fleet.run("echo $OTHER", secrets="OTHER").stdout == b"***\n"


def test_a_value_in_json_that_keeps_its_accents():
    assert Masker(['pä"ss'.encode()]).hide(r'{"key": "pä\"ss"}') == '{"key": "***"}'


@pytest.mark.parametrize("sandbox", [False, True])
def test_a_password_prompt_that_has_the_value(vault, sandbox):
    """As git's has, for a token in a URL."""
    prompts, text = [], "$GIT_ASKPASS \"Password for 'https://$API_KEY@host':\""
    vault.fleet.run(text, secrets="API_KEY", sandbox=sandbox, on_askpass=prompts.append)
    assert prompts == ["Password for 'https://***@host':"]
