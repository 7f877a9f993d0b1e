"""The reference has what the code has. `tests/client/test_options.py` checks the job options."""

import dataclasses
import inspect
import re
from pathlib import Path

import click
import pytest

import farhand
from farhand.aio import inputs
from farhand.cli.root import cli as root
from farhand.submission import plan, rows
from farhand.submission.limits import Limits
from farhand_protocol.model import names, sandbox, spec
from farhand_protocol.model.units import parse_duration, parse_size
from farhand_worker.config import settings
from farhand_worker.job import attempt
from farhand_worker.keeper import entering
from farhand_worker.sandbox.network import proxy
from farhand_worker.sessions import activity

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page.read_text() for page in (ROOT / "docs/reference").glob("*.md")}
REFERENCE = "\n".join(text for name, text in PAGES.items() if name != "wire-format")
FLAG = r"(?<![\w-])--?[a-z0][a-z-]*"


def find_verbs(group, *path):
    context = click.Context(group)
    for name in group.list_commands(context):
        verb = group.get_command(context, name)
        if isinstance(verb, click.Group):
            yield from find_verbs(verb, *path, name)
        else:
            yield " ".join([*path, name]), verb


def options(verb):
    parameters = verb.get_params(click.Context(verb))
    return [each for each in parameters if isinstance(each, click.Option) and not each.hidden]


def code_in(text):
    """What a page writes as code."""
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def table(page, heading):
    """The cells of each row of the first table after a heading."""
    lines = re.search(r"^(\|.*\n)+", PAGES[page].partition(f"# {heading}\n")[2], re.MULTILINE)[0]
    return [line[2:-2].split(" | ") for line in lines.splitlines()[2:]]


VERBS = dict(find_verbs(root))


def test_every_verb_has_a_row():
    named = [set(re.findall(r"[\w-]+", row[0])) for row in table("cli", "Command line")]
    assert [verb for verb in VERBS if not any(set(verb.split()) <= row for row in named)] == []


def test_every_flag_is_described():
    named = set(re.findall(FLAG, code_in(REFERENCE)))
    flags = [(name, option.opts) for name, verb in VERBS.items() for option in options(verb)]
    assert [(name, spellings) for name, spellings in flags if not named & set(spellings)] == []


def test_commands_in_the_manual_use_flags_that_exist():
    unknown = []
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        code = code_in(page.read_text()).replace("\\\n", "")
        for name, verb in VERBS.items():
            known = {flag for each in options(verb) for flag in each.opts + each.secondary_opts}
            for words in re.findall(rf"\bfarhand {name} ([^\n`|;&#']*)", code):
                used = re.findall(r"(?<!\S)--[a-z-]+", words.partition("-- ")[0])
                unknown += [(page.name, name, flag) for flag in used if flag not in known]
    assert unknown == []


def test_every_public_name_is_described():
    named = set(re.findall(r"\w+", code_in(REFERENCE)))
    assert set(farhand.__all__) - named == set()


@pytest.mark.parametrize(
    "name", [name for name in farhand.__all__ if inspect.isclass(getattr(farhand, name))]
)
def test_every_method_keyword_and_field_is_described(name):
    kind = getattr(farhand, name)
    members = set(getattr(kind, "__struct_fields__", ()))
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    for method_name, method in inspect.getmembers(kind, inspect.isfunction):
        if not method_name.startswith("_"):
            members |= {method_name, *inspect.signature(method).parameters} - {"self"}
    named = set(re.findall(r"\w+", code_in(REFERENCE)))
    assert {member for member in members - named if not member.startswith("_")} == set()


@pytest.mark.parametrize("kind", [farhand.Client, farhand.Job])
def test_methods_on_the_python_page_exist_with_their_parameters(kind):
    for row in table("python", kind.__name__):
        for name, written in re.findall(r"`(\w+)\((.*?)\)`", row[0]):
            real = inspect.signature(getattr(kind, name)).parameters
            if not any(each.kind is each.VAR_KEYWORD for each in real.values()):
                assert set(re.findall(r"(?:^|, )(\w+)", written)) == real.keys() - {"self"}, name


def test_limits_of_variables_are_the_defaults(monkeypatch):
    defaults = Limits.from_environment()
    documented = table("limits", "Limits")
    assert len(documented) == len(defaults)
    for variable, value, *_ in documented:
        with monkeypatch.context() as patch:
            patch.setenv(variable.strip("`"), value.strip("`"))
            assert Limits.from_environment() == defaults
            patch.setenv(variable.strip("`"), "999999")
            assert Limits.from_environment() != defaults


def test_limits_of_options_are_the_defaults():
    defaults = {each.opts[-1]: each.default for each in options(VERBS["worker"])}
    defaults["--max-output"] = spec.Spec(argv=["true"]).max_output
    for usage, value, _ in table("limits", "Set by an option"):
        flag = usage.strip("`").split()[-1]
        parse = parse_duration if flag == "--keep" else parse_size
        assert parse(value.strip("`"), flag) == parse(defaults[flag], flag)


def test_fixed_limits_are_the_constants():
    assert [int(most.replace(",", "")) for _, most in table("limits", "Fixed")] == [
        spec.WORD_LIMIT,
        names.LONGEST_TEXT,
        names.MOST_PAIRS,
        inputs._MOST_PARENTS,
        attempt._MOST_REQUESTS,
        rows.MOST_COMBINATIONS,
        plan._MOST_SHARDS,
        settings.MOST_SLOTS,
        sandbox.MOST_ITEMS,
        entering.MOST_PROCESSES,
        proxy.MOST_CONNECTIONS,
        activity._MOST_EVENTS,
    ]
