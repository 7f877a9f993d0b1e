"""Which worker is the scheduler, and whether Redis has refused one of its calls."""

from farhand_protocol.keys import KEY
from tests.support.waiting import until


def scheduler_name(redis):
    """The name of the worker that holds the lease, or None."""
    worker_id = (redis.get(KEY["scheduler"]) or b"").decode().partition(" ")[0]
    name = redis.hget(KEY["worker"] + worker_id, "name")
    return name and name.decode()


def wait_for_scheduler(redis, other_than=None):
    def elected():
        name = scheduler_name(redis)
        return name != other_than and name

    return until(elected, "a worker to become the scheduler")


def is_refusal(reply):
    """Whether these bytes from Redis begin with a script's nil, in either of its protocols."""
    return reply.startswith((b"*1\r\n$-1\r\n", b"*1\r\n_\r\n"))
