"""Serves the worker's figures to Prometheus."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError, InvalidInput
from farhand_protocol.model.resources import in_user_units
from farhand_protocol.model.sandbox import CAN_SANDBOX
from farhand_protocol.model.states import State
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.faults.containment import Containment
from farhand_worker.job.health import Health
from farhand_worker.job.outcomes import HANDED_BACK
from farhand_worker.lifecycle.active_jobs import ActiveJobs
from farhand_worker.sandbox.sandboxes import Sandboxes
from farhand_worker.workspaces.disk import Disk
from farhand_worker.workspaces.workspaces import Workspaces

_BUCKETS = (0.01, 0.1, 1, 10, 60, 300, 1800, 3600, 6 * 3600, 24 * 3600)
_READ_EVERY = 1.0


class Metrics:
    """Listens from the moment that it is made, in a thread that ends with the worker."""

    def __init__(
        self,
        endpoint: tuple[str, int],
        active: ActiveJobs,
        health: Health,
        sandboxes: Sandboxes,
        workspaces: Workspaces | None,
        containment: Containment,
    ) -> None:
        registry = CollectorRegistry()
        disk = workspaces.disk if workspaces else None
        unsaved = workspaces.schedule.troubled if workspaces else {}
        ProcessCollector(registry=registry)
        for name, meaning, read in (
            ("slots", "Jobs that the worker can run at once", lambda: active.slots),
            ("running_jobs", "Jobs that it runs", lambda: active.slots - active.free_slots),
            ("workspaces", "Workspaces that have a folder here", lambda: _count_folders(disk)),
            ("unsaved_workspaces", "Those whose work is not all stored", lambda: len(unsaved)),
            ("open_sandboxes", "Sandboxes that are open here", sandboxes.count_open),
            ("offers_sandbox", "1 if it offers them", lambda: CAN_SANDBOX in sandboxes.abilities),
            ("draining", "1 if it takes no more jobs", active.draining.is_set),
            ("unhealthy", "1 if it cannot start jobs", lambda: bool(health.problem)),
            (
                "lease_age_seconds",
                "Time since it last renewed its lease",
                lambda: time.monotonic() - active.renewed_at,
            ),
        ):
            Gauge(f"farhand_{name}", meaning, registry=registry).set_function(read)
        self._queued = Gauge(
            "farhand_queued_jobs", "Jobs in a queue that it serves", ["queue"], registry=registry
        )
        self._attempts = Counter(
            "farhand_attempts", "Attempts that have ended here", ["state"], registry=registry
        )
        self._handed_back = Counter(
            "farhand_handed_back_jobs", "Jobs that it could not start", registry=registry
        )
        self._seconds = Histogram(
            "farhand_attempt_seconds", "How long they ran", buckets=_BUCKETS, registry=registry
        )
        for state in State:
            if state.final:
                self._attempts.labels(state)  # So that the first of each is an increase from 0.
        self._contained = containment.counts
        self._inventory = active.inventory
        self._set_aside = 0
        registry.register(self)
        host, port = endpoint
        try:
            start_http_server(port, host, registry)
        except OSError as error:
            raise InvalidInput(
                f"--metrics: cannot listen on {host}:{port}: {error.strerror}"
            ) from None

    def collect(self) -> Iterator[Metric]:
        """The figures that are kept elsewhere."""
        offered, free = self._inventory.offered, self._inventory.free
        in_use = {name: amount - free[name] for name, amount in offered.items()}
        for name, meaning, amounts in (
            ("farhand_resources_offered", "What it offers: cores, bytes or a count", offered),
            ("farhand_resources_in_use", "What its jobs have booked of that", in_use),
        ):
            gauge = GaugeMetricFamily(name, meaning, labels=["resource"])
            for resource, amount in in_user_units(amounts).items():
                gauge.add_metric([resource], amount)
            yield gauge
        contained = CounterMetricFamily(
            "farhand_contained_faults", "Faults that it kept from spreading", labels=["kind"]
        )
        for kind, count in self._contained.items():
            contained.add_metric([kind], count)
        yield contained
        meaning = "Jobs of the whole fleet whose records could not be used"
        yield CounterMetricFamily("farhand_set_aside_jobs", meaning, self._set_aside)

    async def read_store(self, store: WorkerStore) -> None:
        shown: set[str] = set()
        while True:
            with suppress(FarhandError):  # The other duties report it.
                queued = defaultdict[str, int](int)
                for lane in await store.lanes():
                    queued[lane.name] += lane.queued
                for name in shown - queued.keys():
                    self._queued.remove(name)
                for name, count in queued.items():
                    self._queued.labels(name).set(count)
                shown = set(queued)
                faults = await store.contained()
                self._set_aside = sum(each.total for each in faults if each.kind == "record")
            await asyncio.sleep(_READ_EVERY)

    def count(self, outcome: Outcome, seconds: float) -> None:
        if outcome.reason == HANDED_BACK:
            self._handed_back.inc()
            return
        self._attempts.labels(outcome.state).inc()
        self._seconds.observe(seconds)


def _count_folders(disk: Disk | None) -> int:
    if disk:
        with suppress(OSError):
            return sum(each.is_dir() and each.name[0] not in ".+" for each in disk.path.iterdir())
    return 0
