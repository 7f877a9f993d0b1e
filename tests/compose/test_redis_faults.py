"""Redis's container goes away."""

from tests.compose.containers import docker
from tests.compose.jobs import ANNOUNCE, outcomes, release, start_on, starts
from tests.support.waiting import until


def test_redis_restarts_mid_job(stack):
    first, second, _ = stack.workers
    ends_meanwhile, outlasts = start_on(stack, first), start_on(stack, second)
    # With both slots of its worker taken, the last job exists in Redis alone.
    fills_the_slot = start_on(stack, second)
    queued = stack.fleet.submit(ANNOUNCE, on={"worker": second.name})

    # A SIGKILL and a new container: nothing survives but what had reached the volume.
    docker("rm", "--force", stack.redis.name)
    release(ends_meanwhile, first)
    until(lambda: not first.processes_of(ends_meanwhile), "a job to end without Redis")
    stack.compose("up", "--detach", "--wait", "redis")

    result = ends_meanwhile.wait(text=True)
    assert (result.state, result.stdout) == ("succeeded", f"attempt 1 on {first.name}\ndone\n")
    assert (outlasts.status().state, queued.status().state) == ("running", "queued")
    release(outlasts, second)
    assert outlasts.wait(text=True).stdout == f"attempt 1 on {second.name}\ndone\n"
    assert fills_the_slot.kill().state == "killed"
    queued.wait()
    started = starts(stack)
    for job in (ends_meanwhile, outlasts, queued):
        assert (outcomes(job), started[job.id]) == (["succeeded"], 1)


def test_worker_that_starts_without_redis_is_restarted_until_it_joins(stack):
    worker = stack.workers[0]
    docker("stop", worker.name)
    docker("stop", stack.redis.name)
    docker("start", worker.name)
    until(lambda: worker.inspect()["RestartCount"], "Docker to restart the worker")
    stack.compose("up", "--detach", "--wait", "redis")
    start_on(stack, worker, ANNOUNCE).wait(check=True)
