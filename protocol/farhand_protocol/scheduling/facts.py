"""What the scheduler is told. Each fact replaces what it knew of the same subject."""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec

from farhand_protocol.scheduling.fit import Demand, Profile

_Time = Annotated[int, msgspec.Meta(ge=0, le=10**14)]  # In milliseconds, as are all times here.


class Owner(NamedTuple):
    """Whose share of the fleet a job counts towards. The batch may be empty."""

    user: str
    batch: str


class WorkerFacts(NamedTuple):
    """A worker as its last claim left it."""

    id: str
    profile: Profile
    is_silent: bool
    is_draining: bool
    is_broken: bool
    free_slots: int
    free: Mapping[str, int]
    running: Sequence[Owner] = ()
    attempts: int = 0  # With sessions' processes and turns, which count towards no share.
    offered_lanes: Sequence[str] = ()  # The offers that it has yet to claim.
    offered_seats: Sequence[str] = ()
    offered_at: int = 0
    lease: int = 0
    keep: int = 0  # Its --keep and its --max-data, if it was given them.
    most: int = 0


class HostingFacts(NamedTuple):
    """The workspaces and sessions that a worker has."""

    id: str
    workspaces: int = 0
    seats: int = 0
    closing: int = 0  # Seats that are about to be free.
    idle: Sequence[tuple[float, str]] = ()  # Since when, and the session's key. Oldest first.


class LaneFacts(NamedTuple):
    """Jobs that differ in nothing but their order of submission."""

    name: str
    demand: Demand
    owner: Owner
    level: int  # A lower one goes first: see `level_of`.
    size: int
    sequences: Sequence[int]  # Of its first few jobs.


class LimitFacts(NamedTuple):
    name: str
    free: int


class SessionFacts(NamedTuple):
    """A session whose next turn waits for a process, or for a unit of a limit."""

    key: str
    demand: Demand
    level: int
    sequence: int
    home: str = ""  # The name of the worker that has its conversation or its files.
    worker: str = ""  # The id of the worker that has its process.
    restarts: bool = False  # That process has an older set-up.
    is_hostable: bool = False  # As the scheduler last said.


class WorkspaceFacts(msgspec.Struct):
    """A workspace's record. docs/reference/wire-format.md explains the fields."""

    name: str = ""
    id: str = ""
    state: str = "failed"
    message: str | None = None
    queue: str = ""
    route: str = ""
    first_route: str = ""
    needs: str = ""
    user: str | None = None
    sandbox: str = ""
    context: str = ""
    image_digest: str = ""
    secrets: str = ""
    setups: str | None = None
    idle_expiry: int = 3_600_000
    move_after: int = 120_000
    tags: str = "{}"
    near: str = ""
    placing: bool = False
    disk: str = ""
    worker: str | None = None
    data: str = ""
    made: bool = False
    used_at: _Time = 0
    uses: int = 0
    settled_uses: int | None = None
    ready_at: _Time = 0
    saved_uses: int = 0
    latest: str = ""
    latest_at: _Time = 0
    stack: str = ""
    checkpoint: str = ""
    only_on_disk: str = ""
    was_busy: bool = False
    missing: str = ""
    checkpointed_at: _Time = 0
    checkpoint_problem: str | None = None
    generation: int = 0
    restoring: str = ""
    drained: bool = False
    copies: str = ""
    unsaved_copies: str = ""
    set_aside: str = ""
    # These three are not stored with it.
    holder: str = ""  # The id of the worker that has its disk, as long as that has a lease.
    worker_id: str | None = None  # The same, unless that worker is silent.
    seen_at: _Time = 0  # Without a holder, when there last was one.

    @property
    def is_saved(self) -> bool:
        """Whether its latest checkpoint has all of it, though perhaps only on its worker."""
        return bool(self.latest) and self.saved_uses == self.uses and not self.checkpoint_problem


class Gone(NamedTuple):
    """The subject does not exist, or no longer waits for anything."""

    kind: str
    name: str


Fact = WorkerFacts | HostingFacts | LaneFacts | LimitFacts | SessionFacts | WorkspaceFacts | Gone


def level_of(priority: int, *, front: bool = False) -> int:
    return -2 * priority - front
