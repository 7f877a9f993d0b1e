"""A worker's container fails under two jobs: one that may be retried, and one that may not."""

import pytest

from farhand import Finished
from tests.compose.containers import docker
from tests.compose.jobs import ANNOUNCE, host_of, outcomes, release, start_on, starts
from tests.support.waiting import until


class Scene:
    def __init__(self, stack):
        self._stack = stack
        hangs_once = f'{ANNOUNCE}; [ "$FARHAND_ATTEMPT" != 1 ] || sleep 300'
        self.retried = stack.fleet.submit(hangs_once, retries=1)
        self.victim = host_of(self.retried)
        self.plain = start_on(stack, self.victim)
        self._bystander = next(worker for worker in stack.workers if worker != self.victim)
        self._unharmed = start_on(stack, self._bystander, retries=1)

    def expect_the_others_to_take_over(self):
        lost = self.plain.wait(timeout=30)
        assert (lost.state, lost.reason) == ("lost", "worker_lost")
        rerun = self.retried.wait(timeout=30, text=True, check=True)
        assert rerun.status.worker != self.victim.name
        assert rerun.stdout == f"attempt 2 on {rerun.status.worker}\n"

    def expect_a_clean_return(self):
        until(
            lambda: not any(map(self.victim.processes_of, (self.plain, self.retried))),
            "the worker to end what is no longer its own",
        )
        start_on(self._stack, self.victim, ANNOUNCE).wait(check=True)
        release(self._unharmed, self._bystander)
        self._unharmed.wait(check=True)

        jobs = (self.plain, self.retried, self._unharmed)
        assert [outcomes(job) for job in jobs] == [["lost"], ["lost", "succeeded"], ["succeeded"]]
        started = starts(self._stack)
        assert [started[job.id] for job in jobs] == [1, 2, 1]


@pytest.fixture
def scene(stack):
    return Scene(stack)


def test_worker_is_killed(stack, scene):
    docker("kill", scene.victim.name)
    scene.expect_the_others_to_take_over()
    assert scene.victim.name not in stack.worker_states()
    docker("start", scene.victim.name)
    scene.expect_a_clean_return()


def test_worker_is_paused(scene):
    docker("pause", scene.victim.name)
    scene.expect_the_others_to_take_over()
    docker("unpause", scene.victim.name)
    scene.expect_a_clean_return()
    assert scene.victim.inspect()["RestartCount"] == 0


def test_worker_is_cut_off_and_returns(stack, scene):
    docker("network", "disconnect", stack.network, scene.victim.name)
    next(event for event in scene.retried.events(follow=True) if isinstance(event, Finished))
    # From here on a second attempt may start, so the first must be gone. The other job has no twin.
    assert scene.victim.processes_of(scene.retried) == []
    scene.expect_the_others_to_take_over()
    assert scene.victim.processes_of(scene.plain) != []
    docker("network", "connect", stack.network, scene.victim.name)
    scene.expect_a_clean_return()
    assert scene.victim.inspect()["RestartCount"] == 0
