"""The longest that Redis serves nobody else, in the cases that give one script the most to do.

Each case fills the store, and yields the steps that are measured, each with its title.
"""

import asyncio
from collections.abc import Callable, Iterator
from itertools import combinations, islice

from benchmarks import slowlog
from benchmarks.rig import Rig, show, until
from farhand import Client
from farhand_protocol.connection.address import Address
from farhand_protocol.keys import KEY
from farhand_protocol.scheduling.retention import Limits
from farhand_protocol.store.client import ClientStore
from farhand_protocol.store.worker import WorkerStore
from tests.support.filling import CLIENTS_PAGE, fill
from tests.support.puppet import Puppet, finish, stage

Steps = Iterator[tuple[str, Callable[[], object]]]

TRUE = ["true"]
_LABELS = {f"k{number}": "v" for number in range(15)}
_NO_LIMIT = 1 << 40


def long_scripts(*only: str) -> None:
    longest = {}
    for case in _CASES:
        if only and case.__name__ not in only:
            continue
        with Rig() as rig, Client(rig.url) as fleet:
            _tidy(rig)  # So that the budget refuses nothing.
            figures = {}
            for title, step in case(rig, fleet):
                slowlog.watch(rig.redis)
                step()
                figures[title] = longest[case, title] = slowlog.longest(rig.redis)[0]
            show(f"The longest script, with {case.__doc__}", "ms", figures)
    missed = sum(took > 10 for took in longest.values())
    print(f"\n  target <= 10: {f'MISSED by {missed} of {len(longest)}' if missed else 'met'}")


def _tidy(rig: Rig, most: int = _NO_LIMIT) -> None:
    """The scheduler's rounds and its upkeep."""
    rig.redis.hset(KEY["upkeep"], "given_most", most)
    stage(rig.redis).sweep()
    finish(stage(rig.redis).upkeep.evictor.enforce(Limits(10**9, most)))


def _listings(fleet: Client) -> Steps:
    yield (
        "workers, workspaces, limits",
        lambda: (fleet.workers(), fleet.workspaces(), fleet.limits()),
    )
    yield "queues", fleet.queues
    yield "ps", lambda: list(fleet.jobs(limit=100))


def _ask(rig: Rig, question: Callable[[ClientStore], object]) -> None:
    async def ask() -> None:
        await question(store := ClientStore(Address(rig.url)))
        await store.close()

    asyncio.run(ask())


def shared_parents(rig: Rig, fleet: Client) -> Steps:
    """1,000 jobs after the same 1,000, the most allowed"""
    parents = fill(rig.redis, [{}] * 1000)
    yield "submit", lambda: fleet.map([TRUE] * 1000, after=parents, tags={"a": "b"})
    yield "end 100 parents", lambda: Puppet(rig.redis, slots=4).run_all(100)
    yield "kill --tag", lambda: fleet.kill(tags={"a": "b"})


def big_family(rig: Rig, fleet: Client) -> Steps:
    """200,000 jobs after one parent"""
    fill(rig.redis, [{"after": fill(rig.redis, [{}]), "queue": "later"}] * 200_000)
    worker = Puppet(rig.redis)
    yield "end the parent", lambda: worker.finish(*worker.claim())
    yield "queue them", worker.stage.schedule


def long_lane(rig: Rig, fleet: Client) -> Steps:
    """200,000 jobs in one lane"""
    fill(rig.redis, [{}] * 100_000)
    fill(rig.redis, [{"tags": {"a": "b"}}] * 200 + [{"scope": "s", "scope_lease": 10**6}] * 250)
    last = fill(rig.redis, [{}] * 100_000)[-1]
    yield "why, for the last", fleet.job(last).why
    yield from _listings(fleet)
    yield "close a scope in the middle", lambda: _ask(rig, lambda store: store.close_scope("s"))
    yield "kill --tag in the middle", lambda: fleet.kill(tags={"a": "b"})


