"""Says in words which workers could take a job. The scheduler's own rule decides. No I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farhand.results.text import show_amount, show_count, show_list, show_needs, show_pairs
from farhand_protocol.model.resources import from_user_units
from farhand_protocol.model.sandbox import FEATURES, HAS_SECRET
from farhand_protocol.model.status import WorkerStatus
from farhand_protocol.scheduling import fit

_MOST_NAMED = 3


class Demand(NamedTuple):
    """What a job asks of a worker. `worker_id` is set if only that one will do."""

    queue: str
    on: Mapping[str, str]
    resources: Mapping[str, float]
    limits: Sequence[str]
    worker_id: str | None = None
    abilities: Sequence[str] = ()  # See model/sandbox.py.


def could_take(demand: Demand, worker: WorkerStatus) -> bool:
    abilities = [label for label, name in FEATURES.items() if name in worker.sandbox_has]
    abilities += [HAS_SECRET + name for name in worker.secrets]
    labels = fit.all_labels(worker.id, worker.labels, abilities, has_disk=False)
    profile = fit.Profile(
        worker.name, tuple(worker.queues), labels, from_user_units(worker.offered)
    )
    asked = fit.all_labels(
        demand.worker_id or worker.id, demand.on, demand.abilities, has_disk=False
    )
    needs = tuple(from_user_units(demand.resources).items())
    return fit.could_run(profile, fit.Demand(demand.queue, asked, needs))


def why_none_could(demand: Demand, online: list[WorkerStatus]) -> str:
    """For a demand that none of these workers could take."""
    if not online:
        return "no worker is online (start one with `farhand worker`)"
    return f"{_what_is_missing(demand, online)} {pointer_to_workers(online)}"


def pointer_to_workers(online: list[WorkerStatus]) -> str:
    return f"({show_count(len(online), 'worker')} online; see `farhand workers`)"


def is_addressed(demand: Demand, worker: WorkerStatus) -> bool:
    return could_take(demand._replace(resources={}, abilities=()), worker)


def _what_is_missing(demand: Demand, online: list[WorkerStatus]) -> str:
    if demand.worker_id and all(each.id != demand.worker_id for each in online):
        return f"it is for the worker {demand.worker_id} alone, which is not online"
    if not any(demand.queue in each.queues for each in online):
        return f"no worker serves the queue {demand.queue}"
    if not (addressed := [each for each in online if is_addressed(demand, each)]):
        labels = "label" if len(demand.on) == 1 else "labels"
        anywhere = any(demand.on.items() <= each.labels.items() for each in online)
        scope = f" of the queue {demand.queue}" if anywhere else ""
        return f"no worker{scope} has the {labels} {show_pairs(demand.on)}"
    return why_unfit(demand, addressed)


def why_unfit(demand: Demand, workers: list[WorkerStatus]) -> str:
    """For workers that have a job's queue and labels, and still could not take it."""
    if able := [each for each in workers if not missing_ability(demand, each)]:
        return why_too_small(demand.resources, able)
    alike: dict[str | None, list[str]] = {}
    for each in workers[:_MOST_NAMED]:
        alike.setdefault(missing_ability(demand, each), []).append(each.name)
    causes = []
    for lack, (first, *rest) in alike.items():
        causes.append(f"worker {first} {lack}")
        if rest:
            causes.append(f"the same goes for {show_list(rest)}")
    if others := len(workers[_MOST_NAMED:]):
        causes.append(f"{show_count(others, 'other worker')} cannot take it either")
    return "; ".join(causes)


def missing_ability(demand: Demand, worker: WorkerStatus) -> str | None:
    for ability in demand.abilities:
        if ability.startswith(HAS_SECRET):
            if (name := ability.removeprefix(HAS_SECRET)) not in worker.secrets:
                return f"has no secret {name} (see `farhand worker --secrets`)"
        elif (feature := FEATURES[ability]) not in worker.sandbox_has:
            # One that is not listed depends on one that is.
            lacks = worker.sandbox_lacks
            lacking = feature if feature in lacks else next(iter(lacks), feature)
            return f"offers no {lacking}: {lacks.get(lacking, 'see its log')}"
    return None


def why_too_small(needs: Mapping[str, float], workers: list[WorkerStatus]) -> str:
    lacks = []
    for name, amount in needs.items():
        if amount > (most := max(each.offered.get(name, 0) for each in workers)):
            offer = f"the most that any offers is {show_amount(name, most)}"
            lacks.append(f"it needs {show_needs({name: amount})}, and {offer}")
    cause = "; ".join(lacks) or f"none offers {show_needs(needs)} together"
    return f"no worker could ever fit it: {cause}"
