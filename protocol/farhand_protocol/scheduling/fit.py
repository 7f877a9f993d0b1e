"""Whether a worker could ever run a job. The scheduler and `why` both ask this."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

# As `Amounts`, but hashable.
Needs = tuple[tuple[str, int], ...]

# Labels that start with `~` are Farhand's own. Users cannot type them.
WORKER_ID_LABEL = "~id"
HAS_DISK = "~workspaces=1"
KEEPS_PATHS = "~paths"  # Without a sandbox, it can give a copy of a workspace its source's path.
DISK_FULL = "~disk_full"  # Its data folder has too little room for another workspace.


class Demand(NamedTuple):
    """What a job asks of a worker."""

    queue: str
    labels: frozenset[str] = frozenset()  # Each as `key=value`.
    needs: Needs = ()
    limits: tuple[str, ...] = ()
    tried: frozenset[str] = frozenset()  # The ids of the workers on which it has failed.
    lacked_something: bool = False  # They lacked its program or its folder.
    workspace: str = ""


class Profile(NamedTuple):
    """What a worker is, whatever it runs."""

    name: str
    queues: tuple[str, ...]
    labels: frozenset[str]
    offers: Mapping[str, int]
    slots: int = 1
    sessions: int = 0
    disk: str = ""
    data: str = ""  # The path of that data folder, as JSON.


def all_labels(
    worker_id: str, labels: Mapping[str, str], abilities: Iterable[str], *, has_disk: bool
) -> frozenset[str]:
    own = {**labels, WORKER_ID_LABEL: worker_id, **dict.fromkeys(abilities, "1")}
    return frozenset([*map("=".join, own.items()), *[HAS_DISK] * has_disk])


def labels_in(route: str) -> frozenset[str]:
    return frozenset(filter(None, route.split("+")))


def fits(needs: Needs, available: Mapping[str, int]) -> bool:
    for name, amount in needs:  # noqa: SIM110 (`all` takes three times as long.)
        if amount > available.get(name, 0):
            return False
    return True


def could_run(worker: Profile, demand: Demand) -> bool:
    return (
        demand.queue in worker.queues
        and demand.labels <= worker.labels
        and fits(demand.needs, worker.offers)
    )
