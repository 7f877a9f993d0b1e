"""The verbs for workers and the local cluster."""

from typing import Any

import click

import farhand
from farhand.cli.options import connect, given_url, json_option, verb
from farhand.cli.screen import emit_fields, emit_json, emit_table, say, show_pairs


@verb("FARHAND_URL=redis://redis.internal farhand worker --slots 8 -q default -q nightly")
@click.option("--slots", type=int, metavar="N", help="Jobs at once. Default: one for each core.")
@click.option(
    "-q",
    "--queue",
    "queues",
    metavar="QUEUE",
    multiple=True,
    default=["default"],
    help="A queue to serve; earlier ones go first. Default: default.",
)
@click.option("--name", metavar="NAME", help="Default: the host's name.")
@click.option("--workdir", metavar="DIR", default=".", help="Where jobs run. Default: here.")
@click.option(
    "--lease",
    metavar="D",
    default="30s",
    help="How long it may be silent before its jobs are lost. Default: 30s.",
)
@click.option("--heartbeat", metavar="D", default="10s", help="Between heartbeats. Default: 10s.")
@click.option(
    "--drain-timeout",
    metavar="D",
    help="How long running jobs get after a first TERM or INT. Default: for ever.",
)
def worker(**options: Any) -> None:
    """Run jobs on this machine. A first TERM or INT drains it, and a second ends its jobs."""
    from farhand.local import cluster
    from farhand.local.home import Home
    from farhand_worker.daemon import run_worker
    from farhand_worker.settings import Settings

    settings = Settings.parse(**options)
    if (url := given_url()) is None:
        cluster.start(home := Home.find())
        url = home.url
    run_worker(url, settings)


@verb("farhand workers --json")
@json_option
def workers(as_json: bool) -> None:
    """List the workers."""
    found = connect().workers()
    if as_json:
        emit_json([each.to_dict() for each in found])
    else:
        emit_table(("NAME", "HOST", "STATE", "JOBS", "QUEUES", "LABELS"), map(_row, found))


def _row(each: "farhand.WorkerStatus") -> tuple[object, ...]:
    load, queues = f"{each.running}/{each.slots}", ",".join(each.queues)
    return each.name, each.host, each.state, load, queues, show_pairs(each.labels)


@click.group(epilog="\b\nExample:\n  farhand local status")
def local() -> None:
    """The private Redis and worker that are used when no URL is given."""


@local.command(epilog="\b\nExample:\n  farhand local status --json")
@json_option
def status(as_json: bool) -> None:
    """Say whether the local cluster runs, and where. Starts nothing."""
    from farhand.local.home import Home

    home = Home.find()
    running = home.is_open()
    facts = home.read_facts() if running else {}
    report = {
        "state": "running" if running else "stopped",
        "running": running,
        "home": str(home.root),
        "url": home.url if running else None,
        "pid": facts.get("pid"),
        "version": facts.get("version"),
        "log": str(home.log),
    }
    emit_json(report) if as_json else emit_fields(report | {"running": None})


@local.command(epilog="\b\nExample:\n  farhand local stop")
def stop() -> None:
    """End its running jobs and stop it. Ended and queued jobs are kept."""
    from farhand.local import cluster
    from farhand.local.home import Home

    if not cluster.stop(Home.find()):
        say("the local cluster is not running")


@click.command(epilog='\b\nExample:\n  eval "$(farhand completion bash)"')
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that gives a shell completion."""
    from click.shell_completion import shell_complete

    root = context.find_root().command
    shell_complete(root, {}, "farhand", "_FARHAND_COMPLETE", f"{shell}_source")


VERBS = (worker, workers, local, completion)
