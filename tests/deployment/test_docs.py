"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.reader import Reader, read_steps

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for kind, text in found if kind == language]


@pytest.mark.parametrize(
    "example",
    [pytest.param(text, id=page.stem) for page in PAGES for text in blocks(page, "python")],
)
def test_python_example(shared, example):
    env = shared.cli.env | {"FARHAND_URL": shared.server.url}  # RQ's own client needs more rights.
    done = subprocess.run([sys.executable, "-c", example], env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_commands_print_what_the_page_shows(page, tmp_path):
    steps = read_steps((ROOT / page).read_text())
    assert steps
    with Reader(ROOT, home=tmp_path) as reader:
        for step in steps:
            reader.follow(step)


def test_plain_commands_run_a_job(cluster):
    cluster.worker()
    [commands] = blocks(ROOT / "docs/reference/wire-format.md", "")
    connection = cluster.redis.connection_pool.get_connection()
    for line in commands.splitlines():
        connection.send_command(*shlex.split(line))
        reply = connection.read_response(timeout=30)
    assert [fields[5] for _, fields in reply] == [b"", b"hi\n", b""]


def links(page):
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in found]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_readme_links_to_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in (ROOT / "docs").rglob("*.md")} - linked == set()
