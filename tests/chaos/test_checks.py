"""Each check of the chaos run passes a true history, and fails a doctored one."""

from collections import Counter
from types import SimpleNamespace

import pytest

from farhand import FarhandError, Finished, Gap, Output, RedisUnavailable, Started, State
from tests.chaos import capacity
from tests.chaos.checks import (
    History,
    Stored,
    Writing,
    check_bite,
    check_job,
    check_late_commits,
    check_log,
    check_malformed,
    check_presence,
    compare_stores,
)
from tests.chaos.malformed import FLAWS
from tests.chaos.plan import Task, input_piece, make_plan
from tests.chaos.traces import Line, Record

ONE, TWO, THREE = map(input_piece, (1, 2, 3))


def event(kind, attempt=1, **fields):
    return kind(cursor="", attempt=attempt, time=None, **fields)


def records(*names, attempt=1, worker="w1"):
    return [Record(name, attempt, worker) for name in names]


def status(state, attempt=1, reason=None, message=None):
    fields = {"attempt": attempt, "reason": reason, "message": message}
    return SimpleNamespace(id="id", state=State(state), started_at=1, **fields)


def history(*states, reason=None, output=(), **fields):
    """A job with an attempt on w1 for each of `states`."""
    events, ledger = [], []
    for attempt, state in enumerate(states, 1):
        end = {"final": attempt == len(states), "state": State(state), "reason": reason}
        end |= {"exit_code": 0, "message": None, "signal": None, "leftovers": 0}
        events += [event(Started, attempt, worker="w1"), *output, event(Finished, attempt, **end)]
        ledger += records("start", *["end"] * (state == "succeeded"), attempt=attempt)
    task = Task("job", retries=len(states) - 1)
    return History(task, status(states[-1], len(states)), events, ledger)._replace(**fields)


def killed(*states, answer=("killed", 1)):
    return history(*states, kill_sent=True, killed=status(*answer))


def signalled(*seen, acknowledged=True):
    ledger = records("start", *seen, "end")
    return history("succeeded", signals={"SIGUSR1": acknowledged}, records=ledger)


def fed(data, error=None, state="succeeded", **fields):
    ledger = records("start", "end")
    return history(state, writing=Writing(3, error), input=data, records=ledger, **fields)


def read(*pieces, **fields):
    """`pieces` are the numbers of the lines that the reader got, with None for a gap of one."""
    output = [
        event(Output, stream="stdout", offset=0, data=b"job.1 %d\n" % number)
        if number
        else event(Gap, stream="stdout", bytes=8)
        for number in pieces
    ]
    output.append(event(Output, stream="stderr", offset=0, data=b"job.1 done\n"))
    return history("succeeded", task=Task("job", lines=3), output=output, **fields)


def failed_over(state="succeeded", **fields):
    return history(state, may_be_lost=False, **fields)


def restarted(times, **forgotten):
    ledger = records(*["start"] * times, worker="w2") + records("start", "end")
    return failed_over(records=ledger, forgotten=Counter(forgotten))


