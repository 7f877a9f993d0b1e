"""What `why` and `doctor` say about a job that has not started."""

import pytest

GIB = 2**30


@pytest.fixture
def puppet(cluster, puppet):
    """One that never counts as unreachable, however long the test takes."""

    def make(*arguments, **options):
        worker = puppet(*arguments, **options)
        cluster.redis.hincrby(f"farhand:worker:{worker.id}", "renewed_at", 600_000)
        return worker

    return make


@pytest.fixture
def why(fleet):
    return lambda job_id: fleet.job(job_id).why().summary


def finding(fleet, name):
    [check] = [each for each in fleet.doctor() if each.name == name]
    return check.level, check.message


def test_place_and_slot(queue, puppet, why):
    *_, last = queue(4)
    worker = puppet(cpus=1)
    worker.claim()
    assert why(last) == (
        "queued: it waits for a slot: other jobs have the 1 slot that it could use "
        "(1 worker online; see `farhand workers`); it is number 3 in its queue"
    )
    queue(user="bob")
    assert "it is about number 4 in its queue" in why(last)


def test_resources_with_what_is_in_use(queue, puppet, why):
    queue(cpus=1.5, memory="6G", gpus=1, resources={"licence": 1})
    puppet(slots=4, cpus=2, memory=8 * GIB, gpus=2, licence=1).claim()
    [job] = queue(cpus=1, memory="4G", gpus=1, resources={"licence": 1})
    assert (
        "it waits for 1 core (1.5 of 2 in use), 1 of licence (1 of 1 in use) and "
        "4 GiB of memory (6 GiB of 8 GiB in use) on worker p"
    ) in why(job)


def test_limit(queue, puppet, why):
    *_, last = queue(3, limits={"api": 2})
    puppet(slots=4, cpus=1).claim()
    assert why(last).startswith("queued: it waits for the limit api (2 of 2 running); it is")


def test_room_that_is_held(queue, puppet, why):
    queue(cpus=1)
    worker = puppet(slots=4, cpus=2)
    worker.claim()
    [big], [small] = queue(cpus=2, priority=1), queue(cpus=1)
    assert worker.claim() == []
    assert "worker p holds room for it, and it waits there for 2 cores (1 of 2 in use)" in why(big)
    assert "other jobs are ahead of it for the room that it could use" in why(small)


def test_unhealthy_worker(fleet, queue, puppet, why):
    worker = puppet(cpus=1)
    worker.problem = "its disk is full"
    worker.claim()
    [job] = queue()
    assert "queued: worker p is unhealthy: its disk is full" in why(job)
    assert finding(fleet, "workers") == ("error", "p is unhealthy: its disk is full")
    puppet("q")
    assert finding(fleet, "workers")[0] == "warning"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpus": 4}, "it needs 4 GPUs, and the most that any offers is 2"),
        ({"memory": "32G"}, "it needs 32 GiB of memory, and the most that any offers is 8 GiB"),
        ({"resources": {"fpga": 1}}, "it needs 1 of fpga, and the most that any offers is 0"),
        ({"cpus": 8, "gpus": 1}, "none offers 8 cores and 1 GPU together"),
    ],
)
def test_no_worker_could_ever_fit_it(fleet, queue, puppet, why, options, cause):
    puppet("a", cpus=8, memory=8 * GIB)
    puppet("b", cpus=2, gpus=2)
    [job] = queue(**options)
    assert f"queued: no worker could ever fit it: {cause} (2 workers online" in why(job)
    message = f"default (1 queued): no worker could ever fit it: {cause}"
    assert finding(fleet, "queues") == ("error", message)


def test_held_job(fleet, queue, why):
    [job] = queue()
    fleet.job(job).update(hold=True)
    assert why(job) == f"waiting: it is held (see `farhand update --release {job}`)"


def test_doctor_finds_jobs_behind_a_limit_of_0(fleet, queue):
    fleet.set_limit("api", 0)
    assert finding(fleet, "limits")[0] == "ok"
    queue(limits={"api": None})
    assert finding(fleet, "limits") == (
        "warning",
        "jobs wait for a limit of 0: api (see `farhand limit set`)",
    )


def test_turns(cluster, fleet, queue, puppet, why):
    queue(gpus=1)
    worker = puppet(gpus=1)
    cluster.redis.hset(f"farhand:worker:{worker.id}", "sessions", 4)
    worker.claim()
    limited = fleet.shell("a", limits={"api": 0}).submit("true")
    assert why(limited.id) == "waiting: it waits for the limit api (0 of 0 running)"
    first = fleet.shell("b", gpus=1).submit("true")
    by_key_alone = fleet.shell("b").submit("true")
    for turn in (first, by_key_alone):
        assert "its session's process waits for 1 GPU (1 of 1 in use) on worker p" in why(turn.id)
    assert "no worker could ever fit it" in why(fleet.shell("c", gpus=2).submit("true").id)


@pytest.mark.parametrize("verb", [["run"], ["map", "--shards", "3"]])
def test_run_and_map_say_why_nothing_starts(cluster, puppet, verb):
    puppet(cpus=1)
    process = cluster.cli.start(*verb, "--resource", "fpga=1", "true")
    line = process.stderr.readline().decode()
    assert "is still queued: no worker could ever fit it: it needs 1 of fpga" in line
    assert line.endswith("it is number 1 in its queue\n")
