"""The scheduling policy by itself, on a fleet in memory. checked_policy.py checks every round."""

import random

import pytest
from hypothesis import settings

from farhand_protocol.scheduling.state import PATIENCE
from tests.scheduling.checked_policy import CheckedScheduler
from tests.scheduling.fleet_model import CLOSING

# `--hypothesis-profile=long` runs more of them.
SEEDS = range(settings().max_examples // 2)
MACHINES = [
    {"slots": 2, "cpus": 2},
    {"slots": 4, "cpus": 4, "gpus": 2, "sessions": 1, "labels": {"os": "x"}},
    {"slots": 8, "cpus": 4, "sessions": 2, "queues": ["other", "default"]},
    {"slots": 3, "cpus": 6, "gpus": 1, "sessions": 2, "queues": ["default", "other"]},
]
DEMANDS = [
    *({"cpus": n} for n in (1, 1, 2, 3, 4, 99)),
    *({"gpus": n} for n in (1, 2)),
    *({"limits": names} for names in (["api"], ["api"], ["db"], ["api", "db"])),
    *({"priority": n} for n in (-1, 1)),
    *({"workspace": name} for name in "uv"),
    {"queue": "other"},
    {"on": ["os=x"]},
]
OWNERS = [{"user": "bob"}, {"user": "eve"}, {"batch": "one"}, {"batch": "two"}, {"front": True}]


class Events:
    """Each public method is one thing that can happen to a fleet."""

    def __init__(self, model, seed):
        self._model, self._chance, self._joined = model, random.Random(seed), 0

    def _some(self, choices, most):
        chosen = self._chance.sample(choices, self._chance.randint(0, most))
        return {name: value for each in chosen for name, value in each.items()}

    def _one(self, choices):
        """A list of one of them, or of none if there is none."""
        choices = list(choices)
        return [self._chance.choice(choices)] if choices else []

    def join(self):
        self._joined += 1
        if len(self._model.workers) < 4:
            self._model.join(f"w{self._joined}", **self._chance.choice(MACHINES))

    def leave(self):
        for worker in self._one(self._model.workers.values()):
            self._model.leave(worker)

    def change_state(self):
        for worker in self._one(self._model.workers.values()):
            state = self._chance.choice(["silent", "draining", "broken"])
            self._model.set_state(worker, state if worker.state == "well" else "well")

    def claim(self):
        for worker in self._one(it for it in self._model.workers.values() if it.state != "silent"):
            self._model.claim(worker)

    def finish(self):
        for worker in self._one(it for it in self._model.workers.values() if it.jobs):
            self._model.finish(worker, self._chance.choice(worker.jobs))
            if worker.state != "silent":
                self._model.claim(worker)

    def submit(self):
        options = self._some(DEMANDS, 2) | self._some(OWNERS, 2)
        self._model.submit(self._chance.choice([1, 1, 3, 8]), **options)

    def retry(self):
        tried = [name for name in self._model.workers if self._chance.random() < 0.6]
        self._model.submit(
            tried=tried, lacked=self._chance.random() < 0.3, **self._some(DEMANDS, 1)
        )

    def kill(self):
        for lane in self._one(self._model.lanes):
            self._model.pop(lane)

    def set_limit(self):
        most = self._chance.choice([None, 0, 1, 1, 2, 3])
        self._model.set_limit(self._chance.choice(["api", "db"]), most)

    def ask(self):
        [home], restarts = self._one(["", *self._model.workers]), self._chance.random() < 0.2
        key = f"s{self._chance.randrange(6)}"
        self._model.ask(key, home=home, restarts=restarts, **self._some(DEMANDS, 2))

    def advance_session(self):
        for session in self._one(it for it in self._model.sessions.values() if it.worker):
            if session.has_turn:
                self._model.end_turn(session)
            elif session.seat == CLOSING:
                self._model.end_process(session)

    def advance_workspace(self):
        name = self._chance.choice("uv")
        if not (space := self._model.spaces.get(name)):
            route = self._chance.choice(["", "os=x"])
            self._model.change_workspace(name, placing=True, route=route, move_after=3000)
        elif space.state == "creating" and not space.placing:
            state = "ready" if space.disk else "failed"
            checkpoint = self._chance.choice(["", "saved"])
            self._model.change_workspace(name, state=state, made=True, checkpoint=checkpoint)
        elif self._chance.random() < 0.2:
            del self._model.spaces[name]
            self._model.changed.add(("workspace", name))

    def wait(self):
        self._model.now += self._chance.choice([1, 100, 100, 400, PATIENCE + 1, 6000])
        self._model.sweep()

    def take_over(self):
        self._model.take_over()


WEIGHTS = {"join": 3, "leave": 1, "change_state": 2, "claim": 20, "finish": 25, "submit": 10}
WEIGHTS |= {"retry": 2, "kill": 2, "set_limit": 2, "ask": 4, "advance_session": 6}
WEIGHTS |= {"advance_workspace": 3, "wait": 4, "take_over": 0.5}


def run_dry(model):
    """Ends all that runs, again and again, until nothing more starts."""
    model.settle()
    while any(each.jobs or each.sessions for each in model.workers.values()):
        for worker in model.workers.values():
            for job in worker.jobs[:]:
                model.finish(worker, job)
            for session in worker.sessions[:]:
                model.end_process(session)
        model.settle()


@pytest.mark.parametrize("seed", SEEDS)
def test_rules_hold_after_every_event_and_all_that_can_run_does(model, seed):
    events, chance = Events(model, seed), random.Random(-seed)
    events.join(), events.join(), model.set_limit("api", 2), model.set_limit("db", 1)
    for name in chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=200):
        getattr(events, name)()
        share_read = chance.choice([1, 1, 1, 0.5, 0])
        model.schedule(lambda share=share_read: chance.random() < share)

    for worker in model.workers.values():
        model.set_state(worker, "well")
        model.claim(worker)
    model.set_limit("api", 1), model.set_limit("db", 1)
    run_dry(model)
    for worker in model.workers.values():
        assert not [it for it, *_ in model.lanes.values() if model.could_run(worker, it.demand)]
        waiting = [each.demand for each in model.sessions.values() if each.waits]
        assert not (worker.profile.sessions and any(model.could_run(worker, it) for it in waiting))

    for worker in list(model.workers.values()):
        model.leave(worker)
    model.lanes, model.sessions = {}, {}
    model.changed |= {("lane", it) for it in model.scheduler.state.lanes}
    model.changed |= {("session", it) for it in model.scheduler.state.sessions}
    model.set_limit("api", None), model.set_limit("db", None)
    model.now += 3_600_000
    for _ in range(2):
        model.sweep(), model.schedule()
    model.sweep()
    assert footprint(model.scheduler) == footprint(CheckedScheduler())