GOOD_KILL, GOOD_SIGNAL = killed("killed"), signalled("SIGUSR1")
GOOD_INPUT, GOOD_OUTPUT = fed(ONE + TWO + THREE), read(1, 2, 3)
LOST = "lost in a failover that forgot neither its start nor its end"
# For each rule, pairs of a history that keeps it and a like one that breaks it.
RULES = {
    "an acknowledged kill did not end the job as killed": [
        (GOOD_KILL, killed("succeeded")),
        (GOOD_KILL, killed("killed", answer=("running", 1))),
    ],
    "retried after a kill": [
        (killed("lost", "killed", answer=("killed", 2)), killed("lost", "killed")),
        (GOOD_KILL, killed("killed", "killed", answer=("killed", 2))),
    ],
    "wrong outcome": [(GOOD_KILL, history("killed"))],
    "a signal was seen more often than it was sent": [
        (GOOD_SIGNAL, signalled("SIGUSR1", "SIGUSR1")),
        (GOOD_SIGNAL, signalled("SIGUSR1", "SIGUSR2")),
    ],
    "an acknowledged signal was not seen": [(signalled(acknowledged=False), signalled())],
    "input has a hole, a repeat or the wrong order": [
        (GOOD_INPUT, fed(ONE + THREE)),
        (GOOD_INPUT, fed(ONE + TWO + TWO + THREE)),
        (GOOD_INPUT, fed(TWO + ONE + THREE)),
        (GOOD_INPUT, fed(ONE + THREE, forgotten=Counter(input=1))),
    ],
    "acknowledged input is missing": [
        (fed(ONE, RedisUnavailable("away")), fed(ONE)),
        (GOOD_INPUT, fed(ONE, forgotten=Counter(input=1))),
        (fed(ONE, state="lost", dead_workers={"w1"}), fed(ONE, state="lost", dead_workers={"w2"})),
        (GOOD_INPUT, fed(ONE, dead_workers={"w1"})),
    ],
    "input was refused without cause": [
        (fed(ONE, FarhandError("no"), forgotten=Counter(input=1)), fed(ONE, FarhandError("no")))
    ],
    "wrong or missing output": [
        (GOOD_OUTPUT, read(1, 2)),
        (GOOD_OUTPUT, read(1, 2, 2, 3)),
        (read(1, None, 3, forgotten=Counter(output=1)), read(1, None, 3)),
        (GOOD_OUTPUT, read(1, 3, forgotten=Counter(output=1))),
        (GOOD_OUTPUT, read(1, None, None, 3, forgotten=Counter(output=1))),
    ],
    LOST: [
        (
            failed_over("lost", reason=reason, forgotten=Counter([cause])),
            failed_over("lost", reason=reason, forgotten=Counter([other])),
        )
        for reason, cause, other in [
            ("record_lost", "end", "input"),
            ("worker_lost", "start", "end"),
        ]
    ],
    **{
        rule: [(restarted(1, start=1), restarted(1, end=1)), (failed_over(), restarted(2, start=1))]
        for rule in (
            "started more often than its retries allow",
            "one attempt started twice",
            "ran on a worker that did not own it",
        )
    },
}


@pytest.mark.parametrize(
    ("rule", "true", "doctored"),
    [(rule, *pair) for rule, pairs in RULES.items() for pair in pairs],
)
def test_doctored_history_breaks_its_rule(rule, true, doctored):
    assert list(check_job(true)) == []
    assert rule in dict(check_job(doctored))


def test_only_a_job_whose_submit_was_forgotten_may_vanish():
    assert not list(check_presence("job", status("succeeded"), Counter()))
    assert not list(check_presence("job", None, Counter(submit=1)))
    assert "an accepted job vanished" in dict(check_presence("job", None, Counter(start=1)))


@pytest.mark.parametrize(
    ("known", "kept", "forgotten"),
    [
        (Stored("running", 1), Stored("running", 1), {}),
        (Stored("queued", 1), None, {"submit": 1}),
        (Stored("running", 1), Stored("queued", 1), {"start": 1}),
        (Stored("running", 2), None, {"submit": 1, "start": 2}),
        (Stored("waiting", 2), Stored("running", 1), {"end": 1}),
        (Stored("killed", 1, kill=b"killed"), Stored("running", 1), {"end": 1, "kill": 1}),
        (Stored("running", 1, (5, 0), b"9"), Stored("running", 1), {"output": 1, "input": 1}),
    ],
)
def test_a_failover_excuses_only_what_the_replica_lacks(known, kept, forgotten):
    assert compare_stores(known, kept) == forgotten


BAD_RECORD, BAD_SPEC = (status("failed", 1, each, "why") for each in ("bad_record", "bad_spec"))
REFUSED, ACCEPTED = ["error", "why"], ["accepted", "id"]


