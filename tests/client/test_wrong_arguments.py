"""Any argument of any public method or verb, given any value, works or gets one of our errors."""

import asyncio
import inspect
import itertools
import os
import sys
from collections.abc import AsyncGenerator, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress

import click
import pytest

from farhand import AsyncClient, Client, FarhandError
from farhand.cli.root import cli as root
from farhand.cli.root import run_verb
from farhand.submission.keywords import (
    EXEC_KEYWORDS,
    AskOptions,
    JobOptions,
    SandboxOptions,
    SessionOptions,
    ShellOptions,
    TurnOptions,
)
from farhand_protocol.keys import KEY
from tests.support.cluster import child

ODD_VALUES = [
    *(None, True, -1, 10**30, float("nan"), object(), b"\xff", "", "\0", "\ud800", "\udc80"),
    *("x" * 5000, [None], ["\ud800"], [[]], {1: 2}, {"\ud800": "\ud800"}, {"a": None}),
]
ODD_WORDS = ["", "-1", "9" * 5000, "\udcff", "\x1b[2J\n", "a=\udcff", "{", "nan", "/dev/null/x"]
NOT_CHECKED_YET = {"Job.get(subfolder", "Job.retry(force"}
AGENT = child("fake_claude")
OPTIONS = {
    "Client": JobOptions,
    "Client.exec": sorted(EXEC_KEYWORDS),
    "Client.session": SessionOptions,
    "Client.shell": ShellOptions,
    "Client.workspace": SandboxOptions,
    "Session": AskOptions,
    "Shell": TurnOptions,
    "Workspace": JobOptions,
    "Workspace.session": SessionOptions,
    "Workspace.shell": ShellOptions,
}


def public_methods(subject):
    for name, method in inspect.getmembers(subject, inspect.ismethod):
        if not name.startswith("_"):
            yield name, method


def calls(kind, subject, job):
    """Each method with valid arguments, but for one."""
    valid = {
        "command": "true",
        "commands": ["true"],
        "jobs": [job],
        "reference": job.id,
        "key": "key",
        "worker": "nobody",
        "tags": {"no": "job"},
        "text": "hello",
        "data": b"x",
        "rows": 1,
        "columns": 1,
        "signal": "USR1",
        "name": "api",
        "n": 1,
        "port": 1,
        "path": "file",
        "local": "file",
        "remote": "file",
        "url": "file:///dev/null/store",
    }
    extras = {"batch": {"items": ["x"]}, "session": {"command": AGENT}}
    for name, method in public_methods(subject):
        parameters = inspect.signature(method).parameters
        names = [each for each in parameters if each != "options"]
        required = {n: valid[n] for n in names if parameters[n].default is inspect.Parameter.empty}
        if "options" in parameters:
            keywords = OPTIONS.get(f"{kind}.{name}", OPTIONS[kind])
            names += getattr(keywords, "__annotations__", keywords)
        for parameter, value in itertools.product(names, ODD_VALUES):
            arguments = required | extras.get(name, {}) | {parameter: value}
            yield f"{kind}.{name}({parameter}={value!r:.20})", method, arguments


async def use(result):
    """Some methods look at their arguments only once their result is used."""
    if inspect.iscoroutine(result):
        result = await result
    if isinstance(result, AbstractAsyncContextManager):
        async with result:
            pass
    elif isinstance(result, AbstractContextManager):
        with result:
            pass
    elif isinstance(result, AsyncGenerator):
        await anext(result, None)
        await result.aclose()
    elif isinstance(result, Generator):
        next(result, None)
    elif hasattr(result, "interrupt"):
        await use(result.submit("true"))


async def settled(result):
    return await result if inspect.isawaitable(result) else result


