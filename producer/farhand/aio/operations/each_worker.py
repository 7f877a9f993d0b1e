"""Plans a batch that has one job for each worker."""

import logging
from collections import Counter
from collections.abc import Callable

from farhand.aio.backend import Backend
from farhand.results.fit import Demand, could_take, why_none_could
from farhand.submission.keywords import JobOptions, parse_fields, parse_needs, parse_sandbox
from farhand.submission.options import Command
from farhand.submission.plan import Plan
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import format_route, parse_route
from farhand_protocol.model.sandbox import abilities_for
from farhand_protocol.model.status import WorkerStatus
from farhand_protocol.model.submission import Record
from farhand_protocol.scheduling.fit import WORKER_ID_LABEL

_LEFT_OUT = "unreachable", "draining", "unhealthy"

log = logging.getLogger("farhand")


async def plan_for_each_worker(
    backend: Backend, command: Command | None, options: JobOptions, make_plan: Callable[..., Plan]
) -> Plan:
    if command is None:
        raise InvalidInput("each_worker (--each-worker) needs a command")
    demand, workers = _demand(options), await backend.store.workers()
    if not (fitting := [each for each in workers if could_take(demand, each)]):
        raise InvalidInput(f"each_worker (--each-worker): {why_none_could(demand, workers)}")
    left_out = [
        f"worker {each.name} is {each.state}" + (f" ({each.problem})" if each.problem else "")
        for each in fitting
        if each.state in _LEFT_OUT
    ]
    if not (chosen := [each for each in fitting if each.state not in _LEFT_OUT]):
        raise InvalidInput(f"each_worker (--each-worker): {', '.join(left_out)}")
    namesakes = Counter(each.labels.get("worker") for each in workers)
    routes = [_route(demand, each, namesakes) for each in chosen]
    for each in left_out:
        log.warning("%s, so it gets no job", each)
    return make_plan([each.name for each in chosen], None, options, routes)


def _demand(options: JobOptions) -> Demand:
    fields = parse_fields(Record, options)
    return Demand(
        queue=fields.get("queue", "default"),
        on=parse_route(fields.get("route") or ""),
        resources=parse_needs(options),
        limits=list(options.get("limits") or ()),
        abilities=abilities_for(*parse_sandbox(options)),
    )


def _route(demand: Demand, worker: WorkerStatus, namesakes: Counter[str | None]) -> str:
    """By name where that will do, so that the job survives a restart of its worker."""
    if (name := worker.labels.get("worker")) and namesakes[name] == 1:
        return format_route({**demand.on, "worker": name})
    return "+".join(filter(None, [format_route(demand.on), f"{WORKER_ID_LABEL}={worker.id}"]))
