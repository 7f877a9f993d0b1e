"""A job option is declared once. These say what else a new one needs."""

import re
from pathlib import Path

from farhand import JobOptions
from farhand.submission.keywords import OPTIONS
from farhand_protocol.model.spec import Spec

DOCS = Path(__file__).parents[2] / "docs/reference"
FLAGS = {
    keyword: [word for word in option.usage.split() if word.startswith("-")]
    for keyword, option in OPTIONS.items()
    if option.usage
}


def section(page, heading):
    return (DOCS / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]


def test_typed_keywords_are_the_declared_options():
    assert JobOptions.__optional_keys__ == OPTIONS.keys()


def test_python_page_names_every_keyword():
    named = set(re.findall(r"`(\w+)[`=]", section("python.md", "Client")))
    assert OPTIONS.keys() - named == set()


def test_command_line_page_has_a_row_for_every_flag():
    rows = " ".join(re.findall(r"^\| (.*?) \|", section("cli.md", "Job options"), re.MULTILINE))
    named = set(re.findall(r"`(-[\w-]+)", rows))
    assert [keyword for keyword, flags in FLAGS.items() if not named & set(flags)] == []


def test_wire_format_names_every_field_of_the_spec():
    named = set(re.findall(r"`(\w+)`", section("wire-format.md", "The spec")))
    assert set(Spec.__struct_fields__) - named == set()


def test_run_has_every_flag(cli):
    shown = set(re.findall(r"-[\w-]+", cli("run", "--help").stdout.decode()))
    assert {flag for flags in FLAGS.values() for flag in flags} - shown == set()
