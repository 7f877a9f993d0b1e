import asyncio
import io
import json
import re
from pathlib import Path

import pytest
from agents.sandbox import LocalSnapshotSpec, Manifest, errors
from agents.sandbox.capabilities.tools.shell_tool import (
    ExecCommandArgs,
    ExecCommandTool,
    WriteStdinArgs,
    WriteStdinTool,
)
from agents.sandbox.entries import File
from agents.sandbox.manifest import Environment

from farhand import InvalidInput, RequestRefused
from farhand.integrations.openai_agents import FarhandSandboxClient, FarhandSandboxClientOptions
from tests.integrations.conftest import SECRET
from tests.support.cluster import gate

pytestmark = pytest.mark.anyio


@pytest.fixture
def client(fleet):
    return FarhandSandboxClient()


def through_json(client, state):
    stored = json.dumps(client.serialize_session_state(state))
    return client.deserialize_session_state(json.loads(stored))


def test_its_sandbox_agent_runs_a_command(example):
    assert "/workspace\napple\npear\n" in example("openai_sandbox_agent.py")


async def test_failures_are_the_sdks_own_errors(client):
    async with await client.create() as session:
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 600", timeout=1)
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("none"))
        assert (await session.exec("ln -s /etc out; mkdir folder; exit 3")).exit_code == 3
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path("out/passwd"))
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.write(Path("folder"), io.BytesIO(b""))
        with pytest.raises(InvalidInput, match="one user"):
            await session.exec("true", user="other")
    assert not await session.running()


class Model:
    """Calls the SDK's own tools."""

    def __init__(self, session):
        self.session = session

    async def start(self, cmd, **more):
        return await ExecCommandTool(session=self.session).run(ExecCommandArgs(cmd=cmd, **more))

    async def type(self, reply, chars="", wait=30_000):
        number = int(re.search(r"session ID (\d+)", reply)[1])
        arguments = WriteStdinArgs(session_id=number, chars=chars, yield_time_ms=wait)
        return await WriteStdinTool(session=self.session).run(arguments)

    async def until(self, reply, text):
        while text not in reply:
            reply += await self.type(reply, wait=0)
        return reply


async def test_a_slow_command_yields_and_goes_on(client):
    async with await client.create() as session:
        model = Model(session)
        text = rf"printf 'early\303'; {gate('go')}; printf '\251' >&2; exit 3"
        first = await model.until(await model.start(text, yield_time_ms=0), "early")
        assert "tty=true" in await model.type(first, "x")
        await session.write(Path("go"), io.BytesIO(b""))
        last = await model.type(first)
        assert ("exited with code 3" in last, last.endswith("Output:\né")) == (True, True)
        assert "write_stdin failed" in await model.type(first)
        assert "NUL" in await model.start("echo \0")
        assert "code 127" in await model.start("true", shell="/no/such")
        assert (await model.start("cat; echo no stdin")).endswith("no stdin\n")


async def test_a_command_takes_keys_and_ends_with_its_session(client):
    async with await client.create() as session:
        model = Model(session)
        asking = await model.start("read name; echo hi $name", tty=True, yield_time_ms=0)
        assert "hi Al" in await model.type(asking, "Al\n")
        for tty in (False, True):
            sleeping = await model.start("echo armed; exec sleep 600", tty=tty, yield_time_ms=0)
            assert "code 130" in await model.type(await model.until(sleeping, "armed"), "\x03")
        assert "session ID" in await model.start("sleep 600", yield_time_ms=0)


async def test_commands_that_have_yielded_leave_room_for_the_next(client, fleet):
    async with await client.create() as session:
        model = Model(session)
        for _ in range(fleet.workers()[0].slots):
            await model.start("sleep 600", yield_time_ms=0)
        assert (await model.start("echo next", yield_time_ms=30_000)).endswith("next\n")
        assert (await session.exec("true")).ok()


async def test_a_closed_session_resumes_from_its_snapshot(client, fleet, tmp_path):
    manifest = Manifest(
        entries={"given": File(content=b"given\n")}, environment=Environment(value={"WORD": "hi"})
    )
    options = FarhandSandboxClientOptions(secrets=["API_KEY"], labels={"pool": "agents"})
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    async with await client.create(snapshot=snapshot, manifest=manifest, options=options) as first:
        await first.write(Path("a/binary"), io.BytesIO(b"\0\xff"))
        assert (await first.exec("echo $WORD $API_KEY > key; ln -s $PWD/given link")).ok()
    assert fleet.workspaces() == []
    async with await client.resume(through_json(client, first.state)) as second:
        assert (await second.read(Path("a/binary"))).read() == b"\0\xff"
        assert (await second.read(Path("key"))).read().decode() == f"hi {SECRET}\n"
        assert (await second.exec("cat link; echo $API_KEY")).stdout == b"given\n***\n"


async def test_a_session_that_was_never_closed_is_found_again(client):
    first = await client.create()
    await first.start()
    await first.exec("echo kept > /tmp/note")
    async with await client.resume(through_json(client, first.state)) as second:
        assert (await second.exec("cat /tmp/note")).stdout == b"kept\n"
    await client.delete(first)


async def test_a_start_that_fails_leaves_nothing(client):
    session = await client.create(options=FarhandSandboxClientOptions(setup="exit 3"))
    with pytest.raises(RequestRefused, match="exit code 3"):
        await session.start()


async def test_an_exposed_port_reaches_a_server_in_the_sandbox(client):
    options = FarhandSandboxClientOptions(exposed_ports=[8000])
    server = "s = socket.create_server(('127.0.0.1', 8000)); os.fork() or s.accept()[0].send(b'hi')"
    async with await client.create(options=options) as session:
        assert (await session.exec("python3", "-c", f"import os, socket; {server}")).ok()
        place = await session.resolve_exposed_port(8000)
        reader, writer = await asyncio.open_connection(place.host, place.port)
        assert await reader.read() == b"hi"
        writer.close()


@pytest.mark.parametrize("start", ["asyncio.run(Runner.run({}))", "Runner.run_sync({})"])
def test_ctrl_c_leaves_nothing(interrupt, start):
    interrupt(
        f"""
import asyncio
from agents import RunConfig, Runner
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.testing import ScriptedModel, function_call
from farhand.integrations.openai_agents import FarhandSandboxClient

call = function_call("exec_command", dict(cmd="sleep 600", yield_time_ms=600_000), call_id="1")
agent = SandboxAgent(name="Sleeper", model=ScriptedModel([[call]]), capabilities=[Shell()])
config = RunConfig(sandbox=SandboxRunConfig(client=FarhandSandboxClient()))
{start.format("agent, 'Sleep.', run_config=config")}
"""
    )
