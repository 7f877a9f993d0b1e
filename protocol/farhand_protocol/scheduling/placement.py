"""Chooses the worker that keeps a workspace."""

from collections.abc import Iterator

from farhand_protocol.model.resources import read_amounts
from farhand_protocol.scheduling.decisions import Place
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.scheduling.fit import HAS_DISK, Demand, labels_in
from farhand_protocol.scheduling.fleet import Worker
from farhand_protocol.scheduling.state import State


def place_workspaces(state: State) -> None:
    """Those that a client has asked about, and those that have no worker while jobs wait there."""
    for name in sorted(state.homeless):
        space, worker = state.workspaces[name], None
        source = None if space.disk else state.workspaces.get(space.source)
        if source:
            worker = _for_fork(state, source) if space.placing else None
        elif _may_move(space, state.now):
            choices = (_least_loaded(state, space, job) for job in _waiting_jobs(state, space))
            worker = next(filter(None, choices), None)
        if worker:
            worker.hosting = worker.hosting._replace(workspaces=worker.hosting.workspaces + 1)
        if worker or space.placing:
            state.homeless.remove(name)
            state.decisions.append(Place(space, worker.facts if worker else None, source))


def _may_move(space: WorkspaceFacts, now: int) -> bool:
    """Only once its worker's lease has gone, so that the jobs there have ended or are lost."""
    if space.holder or (space.source and not space.disk):
        return False
    is_overdue = space.drained or now - space.seen_at > space.move_after
    return not space.made or bool(space.checkpoint and is_overdue)


def _waiting_jobs(state: State, space: WorkspaceFacts) -> Iterator[Demand]:
    if space.placing:
        yield Demand(space.queue, labels_in("" if space.disk else space.first_route))
    elif space.state == "ready":
        lanes = sorted(state.lanes_in.get(space.name, ()), key=lambda lane: lane.rank)
        yield from (lane.facts.demand for lane in lanes)
        demands = (each.demand for each in state.sessions.values())
        yield from (each for each in demands if each.workspace == space.name)


def _least_loaded(state: State, space: WorkspaceFacts, job: Demand) -> Worker | None:
    needs = read_amounts(space.needs)
    needs |= {name: max(amount, needs.get(name, 0)) for name, amount in job.needs}
    labels = job.labels | labels_in(space.route) | {HAS_DISK}
    audience = state.fleet.audience(Demand(space.queue, labels, tuple(sorted(needs.items()))))
    able = (each for each in audience if each.is_available)
    return min(able, key=lambda it: (_load(it), it.hosting.workspaces, it.id), default=None)


def _for_fork(state: State, source: WorkspaceFacts) -> Worker | None:
    """Beside its source, unless that worker is full and the checkpoint can go to one with room."""
    own = state.fleet.workers.get(source.worker_id or "")
    if own and _load(own) >= 1 and source.is_saved:
        other = _least_loaded(state, source, Demand(source.queue))
        return other if other and _load(other) < 1 else own
    return own


def _load(worker: Worker) -> float:
    return worker.facts.attempts / max(worker.facts.profile.slots, 1)
