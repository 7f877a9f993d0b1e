"""Puts a worker together."""

import asyncio
import gc
from collections.abc import Coroutine
from functools import partial

import uvloop

from farhand_protocol.connection.address import Address
from farhand_protocol.model.errors import FarhandError, InvalidInput, WrongFormat
from farhand_protocol.model.names import new_id
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.active_jobs import ActiveJobs
from farhand_worker.duties.burst import drain_when_done
from farhand_worker.duties.claims import claim_jobs
from farhand_worker.duties.health import watch_health
from farhand_worker.duties.heartbeats import send_heartbeats
from farhand_worker.duties.inbox import read_inbox
from farhand_worker.duties.lease import keep_lease, renew, renewal_interval
from farhand_worker.duties.memory import limit_memory
from farhand_worker.duties.rq_commands import obey_rq
from farhand_worker.duties.shutdown import handle_signals, unless_aborted, wait_until_drained
from farhand_worker.duties.trash import empty_trash
from farhand_worker.duties.upkeep import keep_tidy
from farhand_worker.logs import configure_logging, log
from farhand_worker.password import hide_password
from farhand_worker.services import Services
from farhand_worker.settings import Settings
from farhand_worker.workspaces.disk import take_from_jobs


def run_worker(url: str, settings: Settings) -> None:
    """Return when the worker has been drained. Raises if Redis cannot be used at the start."""
    configure_logging(settings.log_format, settings.name)
    hide_password(url)
    gc.freeze()
    gc.set_threshold(10_000)
    uvloop.run(_serve(Address(url), settings))


async def _serve(address: Address, settings: Settings) -> None:
    # The lease belongs to this start, so a worker that returns under its name inherits nothing.
    store = WorkerStore(address, f"{settings.name}.{new_id()}", settings.lease)
    services = Services(store, settings)
    if settings.run_as and (disk := services.workspaces.disk):
        take_from_jobs(disk.path.parent, settings.run_as.uid)
    containment = services.containment
    active = ActiveJobs(store, services, settings.slots)
    handle_signals(active)
    try:
        duties: list[partial[Coroutine[None, None, None]]] = [
            partial(read_inbox, store, active, containment),
            partial(claim_jobs, store, active, settings),
            partial(send_heartbeats, active, settings.heartbeat),
            partial(limit_memory, active),
            partial(watch_health, services.health),
            partial(obey_rq, store, active),
            partial(keep_tidy, store, settings),
            partial(empty_trash, store, active),
            partial(services.saver.keep_saving),
        ]
        if services.kept:
            duties.append(partial(services.kept.delete_unwanted))
        if settings.burst:
            duties.append(partial(drain_when_done, store, active))
        if settings.metrics:
            from farhand_worker.duties.metrics import Metrics  # Slow to import.

            metrics = Metrics(settings.metrics, active, services, settings.slots)
            duties.append(partial(metrics.read_store, store))
        await _try_sandbox(services, address, settings)
        await services.tools.roll_back_killed_syncs(services.workspaces.disk)
        await renew(store, active, settings)
        log.info(
            "worker %s is ready: %d slots for %s on %s",
            *(store.worker_id, settings.slots, ", ".join(settings.queues), address),
        )
        if settings.gpus:
            log.info("it hands out the GPUs %s", ",".join(settings.gpus))
        async with asyncio.TaskGroup() as group:
            lease = partial(keep_lease, store, active, settings)
            running = [containment.keep_running("keep_lease", lease, renewal_interval(settings))]
            running += (containment.keep_running(duty.func.__name__, duty) for duty in duties)
            tasks = [group.create_task(each) for each in running]
            await wait_until_drained(active, settings.drain_timeout)
            for task in tasks:
                task.cancel()
        await services.background.end_leftovers()
        await unless_aborted(active, services.saver.let_go())
        await _leave(store)
        log.info("worker %s has stopped", store.worker_id)
    finally:
        await active.abandon()
        services.pool.close()
        await store.close()


async def _leave(store: WorkerStore) -> None:
    try:
        await store.leave()
    except WrongFormat:
        raise  # It is why the worker has stopped.
    except FarhandError:
        pass  # The lease then runs out by itself.


async def _try_sandbox(services: Services, address: Address, settings: Settings) -> None:
    await (sandboxes := services.sandboxes).try_out(address.socket_path)
    if settings.require_sandbox and not sandboxes.abilities:
        raise InvalidInput(f"--require-sandbox: {sandboxes.problem}")
    if sandboxes.problem:
        lacking = "images" if sandboxes.abilities else "sandboxes"
        log.info("it offers no %s: %s", lacking, sandboxes.problem)
