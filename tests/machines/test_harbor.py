"""The real Harbor runs the tasks of examples/harbor, in a network with no route out."""

import json
import shutil
import subprocess
import tomllib
import uuid
from pathlib import Path

import pytest

from tests.machines.conftest import container, docker
from tests.support.internet import Internet
from tests.support.sandbox_workers import WITH_ROOT

pytestmark = [pytest.mark.xdist_group("harbor"), pytest.mark.timeout(900)]

CHECKOUT = Path(__file__).parents[2]
TASKS = "load-orders", "schedule-report", "serve-site"


def copy_tasks(folder, base):
    """The test image takes the place of Debian's own, which only a registry has."""
    shutil.copytree(CHECKOUT / "examples/harbor", folder)
    for path in folder.glob("*/environment/Dockerfile"):
        path.write_text(path.read_text().replace("debian:13", base))
    return folder


def scores_in_a_container(task):
    """Before and after its solution has run."""
    user = tomllib.loads((task / "task.toml").read_text())["agent"].get("user", "root")
    verify = "mkdir -p /logs/verifier; /task/tests/test.sh >&2; cat /logs/verifier/reward.txt"
    tag = f"farhand-task:{uuid.uuid4().hex[:12]}"
    docker("build", "--network=none", "--no-cache", "--tag", tag, task / "environment")
    try:
        with container(tag, f"--volume={task}:/task:ro") as name:
            before = docker("exec", name, "sh", "-c", verify).stdout
            docker("exec", "--user", user, name, "/task/solution/solve.sh")
            return float(before), float(docker("exec", name, "sh", "-c", verify).stdout)
    finally:
        docker("rmi", tag)


@pytest.fixture(scope="module")
def under_docker(docker_image, place):
    tasks = copy_tasks(place / "for-docker", docker_image)
    scores = {name: scores_in_a_container(tasks / name) for name in TASKS}
    return {
        agent: {name: scores[name][index] for name in TASKS}
        for index, agent in enumerate(("nop", "oracle"))
    }


@pytest.mark.parametrize("kind", WITH_ROOT)
def test_an_agent_scores_what_it_does_under_docker(under_docker, image, place, tmp_path, kind):
    assert under_docker == {"nop": dict.fromkeys(TASKS, 0), "oracle": dict.fromkeys(TASKS, 1)}
    tasks = copy_tasks(tmp_path / "tasks", image)
    with Internet(tmp_path, place) as internet:
        internet.add_worker(kind)
        for agent, scores in under_docker.items():
            assert run_harbor(internet, tasks, agent, tmp_path) == scores
            assert internet.fleet.workspaces() == []


def run_harbor(internet, tasks, agent, folder):
    command = [CHECKOUT / ".tools/machines/bin/harbor", "run", "--path", tasks, "--agent", agent]
    command += ["--env", "farhand.integrations.harbor:FarhandEnvironment", "--job-name", agent]
    env = {"FARHAND_URL": internet.socket_url, "HOME": folder, "HARBOR_TELEMETRY": "0"}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    subprocess.run([*internet.on_machine, *command], cwd=folder, env=env, check=True)
    trials = [json.loads(it.read_text()) for it in folder.glob(f"jobs/{agent}/*/result.json")]
    assert [each["exception_info"] for each in trials] == [None] * len(TASKS)
    return {each["task_name"]: each["verifier_result"]["rewards"]["reward"] for each in trials}
