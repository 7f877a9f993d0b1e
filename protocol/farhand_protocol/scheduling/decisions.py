"""What the scheduler returns. Redis checks each decision again as it carries it out."""

from typing import NamedTuple

from farhand_protocol.scheduling.facts import WorkerFacts, WorkspaceFacts


class Offer(NamedTuple):
    """The worker's next claim takes the lane's first job. Until then that job stays queued."""

    worker: str
    lane: str


class Seat(NamedTuple):
    """The worker's next claim begins the session's turn, and starts its process if it has none."""

    worker: str
    session: str


class Reserve(NamedTuple):
    """The worker of this name holds room for the lane's first job. If it is empty, none does."""

    lane: str
    worker_name: str


class Evict(NamedTuple):
    """Stop an idle session's process, to free its seat."""

    session: str
    worker: str


class Restart(NamedTuple):
    """Stop a session's process, since some worker could host the one that replaces it."""

    session: str


class Hostable(NamedTuple):
    """Whether any worker could host a waiting session. Its turn says so if it times out."""

    session: str
    answer: bool


class Place(NamedTuple):
    """Give the workspace to this worker. None answers a client who asked that there is none."""

    space: WorkspaceFacts
    worker: WorkerFacts | None


Decision = Offer | Seat | Reserve | Evict | Restart | Hostable | Place
