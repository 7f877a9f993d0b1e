"""Workers are stopped on purpose."""

from concurrent.futures import ThreadPoolExecutor

from tests.compose.containers import docker
from tests.compose.jobs import RECORD, outcomes, release, start_on, starts
from tests.support.waiting import until


def wait_until_draining(stack, worker):
    until(lambda: stack.worker_states()[worker.name] == "draining", f"{worker} to drain")


def test_rolling_restart_loses_nothing(stack):
    jobs = []
    for worker in stack.workers:
        in_flight = start_on(stack, worker)
        jobs += [in_flight, *stack.fleet.map([f"{RECORD}; sleep 0.2"] * 30)]
        with ThreadPoolExecutor() as background:
            stopped = background.submit(docker, "stop", worker.name)
            wait_until_draining(stack, worker)
            release(in_flight, worker)
            stopped.result()
        assert worker.state["ExitCode"] == 0
        docker("start", worker.name)

    assert {result.state for result in stack.fleet.as_completed(jobs)} == {"succeeded"}
    stack.wait_for_idle_workers()
    started = starts(stack)
    assert [started[job.id] for job in jobs] == [1] * len(jobs)


def test_job_that_outlasts_the_drain_is_reported_before_docker_kills(stack):
    worker = stack.workers[0]
    job = start_on(stack, worker)
    docker("stop", worker.name)
    assert worker.state["ExitCode"] == 0
    assert (job.status().state, job.status().reason) == ("failed", "worker_shutdown")


def test_drained_worker_stays_down(stack):
    worker = stack.workers[0]
    job = start_on(stack, worker)
    stack.producer("drain", worker.name)
    wait_until_draining(stack, worker)
    release(job, worker)
    # A container that Docker means to start again is `restarting`, never `exited`.
    until(lambda: worker.state["Status"] == "exited", "the worker to exit")
    assert worker.state["ExitCode"] == 0
    assert outcomes(job) == ["succeeded"]
