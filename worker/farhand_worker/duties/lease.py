"""Keeps the worker's lease, and acts on what Redis says of its jobs."""

import asyncio
import json
import os
import socket
import time
from collections.abc import Awaitable, Callable

import psutil

from farhand_protocol import __version__
from farhand_protocol.model.errors import FarhandError, WrongFormat
from farhand_protocol.model.requests import Kill
from farhand_protocol.model.resources import format_amounts
from farhand_protocol.model.sandbox import abilities_for
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.fit import DISK_FULL
from farhand_protocol.store.presence import Description
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.logs import log
from farhand_worker.config.secret_files import list_secrets
from farhand_worker.config.settings import Settings
from farhand_worker.job.health import Health
from farhand_worker.lifecycle.active_jobs import ActiveJobs
from farhand_worker.sandbox.sandboxes import Sandboxes
from farhand_worker.workspaces.background import Background
from farhand_worker.workspaces.disk import Disk, is_full

# The share of a lease that the worker relies on. The rest allows for killing and for clock drift.
_TRUSTED = 0.8


def renewal_interval(settings: Settings) -> float:
    return min(1, settings.lease / 5)


async def keep_lease(
    renew: Callable[[], Awaitable[None]], active: ActiveJobs, settings: Settings
) -> None:
    interval, cut_off = renewal_interval(settings), False
    while True:
        await asyncio.sleep(interval / 4 if cut_off else interval)
        renewed_before = active.renewed_at
        try:
            await renew()
        except WrongFormat:
            active.abort()  # No outcome can be stored any more.
        except FarhandError as error:
            if not cut_off:
                log.warning("cannot renew the lease: %s; jobs keep running", error)
            cut_off = True
            for attempt in active.attempts.values():
                attempt.output.regulate()
        else:
            if cut_off:
                log.info("the lease is renewed again")
            cut_off = False
            if (gap := active.renewed_at - renewed_before) > settings.lease:
                log.warning(
                    "no renewal for %.0fs, which is longer than the lease: "
                    "the jobs of that time may have been reported as lost",
                    gap,
                )


async def renew_lease(
    store: WorkerStore,
    active: ActiveJobs,
    health: Health,
    disk: Disk | None,
    background: Background,
    sandboxes: Sandboxes,
    settings: Settings,
) -> None:
    attempts = list(active.attempts.values())
    if attempts:
        store.note_busy()
    deadline = time.monotonic() + _TRUSTED * settings.lease
    abilities = [*sandboxes.abilities, *abilities_for(None, list_secrets(settings.secrets))]
    description = Description(
        name=settings.name,
        host=socket.gethostname(),
        pid=os.getpid(),
        version=__version__,
        slots=settings.slots,
        sessions=settings.sessions,
        queues=settings.queues,
        labels=settings.labels,
        lease=int(settings.lease * 1000),
        offers=format_amounts(active.inventory.offered),
        kept=format_amounts(active.inventory.kept),
        background=background.count(),
        workdir=_as_json(settings.workdir),
        disk=disk.id if disk else None,
        data=_as_json(disk.path) if disk else None,
        abilities=" ".join(abilities + [DISK_FULL] * bool(disk and is_full(disk))),
        requires_sandbox=+settings.require_sandbox,
        sandbox_lacks=json.dumps(sandboxes.lacks) if sandboxes.lacks else "",
        enforces=json.dumps(sandboxes.enforces) if sandboxes.enforces else "",
        draining=+active.draining.is_set(),
        keep=None if "keep" in settings.defaults else int(settings.keep * 1000),
        most=None if "max_data" in settings.defaults else settings.max_data,
    )
    states = {"draining": active.draining.is_set(), "unhealthy": health.problem}
    states |= {"suspended": store.is_suspended, "busy": active.has_work}
    store.presence.state = next((name for name in states if states[name]), "idle")
    running = [each.id for each in attempts]
    verdicts = await store.presence.renew(description, _load(), active.last_claim, running)
    active.renewed_at, active.safe_until = time.monotonic(), deadline
    for attempt, verdict in zip(attempts, verdicts, strict=True):
        if verdict == "drop":
            attempt.disown()
            continue
        attempt.confirm(deadline)
        if isinstance(verdict, Kill):
            attempt.obey("", verdict)


def _as_json(path: str | os.PathLike[str]) -> str:
    return json.dumps(from_bytes(os.fsencode(path)))


def _load() -> tuple[float, float]:
    """The machine's CPU and memory use, in percent. Failing to read it must not stop a renewal."""
    try:
        return psutil.cpu_percent(), psutil.virtual_memory().percent
    except OSError:
        return 0, 0
