"""Puts a worker together."""

import asyncio
import gc
from collections.abc import Coroutine
from functools import partial

import uvloop

from farhand_protocol.connection.address import Address
from farhand_protocol.model.errors import FarhandError, WrongFormat
from farhand_protocol.model.names import new_id
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.logs import configure_logging, log
from farhand_worker.config.password import hide_password
from farhand_worker.config.settings import Settings
from farhand_worker.duties.burst import drain_when_done
from farhand_worker.duties.checkpoints import save_workspaces, tidy_disk
from farhand_worker.duties.claims import claim_jobs
from farhand_worker.duties.heartbeats import send_heartbeats
from farhand_worker.duties.inbox import read_inbox
from farhand_worker.duties.lease import keep_lease, renew_lease, renewal_interval
from farhand_worker.duties.memory import limit_memory
from farhand_worker.duties.rq_commands import obey_rq
from farhand_worker.duties.scheduling import schedule_when_elected
from farhand_worker.duties.shutdown import handle_signals, unless_hurried, wait_until_drained
from farhand_worker.duties.trash import empty_trash
from farhand_worker.faults.containment import Containment
from farhand_worker.files.contexts import BuildContexts
from farhand_worker.files.kept import KeptFiles
from farhand_worker.files.transfer import FileTransfer
from farhand_worker.job.health import Health
from farhand_worker.job.inventory import Inventory
from farhand_worker.job.launch import Launcher
from farhand_worker.lifecycle.active_jobs import ActiveJobs
from farhand_worker.lifecycle.dispatch import Dispatcher
from farhand_worker.lifecycle.preparation import Preparer
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.sandboxes import Sandboxes
from farhand_worker.workspaces.background import Background
from farhand_worker.workspaces.copies import Copies
from farhand_worker.workspaces.disk import find_disk, take_from_jobs
from farhand_worker.workspaces.tools import Tools
from farhand_worker.workspaces.workspaces import Workspaces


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
    launcher, inventory = Launcher(settings), Inventory(settings)
    pool = KeeperPool(launcher.environment)
    disk = find_disk(settings.data, settings.name)
    kept = disk and KeptFiles(store.archives, disk.id, disk.path, settings.keep_files)
    files = FileTransfer(store.archives, launcher, pool, settings.cache, kept)
    sandboxes = Sandboxes(settings, pool, disk and disk.path)
    background, workspaces = Background(), None
    if settings.run_as and disk:
        take_from_jobs(disk.path.parent, settings.run_as.uid)
    if disk and sandboxes.folders:
        tools = Tools(disk, files, sandboxes, Copies(disk.path, sandboxes.folders, pool), launcher)
        workspaces = Workspaces(store, settings, tools, background)
    health = Health(settings.workdir, launcher, pool, files.empty_cache)
    containment = Containment(store, settings.name)
    preparer = Preparer(launcher, files, sandboxes, workspaces, settings.secrets)
    dispatcher = Dispatcher(
        preparer, pool, files, workspaces, background, inventory, health, containment
    )
    active = ActiveJobs(store, dispatcher, settings.slots)
    health.on_change = active.claim_wanted.set
    renew = partial(renew_lease, store, active, health, disk, background, sandboxes, settings)
    hurried = handle_signals(active)
    try:
        duties: list[partial[Coroutine[None, None, None]]] = [
            partial(read_inbox, store, active, containment),
            partial(send_heartbeats, active, settings.heartbeat),
            partial(limit_memory, active),
            partial(health.watch_health),
            partial(obey_rq, store, active),
            partial(schedule_when_elected, store, containment),
        ]
        if workspaces:
            duties.append(partial(empty_trash, store, store.chores(), active, workspaces))
            duties.append(partial(save_workspaces, workspaces))
            duties.append(partial(tidy_disk, store, workspaces, settings))
        if kept:
            duties.append(partial(kept.delete_unwanted, store.chores()))
        if settings.burst:
            duties.append(partial(drain_when_done, store, active))
        if settings.metrics:
            from farhand_worker.duties.metrics import Metrics  # Slow to import.

            metrics = Metrics(settings.metrics, active, health, sandboxes, workspaces, containment)
            dispatcher.on_outcome = metrics.count
            duties.append(partial(metrics.read_store, store))
        await sandboxes.try_out(address.socket_path, launcher.environment, BuildContexts(files))
        if workspaces:
            await workspaces.take_over()
        await renew()
        log.info(
            "worker %s is ready: %d slots for %s on %s",
            *(store.worker_id, settings.slots, ", ".join(settings.queues), address),
        )
        if settings.gpus:
            log.info("it hands out the GPUs %s", ",".join(settings.gpus))
        async with asyncio.TaskGroup() as group:
            lease = partial(keep_lease, renew, active, settings)
            running = [containment.keep_running("keep_lease", lease, renewal_interval(settings))]
            running += (containment.keep_running(duty.func.__name__, duty) for duty in duties)
            tasks = [group.create_task(each) for each in running]
            claims = partial(claim_jobs, store, active, health)
            claiming = group.create_task(containment.keep_running("claim_jobs", claims))
            await wait_until_drained(active, settings.drain_timeout)
            claiming.cancel()  # It claims nothing more, not even what needs no slot.
            await background.end_leftovers()
            if workspaces:  # It keeps its lease meanwhile, so that nothing moves half saved.
                await unless_hurried(hurried, workspaces.schedule.let_go())
            for task in tasks:
                task.cancel()
        await _leave(store)
        log.info("worker %s has stopped", store.worker_id)
    finally:
        await active.abandon()
        pool.close()
        await store.close()


async def _leave(store: WorkerStore) -> None:
    try:
        await store.leave()
    except WrongFormat:
        raise  # It is why the worker has stopped.
    except FarhandError:
        pass  # The lease then runs out by itself.
