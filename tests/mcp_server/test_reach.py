"""A model whose commands run in a sandbox reaches only its own jobs and workspace."""

import asyncio

import pytest

from tests.support.mcp_agent import agent_of
from tests.support.waiting import wait_for_output

pytestmark = pytest.mark.slow


async def tools_for_a_job(agent):
    """Each with its other required arguments. A new tool is tested without being named here."""
    tools = (await agent.client.list_tools()).tools
    names = [each.name for each in tools if "job_id" in each.input_schema["properties"]]
    assert len(names) >= 7
    return {name: {"signal": "TERM"} if name == "signal_job" else {} for name in names}


@pytest.mark.parametrize("options", [["--sandbox"], []], ids=["asked", "the workspace's"])
def test_other_jobs_and_sessions_do_not_exist_for_it(cluster, options):
    cluster.worker("--slots", "8")
    fleet, text = cluster.fleet, "echo private; cat"
    space = fleet.workspace("dev", sandbox=True)
    others = [
        fleet.submit(text, name="outside", stdin=True, tty=True, tags={"mcp": "dev"}),
        space.submit(text, name="inside", stdin=True, tty=True),
    ]
    for job in others:
        wait_for_output(job, b"private")
    fleet.shell("build").run("x=private")

    async def scenario():
        async with agent_of(cluster, "-w", "dev", *options) as agent:
            assert (await agent("list_jobs"))["jobs"] == []
            references = [others[0].id, others[0].id[:6], "outside", others[1].id, "inside"]
            for tool, more in (await tools_for_a_job(agent)).items():
                for each in references:
                    assert "of this server" in await agent.error(tool, job_id=each, **more)

            first = await agent("shell", cmd="echo $x$PWD; y=mine", key="build", fresh=True)
            assert first["output"] == "/workspace\n"
            same = fleet.submit("true", name="same").wait()
            own = await agent("start_job", cmd="cat", name="same", detach=True)
            assert fleet.job("same").id == same.id
            for each in (own["job_id"][:6], "same"):
                assert (await agent("view_job", job_id=each))["job_id"] == own["job_id"]

        async with agent_of(cluster, "-w", "dev", *options) as later:
            listed = [each["job_id"] for each in (await later("list_jobs"))["jobs"]]
            assert listed == [own["job_id"], first["job_id"]]
            assert (await later("shell", cmd="echo $y", key="build"))["output"] == "mine\n"
            assert (await later("stop_job", job_id=own["job_id"]))["state"] == "killed"

            assert [job.status().state for job in others] == ["running"] * 2
            space.remove(force=True)
            assert await later.output("pwd") == "/workspace\n"

    asyncio.run(scenario())
    assert fleet.shell("build").run("echo $x").stdout == b"private\n"


def test_a_workspace_without_a_sandbox_is_closed_to_it(cluster, tmp_path):
    cluster.worker()
    (folder := tmp_path / "project").mkdir()
    cluster.fleet.workspace("dev", sync=folder).write("note", "private")

    async def scenario():
        async with agent_of(cluster, "-w", "dev", "--sandbox", "--sync", folder) as agent:
            for tool, arguments in {
                "read_file": {"path": "note"},
                "write_file": {"path": "note", "content": ""},
                "workspace_diff": {},
                "run_command": {"cmd": "cat note"},
                "shell": {"cmd": "cat note"},
            }.items():
                assert "sandbox" in await agent.error(tool, **arguments)

    asyncio.run(scenario())


def test_a_worker_that_requires_a_sandbox_keeps_its_files_and_confines_it(cluster):
    cluster.worker("--require-sandbox")
    other = cluster.fleet.submit("true")

    async def scenario():
        async with agent_of(cluster) as agent:
            await agent("write_file", path="note", content="kept")
            assert await agent.output("cat note") == "kept"
            assert "of this server" in await agent.error("view_job", job_id=other.id)

    asyncio.run(scenario())
