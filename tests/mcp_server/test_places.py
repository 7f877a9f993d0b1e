"""Where the MCP server's commands run, and its tools for the files there."""

import asyncio
import os
import uuid
from functools import partial

import pytest

from tests.support.mcp_agent import agent_of
from tests.support.waiting import processes_of, until


def test_files_without_a_workspace(shared, tmp_path):
    odd = b"\xef\xbb\xbfone\r\ntwo\r\n\xff two\r\n"
    (script := tmp_path / "it's -a $file").write_bytes(odd)
    script.chmod(0o751)
    (link := tmp_path / "link").symlink_to(script)
    (tmp_path / "long").write_text("é" * 20000 + "\n" + "".join(f"{n}\n" for n in range(2, 99999)))
    (tmp_path / "binary").write_bytes(b"\0\1\2" * 100)
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(1 << 31)
    os.mkfifo(tmp_path / "pipe")

    async def scenario():
        async with agent_of(shared) as agent:
            name = f"{uuid.uuid4().hex}/new"
            wrote = await agent("write_file", path=name, content="a b c d\n")
            await asyncio.gather(
                *(agent("edit_file", path=name, old_text=it, new_text=it * 2) for it in "abcd")
            )
            runs = await asyncio.gather(*(agent("run_command", cmd=f"cat {name}") for _ in "1234"))
            runs.append(await agent("shell", cmd=f"cat {name}; rm -r {os.path.dirname(name)}"))
            assert {(it["output"], it["worker"]) for it in runs} == {
                ("aa bb cc dd\n", wrote["worker"])
            }

            refuse = partial(agent.error, "edit_file", path=str(link), new_text="x")
            assert "at the lines 2, 3" in await refuse(old_text="two")
            assert "is not in it" in await refuse(old_text="three")
            assert script.read_bytes() == odd
            await agent("edit_file", path=str(link), old_text="one\ntwo", new_text="1\n2\n3")
            assert script.read_bytes() == b"\xef\xbb\xbf1\r\n2\r\n3\r\n\xff two\r\n"
            assert (link.is_symlink(), script.stat().st_mode & 0o777) == (True, 0o751)

            read = partial(agent, "read_file", path=f"{tmp_path}/long")
            first = await read()
            rest = await read(first_line=first["next_line"], column=first["next_column"], lines=2)
            assert first["text"] + rest["text"] == "é" * 20000 + "\n2\n"
            assert (first["total_lines"], rest["next_line"]) == (99998, 3)
            last = await read(first_line=99998)
            assert (last["text"], last["truncated"]) == ("99998\n", False)
            for each in ("binary", "huge"):
                described = await read(path=f"{tmp_path}/{each}")
                assert (described["text"], "binary" in described["summary"]) == ("", True)
            assert "16 MiB" in await refuse(path=f"{tmp_path}/huge", old_text="a")
            for each, cause in {"pipe": "regular", ".": "folder", "no": "no such file"}.items():
                assert cause in await agent.error("read_file", path=f"{tmp_path}/{each}")
            assert "folder" in await agent.error("write_file", path=str(tmp_path), content="x")
            assert "-w NAME" in await agent.error("workspace_diff")

    asyncio.run(scenario())
    assert not list(tmp_path.glob(".farhand*"))


@pytest.mark.slow
def test_another_worker_is_announced(cluster):
    cluster.worker("--label", "kind=other")
    workers = {f"w{n}": cluster.worker("-q", "q", "--label", "kind=ours") for n in (2, 3)}

    async def scenario():
        async with agent_of(cluster, "-q", "q", "--on", "kind=ours") as agent:
            first = (await agent("run_command", cmd="true"))["worker"]
            cluster.fleet.drain(first)
            workers.pop(first).process.wait()
            second = await agent("run_command", cmd="true")
            assert [second["worker"]] == list(workers)
            assert f"worker {first} takes no more jobs" in second["notices"][0]

    asyncio.run(scenario())


