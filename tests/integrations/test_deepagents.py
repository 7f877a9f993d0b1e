import asyncio

import pytest

from farhand.integrations.deepagents import FarhandSandbox


@pytest.fixture
def backend(fleet):
    with FarhandSandbox() as made:
        yield made


def test_its_agent_uses_the_file_and_execute_tools(example):
    assert "execute: hello from /workspace" in example("deep_agent.py")


def test_each_file_of_a_transfer_has_its_own_outcome(backend):
    files = [("/tmp/a/b", b"\0\xff"), ("/usr/new", b""), ("/tmp/a", b""), ("\0", b"")]
    errors = [each.error for each in backend.upload_files(files)]
    assert errors == [None, "permission_denied", "is_directory", "invalid_path"]
    fetched = backend.download_files(["/tmp/a/b", "/tmp/none", "/tmp/a"])
    expected = [(b"\0\xff", None), (None, "file_not_found"), (None, "is_directory")]
    assert [(each.content, each.error) for each in fetched] == expected


def test_large_edits_and_searches_work(backend):
    old, new = "old\n" * 100_000, "new\n" * 100_000
    assert backend.write("/workspace/big.txt", f"{old}needle\n").error is None
    assert backend.edit("/workspace/big.txt", old, new).occurrences == 1
    assert backend.workspace.read("big.txt").decode() == f"{new}needle\n"
    assert [each["line"] for each in backend.grep("needle", "/workspace").matches] == [100_001]
    assert len(backend.glob("*.txt", "/workspace").matches) == 1


def test_a_timeout_and_a_flood_are_reported(backend):
    late = backend.execute("echo so far; sleep 600", timeout=3)
    assert (late.exit_code, late.output.startswith("so far\n")) == (124, True)
    flood = backend.execute("head -c 11M /dev/zero; echo end >&2", timeout=0)
    assert (len(flood.output), flood.output[-4:], flood.truncated) == (10 << 20, "end\n", True)


@pytest.mark.anyio
async def test_a_cancelled_command_is_killed(backend, fleet):
    sleeping = asyncio.create_task(backend.aexecute("touch started; sleep 600"))
    assert (await backend.aexecute("until [ -e started ]; do sleep 0.02; done")).exit_code == 0
    sleeping.cancel()
    await asyncio.wait([sleeping])
    assert fleet.jobs(states=["running"]) == []


def test_ctrl_c_leaves_nothing(interrupt):
    interrupt(
        """
from farhand.integrations.deepagents import FarhandSandbox
backend = FarhandSandbox()
backend.execute("sleep 600")
"""
    )
