"""A job never takes a part of its input for the whole."""

import os
from subprocess import PIPE

import pytest

from tests.support.waiting import processes_of, until, wait_for_processes


@pytest.mark.parametrize("verb", [("run", "-c"), ("run", "-ic"), ("shell", "key")])
def test_death_of_its_worker_is_not_the_end_of_its_input(cluster, verb):
    worker = cluster.worker()
    client = cluster.cli.start(*verb, "cat && touch committed", stdin=PIPE)
    client.stdin.write(b"half"), client.stdin.flush()
    assert client.stdout.read(4) == b"half"
    job = next(each for each in cluster.fleet.jobs() if processes_of(each.id))
    [cat] = wait_for_processes(job, "cat", 1)
    stdin = os.open(f"/proc/{cat.pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK)
    cluster.callback(os.close, stdin)
    keeper = cat.parent().parent()
    keeper.suspend()  # As if it were slow to notice.
    try:
        worker.kill()
        with pytest.raises(BlockingIOError):
            os.read(stdin, 1)
    finally:
        keeper.resume()
    until(lambda: not processes_of(job.id))
    assert not (worker.folder / "committed").exists()
