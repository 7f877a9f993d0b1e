"""What the policy decides in chosen cases. test_policy.py checks it on random events."""

from collections import Counter
from math import inf

import pytest

from farhand_protocol.scheduling.decisions import Evict, Hostable, Offer, Place, Restart
from farhand_protocol.scheduling.dependencies import Verdict, judge_batch, judge_job
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.scheduling.retention import (
    Ended,
    Limits,
    Outcome,
    TagCounts,
    budget_for,
    fleet_setting,
    is_stale,
    judge,
    must_remember,
)
from farhand_protocol.scheduling.slots import MOST_OVERTAKEN
from farhand_protocol.scheduling.state import PATIENCE

# `--hypothesis-profile=long` runs more of them.


def refill(model, worker, job=None):
    """Ends a job, by default the worker's oldest. Returns what starts then."""
    model.finish(worker, job or worker.jobs[0])
    return model.settle()


def made(decisions, kind):
    return [each for each in decisions if isinstance(each, kind)]


class TestOffers:
    def test_jobs_spread_over_the_workers_with_most_free_slots(self, model):
        workers = [model.join(f"w{slots}", slots) for slots in (1, 3, 5)]
        model.submit(6)
        model.settle()
        assert [each.slots for each in workers] == [1, 1, 1]

    def test_offer_that_is_not_claimed_goes_to_another_worker(self, model):
        model.join("stuck", slots=2), model.join("other")
        model.submit()
        assert model.schedule() == [Offer("stuck", "default")]
        model.now += PATIENCE + 1
        assert model.schedule() == [Offer("other", "default")]

    def test_new_scheduler_repeats_no_offer(self, model):
        model.join("a"), model.join("b")
        model.submit(cpus=0)
        assert model.schedule()
        model.take_over()
        assert model.schedule() == []


class TestHeldRoom:
    @pytest.fixture
    def holder(self, model):
        """It has two of its four cores free, and holds them for a job that has a limit."""
        worker = model.join("a", slots=8, cpus=4, gpus=1, sessions=1)
        model.set_limit("api", 1)
        model.submit(50, cpus=2)
        model.settle()
        model.submit(cpus=4, limits=["api"], priority=1)
        assert refill(model, worker) == []
        return worker

    @pytest.mark.parametrize("wants", [{"cpus": 1}, {"limits": ["api"]}])
    def test_higher_priority_takes_it_at_once(self, model, holder, wants):
        assert model.submit(priority=2, **wants) == model.settle()[:1]

    def test_it_is_given_up_when_the_limit_drops_to_zero(self, model, holder):
        model.set_limit("api", 0)
        assert len(model.settle()) == 1

    def test_another_worker_with_room_may_use_the_kept_unit(self, model, holder):
        other = model.join("b", cpus=4)
        model.settle()
        assert [job.demand.limits for job in other.jobs] == [("api",)]

    def test_session_and_big_job_do_not_block_each_other(self, model, holder):
        model.ask("s", cpus=3, priority=1)
        model.settle()
        assert refill(model, holder)

    def test_job_that_waits_for_another_resource_does_not_hide_the_big_one(self, model):
        worker = model.join("a", slots=8, cpus=2, gpus=1)
        model.submit(2, gpus=1, priority=1)
        [first] = model.submit(cpus=1)
        [big] = model.submit(cpus=2)
        model.submit(50, cpus=1)
        started = model.settle()
        for _ in range(MOST_OVERTAKEN + 2):
            started += refill(model, worker, worker.jobs[1])
        assert started.index(first) < started.index(big)


