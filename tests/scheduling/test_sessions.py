"""A session's process holds its resources for its life, and its turns obey limits."""

from itertools import accumulate

import pytest

from tests.support.cluster import gate
from tests.support.waiting import until

SHOW_GPUS = 'echo "$CUDA_VISIBLE_DEVICES"'


def test_process_keeps_its_gpu_between_turns(cluster):
    cluster.worker("--gpus", "0,1", "--cpus", "2")
    fleet = cluster.fleet
    shell = fleet.shell("key", gpus=1, cpus=1.5)
    assert shell.run(SHOW_GPUS).stdout == b"0\n"
    assert fleet.run(SHOW_GPUS, gpus=1).stdout == b"1\n"
    assert fleet.shell("plain").run(SHOW_GPUS).stdout == b"\n"
    assert fleet.shell("key").run(SHOW_GPUS).stdout == b"0\n"
    assert fleet.workers()[0].in_use.items() >= {"cpus": 1.5, "gpus": 1}.items()
    shell.close()
    assert fleet.run(SHOW_GPUS, gpus=2, cpus=2).stdout == b"0,1\n"


@pytest.mark.parametrize("needs", [{"gpus": 1}, {"cpus": 1.5}])
def test_second_session_waits_for_room(cluster, tmp_path, needs):
    cluster.worker("--gpus", "0", "--cpus", "2")
    fleet = cluster.fleet
    first = fleet.shell("first", **needs)
    first.run("exec 9> lock; flock 9")
    busy = first.submit(gate(tmp_path / "go"))
    waiting = fleet.shell("second", **needs).submit("flock -n lock true")
    fleet.run("true")
    assert waiting.status().state == "waiting"
    (tmp_path / "go").touch()
    assert busy.wait().state == "succeeded"
    first.close()
    assert waiting.wait().state == "succeeded"


@pytest.mark.slow
def test_limit_caps_48_turns(cluster, tmp_path):
    for _ in range(3):
        cluster.worker()
    log, go = tmp_path / "log", tmp_path / "go"
    log.touch()
    text = f"echo 1 >> {log}; {gate(go)}; echo -1 >> {log}"
    turns = [cluster.fleet.shell(f"s{n}", limits={"api": 5}).submit(text) for n in range(48)]
    until(lambda: len(log.read_text().split()) >= 5)
    assert sum(turn.status().state == "running" for turn in turns) == 5
    go.touch()
    assert {turn.wait().state for turn in turns} == {"succeeded"}
    assert max(accumulate(map(int, log.read_text().split()))) == 5


def test_command_line_and_python_agree_on_a_set_up_without_resources(cluster):
    cluster.worker()
    cluster.fleet.shell("key", env={"A": "1"}).run("x=kept")
    assert cluster.cli("shell", "key", "-e", "A=1", "echo $x").stdout == b"kept\n"


def test_waiting_session_moves_to_the_worker_that_has_room_first(cluster):
    cluster.worker("--cpus", "1"), cluster.worker("--cpus", "1")
    jobs = {
        name: cluster.fleet.submit("cat", stdin=True, cpus=1, on={"worker": name})
        for name in ("w1", "w2")
    }
    until(lambda: all(job.status().state == "running" for job in jobs.values()))
    turn = cluster.fleet.shell("key", cpus=1).submit("true")
    until(lambda: cluster.redis.hexists("farhand:session:key", "hostable"))
    other = "w2"  # Room is kept for it on the first.
    jobs[other].close_stdin()
    assert turn.wait(30).status.worker == other


def test_turn_that_can_never_fit_leaves_the_process_alone_and_holds_up_no_higher_priority(cluster):
    cluster.worker("--gpus", "0,1")
    fleet = cluster.fleet
    fleet.shell("first", gpus=1).run("x=kept")
    fleet.shell("first", gpus=9).submit("true").kill()
    assert fleet.shell("first").run("echo $x").stdout == b"kept\n"
    fleet.shell("second", gpus=2, priority=-1).submit("true")
    assert fleet.submit("true", gpus=1).wait(30).state == "succeeded"