@pytest.mark.parametrize(
    ("way", "true", "doctored"),
    [
        ("submitted", (REFUSED, None), (ACCEPTED, status("succeeded"))),
        ("submitted", (ACCEPTED, BAD_RECORD), (ACCEPTED, None)),
        ("stored", (ACCEPTED, BAD_RECORD), (ACCEPTED, status("succeeded"))),
        ("submitted", (REFUSED, None), (REFUSED, status("queued"))),
        ("stored", (ACCEPTED, BAD_RECORD), (ACCEPTED, None)),
        ("stored", (ACCEPTED, BAD_RECORD), (ACCEPTED, status("queued", message="why"))),
        ("stored", (ACCEPTED, BAD_RECORD), (ACCEPTED, status("failed", reason="bad_record"))),
        ("data", (None, BAD_SPEC), (None, None)),
        ("data", (None, BAD_SPEC), (None, status("failed", 1, "worker_error", "why"))),
    ],
)
def test_malformed_job_must_be_refused_or_failed(way, true, doctored):
    assert not list(check_malformed("id", FLAWS[way][0], *true))
    assert list(check_malformed("id", FLAWS[way][0], *doctored))


@pytest.mark.parametrize(
    "line", ["ERROR contained: job other: why", "Traceback (most", "Redis refused a command"]
)
def test_only_a_malformed_job_may_make_a_worker_log_an_error(line):
    log = "INFO started\nERROR contained: job malformed0: why\n"
    assert not list(check_log("w1", log, ["malformed0"]))
    assert "a worker logged an error" in dict(check_log("w1", log + line, ["malformed0"]))


def test_a_late_commit_must_occur_and_be_refused():
    assert not list(check_late_commits(Counter(refused=1)))
    assert list(check_late_commits(Counter(refused=1, accepted=1)))
    assert list(check_late_commits(Counter()))


def test_run_in_which_nothing_took_effect_is_vacuous():
    def lacks(hits, dropped, histories):
        _, failovers = make_plan(0, seed=1)
        return {detail for _, detail in check_bite(failovers, hits, dropped, histories)}

    histories = [GOOD_KILL, GOOD_SIGNAL, GOOD_INPUT, history("succeeded", task=Task("reader"))]
    histories += [history("lost", "lost", forgotten=Counter(end=1, input=1))]
    hits = Counter(planned_failover=1, lossy_failover=1)
    assert lacks(hits, Counter(request=1, write=1), histories) == set()
    assert lacks(Counter(), Counter(), [history("succeeded")]) == {
        "no planned_failover hit a running job",
        "no lossy_failover hit a running job",
        "no attempt was cut short and lost for good",
        "no attempt was cut short and run again",
        "no kills acknowledged",
        "no signals acknowledged",
        "no inputs read whole",
        "no outputs held whole",
        "no reply to a user's request was dropped",
        "no reply to a user's write was dropped",
        "no failover forgot a job's end",
        "no failover forgot a job's input",
    }


def runs(text, **demands):
    """Words such as `+a`, `-a` and `+b/w2/0`: a job's start or end, its worker, and its GPUs."""
    ledger = []
    for word in text.split():
        name, worker, *gpus = word[1:].split("/") if "/" in word else (word[1:], "w1")
        ledger.append(Line("start" if word[0] == "+" else "end", name, 1, worker, tuple(gpus)))
    return capacity.find_runs(ledger, {each.name: Task(each.name, **demands) for each in ledger})


OVERBOOKED, SHARED = "a worker's jobs held more than it offers", "two jobs shared a GPU"
WRONG_GPUS = "a job did not get the GPUs that it asked for"


