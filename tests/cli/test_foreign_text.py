"""Another client's job or worker may have any text in its fields. All of it is shown as text."""

import asyncio
import io
import json

import pytest
from rq import Queue

from farhand_protocol.keys import KEY
from tests.support.mcp_agent import agent_of
from tests.support.shell import Shell

ESCAPES = "\x1b]0;owned\x07\x9b2J"
SHOWN = r"\x1b]0;owned\x07\x9b2J"
JOB_ID = "odd-\x1b[31m"


@pytest.fixture
def foreign(cluster):
    worker = cluster.worker("--heartbeat", "1h")
    queue = Queue("farhand.default", connection=cluster.redis, serializer="json")
    queue.enqueue("farhand.run", argv=["false", ESCAPES], job_id="plain")
    cluster.fleet.job("plain").wait()
    worker.kill()
    fields = dict.fromkeys(["name", "message", "reason", "worker", "signal"], ESCAPES)
    cluster.redis.hset(KEY["job"] + "plain", mapping=fields | {"tags": json.dumps({"t": ESCAPES})})
    [status] = cluster.fleet.workers()
    cluster.redis.hset(KEY["worker"] + status.id, mapping={"name": ESCAPES, "host": ESCAPES})
    cluster.redis.hset("rq:job:" + JOB_ID, mapping=cluster.redis.hgetall("rq:job:plain"))
    assert cluster.fleet.job(JOB_ID).kill().state.final
    return cluster


def assert_is_text(shown):
    assert not any(character in shown for character in "\x1b\x07\x9b")


@pytest.mark.slow
def test_verbs(foreign):
    showing = ["ps -a", "workers", "show plain", "why plain", "wait plain", "attach plain"]
    for line in [*showing, "why odd-", "wait --any odd-", "pause odd-", "show odd- --json"]:
        run = foreign.cli(*line.split())
        shown = (run.stdout + run.stderr).decode()
        assert_is_text(shown)
        assert (SHOWN if line in showing else "odd-\\") in shown, line


def test_top(foreign, tmp_path):
    shell = Shell(foreign.cli.env, tmp_path)
    foreign.callback(shell.close)
    shell.terminal.setwinsize(40, 200)
    shell.terminal.logfile_read = seen = io.StringIO()
    shell.start("farhand top")
    shell.expect_all(r"odd-\x1b", SHOWN)
    shell.type("q")
    assert shell.status() == 0
    assert not any(raw in seen.getvalue() for raw in ("\x1b]0;owned", "\x9b", JOB_ID))


def test_mcp(foreign):
    async def scenario():
        async with agent_of(foreign) as agent:
            lines = (await agent("list_jobs"))["jobs"]
            views = [await agent("view_job", job_id=each) for each in ("plain", "odd-")]
            refusal = await agent.error("signal_job", job_id="odd-", signal="USR1")
        assert SHOWN in [line["name"] for line in lines]
        assert_is_text(refusal + "".join(str(v) for each in lines + views for v in each.values()))

    asyncio.run(scenario())
