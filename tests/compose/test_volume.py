"""Workspaces lie on the workers' volume."""

from tests.compose.stack import WORKERS


def test_workspace_outlives_its_container(stack):
    space = stack.fleet.workspace("kept", setup="git init --quiet && echo built > note")
    first = space.status().worker
    scale = f"--scale=worker={WORKERS}"
    stack.compose("up", "--detach", "--force-recreate", "--no-deps", scale, "worker", timeout=300)
    stack.workers = stack.containers("worker")
    stack.wait_for_idle_workers()
    result = space.run("git status --short", check=True)
    assert (result.stdout, space.read("note")) == (b"?? note\n", b"built\n")
    assert result.status.worker != first
    space.remove(force=True)


def test_workspace_lies_on_a_volume(stack):
    space = stack.fleet.workspace("placed", setup="touch note")
    [mount] = stack.workers[0].inspect()["Mounts"]
    assert mount["Type"] == "volume"
    assert space.status().path.startswith(f"{mount['Destination']}/")
    space.remove(force=True)