def mixed_tags(rig: Rig, fleet: Client) -> Steps:
    """a batch of 20,000 between 20,000 other jobs"""
    fill(rig.redis, [{"batch": "b", "tags": {"batch": "b"}, "queue": "other"}, {}] * 20_000)
    yield "kill --tag", lambda: fleet.kill(tags={"batch": "b"})
    yield "wait --tag", lambda: _ask(rig, lambda store: store.pending(["batch=b"]))
    yield "upkeep past the budget", lambda: _tidy(rig, 140 << 20)


def many_routes(rig: Rig, fleet: Client) -> Steps:
    """20,000 different sets of labels"""
    worker = Puppet(rig.redis, slots=4, labels=_LABELS)
    subsets = (keys for size in range(1, 16) for keys in combinations(_LABELS, size))
    routes = ["+".join(f"{key}=v" for key in sorted(keys)) for keys in islice(subsets, 20_000)]
    last = fill(rig.redis, ({"route": route} for route in routes))[-1]
    yield "submit", lambda: fleet.submit(TRUE, on=_LABELS)
    yield "renew", worker.renew
    yield "upkeep", lambda: _tidy(rig)
    yield from _listings(fleet)
    yield "why", fleet.job(last).why
    yield "a worker without them joins and claims", lambda: Puppet(rig.redis, "stranger").claim()
    yield "run 500", lambda: worker.run_all(500)


def long_session(rig: Rig, fleet: Client) -> Steps:
    """a session of 50,000 waiting turns"""
    shell = fleet.shell("key")
    shell.submit("true")
    fill(rig.redis, [{"session": "key"}] * 49_999, setup='{"dialect": "shell"}')
    yield "close", shell.close


def busy_worker(rig: Rig, fleet: Client) -> Steps:
    """5,000 jobs on one worker"""
    fill(rig.redis, [{"limits": {"api": 5000}}] * 5000)
    worker = Puppet(rig.redis, slots=5000)
    yield "claim", worker.claim
    yield "renew", worker.renew
    yield "upkeep", lambda: _tidy(rig)
    yield from _listings(fleet)
    rig.redis.hset(KEY["worker"] + worker.id, "spared", 1)
    rig.redis.zadd(KEY["leases"], {worker.id: 0})
    yield "lose the worker", lambda: until(lambda: not fleet.workers())


def many_workers(rig: Rig, fleet: Client) -> Steps:
    """1,000 workers"""
    workers = [
        Puppet(rig.redis, f"w{n}", 4, more={"disk": f"d{n}", "sessions": 1}, cpus=4)
        for n in range(1000)
    ]
    for worker in workers:
        worker.claim()

    def submit(record: Callable[[int], dict[str, object]]) -> Callable[[], object]:
        return lambda: fill(rig.redis, map(record, range(CLIENTS_PAGE)))

    yield "submit to one worker each", submit(lambda n: {"route": f"worker=w{n}"})
    yield "submit what fits none", submit(lambda n: {"gpus": n + 1})
    yield "submit in new workspaces", submit(lambda n: {"workspace": f"space{n}"})
    yield "start sessions", lambda: [fleet.shell(f"key{n}").submit("true") for n in range(20)]
    yield "claim, renew, upkeep", lambda: (workers[-1].claim(), workers[-1].renew(), _tidy(rig))
    yield from _listings(fleet)


def many_workspaces(rig: Rig, fleet: Client) -> Steps:
    """10,000 workspaces on one disk, each with a job"""
    worker = Puppet(rig.redis, slots=4, more={"disk": "d"})
    names = [f"space{number}" for number in range(10_000)]
    fill(rig.redis, ({"workspace": name} for name in names))

    async def look_after() -> None:
        store = WorkerStore(Address(rig.url), worker.id, lease=30)
        await store.checkpoints.due("d"), await store.retention.stale("d", keep=0)
        await store.checkpoints.let_go("d"), await store.close()

    yield "another worker claims", Puppet(rig.redis, "stranger", more={"disk": "e"}).claim
    yield from _listings(fleet)
    yield "run 500", lambda: worker.run_all(500)
    rig.redis.sadd(KEY["unsaved"] + "d", *names)
    yield "checkpoints, retention, drain", lambda: asyncio.run(look_after())


_CASES = (
    *(shared_parents, big_family, long_lane, mixed_tags, many_routes, long_session),
    *(busy_worker, many_workers, many_workspaces),
)
