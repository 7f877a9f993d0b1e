"""Sandboxes that open in numbers, or are given up or broken as they do."""

import psutil

from tests.support.sandbox_workers import HOG
from tests.support.waiting import is_alive, named, until, wait_for_output


def holders(boxes):
    family = psutil.Process(boxes.process.pid).children(recursive=True)
    return list(filter(is_alive, named("bwrap", family)))


def test_jobs_that_are_killed_as_they_start_leave_nothing(boxes, image):
    boxes.fleet.run("true", image=image, check=True)
    for _ in range(10):
        job = boxes.fleet.submit("sleep 300", image=image, memory="99M")
        assert job.kill().state == "killed"
    until(lambda: not holders(boxes) and not list(boxes.data.glob("*/.jobs-*/*")), "all to go")


def test_a_job_that_kills_its_keeper_ends_and_leaves_nothing(boxes, image):
    job = boxes.fleet.submit("echo armed; read; kill -9 $PPID; sleep 300", image=image, stdin=True)
    wait_for_output(job, b"armed")
    job.write("\n")
    assert job.wait(30).reason == "keeper_died"
    until(lambda: not holders(boxes), "its sandbox to close")


def test_a_limit_too_small_for_anything_is_named(boxes, image):
    status = boxes.fleet.run(HOG, image=image, memory="1M").status
    assert (status.state, "memory" in status.message) == ("failed", True)
    boxes.fleet.run("true", image=image, check=True)
