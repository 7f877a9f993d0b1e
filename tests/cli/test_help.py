"""Help, completion and suggestions."""

import re

import click
import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from farhand import FarhandError
from farhand.cli.render.help import arrange
from farhand.cli.root import cli as root


def sections(*words):
    text = CliRunner().invoke(root, [*words, "--help"], terminal_width=78).output
    assert max(map(len, text.splitlines())) <= 80 or words
    return dict(re.findall(r"^(\w[\w ]*):\n((?: .*\n)+)", text, re.MULTILINE))


def failure(*words):
    with pytest.raises((click.ClickException, FarhandError)) as raised:
        root.main(list(words), "farhand", standalone_mode=False)
    error = raised.value
    return str(error) if isinstance(error, FarhandError) else error.format_message()


def completions(line):
    *words, typed = line.split(" ")
    found = ShellComplete(root, {}, "farhand", "").get_completions(words, typed)
    return [each.value for each in found]


def test_help_lists_every_verb_once_under_a_heading():
    shown = sections()
    listed = re.findall(r"^  (\w+)", "".join(shown.values()), re.MULTILINE)
    assert sorted(listed) == root.list_commands(None)
    assert "  submit " in shown["Start jobs"]


@pytest.mark.parametrize(
    "verb", ["run", "submit", "map", "session ask", "shell", "workspace create", "worker"]
)
def test_help_lists_every_option_under_a_heading(verb):
    command, shown = root, sections(*verb.split())
    for word in verb.split():
        command = command.get_command(None, word)
    flags = {flag for each in command.params for flag in each.opts if flag.startswith("-")}
    assert flags <= set(re.findall(r"-[\w-]+", "".join(shown.values())))
    assert len(shown) > 4


def test_what_has_no_heading_still_shows():
    arranged = arrange({"--new": 1, "--old": 2}, {"Old": ["--old", "--gone"]}, "Rest")
    assert arranged == {"Old": [2], "Rest": [1]}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("sumbit", "submit"),
        ("ls", "ps"),
        ("ask", "session ask"),
        ("workspace craete", "create"),
        ("session list", "ls"),
        ("run --tiemout 3 true", "--timeout"),
        ("run -timeout=3 true", "--timeout"),
        ("--verison", "--version"),
        ("zzzz", None),
        ("run -Z true", None),
    ],
)
def test_a_mistyped_word_gets_one_suggestion(typed, meant):
    assert re.findall(r"Did you mean '(.*)'\?", failure(*typed.split())) == [meant] * bool(meant)


def test_names_are_completed_and_suggested(cluster, monkeypatch):
    monkeypatch.setenv("FARHAND_URL", cluster.url)
    cluster.worker("--name", "builder")
    fleet = cluster.fleet
    fleet.set_limit("model-api", 2)
    fleet.workspace("sandpit")
    fleet.shell("review").run("true")
    for name in ("nightly", "nightly $(reboot)"):
        fleet.submit("true", name=name)
    for line, name in {
        "logs nig": "nightly",
        "submit --after nig": "nightly",
        "run -w s": "sandpit",
        "exec -w s": "sandpit",
        "workspace rm s": "sandpit",
        "cp sa": "sandpit:",
        "session close ": "review",
        "shell r": "review",
        "limit rm ": "model-api",
        "drain ": "builder",
    }.items():
        assert completions(line) == [name], line
    for line, name in {
        "logs nihgtly": "nightly",
        "submit --after Nightly true": "nightly",
        "diff sandpti": "sandpit",
        "session close reveiw": "review",
        "session ask reveiw hello --detach": "review",
        "limit rm modelapi": "model-api",
        "submit --limit modelapi true": "model-api",
        "drain bulder": "builder",
    }.items():
        assert failure(*line.split()).endswith(f"Did you mean '{name}'?"), line
    assert b"Did you mean 'nightly'?" in cluster.cli("kill", "nihgtly").stderr


def test_completion_starts_no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("FARHAND_HOME", str(tmp_path / "home"))
    assert completions("kill ") == completions("run -w ") == completions("shell ") == []
    assert not list(tmp_path.glob("home/*"))