class TestLimits:
    def test_workers_take_turns_at_each_unit(self, model):
        workers = [model.join(name, slots=9) for name in "ab"]
        model.set_limit("api", 1)
        for name in "ab":
            model.submit(9, limits=["api"], on=[f"worker={name}"])
        model.settle()
        order = ""
        for _ in range(6):
            [busy] = [each for each in workers if each.jobs]
            order += busy.id
            refill(model, busy)
        assert order == "ababab"

    @pytest.mark.parametrize(("priority", "expected"), [(0, [2, 2]), (1, [0, 4])])
    def test_many_free_units_are_shared_among_equals(self, model, priority, expected):
        workers = [model.join(name, slots=9) for name in "ab"]
        model.set_limit("api", 4)
        model.submit(9, "ann", limits=["api"], on=["worker=a"])
        model.submit(9, "bob", limits=["api"], on=["worker=b"], priority=priority)
        model.settle()
        assert [len(each.jobs) for each in workers] == expected

    def pass_on_the_unit(self, model, times):
        """Each session asks again at once. Returns who had the unit: `t` for turn, `j` for job."""
        model.set_limit("api", 1)
        order, started = "", model.settle()
        for _ in range(times):
            [holder] = started
            if holder in model.sessions.values():
                order += "t"
                model.end_turn(holder), model.ask(holder.key)
                started = model.settle()
            else:
                order += "j"
                started = refill(model, *(it for it in model.workers.values() if it.jobs))
        return order

    def test_on_one_worker_turns_go_before_jobs(self, model):
        model.join("a", sessions=2)
        model.submit(9, limits=["api"])
        model.ask("s", limits=["api"])
        assert self.pass_on_the_unit(model, 4) == "tttt"

    @pytest.mark.parametrize("hosts", [1, 2])
    def test_turns_and_another_workers_jobs_alternate(self, model, hosts):
        model.join("jobs")
        model.submit(9, limits=["api"], on=["worker=jobs"])
        for number in range(hosts):
            model.join(name := f"h{number}", sessions=1)
            model.ask(name, limits=["api"], on=[f"worker={name}"])
        assert self.pass_on_the_unit(model, 6) == "tjtjtj"

    def test_another_workers_job_of_a_higher_priority_goes_before_a_turn(self, model):
        model.join("jobs"), model.join("host", sessions=1)
        model.set_limit("api", 1)
        model.ask("s", limits=["api"], on=["worker=host"])
        urgent = model.submit(1, limits=["api"], on=["worker=jobs"], priority=100)
        assert model.settle() == urgent

    def test_jobs_get_the_units_that_turns_leave(self, model):
        model.join("a", slots=9, sessions=2)
        model.set_limit("api", 4)
        model.submit(9, limits=["api"])
        model.ask("s", limits=["api"]), model.ask("t", limits=["api"])
        assert Counter(type(each).__name__ for each in model.schedule()) == {
            "Hostable": 1,
            "Seat": 2,
            "Offer": 2,
        }


class TestSeats:
    def idle(self, model, key, **options):
        session = model.ask(key, **options)
        model.settle()
        model.now += 1
        model.end_turn(session)
        return session

    def test_new_session_goes_to_the_worker_with_most_seats(self, model):
        model.join("a", slots=9, sessions=1), model.join("b", sessions=3)
        assert self.idle(model, "s").worker == "b"

    def test_longest_idle_session_alone_is_evicted(self, model):
        model.join("a", sessions=1), model.join("b", sessions=1)
        oldest, _ = self.idle(model, "old"), self.idle(model, "new")
        waiting = model.ask("s")
        assert model.schedule() == [Evict("old", oldest.worker), Hostable("s", True)]
        assert model.schedule() == []
        model.end_process(oldest)
        assert model.settle() == [waiting]

    def test_turn_waits_while_all_sessions_are_busy_and_priority_goes_first(self, model):
        model.join("a", sessions=1)
        busy = model.ask("busy")
        model.settle()
        model.ask("low")
        high = model.ask("high", priority=1)
        assert made(model.schedule(), Evict) == []
        model.end_process(busy)
        assert model.settle() == [high]

    def test_session_waits_for_its_home_while_that_is_there(self, model):
        home, _ = model.join("a", sessions=1), model.join("b", sessions=1)
        model.ask("busy", home="a")
        model.settle()
        waiting = model.ask("s", home="a")
        assert model.settle() == []
        model.set_state(home, "draining")
        assert (model.settle(), waiting.worker) == ([waiting], "b")

    def test_process_is_restarted_only_if_a_worker_could_host_the_next(self, model):
        worker = model.join("a", sessions=1)
        self.idle(model, "s")
        model.set_state(worker, "broken")
        model.ask("s", restarts=True)
        assert model.schedule() == []
        model.set_state(worker, "well")
        assert model.schedule() == [Restart("s")]

    @pytest.mark.parametrize(("priority", "overtaken"), [(0, False), (1, True)])
    def test_room_is_kept_for_a_session_from_all_but_higher_priorities(
        self, model, priority, overtaken
    ):
        worker = model.join("a", slots=9, cpus=2, sessions=1)
        model.submit(9, cpus=1, priority=priority)
        model.settle()
        model.ask("s", cpus=2)
        assert bool(refill(model, worker)) == overtaken


class TestPlacement:
    def place(self, model, name, **fields):
        model.change_workspace(name, placing=True, **fields)
        [decision] = made(model.schedule(), Place)
        return decision.worker and decision.worker.id

    def test_least_loaded_worker_where_a_new_workspace_counts_as_a_job_for_a_while(self, model):
        model.join("a", slots=2), model.join("b"), model.join("c")
        model.submit()
        model.settle()
        assert [self.place(model, name) for name in "uvw"] == ["b", "c", "a"]
        model.now += 11_000
        assert self.place(model, "x") == "b"

    def test_only_a_worker_that_fits_or_else_none(self, model):
        model.join("a"), model.join("b", labels={"os": "x"}), model.join("c", gpus=1)
        assert self.place(model, "u", route="os=x") == "b"
        assert self.place(model, "v", needs="gpus=1") == "c"
        assert self.place(model, "w", route="os=x", needs="gpus=1") is None

    @pytest.mark.parametrize(
        ("fields", "moves_at"),
        [({"made": False}, 0), ({"drained": True}, 0), ({}, 101), ({"checkpoint": ""}, None)],
    )
    def test_it_moves_once_its_worker_has_gone(self, model, fields, moves_at):
        owner, _ = model.join("a"), model.join("b")
        saved = {"state": "ready", "disk": "a", "made": True, "checkpoint": "c", "move_after": 100}
        model.change_workspace("u", **saved | fields)
        model.submit(workspace="u")
        model.set_state(owner, "silent")
        model.now += 1000
        assert model.settle() == []
        model.leave(owner)
        left_at, moved_at = model.now, None
        for waited in (0, 100, 101, 10**6):
            model.now = left_at + waited
            moved_at = waited if model.settle() else moved_at
        assert moved_at == moves_at

    def test_forks_spread_and_the_first_stays_beside_its_source(self, model):
        model.join("a"), model.join("b"), model.join("c")
        assert [self.place(model, name, near="b") for name in "uvwx"] == ["b", "a", "c", "b"]


