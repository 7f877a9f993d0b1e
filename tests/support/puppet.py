"""A worker without a process: the test makes its calls, and so decides when each job ends."""

import json
from collections import Counter

from farhand_protocol import __version__
from farhand_protocol.model.resources import CORE, format_amounts, read_amounts
from tests.support.scripts import call

_EMPTY_BATCH = (1, 0, 0, 0, 0)


class Puppet:
    def __init__(
        self, redis, name="p", slots=1, queues=("default",), labels=None, more=None, **offers
    ):
        """`more` has further fields for its description."""
        self._redis, self.id, self.slots = redis, f"{name}.1", slots
        self.offers = Counter(offers | {"cpus": offers.get("cpus", 0) * CORE})
        self.running = {}  # By id: the attempt, and what it needs.
        self.problem = ""
        self._claims = 0
        self._description = {
            "name": name,
            "host": name,
            "pid": 1,
            "version": __version__,
            "lease": 600_000,
            "slots": slots,
            "sessions": 0,
            "queues": queues,
            "workdir": '"/"',
            "labels": {"worker": name} | (labels or {}),
            "offers": format_amounts(self.offers),
        } | (more or {})
        self.renew()

    @property
    def in_use(self):
        return sum((needs for _, needs in self.running.values()), Counter())

    def renew(self):
        running = [part for job, (attempt, _) in self.running.items() for part in (job, attempt)]
        description = json.dumps(self._description)
        return call(self._redis, "renew", self.id, description, self._claims, *running)

    def claim(self):
        """The ids of the jobs that it gets."""
        started, has_more = [], True
        while has_more:
            jobs, has_more = self.claim_once()
            started += jobs
        return started

    def claim_once(self):
        """Also returns whether it should claim again at once."""
        self._claims += 1
        room = self.slots - len(self.running), format_amounts(self.offers - self.in_use)
        due_in, *jobs = call(self._redis, "claim", self.id, self._claims, *room, self.problem)
        for job, attempt, *_, needs in jobs:
            self.running[job.decode()] = attempt, Counter(read_amounts(needs.decode()))
        return [job.decode() for job, *_ in jobs], due_in == 0

    def finish(self, job, state="succeeded", **details):
        attempt, _ = self.running.pop(job)
        outcome = json.dumps({"state": state, **details})
        call(self._redis, "finish", job, self.id, attempt, outcome, *_EMPTY_BATCH)

    def run_all(self, most=1000):
        """Ends its oldest job whenever it can take no more. Returns the ids as they started."""
        order = self.claim()
        while self.running and len(order) < most:
            self.finish(next(iter(self.running)))
            order += self.claim()
        return order

    def pokes(self):
        """Since the last call."""
        key = f"farhand:inbox:{self.id}"
        count = self._redis.xlen(key)
        self._redis.delete(key)
        return count