@pytest.mark.slow
def test_sync_gives_it_a_workspace_of_its_own(cluster, tmp_path):
    cluster.worker()
    (folder := tmp_path / "project").mkdir()
    (notes := folder / "notes").write_text("one\n")

    async def scenario():
        async with agent_of(cluster, "--sync", folder) as agent:
            assert (await agent("workspace_diff"))["summary"] == "no changes"
            notes.write_text("two\n")
            assert await agent.output("cat notes") == "two\n"
            notes.write_text("three\n")
            assert (await agent("shell", cmd="cat notes"))["output"] == "three\n"
            await agent("edit_file", path="notes", old_text="three", new_text="four")
            made = "seq 99999 > long; head -c 999 /dev/zero > blob; sleep 300 &"
            left = await agent("run_command", cmd=made)
            assert "-three\n+four\n" in (await agent("workspace_diff", paths=["notes"]))["text"]
            assert "3 files changed" in (await agent("workspace_diff", stat=True))["text"]
            diff = await agent("workspace_diff", lines=10**6)
            assert (diff["truncated"], len(diff["text"]) <= 32768) == (True, True)
            assert "Binary file; not shown\ndiff --git a/long" in diff["text"]

            notes.write_text("five\n")
            assert "notes" in await agent.error("run_command", cmd="true")
            theirs = await agent("read_file", path="notes")
            assert (theirs["text"], theirs["notices"][0][:10]) == ("four\n", "not synced")
            await agent("write_file", path="notes", content="five\n")
            assert await agent.output("cat notes") == "five\n"
            assert processes_of(left["job_id"])
            return left

    left = asyncio.run(scenario())
    until(lambda: not processes_of(left["job_id"]))
    assert cluster.fleet.workspace(left["workspace"]).list() == ["blob", "long", "notes"]


@pytest.mark.slow
def test_a_restored_workspace_is_announced(cluster, tmp_path):
    worker = cluster.worker("--data", tmp_path / "first")

    async def scenario():
        nonlocal worker
        async with agent_of(cluster, "-w", "dev") as agent:
            assert "workspace create" in await agent.error("run_command", cmd="true")
            assert "workspace create" in await agent.error("list_jobs")
            cluster.fleet.workspace("dev")
            assert not (await agent("write_file", path="kept", content="x"))["restored"]
            for tool, given in (
                ("run_command", {"cmd": "cat kept"}),
                ("read_file", {"path": "kept"}),
            ):
                worker.process.terminate()
                worker.process.wait()
                worker = cluster.worker("--data", tmp_path / tool)
                result = await agent(tool, **given)
                assert (result.get("output") or result["text"], result["restored"]) == ("x", True)
                assert "checkpoint" in result["notices"][0]
            assert (result["workspace"], result["worker"]) == ("dev", "w3")

    asyncio.run(scenario())


@pytest.mark.slow
def test_sandbox(cluster, tmp_path):
    (secrets := tmp_path / "secrets").mkdir()
    (secrets / "KEY").write_text("sk-0123456789")
    cluster.worker("--secrets", secrets)
    if not cluster.fleet.workers()[0].sandbox:
        pytest.skip("this machine offers no sandbox")
    # Its proxy refuses this name without looking it up.
    knock = "exec 3<> /dev/tcp/127.0.0.1/3128; printf 'CONNECT b.invalid:443 HTTP/1.1\\r\\n"
    knock += "Host: b.invalid\\r\\n\\r\\n' >&3; head -1 <&3"

    async def scenario():
        async with agent_of(cluster, "--allow-host", "a.invalid", "--secret", "KEY") as agent:
            assert "no such file" in await agent.error("read_file", path=f"{secrets}/KEY")
            assert await agent.output('echo "a=$KEY" > ~/env; pwd') == "/workspace\n"
            await agent("edit_file", path="~/env", old_text="a=", new_text="b=")
            assert await agent.output('[ "$(cat ~/env)" = "b=$KEY" ] && cat ~/env') == "b=***\n"
            refused = await agent("shell", cmd=knock)
            assert "may not reach b.invalid:443" in refused["notices"][0]
            cluster.fleet.workspace(refused["workspace"]).remove(force=True)
            assert "no such file" in await agent.error("read_file", path=f"{secrets}/KEY")

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--sync", "/no/such"], "not a folder"),
        (["--include", "x"], "--sync"),
        (["-w", "a/b"], "workspace"),
        (["--image", ""], "image"),
    ],
)
def test_bad_options_are_refused_at_the_start(cli, options, cause):
    refused = cli("mcp", *options, text=True)
    assert (refused.returncode != 0, cause in refused.stderr) == (True, True)
