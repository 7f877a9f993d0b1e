"""A job as a producer hands it in."""

from msgspec import Struct


class Hold(Struct, frozen=True):
    """A reader's claim to every byte: the job is slowed rather than get `window` bytes ahead."""

    id: str
    window: int
    timeout_ms: int
    attempt: int = 1
    position: int = 0


class Record(Struct, frozen=True, omit_defaults=True):
    """The fields that a job's record starts with. `command` and `tags` are JSON."""

    queue: str
    command: str
    name: str | None = None
    tags: str | None = None
    idempotency_key: str | None = None
    fingerprint: str | None = None
    route: str | None = None
    front: int = 0
    stdin: int = 0
    tty: int = 0
    retries: int = 0
    scope: str | None = None
    scope_lease: int | None = None  # In milliseconds.
    queue_timeout: int | None = None  # In milliseconds.


class Submission(Struct, frozen=True):
    id: str
    data: bytes
    description: str
    record: Record
    delay: int = 0  # In milliseconds.
