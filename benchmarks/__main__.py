"""Runs the measures that are named, or all. docs/explanation/performance.md explains them."""

import os
import platform
from importlib.metadata import version
from multiprocessing import get_context

import click

from benchmarks import (
    copies,
    distance,
    frameworks,
    growth,
    large_fleet,
    long_scripts,
    peers,
    release,
    sandboxes,
    scheduling,
    shares,
    workspaces,
)
from benchmarks.rig import Rig

MEASURES = {
    measure.__name__: measure
    for measure in (
        *(peers.throughput, peers.commands, peers.round_trip),
        *(peers.kill, peers.streaming, peers.memory),
        *(peers.start_up, peers.interaction, peers.durability, shares.cpu_shares),
        *(growth.stored_jobs, growth.queued_jobs, growth.running_jobs),
        *(growth.waiting_calls, growth.idle_workers),
        *(release.against_release, release.redis_cpu),
        growth.waiting_for_a_batch,
        *(distance.distant_run, distance.distant_input),
        *(scheduling.claim_cost, scheduling.booked_cores),
        *(long_scripts.long_scripts, large_fleet.large_fleet, large_fleet.takeover),
        *(workspaces.warm_workspace, workspaces.idle_workspaces, workspaces.unchanged_sync),
        *(copies.fork_of_snapshot, copies.spread_forks, copies.small_checkpoint, copies.large_move),
        *(sandboxes.new_sandbox, sandboxes.warm_sandbox),
        *(sandboxes.new_image_sandbox, sandboxes.idle_image_sandboxes, sandboxes.sandboxes_at_once),
        *(sandboxes.idle_sandboxes, sandboxes.proxy_throughput),
        frameworks.inspect_eval,
    )
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MEASURES)))
def main(names: tuple[str, ...]) -> None:
    with Rig() as rig:
        server = rig.redis.info()["redis_version"]
    packages = ", ".join(f"{name} {version(name)}" for name in ("celery", "dramatiq", "rq"))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, Redis {server}, {packages}")
    for name in names or MEASURES:
        # Each in a process of its own, so that none inherits another's heap or connections.
        process = get_context("fork").Process(target=_measure, args=(name,))
        process.start()
        process.join()
        if process.exitcode:
            raise click.ClickException(f"{name} failed")


def _measure(name: str) -> None:
    MEASURES[name]()
    os._exit(0)  # Celery's results would look for their Redis as they are collected.


main()
