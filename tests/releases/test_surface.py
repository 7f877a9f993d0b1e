"""Whatever a release offered to programs is still there. test_programs.py compares the JSON."""

import asyncio
import re
from importlib import import_module
from pathlib import Path

import mcp
import pytest

from tests.releases.comparing import broken_calls
from tests.releases.installs import TODAY


def test_names_parameters_verbs_and_flags_remain(release):
    old, new = release.run("list_surface"), TODAY.run("list_surface")
    assert Path(old["file"]).is_relative_to(release.folder)
    assert set(old["names"]) >= {  # One of each kind, or the listing is blind.
        *("farhand.Job.id", "farhand.JobStatus.exit_code", "farhand.JobOptions.retries"),
        *("farhand.State.LOST = 'lost'", "farhand.InvalidInput is a ValueError"),
        *("farhand.Shell.close", "farhand.testing.Cluster.add_worker", "pytest11: farhand"),
        *("farhand run -e VALUE", "farhand run --env VALUE", "farhand session ls --json"),
    }
    assert ["retries", "KEYWORD_ONLY", "optional"] in old["signatures"]["farhand.Client.run"]

    assert sorted(set(old["names"]) - set(new["names"])) == []
    assert [
        f"{path}: {fault}"
        for path, parameters in old["signatures"].items()
        for fault in broken_calls(parameters, new["signatures"].get(path, []))
    ] == []


def test_mcp_tools_and_their_arguments_remain(release, cluster):
    async def tools_of(install):
        [command] = install.farhand
        server = mcp.StdioServerParameters(command=command, args=["mcp"], env=cluster.cli.env)
        async with mcp.Client(server) as client:
            return {tool.name: arguments_of(tool) for tool in (await client.list_tools()).tools}

    def arguments_of(tool):
        required = tool.input_schema.get("required", [])
        return [
            [name, "KEYWORD_ONLY", "required" if name in required else repr(each.get("default"))]
            for name, each in tool.input_schema.get("properties", {}).items()
        ]

    old, new = asyncio.run(tools_of(release)), asyncio.run(tools_of(TODAY))
    assert old["run_command"]
    assert old.keys() <= new.keys()
    assert [(name, fault) for name in old for fault in broken_calls(old[name], new[name])] == []


def test_imports_that_the_docs_name_remain(release):
    source = release.folder / "source"
    pages = [source / "README.md", *source.glob("docs/**/*.md"), *source.glob("examples/**/*.py")]
    text = "\n".join(page.read_text() for page in pages)
    imports = {
        (module, name)
        for module, names in re.findall(r"from (farhand[\w.]*) import (\w+(?:, \w+)*)", text)
        for name in names.split(", ")
        if not module.startswith("farhand.integrations")  # Those need their frameworks.
    }
    assert ("farhand", "Client") in imports
    imports -= {("farhand_protocol.scripts", "script")}  # The changelog has its upgrade step.
    assert [each for each in imports if not hasattr(import_module(each[0]), each[1])] == []


A, B = ["a", "POSITIONAL_OR_KEYWORD", "required"], ["b", "POSITIONAL_OR_KEYWORD", "1"]
C = ["c", "KEYWORD_ONLY", "optional"]


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        ([A, B, ["d", B[1], "None"], C], []),
        ([[*A[:2], "0"], B, ["c", B[1], "None"]], []),
        ([A, B], ["c is gone"]),
        ([B, A, C], ["a has moved", "b has moved"]),
        ([A, ["b", C[1], "1"], C], ["b has become KEYWORD_ONLY"]),
        ([A, [*B[:2], "2"], C], ["the default of b was 1, and is 2"]),
        ([A, B, [*C[:2], "required"]], ["the default of c was optional, and is required"]),
        ([A, B, C, ["d", C[1], "required"]], ["d is new and required"]),
    ],
)
def test_only_changes_that_break_a_call_count(new, faults):
    assert list(broken_calls([A, B, C], new)) == faults
