"""A job gets only GPUs that its worker was given, and has them until its processes end."""

import pytest

from farhand import InvalidInput
from farhand_worker.config.machine import choose_gpus
from tests.support.cluster import gate
from tests.support.waiting import until, wait_for_output

SHOW_GPUS = 'echo "${CUDA_VISIBLE_DEVICES-unset}"'


@pytest.mark.parametrize(
    ("visible", "option", "chosen"),
    [
        ("2,3", "0,1", "2,3"),
        ("2,3", "1", "3"),
        ("2,3", "3", "3"),
        ("2,3", "all", "2,3"),
        ("1,2", "0,1", "1,2"),
        ("1,2", "1", "1"),
        ("GPU-aa, MIG-bb", "1", "MIG-bb"),
        ("GPU-aa,GPU-bb", "GPU-bb", "GPU-bb"),
        ("4,-1,5", "all", "4"),
    ],
)
def test_gpus_are_chosen_among_the_visible(monkeypatch, visible, option, chosen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ",".join(choose_gpus(option)) == chosen


@pytest.mark.parametrize(
    ("visible", "option", "cause"),
    [
        ("2,3", "0,1,2", "allows only 2,3"),
        ("2,3", "5", "allows only 2,3"),
        ("2,3", "GPU-aa", "allows only 2,3"),
        ("1,2", "0", "allows only 1,2"),
        ("4,-1,5", "5", "allows only 4"),
        *(
            (none, each, "hides every GPU")
            for none in ("", "-1", "NoDevFiles")
            for each in ("0", "all")
        ),
    ],
)
def test_gpus_that_the_worker_was_not_given_are_refused(monkeypatch, visible, option, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(InvalidInput, match=cause):
        choose_gpus(option)


def test_jobs_get_only_what_was_allocated(cluster):
    cluster.worker("--gpus", "0,1", env={"CUDA_VISIBLE_DEVICES": "2,3"})
    run = cluster.fleet.run
    assert [run(SHOW_GPUS, gpus=count).stdout for count in range(3)] == [b"\n", b"2\n", b"2,3\n"]
    own = cluster.cli("run", "--gpus", "1", "-e", "CUDA_VISIBLE_DEVICES=0", "-c", SHOW_GPUS)
    assert (own.stdout, b"ask with --gpus" in own.stderr) == (b"2\n", True)


def assert_stays_queued(fleet, job):
    fleet.run("true")
    assert job.status().state == "queued"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "asked", "ending"),
    [
        ("--gpus=1", {"gpus": 1}, "exit"),
        ("--gpus=1", {"gpus": 1}, "stop"),
        ("--resource=licence=1", {"resources": {"licence": 1}}, "exit"),
    ],
)
def test_background_process_keeps_what_its_job_had_alone(cluster, tmp_path, flag, asked, ending):
    cluster.worker("--gpus", "0", "--resource", "licence=1", "--cpus", "1")
    fleet = cluster.fleet
    space = fleet.workspace("w")
    first = cluster.cli("run", "-w", "w", "--cpus=1", flag, "-c", f"({gate(tmp_path / 'go')}) &")
    assert b"farhand workspace stop w" in first.stderr
    second = fleet.submit("true", **asked)
    assert fleet.run("true", cpus=1).state == "succeeded"
    until(lambda: "(1 of 1 in use, counting background processes" in second.why().summary)
    assert_stays_queued(fleet, second)
    space.stop() if ending == "stop" else (tmp_path / "go").touch()
    assert second.wait().state == "succeeded"
    until(lambda: not any(fleet.workers()[0].in_use.values()))


def test_command_beside_a_job_keeps_its_gpu(cluster):
    cluster.worker("--gpus", "0", "--cpus", "1")
    fleet = cluster.fleet
    first = fleet.submit("echo up; sleep 300", gpus=1, cpus=1)
    wait_for_output(first, b"up")
    with fleet.exec(f"{SHOW_GPUS}; sleep 300", job=first) as beside:
        wait_for_output(beside, b"0\n")
        first.kill()
        second = fleet.submit(SHOW_GPUS, gpus=1)
        assert fleet.run("true", cpus=1).state == "succeeded"
        assert_stays_queued(fleet, second)
    assert second.wait().stdout == b"0\n"
