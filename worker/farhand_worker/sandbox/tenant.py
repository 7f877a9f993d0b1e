"""What a sandbox knows of a job that uses it."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.store.image_digests import Resolve

Notify = Callable[[str], None]


class NoSuchUser(FarhandError):
    """The job cannot run as the user that it names."""


class Tenant(NamedTuple):
    warn: Notify = lambda _: None
    stop: Callable[[Outcome], None] = lambda _: None  # For passing a limit.
    # Gives the digest that the job, its batch or its workspace keeps for the image.
    pin: Callable[[Resolve], Awaitable[str]] = lambda resolve: resolve()
    run_as: str | None = None
    real_root: bool = False
    memory: int | None = None
    cpus: float | None = None
    gpus: tuple[str, ...] = ()
