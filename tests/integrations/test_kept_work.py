"""An agent's changes to a synced folder outlast it. What nobody could apply does not."""

import asyncio
import re
import subprocess
import sys

import pytest

from farhand.integrations.deepagents import FarhandSandbox
from farhand.integrations.mini_swe_agent import FarhandEnvironment
from farhand.integrations.openai_agents import FarhandSandboxClient, FarhandSandboxClientOptions


def mini(command, **options):
    environment = FarhandEnvironment(**options)
    environment.execute({"command": command})
    environment.cleanup()


def deep(command, **options):
    with FarhandSandbox(**options) as backend:
        backend.execute(command)


def openai(command, **options):
    async def run():
        client = FarhandSandboxClient()
        async with await client.create(options=FarhandSandboxClientOptions(**options)) as session:
            await session.exec(command)
        await client.delete(session)

    asyncio.run(run())


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "my project").mkdir()
    (folder / "note").write_text("old\n")
    return folder


def follow_the_advice(printed, boxes, project):
    [(command, name)] = re.findall(r"`(cd [^`]* && farhand apply ([\w-]+))`", printed)
    assert boxes.cli.shell(command).returncode == 0
    assert (project / "note").read_text() == "new\n"
    assert boxes.cli("workspace", "rm", name).returncode == 0


@pytest.mark.parametrize("agent", [mini, deep, openai])
def test_changes_are_kept_with_the_command_that_fetches_them(agent, boxes, project, capsys):
    agent("echo new > note", sync=project.name)
    follow_the_advice(capsys.readouterr().err, boxes, project)


@pytest.mark.parametrize("agent", [mini, deep, openai])
def test_an_unchanged_or_unsynced_workspace_goes(agent, fleet, project, capsys):
    agent("cat note", sync=project)
    agent("echo new > note")
    assert (fleet.workspaces(), capsys.readouterr().err) == ([], "")


def test_changes_are_kept_as_python_exits(boxes, project):
    program = """
from farhand.integrations.mini_swe_agent import FarhandEnvironment
environment = FarhandEnvironment(sync=".")
environment.execute({"command": "echo new > note"})
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=project, capture_output=True)
    follow_the_advice(done.stderr.decode(), boxes, project)
