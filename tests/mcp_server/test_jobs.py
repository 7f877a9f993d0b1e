"""`farhand mcp`, through the SDK's own client."""

import asyncio
import json
import re
import shutil
import subprocess
from contextlib import suppress
from functools import partial

import pytest

from tests.support.mcp_agent import agent_of
from tests.support.waiting import processes_of, wait_for_state


def with_agent(scenario):
    """Starting a server takes seconds, so each scenario covers a lot."""

    def test(shared):
        async def run():
            async with agent_of(shared) as agent:
                await scenario(agent)

        asyncio.run(run())

    return test


@with_agent
async def test_commands_that_end(agent):
    done = await agent(
        "run_command", cmd=r"pwd; printf '\e[1mbold\e[0m\n1%%\r99%%\n' >&2; exit 3", cwd="/usr"
    )
    assert (done["state"], done["exit_code"], done["output"]) == ("failed", 3, "/usr\nbold\n99%\n")
    flood = await agent("run_command", cmd="seq 1000000")
    assert flood["truncated"]
    assert len(flood["output"]) <= 16384
    assert (flood["output"][:4], flood["output"][-8:]) == ("1\n2\n", "1000000\n")
    assert "/no/such" in (await agent("run_command", cmd="true", cwd="/no/such"))["summary"]
    assert done["job_id"] in [job["job_id"] for job in (await agent("list_jobs"))["jobs"]]

    assert '{"cmd": "ls -l"}' in await agent.error("run_command", cmd=" ")
    assert "use cmd, cwd" in await agent.error("run_command", command="ls")
    assert "list_jobs" in await agent.error("wait_job", job_id="nothing")
    assert "regular expression" in await agent.error("wait_job", job_id=done["job_id"], until="(")
    assert "it has ended" in await agent.error("send_input", job_id=done["job_id"], text="x")
    assert "unknown signal" in await agent.error("signal_job", job_id=done["job_id"], signal="X")


@pytest.mark.slow
@with_agent
async def test_commands_that_go_on(agent):
    asking = await agent("run_command", cmd="echo name?; read x; echo hi $x; sleep 300", wait=60)
    assert (asking["activity"], asking["output"]) == ("waiting_for_input", "name?\n")
    job_id = asking["job_id"]
    assert (await agent("send_input", job_id=job_id, text="Al", until="hi"))["output"] == "hi Al\n"

    progress = asyncio.Queue()

    async def note(done, total, message):
        progress.put_nowait(message)

    waiting = asyncio.create_task(agent("wait_job", note, job_id=job_id, wait=300))
    assert "sleeping" in await progress.get()
    waiting.cancel()
    with suppress(asyncio.CancelledError):
        await waiting

    slow = await agent("wait_job", job_id=job_id, wait=0.1)
    assert (slow["state"], slow["reason"], slow["output"]) == ("running", "deadline", "")
    view = await agent("view_job", job_id=job_id)
    assert (view["output"], "a timer" in view["processes"][-1]) == ("name?\nhi Al\n", True)
    await agent("signal_job", job_id=job_id, signal="INT")
    assert (await agent("wait_job", job_id=job_id))["signal"] == "SIGINT"
    started = await agent("start_job", cmd="sleep 300")
    assert (await agent("stop_job", job_id=started["job_id"]))["state"] == "killed"


@pytest.mark.slow
@with_agent
async def test_output_as_a_person_sees_it(agent):
    frames = r"seq 3000; echo ERROR; for n in $(seq 9000); do printf '\r%s done' $n; done"
    assert (await agent.output(frames)).endswith("3000\nERROR\n9000 done")
    assert (await agent.output(r"printf 'menu\r\033[5dfooter'")).split() == ["menu", "footer"]
    binary = await agent("run_command", cmd="echo before; head -c 5000 /dev/zero; echo after")
    assert binary["output"] == "before\n[5000 bytes of binary output]after\n"
    raw = await agent("read_output", job_id=binary["job_id"], raw=True)
    assert raw["text"].startswith("before\n\\x00\\x00")

    flood = await agent("run_command", cmd="seq 300000; printf %060d 0", wait=60)
    assert "read_output" in flood["summary"]
    read = partial(agent, "read_output", job_id=flood["job_id"])
    middle = await read(first_line=150000, lines=2)
    assert (middle["text"], middle["next_line"]) == ("150000\n150001\n", 150002)
    assert (await read(first_line=-2, lines=1))["text"] == "300000\n"
    assert (await read(pattern="^12345.$", lines=2))["text"] == "123450:123450\n123451:123451\n"
    everything = await read(pattern="", lines=10**9)
    assert (everything["truncated"], everything["total_lines"]) == (True, 300001)
    assert len(everything["text"]) <= 32768
    refuse = partial(agent.error, "read_output", job_id=flood["job_id"])
    assert "takes too long" in await refuse(pattern=r"(0|00)+\1[12]\D\D")
    assert "too large" in await refuse(pattern="((a{999}){999}){999}")
    assert "pattern: '(' is not" in await refuse(pattern="(")

    lossy = await agent("run_command", cmd="yes | head -c 20000000; echo end", wait=60)
    gap = await agent("read_output", job_id=lossy["job_id"], pattern="Redis|end")
    assert re.fullmatch(
        r"\d+:.* bytes omitted, which Redis no longer has.*\n\d+:end\n", gap["text"]
    )

    # As ripgrep does, it reads its stdin if that is a pipe.
    searcher = "function rg { if [ -p /dev/stdin ]; then grep $1; else echo folder; fi; }; "
    assert await agent.output(f"{searcher}cd / && rg needle") == "folder\n"
    assert await agent.output(f"{searcher}echo needle | rg needle") == "needle\n"
    asked = await agent("run_command", cmd=f"{searcher}rg needle", stdin=True, wait=60)
    assert asked["reason"] == "input"


