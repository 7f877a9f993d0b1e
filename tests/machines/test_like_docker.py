"""The same commands in the same image, under Docker and on each kind of worker."""

import shutil
import subprocess

import pytest

from tests.machines.commands import DIFFERENT, INSTALL, SAME
from tests.machines.conftest import container
from tests.sessions.test_real_claude import CLAUDE
from tests.support.cluster import Cluster
from tests.support.sandbox_workers import WITH_ROOT, start_worker

pytestmark = [pytest.mark.xdist_group("docker"), pytest.mark.timeout(600)]

COMMANDS = SAME | {name: text for name, (text, _, _) in DIFFERENT.items()}
FAILING = {"purge", "sudo refused", "unreadable", "sticky /tmp", "make and gcc"}


@pytest.fixture(scope="module")
def under_docker(docker_image):
    def run(text):
        done = subprocess.run(["docker", "exec", name, "bash", "-c", text], capture_output=True)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    with container(docker_image, "--hostname=sandbox", "--add-host=sandbox:127.0.0.1") as name:
        return {case: run(text) for case, text in COMMANDS.items()}


@pytest.fixture(scope="module", params=WITH_ROOT)
def under_farhand(request, tmp_path_factory, image):
    def run(text):
        result = space.run(["bash", "-c", text], text=True)
        return result.returncode, result.stdout, result.stderr

    with Cluster(tmp_path_factory.mktemp("like-docker")) as cluster:
        start_worker(cluster, request.param)
        space = cluster.fleet.workspace("debian", image=image, memory="2G")
        return {case: run(text) for case, text in COMMANDS.items()}


@pytest.mark.parametrize("case", SAME)
def test_status_and_output_are_the_same(under_docker, under_farhand, case):
    assert under_farhand[case] == under_docker[case]


def test_the_commands_work_under_docker(under_docker):
    """Or both sides could agree on a failure."""
    assert {case for case, (code, _, _) in under_docker.items() if code} == FAILING
    assert under_docker["postgres"][1] == "42\n"
    assert "Welcome to nginx" in under_docker["nginx on port 80"][1]


@pytest.mark.parametrize("case", DIFFERENT)
def test_a_difference_that_the_manual_names(under_docker, under_farhand, case):
    _, *expected = DIFFERENT[case]
    for side, words in zip((under_docker, under_farhand), expected, strict=True):
        assert words is None or side[case][1].split() == words.split()


def test_apt_and_tar_work_without_a_range_of_uids(cluster, image):
    start_worker(cluster, "bare")
    text = f"""apt-get update -qq && {INSTALL} jq >/dev/null && jq -n 42
        tar --owner=7 -C /etc -cf /a.tar passwd && tar -xf /a.tar && stat -c %u passwd"""
    assert cluster.fleet.run(text, image=image, check=True).stdout == b"42\n0\n"


def test_claude_code_may_skip_its_prompts_as_root(cluster, image, place):
    """The sandbox has no network and the CLI no login, so it gets no further than that check."""
    cluster.worker()
    claude = shutil.copy(CLAUDE, place)
    command, options = [claude, "--dangerously-skip-permissions", "-p", "hi"], {"image": image}
    options |= {"mounts": [claude], "merge_stderr": True, "text": True}
    assert "root" in cluster.fleet.run(command, env={"IS_SANDBOX": ""}, **options).stdout
    assert "login" in cluster.fleet.run(command, **options).stdout