@pytest.mark.parametrize(
    ("rule", "demands", "true", "doctored"),
    [
        (OVERBOOKED, {"cpus": 2}, "+a +b -a +c -b -c", "+a +b +c -a -b -c"),
        (OVERBOOKED, {"cpus": 2.5}, "+a +b/w2 -a -b/w2", "+a +b -a -b"),
        (OVERBOOKED, {"licence": 2}, "+a +b -b", "+a +b -a"),
        (SHARED, {"gpus": 1}, "+a/w1/0 +b/w1/1 -a -b", "+a/w1/0 +b/w1/0 -a -b"),
        (SHARED, {"gpus": 1}, "+a/w1/0 +b/w2/0 -a +c/w1/0", "+a/w1/0 +c/w1/0 -a"),
        (WRONG_GPUS, {"gpus": 2}, "+a/w1/0/1", "+a/w1/0"),
        (WRONG_GPUS, {"gpus": 2}, "+a/w1/0/1", "+a/w1/0/0"),
        (WRONG_GPUS, {"gpus": 1}, "+a/w1/1", "+a/w1/7"),
        (WRONG_GPUS, {}, "+a", "+a/w1/0"),
    ],
)
def test_doctored_ledger_oversubscribes_a_worker(rule, demands, true, doctored):
    assert not list(capacity.check_workers(runs(true, **demands), Counter()))
    assert rule in dict(capacity.check_workers(runs(doctored, **demands), Counter()))


BESIDE = "+a +b/w2 -a -b/w2"
SUCCEEDED = history("succeeded")


@pytest.mark.parametrize(
    ("ledger", "of_a", "forgotten", "verdict"),
    [
        ("+a -a +b -b", SUCCEEDED, {}, None),
        (BESIDE, SUCCEEDED, {}, "broken"),
        (BESIDE, history("lost", reason="worker_lost"), {}, "a lost attempt"),
        (BESIDE, history("lost", reason="record_lost"), {"end": 1}, "broken"),
        ("+a +b/w2 +c/w2 -a -b/w2", history("lost", reason="worker_lost"), {}, "broken"),
        (BESIDE, None, {"submit": 1, "start": 1}, "a forgotten start"),
        (f"{BESIDE} +a -a", SUCCEEDED, {"start": 1}, "a forgotten start"),
        (f"+a -a {BESIDE}", SUCCEEDED, {"start": 1}, "broken"),
    ],
)
def test_only_a_lost_or_forgotten_attempt_may_pass_a_limit(ledger, of_a, forgotten, verdict):
    found, tally = runs(ledger, limits=("db",)), Counter()
    excuses = capacity.find_excuses(found, {"a": of_a}, {"a": Counter(forgotten)})
    broken = dict(capacity.check_limits(found, excuses, tally))
    assert ("more jobs ran than a limit allows" in broken) == (verdict == "broken")
    if verdict != "broken":
        excused = {what: count for what, count in tally.items() if what.startswith("passed")}
        assert excused == ({f"passed a limit beside {verdict}": 1} if verdict else {})


def test_whatever_is_left_at_the_end_is_a_leak():
    def leaks(key="farhand:limits", running=0, cpus=0):
        worker = SimpleNamespace(name="w1", in_use={"cpus": cpus})
        return set(
            dict(
                capacity.check_leaks(
                    [key], [SimpleNamespace(name="api", running=running)], [worker]
                )
            )
        )

    assert leaks() == set()
    assert leaks(key="farhand:ready:w1") == {"a scheduler key is left"}
    assert leaks(running=1) == {"a unit of a limit is leaked"}
    assert leaks(cpus=0.5) == {"a worker's resources are leaked"}


def test_run_that_reached_no_bound_is_vacuous():
    def lacks(ledger):
        found = runs(ledger, cpus=2, gpus=1, licence=1, limits=("api", "db"))
        tally = Counter()
        list(capacity.check_workers(found, tally)), list(capacity.check_limits(found, {}, tally))
        return len(list(capacity.check_contention(tally)))

    assert (lacks(""), lacks("+a -a +b -b"), lacks("+a +b +c/w2 -a -b")) == (5, 4, 0)
