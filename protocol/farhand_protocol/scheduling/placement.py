"""Chooses the worker that keeps a workspace."""

from collections.abc import Iterator

from farhand_protocol.model.resources import read_amounts
from farhand_protocol.model.sandbox import CAN_SANDBOX
from farhand_protocol.scheduling.decisions import Place
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.scheduling.fit import DISK_FULL, HAS_DISK, KEEPS_PATHS, Demand, labels_in
from farhand_protocol.scheduling.fleet import Worker
from farhand_protocol.scheduling.state import State

# In milliseconds. For so long a new workspace counts as one job of its worker's.
_NEW_FOR = 10_000


def place_workspaces(state: State) -> None:
    """Those that a client has asked about, and those that have no worker while jobs wait there."""
    for name in sorted(state.homeless):
        space, worker = state.workspaces[name], None
        if _may_move(space, state.now):
            choices = (_least_loaded(state, space, job) for job in _waiting_jobs(state, space))
            worker = next(filter(None, choices), None)
        if worker:
            worker.hosting = worker.hosting._replace(workspaces=worker.hosting.workspaces + 1)
            worker.placed_at.append(state.now)
        if worker or space.placing:
            state.homeless.remove(name)
            state.decisions.append(Place(space, worker.facts if worker else None))


def _may_move(space: WorkspaceFacts, now: int) -> bool:
    """Only once its worker's lease has gone, so that the jobs there have ended or are lost."""
    if space.holder:
        return False
    is_overdue = now - space.seen_at > space.move_after
    return not space.made or space.drained or bool(space.checkpoint and is_overdue)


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
    has_path = bool(space.latest) and not (space.sandbox or f"{CAN_SANDBOX}=1" in labels)

    def rank(worker: Worker) -> tuple[bool, float, bool, int, str]:
        """A whole copy comes before an even load, and that before a worker with its source."""
        builds_afresh = has_path and f"{KEEPS_PATHS}=1" not in worker.facts.profile.labels
        is_far = worker.facts.profile.disk != space.near
        return builds_afresh, _load(worker, state.now), is_far, worker.hosting.workspaces, worker.id

    roomy = (each for each in audience if f"{DISK_FULL}=1" not in each.facts.profile.labels)
    return min((each for each in roomy if each.is_available), key=rank, default=None)


def _load(worker: Worker, now: int) -> float:
    while worker.placed_at and now - worker.placed_at[0] > _NEW_FOR:
        worker.placed_at.popleft()
    return (worker.facts.attempts + len(worker.placed_at)) / max(worker.facts.profile.slots, 1)