class TestRetention:
    @pytest.mark.parametrize(
        ("job", "usage", "for_files", "verdict"),
        [
            (Ended(10**6, 1, False), 0, False, "expired"),
            (Ended(10**5, 1, False), 900, False, "enough"),
            (Ended(10**5, 1, False), 901, False, "evicted"),
            (Ended(10, 10**6, True), 1050, False, "enough"),
            (Ended(10, 10**6, False), 1051, False, "evicted"),
            (Ended(10, 1, True), 1051, False, "spared"),
            (Ended(10, 1, True), 901, True, "evicted"),
            (Ended(10, 1, False), 901, True, "spared"),
        ],
    )
    def test_which_ended_jobs_go(self, job, usage, for_files, verdict):
        assert judge(job, usage, Limits(10**6, 1000), for_files=for_files) == verdict

    def test_least_setting_counts_and_a_missing_one_deletes_nothing(self):
        assert fleet_setting([5, 3], last_given=9, default=7) == 3
        assert [fleet_setting([], last, default=7) for last in (9, 2)] == [9, 7]

    def test_budget_leaves_redis_room(self):
        assert [budget_for(500, most, 100) for most in (0, 50, 600, 10**6)] == [500, 0, 400, 500]

    @pytest.mark.parametrize(
        ("fields", "keep", "expected"),
        [
            ({}, 10, True),
            ({}, inf, False),
            ({"idle_expiry": 100}, 10, False),
            ({"state": "creating"}, 10, False),
            ({"restoring": "c"}, 10, False),
            ({"set_aside": "j"}, 10, False),
            ({"used_at": 0}, 10, False),
        ],
    )
    def test_which_workspaces_are_stale(self, fields, keep, expected):
        space = WorkspaceFacts(**{"state": "ready", "used_at": 1, "idle_expiry": 1} | fields)
        assert is_stale(space, 50, keep) == expected

    @pytest.mark.parametrize(
        ("outcome", "usually", "when_short"),
        [
            (Outcome(True, False, 0, []), False, False),
            (Outcome(False, False, 0, [TagCounts(1, 1, 0, False)]), True, False),
            (Outcome(False, True, 0, [TagCounts(1, 1, 0, False)]), True, True),
            (Outcome(True, False, 0, [TagCounts(0, 2, 1, False)]), True, True),
            (Outcome(True, False, 0, [TagCounts(0, 2, 1, True)]), True, False),
            (Outcome(True, False, 0, [TagCounts(0, 2, 2, False)]), False, False),
            (Outcome(True, False, 1, []), True, False),
        ],
    )
    def test_which_outcomes_are_remembered(self, outcome, usually, when_short):
        answers = [must_remember(outcome, is_short_of_room=each) for each in (False, True)]
        assert answers == [usually, when_short]


class TestDependencies:
    FAILED = Verdict(True, "it needs job j, which did not succeed")

    @pytest.mark.parametrize(
        ("status", "is_running", "remembered", "verdict"),
        [
            ("queued", False, "", Verdict(False)),
            ("canceled", True, "", Verdict(False)),
            ("finished", False, "", Verdict(True)),
            ("", False, "succeeded", Verdict(True)),
            ("failed", False, "", FAILED),
            ("canceled", False, "", FAILED),
            ("", False, "lost", FAILED),
            ("", False, "", Verdict(True, "it needs job j, which was removed")),
        ],
    )
    def test_job(self, status, is_running, remembered, verdict):
        assert judge_job("j", status, is_running=is_running, remembered=remembered) == verdict

    @pytest.mark.parametrize(
        ("facts", "has_ended", "failure"),
        [
            ({}, True, ""),
            ({"has_unfinished": True}, False, ""),
            ({"is_queueing": True, "failed_job": "j"}, False, ""),
            ({"has_unfinished": True, "failed_job": "j"}, False, "has job j that did not succeed"),
            ({"exists": False}, True, "was removed"),
        ],
    )
    def test_batch(self, facts, has_ended, failure):
        ended = {"exists": True, "is_queueing": False, "has_unfinished": False, "failed_job": ""}
        verdict = judge_batch("batch=b", **ended | facts)
        assert verdict == (has_ended, failure and f"it needs batch=b, which {failure}")
