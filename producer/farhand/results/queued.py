"""Says why a job has not started. No I/O."""

from collections.abc import Mapping

from farhand.results.fit import Demand, could_take, pointer_to_workers, why_none_could
from farhand.results.text import show_amount, show_count, show_list, show_needs
from farhand_protocol.model.status import LimitStatus, SessionStatus, WorkerStatus
from farhand_protocol.store.records import Place

_MOST_NAMED = 3


def why_queued(
    demand: Demand, workers: list[WorkerStatus], limits: list[LimitStatus], place: Place | None
) -> str:
    cause = _why_none_takes(demand, workers) or _full_limits(demand, limits)
    cause = cause or _why_no_room(demand, workers, place)
    if place is None:
        return cause
    return f"{cause}; it is {'' if place.is_exact else 'about '}number {place.number} in its queue"


def why_turn_waits(
    demand: Demand,
    session: SessionStatus | None,
    workers: list[WorkerStatus],
    limits: list[LimitStatus],
) -> str:
    if session and session.turn:
        return f"its session is busy with job {session.turn}"
    if cause := _full_limits(demand, limits) or _why_none_takes(demand, workers):
        return cause
    if session and session.job:
        return "its session's process is being replaced"
    fitting = [each for each in workers if could_take(demand, each)]
    for worker in fitting:
        if worker.sessions < worker.max_sessions and (
            lacks := _shortages(demand.resources, worker)
        ):
            return f"its session's process waits for {show_list(lacks)} on worker {worker.name}"
    if session and session.session_id and session.worker in [each.name for each in fitting]:
        return (
            f"worker {session.worker} has its conversation, and no room for a session (--sessions)"
        )
    return "no worker has room for another session (see `farhand worker --sessions`)"


def _why_none_takes(demand: Demand, workers: list[WorkerStatus]) -> str | None:
    online = _online(workers)
    if not (fitting := [each for each in online if could_take(demand, each)]):
        return why_none_could(demand, online)
    if any(each.state == "suspended" for each in fitting):
        return "the workers are suspended (see `rq resume`)"
    if any(map(_takes_jobs, fitting)):
        return None
    causes = _unhealthy(fitting) or ["every worker that could take it is draining"]
    return f"{'; '.join(causes)} {pointer_to_workers(online)}"


def _full_limits(demand: Demand, limits: list[LimitStatus]) -> str | None:
    full = [
        f"the limit {each.name} ({each.running} of {each.limit} running)"
        for each in limits
        if each.name in demand.limits and each.running >= each.limit
    ]
    return f"it waits for {show_list(full)}" if full else None


def _why_no_room(demand: Demand, workers: list[WorkerStatus], place: Place | None) -> str:
    fitting = [each for each in workers if could_take(demand, each)]
    able = list(filter(_takes_jobs, fitting))
    holder, lacking = (place.room_held_by, place.lacking) if place else (None, frozenset())
    taking = [each for each in able if each.id not in lacking] or able
    short = [(each, lacks) for each in taking if (lacks := _shortages(demand.resources, each))]
    slots = show_count(sum(each.slots for each in taking), "slot")
    if holder:
        lacks = next((lacks for each, lacks in short if each.name == holder), ["a slot"])
        cause = f"worker {holder} holds room for it, and it waits there for {show_list(lacks)}"
    elif all(each.running >= each.slots for each in taking) and not short:
        cause = f"it waits for a slot: other jobs have the {slots} that it could use"
    elif waits := _waits_on_each(demand, taking):
        cause = f"it waits for {', or '.join(waits)}"
    else:
        what = "room" if demand.resources else slots
        cause = f"other jobs are ahead of it for the {what} that it could use"
    if tried := [each.name for each in able if each.id in lacking and taking is not able]:
        cause += f"; its program or folder is missing on {show_list(tried[:_MOST_NAMED])}"
    return f"{'; '.join([cause, *_unhealthy(fitting)])} {pointer_to_workers(_online(workers))}"


def _waits_on_each(demand: Demand, workers: list[WorkerStatus]) -> list[str]:
    """Empty if one of them has room."""
    waits = []
    for each in workers:
        slot = [f"a slot ({each.running} of {each.slots} in use)"] * (each.running >= each.slots)
        if not (lacks := _shortages(demand.resources, each) + slot):
            return []
        waits.append(f"{show_list(lacks)} on worker {each.name}")
    if others := len(waits[_MOST_NAMED:]):
        return [*waits[:_MOST_NAMED], f"room on {show_count(others, 'other worker')}"]
    return waits


def _shortages(needs: Mapping[str, float], worker: WorkerStatus) -> list[str]:
    lacks = []
    for name, amount in needs.items():
        used, offered = worker.in_use.get(name, 0), worker.offered.get(name, 0)
        if round(used + amount, 3) > offered:
            in_use = f"{show_amount(name, used)} of {show_amount(name, offered)} in use"
            if worker.background and name not in ("cpus", "memory"):
                in_use += ", counting background processes, which `farhand workspace stop` ends"
            lacks.append(f"{show_needs({name: amount})} ({in_use})")
    return lacks


def _unhealthy(workers: list[WorkerStatus]) -> list[str]:
    broken = [each for each in workers if each.state == "unhealthy"]
    causes = [f"worker {each.name} is unhealthy: {each.problem}" for each in broken[:_MOST_NAMED]]
    return causes + [f"so are {len(broken) - _MOST_NAMED} more"] * (len(broken) > _MOST_NAMED)


def _online(workers: list[WorkerStatus]) -> list[WorkerStatus]:
    return [each for each in workers if each.state != "unreachable"]


def _takes_jobs(worker: WorkerStatus) -> bool:
    return worker.state in ("idle", "busy")