@pytest.fixture
def refusing(cluster, tmp_path, monkeypatch):
    """A fleet with one ended job, that takes no more: so a call that is in order ends at once."""
    monkeypatch.chdir(tmp_path)
    worker = cluster.worker()
    cluster.fleet.run("touch file", name="ended", collect="file", tags={"a": "b"})
    cluster.fleet.workspace("space")
    worker.kill()
    cluster.redis.hset(KEY["upkeep"], "most", 1)
    return cluster


@pytest.mark.slow
@pytest.mark.parametrize("client_class", [Client, AsyncClient])
def test_methods(refusing, client_class):
    raw = {}

    async def attempt(label, method, arguments):
        try:
            with suppress(FarhandError):
                await use(method(**arguments))
        except Exception as error:
            raw.setdefault(label.partition("=")[0], f"{label}: {error!r:.100}")

    async def scenario():
        client = client_class(refusing.url)
        job = await settled(client.job("ended"))
        subjects = {
            "Client": client,
            "Job": job,
            "Session": client.session("agent", AGENT),
            "Shell": client.shell("shell"),
            "Workspace": await settled(client.workspace("space")),
        }
        for kind, subject in subjects.items():
            for call in calls(kind, subject, job):
                await attempt(*call)
                if call[0].startswith("Job.retry"):
                    await settled(job.kill())
        for value in ODD_VALUES:
            await attempt(f"Client(url={value!r:.20})", client_class, {"url": value or ""})
            for name in ("keep_order", "halt_on_error", "out", "text"):
                await attempt(f"Batch.results({name}={value!r:.20})", results, {name: value})
        await settled(client.close())

    async def results(**arguments):
        if client_class is Client:
            with refusing.fleet.batch("true", []) as batch:
                return list(batch.results(**arguments))
        async with AsyncClient(refusing.url) as client, client.batch("true", []) as batch:
            return [each async for each in batch.results(**arguments)]

    asyncio.run(scenario())
    assert [raw[call] for call in raw.keys() - NOT_CHECKED_YET] == []


def verbs(group=root, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from verbs(command, (*path, name))
        else:
            yield (*path, name), command


def command_lines():
    """Each verb with valid arguments, but for one."""
    valid = {"reference": "ended", "references": "ended", "name": "USR1", "argv": "true"}
    needed = {"map": ["-a", "items"], "worker": ["--url", f"unix://{os.getcwd()}/none.sock"]}
    for path, command in verbs():
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        start = [*path, *needed.get(path[0], [])]
        for odd, word in itertools.product(command.params, ODD_WORDS):
            if odd.name == "url" or getattr(odd, "is_flag", False) or "rm" in path:
                continue
            option = [] if odd in arguments else [odd.opts[0], word]
            words = [word if each is odd else valid.get(each.name, "word") for each in arguments]
            if odd.name == "tags" and path[0] in ("wait", "get", "kill", "retry"):
                words = []
            yield [*start, *option, "--", *words]
    yield from (
        ["rm", *flag, word] for word in ODD_WORDS for flag in (["--"], ["--tag"], ["--url"])
    )


def try_every_verb():
    for line in command_lines():
        sys.argv[1:] = line
        try:
            run_verb()
        except Exception as error:
            print(f"\nRAW {[word[:20] for word in line]!a}: {error!a:.100}", flush=True)
    print("\nall were tried")


@pytest.mark.slow
def test_verbs(refusing, tmp_path):
    (tmp_path / "items").write_text("x\n")
    # In one process, since starting a thousand would take minutes.
    program = f"from {__name__} import try_every_verb; try_every_verb()"
    run = refusing.cli.shell(
        '"$PYTHON" -c "$PROGRAM"',
        {"PYTHON": sys.executable, "PROGRAM": program, "PYTHONPATH": ":".join(sys.path)},
    )
    lines = run.stdout.decode().splitlines()
    assert [line for line in lines if line.startswith("RAW")] == []
    assert lines[-1] == "all were tried"
    assert b"\x1b" not in run.stdout + run.stderr
    assert b"Traceback" not in run.stderr