def footprint(scheduler):
    """The size of each of its collections."""
    state = scheduler.state
    parts = state, state.fleet, state.order, scheduler.slots, scheduler._seats
    fields = (item for each in parts for item in vars(each).items())
    return {name: len(value) for name, value in fields if isinstance(value, dict | set | list)}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_job_starves_behind_an_endless_stream_of_others(model, seed):
    chance = random.Random(seed)
    for number in range(chance.randint(1, 3)):
        model.join(f"w{number}", slots=chance.randint(4, 8), cpus=4, gpus=1)
    model.set_limit("api", chance.randint(1, 3))
    shapes = [{"cpus": 1}, {"cpus": 2}, {"gpus": 1}, {"cpus": 1, "limits": ["api"]}, {}]
    for shape in [{"cpus": 1}, *chance.sample(shapes, 3)]:
        model.submit(500, chance.choice(["ann", "bob"]), **shape)
    model.settle()
    shape = chance.choice([{}, {"gpus": 1}, {"limits": ["api"]}])
    [big] = model.submit(user="eve", cpus=chance.randint(3, 4), **shape)
    for _ in range(300):
        model.now += 100
        worker = chance.choice([each for each in model.workers.values() if each.jobs])
        model.finish(worker, worker.jobs[0])
        if big in model.settle():
            return
    pytest.fail("the big job has not started")