@pytest.mark.skipif(not shutil.which("vim"), reason="needs vim")
def test_view_screen_drives_vim(shared, tmp_path):
    (file := tmp_path / "fruit").write_text("".join(f"line {n}\n" for n in range(1, 101)))

    async def scenario():
        async with agent_of(shared) as agent:
            job = await agent(
                "start_job", cmd=f"vim --cmd 'set enc=utf-8' -u NONE -i NONE -N -n {file}", tty=True
            )

            async def press(keys, expected):
                await agent("send_input", job_id=job["job_id"], text=keys, newline=False)
                async with asyncio.timeout(30):
                    while True:
                        view = await agent("view_screen", job_id=job["job_id"])
                        if expected in view["screen"]:
                            return view

            view = await press(":set laststatus=2\rG", "line 100")
            rows = view["screen"].split("\n")
            assert (rows[0], rows[21], view["cursor_row"]) == ("line 79", "line 100", 22)
            assert view["highlighted_rows"] == [23]
            view = await press("ggjccpêche", "pêche")
            assert view["screen"].startswith("line 1\npêche\nline 3\n")
            assert (view["cursor_row"], view["cursor_column"]) == (2, 6)
            await agent("send_input", job_id=job["job_id"], text="\x1b:wq\r", newline=False)
            while (ended := await agent("wait_job", job_id=job["job_id"]))["reason"] != "exit":
                pass
            assert ended["exit_code"] == 0
            plain = await agent("run_command", cmd="true")
            assert "tty=true" in await agent.error("view_screen", job_id=plain["job_id"])

    asyncio.run(scenario())
    assert file.read_text().startswith("line 1\npêche\nline 3\n")


def test_jobs_end_with_the_server_unless_detached(shared):
    async def scenario():
        async with agent_of(shared) as agent:
            return [
                await agent("start_job", cmd="sleep 300", detach=each) for each in (False, True)
            ]

    tied, detached = (shared.fleet.job(job["job_id"]) for job in asyncio.run(scenario()))
    assert tied.wait().reason == "scope_closed"
    assert processes_of(tied.id) == []
    wait_for_state(detached, "running")
    detached.kill()


def test_signal_to_the_server_ends_its_jobs(shared):
    server = shared.cli.start("mcp", stdin=subprocess.PIPE, bufsize=0)
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    }
    call = {"name": "start_job", "arguments": {"cmd": "sleep 300"}}
    for number, (method, params) in enumerate([("initialize", hello), ("tools/call", call)]):
        request = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        server.stdin.write(json.dumps(request).encode() + b"\n")
        answer = json.loads(server.stdout.readline())
    server.terminate()
    assert server.wait() == 0
    assert (
        shared.fleet.job(answer["result"]["structuredContent"]["job_id"]).wait().state == "killed"
    )


def test_shell_tool(shared):
    async def scenario():
        async with agent_of(shared) as agent:
            await agent("shell", cmd="cd /usr; x=1")
            slow = await agent("shell", cmd="sleep 300", wait=0.1)
            assert slow["job_id"] in await agent.error("shell", cmd="true")
            await agent("stop_job", job_id=slow["job_id"])
            assert (await agent("shell", cmd="echo $x $PWD"))["output"] == "1 /usr\n"

    asyncio.run(scenario())
    assert not [each for each in shared.fleet.sessions() if each.key.startswith("mcp-")]


@with_agent
async def test_no_escape_or_character_is_split_between_replies(agent):
    parts = r"a\e[3", r"1mb\xc3", r"\xa9\e]0;ti", r"tle\ac"
    cmd = "; read; ".join(f"printf '{each}'" for each in parts)
    first = await agent("run_command", cmd=cmd, wait=60)
    rest = [await agent("send_input", job_id=first["job_id"], wait=60) for _ in range(3)]
    assert [each["output"] for each in (first, *rest)] == ["a", "b", "é", "c"]
    again = await agent("view_job", job_id=first["job_id"], cursor=first["cursor"])
    assert again["output"] == "béc"
