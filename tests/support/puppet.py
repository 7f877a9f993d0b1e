"""A worker without a process: the test makes its calls, and so decides when each job ends.

Its fleet has the real scheduler, which takes its rounds only when a puppet claims.
"""

import asyncio
import json
import threading
from collections import Counter
from functools import cache
from itertools import takewhile

from farhand_protocol import __version__
from farhand_protocol.connection.address import Address
from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.resources import CORE, format_amounts, read_amounts
from farhand_protocol.store.leader import Deposed, Leader
from farhand_protocol.store.presence import AttemptId, Description, Presence
from farhand_protocol.store.upkeep import Upkeep
from farhand_protocol.store.workers import unregister
from tests.support.scripts import call

_EMPTY_BATCH = (1, 0, 0, 0, 0)
_LEASE = 600  # Seconds, for the puppets and their scheduler.


@cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def finish(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


class Stage:
    """The scheduler of one Redis's puppets. Its clock stands still unless the test moves `now`."""

    def __init__(self, redis):
        place = redis.connection_pool.connection_kwargs
        login = f":{place['password']}@" if place.get("password") else ""
        address = Address(f"redis://{login}{place['host']}:{place['port']}")
        self.pipeline, self.leader = Pipeline(address), Leader(address, "stage", _LEASE)
        self.upkeep = Upkeep(self.pipeline)
        self.now, self._redis, self._leads = 1, redis, False

    def schedule(self):
        """Until it has nothing left to do."""
        finish(self._schedule())

    def sweep(self):
        """What the scheduler does each second."""
        self.schedule()
        finish(self.upkeep.sweep(self.leader.scheduler.state))
        finish(self.upkeep.evictor.enforce(self.upkeep.limits))
        self.schedule()

    def resign(self):
        """The next round is a new scheduler's."""
        self._redis.delete(KEY["scheduler"])

    async def _schedule(self):
        while self._leads or await self._take_lease():
            try:
                await self.upkeep.dependencies.review_marked()
                while await self.leader.take_round(waits=False):
                    pass
                return
            except Deposed:
                self._leads = False

    async def _take_lease(self):
        self._leads = await self.leader.take_lease()
        handle = self.leader.scheduler.handle
        self.leader.scheduler.handle = lambda _, facts: handle(self.now, facts)
        return self._leads


def stage(redis):
    if not hasattr(redis, "stage"):
        redis.stage = Stage(redis)
    return redis.stage


class Puppet:
    """It never counts as silent, however long the test takes."""

    def __init__(
        self, redis, name="p", slots=1, queues=("default",), labels=None, more=None, **offers
    ):
        """`more` has further fields for its description."""
        self._redis, self.id, self.slots, self.stage = redis, f"{name}.1", slots, stage(redis)
        self.offers = Counter(offers | {"cpus": offers.get("cpus", 0) * CORE})
        self.running = {}  # By id: the attempt, and what it needs.
        self.problem = ""
        self._claims = 0
        description = {
            "name": name,
            "host": name,
            "pid": 1,
            "version": __version__,
            "lease": 1000 * _LEASE,
            "slots": slots,
            "sessions": 0,
            "queues": queues,
            "workdir": '"/"',
            "labels": {"worker": name} | (labels or {}),
            "offers": format_amounts(self.offers),
            "kept": "",
            "background": 0,
        }
        self._description = Description(**description | (more or {}))
        self._presence = Presence(self.stage.pipeline, self.id, lambda: None)
        self.renew()
        self._listen()

    @property
    def in_use(self):
        return sum((needs for _, needs in self.running.values()), Counter())

    def renew(self):
        running = [AttemptId(job, attempt) for job, (attempt, _) in self.running.items()]
        verdicts = finish(self._presence.renew(self._description, (0, 0), self._claims, running))
        self._stay_recent()
        return verdicts

    def claim(self):
        """The ids of the jobs that it gets, at once or by the offers that its claim brings."""
        started, has_more = [], True
        while has_more:
            jobs, has_more = self.claim_once()
            started += jobs
            self.stage.schedule()
            has_more = has_more or self._redis.exists(KEY["ready"] + self.id)
        return started

    def claim_once(self):
        """Also returns whether it should claim again at once."""
        self._claims += 1
        room = self.slots - len(self.running), format_amounts(self.offers - self.in_use)
        arguments = self.id, self._claims, *room, self.problem
        due_in, *jobs = call(self._redis, "claim", *arguments)
        self._stay_recent()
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

    def leave(self):
        finish(unregister(self.stage.pipeline, self.id))

    def pokes(self):
        """Since the last call."""
        self.stage.schedule()
        self._redis.publish(KEY["poke"] + self.id, "last")
        return sum(1 for _ in takewhile(lambda each: each["data"] != b"last", self._heard()))

    def _listen(self):
        self._pokes = self._redis.pubsub()
        self._pokes.subscribe(KEY["poke"] + self.id)
        self._heard = self._pokes.listen
        next(self._heard())

    def _stay_recent(self):
        if self._redis.exists(KEY["worker"] + self.id):
            self._redis.hset(KEY["worker"] + self.id, "renewed_at", 10**13)
