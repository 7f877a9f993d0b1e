"""How much waits in each lane, and in each queue."""

import asyncio
from collections import Counter
from functools import partial
from typing import NamedTuple

from farhand_protocol.connection.pipeline import RETRY_FOR, Pipeline
from farhand_protocol.keys import KEY, QUEUE_PREFIX, RQ
from farhand_protocol.model.names import parse_route
from farhand_protocol.model.resources import in_user_units
from farhand_protocol.model.sandbox import abilities_in
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.status import QueueStatus
from farhand_protocol.scheduling.facts import HostingFacts, LaneFacts, WorkerFacts
from farhand_protocol.scheduling.fit import Demand, Needs, labels_in
from farhand_protocol.scheduling.fleet import Fleet, Worker
from farhand_protocol.scheduling.order import position_of
from farhand_protocol.store.facts import LANE, entry_of, lanes_among, read_facts, scan
from farhand_protocol.store.records import Place, worker_in_route

# A job is looked for among so many at each end of its lane.
_SEARCHED = 100_000
_LANES_AT_ONCE = 1000


class Lane(NamedTuple):
    """The jobs of one queue that ask for the same labels and resources."""

    name: str
    queued: int
    served: bool
    delayed: int
    deferred: int
    running: int
    resources: dict[str, float]

    @property
    def queue(self) -> str:
        return self.name.partition("@")[0]

    @property
    def on(self) -> dict[str, str]:
        return parse_route(self.name.partition("@")[2])

    @property
    def abilities(self) -> list[str]:
        return abilities_in(self.name.partition("@")[2])

    @property
    def worker_id(self) -> str | None:
        return worker_in_route(self.name.partition("@")[2])


async def read_lanes(
    pipeline: Pipeline, worker_id: str = "", retry_for: float = RETRY_FOR
) -> list[Lane]:
    """With a worker's id, only those that it could serve. A suspended worker serves none."""
    call = partial(pipeline.call, retry_for=retry_for)
    if worker_id and await call("EXISTS", RQ["suspended"]):
        return []
    names = lanes_among(await scan(pipeline, RQ["queues"], retry_for))
    ids = [worker_id] if worker_id else map(from_bytes, await call("ZRANGE", KEY["leases"], 0, -1))
    subjects = [f"worker {each}" for each in ids] + [f"lane {each}" for each in names]
    queued: Counter[tuple[str, Needs]] = Counter(
        {(it, ()): 0 for it in names if entry_of(it) == it}
    )
    fleet = Fleet()
    for fact in (await read_facts(pipeline, subjects, retry_for))[1].values():
        if isinstance(fact, LaneFacts):
            queued[entry_of(fact.name), fact.demand.needs] += fact.size
        elif isinstance(fact, WorkerFacts) and (
            worker_id or not (fact.is_silent or fact.is_draining)
        ):
            fleet.add(Worker(fact, HostingFacts(fact.id)))

    async def complete(entry: str, needs: Needs) -> Lane | None:
        queue, _, route = entry.partition("@")
        is_served = bool(fleet.audience(Demand(queue, labels_in(route), needs)))
        if worker_id and not is_served:
            return None
        keys = (RQ[kind] + QUEUE_PREFIX + entry for kind in ("scheduled", "deferred", "started"))
        others = [0] * 3 if needs else await asyncio.gather(*(call("ZCARD", it) for it in keys))
        delayed, deferred, running = others
        resources = in_user_units(dict(needs))
        return Lane(entry, queued[entry, needs], is_served, delayed, deferred, running, resources)

    lanes: list[Lane] = []
    # All at once, they would hold up a worker's event loop for long enough to cost it a lease.
    for page in pages(sorted(queued), _LANES_AT_ONCE):
        lanes += filter(None, await asyncio.gather(*(complete(*each) for each in page)))
    return lanes


async def read_place(pipeline: Pipeline, job_id: str) -> Place | None:
    """None unless the job is queued."""
    call = pipeline.call
    sequence, origin = await asyncio.gather(
        call("ZSCORE", KEY["state"] + "queued", job_id), call("HGET", RQ["job"] + job_id, "origin")
    )
    name = from_bytes(origin or b"").removeprefix(QUEUE_PREFIX)
    queue = name.partition("@")[0]
    names = [
        it
        for it in lanes_among(await scan(pipeline, RQ["queues"]))
        if it.partition("@")[0] == queue
    ]
    (_, facts), holder, index = await asyncio.gather(
        read_facts(pipeline, [f"lane {each}" for each in names]),
        call("HGET", KEY["room"], name),
        call("LPOS", LANE + name, job_id, "MAXLEN", _SEARCHED),
    )
    if sequence is None or not isinstance(own := facts.get(f"lane {name}"), LaneFacts):
        return None
    if index is None:
        index = await call("LPOS", LANE + name, job_id, "RANK", -1, "MAXLEN", _SEARCHED)
    lanes = [each for each in facts.values() if isinstance(each, LaneFacts)]
    number, is_exact = position_of(
        own, own.size // 2 if index is None else index, int(sequence), lanes
    )
    held_by = from_bytes(holder) if holder and index == 0 else None
    lacking = own.demand.tried if own.demand.lacked_something else frozenset()
    return Place(number, is_exact and index is not None, held_by, lacking)


def queue_statuses(all_lanes: list[Lane]) -> list[QueueStatus]:
    """One for each queue and set of labels. It is served if all that waits in it could run."""
    groups: dict[tuple[str, str], list[Lane]] = {}
    for lane in all_lanes:
        groups.setdefault((lane.queue, repr(lane.on)), []).append(lane)
    return [
        QueueStatus(
            name=group[0].queue,
            on=group[0].on,
            queued=sum(lane.queued for lane in group),
            waiting=sum(lane.delayed + lane.deferred for lane in group),
            running=sum(lane.running for lane in group),
            served=any(lane.served for lane in group)
            and all(lane.served for lane in group if lane.queued),
        )
        for group in groups.values()
    ]
