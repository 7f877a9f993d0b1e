"""The real Claude Code CLI against a mock API, in a network namespace that has loopback alone."""

import fcntl
import importlib.util
import os
import socket
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from farhand import TurnError
from tests.support.agents import failure
from tests.support.cluster import Cluster
from tests.support.mock_api import MockApi
from tests.support.servers import FARHAND
from tests.support.stored import everything_in
from tests.support.waiting import until, wait_for_output

ROOT = Path(__file__).parents[2]
CLAUDE = Path(importlib.util.find_spec("claude_agent_sdk").origin).with_name("_bundled") / "claude"
ISOLATE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        "converse",
        "drive_with_the_sdk",
        "move_with_a_workspace",
        "work_in_a_sandbox",
        "steer",
        "stop_early",
        "change_the_set_up",
        "print_a_secret",
    ],
)
def test_in_isolation(scenario, tmp_path):
    if subprocess.run([*ISOLATE, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    kept = {name: os.environ[name] for name in ["TEST_REDIS_SERVER"] if name in os.environ}
    env = kept | {"PATH": f"{Path(FARHAND[0]).parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    module = "tests.sessions.test_real_claude"
    subprocess.run(
        [*ISOLATE, sys.executable, "-m", module, scenario], env=env, cwd=ROOT, check=True
    )


def converse(cluster, api, home):
    command = [CLAUDE, "--permission-mode", "default"]
    agent, deltas = cluster.fleet.session("real", command, system_prompt="Be a walrus."), []
    first, second = agent.ask("pineapple", on_delta=deltas.append), agent.ask("recall pineapple")
    assert (first.text, "".join(deltas)) == ("you said pineapple",) * 2
    assert (second.text, second.pid, second.session_id) == ("yes", first.pid, first.session_id)
    assert (second.cost, second.usage["output_tokens"]) == (pytest.approx(first.cost), 10)
    assert "Be a walrus." in str(api.requests[-1]["system"])

    assert agent.ask(f"touch {home}/made", permissions="deny").text == "tool failed"
    assert not (home / "made").exists()
    assert (
        agent.ask(f"touch {home}/made", on_permission=lambda asked: asked.tool == "Bash").text
        == "tool worked"
    )
    assert (home / "made").exists()

    wait_for_output(agent.submit("hang"), b"thinking")
    assert agent.interrupt()
    with pytest.raises(TurnError) as refused:
        agent.ask("refuse 429")
    assert (refused.value.reason, refused.value.status, refused.value.turn.pid) == (
        "rate_limit",
        429,
        first.pid,
    )

    cluster.fleet.job(agent.status().job).kill()
    resumed = agent.ask("recall pineapple")
    assert (resumed.text, resumed.context_lost, resumed.pid != first.pid) == ("yes", False, True)
    assert resumed.cost == pytest.approx(first.cost)

    host = cluster.fleet.job(agent.status().job)
    psutil.Process(resumed.pid).kill()
    host.wait()
    for transcript in home.rglob(f"{first.session_id}.jsonl"):
        transcript.unlink()
    afresh = agent.ask("recall pineapple")
    assert (afresh.text, afresh.context_lost) == ("no", True)


def steer(cluster, api, home):
    def with_key(value):
        command = [CLAUDE, "--permission-mode", "default"]
        return cluster.fleet.session("real", command, env={"ANTHROPIC_API_KEY": value})

    (home / "private").write_text("walrus")
    one_call = with_key("first").ask(f"read @{home}/private").cost
    assert "walrus" not in str(api.requests)

    job = (agent := with_key("first")).submit("touch made", permissions="wait")
    asked = until(lambda: agent.status().permission)
    assert (asked.tool, asked.input, agent.status().tool) == (
        *("Bash", {"command": "touch made"}, "Bash"),
    )
    assert agent.submit("mind the gap", steer=True).id == job.id
    agent.approve()
    assert job.wait().returncode == 0
    assert "mind the gap" in str(api.requests[-1])
    kinds = [each.type for each in job.events() if each.type != "notice"]
    assert [kind for kind in kinds if kind not in ("output", "heartbeat")] == [
        *("started", "prompt", "tool_call", "prompt", "permission", "tool_result", "finished")
    ]

    # Killed, it forgets its total. A dear turn then passes the one that is stored.
    host = cluster.fleet.job(agent.status().job)
    psutil.Process(job.turn().pid).kill()
    host.wait()
    with pytest.raises(TurnError) as stopped:
        with_key("second").ask("loop", permissions="allow", max_cost=one_call * 8)
    assert (stopped.value.reason, stopped.value.turn.context_lost) == ("max_cost", False)
    assert one_call * 8 <= agent.status().cost <= one_call * len(api.requests) * 1.001
    assert agent.status().cost >= one_call * (len(api.requests) - 1) * 0.999
    assert cluster.fleet.session("real").ask("recall made", max_cost=1).text == "yes"


def stop_early(cluster, api, home):
    for text, flags, reason in [
        ("always stop with refusal", [], "refusal"),
        ("always stop with max_tokens", [], "max_tokens"),
        ("always stop with model_context_window_exceeded", [], "context_overflow"),
        ("loop", ["--max-turns", "1"], "max_turn_requests"),
        ("loop", ["--max-budget-usd", "0.0001"], "max_cost"),
    ]:
        agent = cluster.fleet.session(reason, [CLAUDE, *flags], permissions="allow")
        assert failure(agent, text).reason == reason
        agent.close()


def change_the_set_up(cluster, api, home):
    (home / "other").mkdir()
    cluster.fleet.session("real", [CLAUDE], system_prompt="Be a walrus.").ask("pineapple")
    changed = cluster.fleet.session(
        "real", [CLAUDE, "--model", "m"], system_prompt="Be an otter.", cwd=home / "other"
    )
    turn = changed.ask("recall pineapple")
    assert (turn.text, turn.context_lost, api.requests[-1]["model"]) == ("yes", False, "m")
    assert [word in str(api.requests[-1]) for word in ("walrus", "otter")] == [False, True]


def print_a_secret(cluster, api, home):
    """It is rotated, the worker is killed in mid-turn, and the conversation moves."""
    (secrets := home / "secrets").mkdir()
    (secrets / "TOKEN").write_text('first-"päss\\/marmot')

    def start(name):
        (home / name).mkdir(exist_ok=True)
        env = settings_for(api) | {"HOME": str(home / name)}
        options = ("-q", "agents", "--data", home / name, "--secrets", secrets)
        workers.append(cluster.worker(*options, env=env))

    def kill_worker():
        cluster.lose(workers[-1])
        until(lambda: len(cluster.fleet.workers()) == 1)

    def check(saved):
        space.checkpoint()
        stored = everything_in(cluster.redis) + "".join(each.log for each in workers).encode()
        assert b"marmot" not in stored
        assert saved in stored

    workers, command = [], [CLAUDE, "--permission-mode", "default"]
    start("a")
    space = cluster.fleet.workspace("w", queue="agents", move_after="1", setup="mkdir -p sub")
    agent = space.session("real", command, secrets="TOKEN", permissions="allow")
    agent.ask("run printenv TOKEN")
    agent.ask("run for i in $(seq 5000); do printenv TOKEN; done")  # Too long for the transcript.
    assert "marmot" in str(api.requests[-1])
    check(b"/tool-results/")

    (secrets / "TOKEN").write_text("second-marmot")
    agent = space.session("real", command, secrets="TOKEN", permissions="allow", cwd="sub")
    agent.submit("run printenv TOKEN; echo looping")
    until(
        lambda: any(
            b"second-marmot" in it.read_bytes() for it in home.glob("a/.claude/*/*/*.jsonl")
        )
    )
    kill_worker()
    start("a")
    space.run("true")
    check(b'"content":"***\\nlooping"')

    kill_worker()
    start("b")
    again = agent.ask("recall printenv")
    assert (again.text, again.context_lost) == ("yes", False)
    check(b'"content":"recall printenv"')

    # Claude's own folder lies among the workspace's files.
    env = {"CLAUDE_CONFIG_DIR": "inside"}
    inside = space.session("in", command, secrets="TOKEN", permissions="allow", env=env)
    inside.ask("run printenv TOKEN #inside")
    check(b'"content":"run printenv TOKEN #inside"')
    assert b"marmot" not in space.diff()
    space = space.fork("fork")
    space.run("echo forked > new")
    check(b"forked")


def drive_with_the_sdk(cluster, api, home):
    (folder := home / "a folder").mkdir()
    example = [sys.executable, ROOT / "examples/remote_claude/main.py", "touch made", folder]
    example.append("ANTHROPIC_MODEL=a model")
    env = cluster.cli.env | {"REMOTE_CLAUDE": str(CLAUDE)}
    assert subprocess.check_output(example, env=env).endswith(b"tool worked\n")
    assert (folder / "made").exists()
    assert "a model" in [request["model"] for request in api.requests]


def move_with_a_workspace(cluster, api, home):
    """Each worker has a home and a disk of its own, as on another machine."""
    (repository := home / "repository").mkdir()
    git = partial(subprocess.check_output, shell=True, cwd=repository, text=True)
    git("git init -q; git config user.name A; git config user.email a@example.com")
    git("git commit -q --allow-empty -m first")

    def start(name):
        (home / name).mkdir()
        env = settings_for(api) | {"HOME": str(home / name)}
        return cluster.worker("-q", "agents", "--data", home / name, env=env)

    first = start("a")
    space = cluster.fleet.workspace("w", sync=repository, queue="agents", move_after=0.1)
    agent = space.session("real", [CLAUDE, "--permission-mode", "default"])
    assert agent.ask("touch pineapple", on_permission=lambda _: True).text == "tool worked"
    space.checkpoint()
    cluster.lose(first)
    start("b")
    until(lambda: "w2" not in [each.name for each in cluster.fleet.workers()])
    again = agent.ask("recall pineapple")
    assert (again.text, again.context_lost) == ("yes", False)
    agent.ask("touch mango", on_permission=lambda _: True)
    space.apply(branch="fix")
    assert git("git ls-tree --name-only fix").split() == ["mango", "pineapple"]


def work_in_a_sandbox(cluster, api, home):
    """With every permission, it reaches the model and none of the decoys."""
    (repository := home / "repository").mkdir()
    (secrets := home / "secrets").mkdir()
    (secrets / "ANTHROPIC_API_KEY").write_text("dummy-key")
    (decoy := home / "decoy").write_text("decoy")
    worker = cluster.worker("-q", "boxes", "--secrets", secrets, env={"DECOY": "1"})
    server = socket.create_server(("127.0.0.1", 0))
    tries = {
        "file": f"cat {decoy}",
        "variable": "printenv DECOY",
        "signal": f"kill -0 {worker.process.pid}",
        "direct": f"(exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]})",
        "proxy": f"curl -fm 5 127.0.0.1:{server.getsockname()[1]}",
        "redis": f"(exec 3<>/dev/tcp/127.0.0.1/{cluster.server.port})",
        "git": "git status",
    }
    lines = (f"{text} && echo {name} >> reached\n" for name, text in tries.items())
    (repository / "try.sh").write_text("".join(lines))
    subprocess.run(["git", "init", "-q"], cwd=repository, check=True)
    env = settings_for(api)
    del env["ANTHROPIC_API_KEY"]
    space = cluster.fleet.workspace(
        "w",
        sync=repository,
        queue="boxes",
        env=env,
        allow_hosts=api.url.removeprefix("http://"),
        mounts=CLAUDE,
        secrets="ANTHROPIC_API_KEY",
    )
    agent = space.session("real", [CLAUDE, "--dangerously-skip-permissions"])
    assert agent.ask("run bash try.sh").text == "tool worked"
    assert space.apply() == ["reached"]
    assert (repository / "reached").read_text() == "git\n"
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept()
    space.stop()
    assert agent.ask("recall try.sh").text == "yes"


def settings_for(api):
    return {
        "ANTHROPIC_BASE_URL": api.url,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": "1",
    }


def main(scenario):
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    api, home = MockApi(), Path.home()
    with Cluster(home) as cluster:
        cluster.worker(env=settings_for(api))
        globals()[scenario](cluster, api, home)


if __name__ == "__main__":
    main(sys.argv[1])
