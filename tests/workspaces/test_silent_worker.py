"""What needs no slot does not wait for a worker that has just died."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from farhand import RequestRefused
from farhand_protocol.keys import KEY
from tests.support.waiting import until, wait_for_output

pytestmark = pytest.mark.slow


def seem_alive(cluster):
    """Until `fall_silent`, no worker counts as silent, however slowly the test runs."""
    workers = [KEY["worker"] + it.decode() for it in cluster.redis.zrange(KEY["leases"], 0, -1)]
    for key in workers:
        cluster.redis.hincrby(key, "renewed_at", 600_000)
    return workers


def fall_silent(cluster, workers, waiting):
    until(lambda: len(cluster.fleet.jobs(states="waiting")) == waiting)
    for key in workers:
        cluster.redis.hset(key, "renewed_at", 1)


def test_the_silent_worker_is_named(cluster, tmp_path):
    worker, fleet = cluster.worker("--lease", "600"), cluster.fleet
    space = fleet.workspace("w")
    wait_for_output(job := space.submit("echo armed; sleep 600"), b"armed")
    worker.kill()
    dead = seem_alive(cluster)
    verbs = [
        ("diff", "w"),
        ("cp", "w:.", tmp_path / "copy"),
        ("exec", "-w", "w", "true"),
        ("exec", job.id, "true"),
    ]
    processes = [cluster.cli.start(*each) for each in verbs]
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(space.read, "file")
        fall_silent(cluster, dead, waiting=len(verbs) + 1)
        with pytest.raises(RequestRefused, match="its worker w1 is not online"):
            reading.result()
    for process in processes:
        assert b"its worker w1 is not online, so nothing was run" in process.stderr.read()
        assert process.wait() == 125


def test_they_follow_the_move(cluster, disks, tmp_path):
    first = cluster.worker("--data", disks / "a")
    space = cluster.fleet.workspace("w", move_after=0.1)
    space.write("saved", "yes\n")
    space.checkpoint()
    first.kill()
    dead = seem_alive(cluster)
    cluster.worker("--data", disks / "b")
    verbs = ("diff", "w"), ("cp", "w:saved", tmp_path), ("exec", "-w", "w", "cat", "saved")
    processes = [cluster.cli.start(*each) for each in verbs]
    fall_silent(cluster, dead, waiting=len(verbs))
    cluster.end_lease(first)
    patch, _, printed = (each.stdout.read() for each in processes)
    assert [each.wait() for each in processes] == [0, 0, 0]
    assert (b"+yes" in patch, printed, (tmp_path / "saved").read_text()) == (
        True,
        b"yes\n",
        "yes\n",
    )


def test_worker_that_returns_leaves_a_moved_workspaces_job_alone(cluster, disks):
    first = cluster.worker("--data", disks / "a")
    space = cluster.fleet.workspace("w", move_after=0.1)
    space.write("saved", "yes")
    space.checkpoint()
    first.kill()
    dead = seem_alive(cluster)
    cluster.worker("--data", disks / "b")
    process = cluster.cli.start("exec", "-w", "w", "-c", "echo $FARHAND_WORKER")
    [waiting] = until(lambda: cluster.fleet.jobs(states="waiting"))
    process.send_signal(signal.SIGSTOP)  # So its client cannot send it after the workspace.
    fall_silent(cluster, dead, waiting=1)
    cluster.end_lease(first)
    assert space.run("true").status.worker == "w2"
    cluster.worker("--data", disks / "a")
    assert cluster.fleet.job(waiting.id).wait().stdout == b"w2\n"
