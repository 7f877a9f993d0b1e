"""`farhand worker`."""

import logging
from typing import Any
from urllib.parse import unquote

import click

from farhand import FarhandError, InvalidInput
from farhand.cli.arguments.common import given_url, pairs_option, verb
from farhand.cli.arguments.job_options import parse_counts
from farhand.cli.render.exit_status import OWN_FAILURE


@verb(
    "FARHAND_URL=redis://redis.internal farhand worker --slots 8",
    "farhand worker --gpus all --label gpu=a100 -q training -q default",
)
@click.option("--slots", type=int, metavar="N", help="Jobs at once. Default: one per usable core.")
@click.option("--cpus", metavar="N", help="Cores to offer. Default: what it may use here.")
@click.option("--memory", metavar="SIZE", help="Memory to offer. Default: what it may use here.")
@click.option("--gpus", metavar="IDS", help="GPUs to offer: 0,1 or all. Default: none.")
@click.option(
    "--resource",
    "resources",
    metavar="NAME=N",
    multiple=True,
    callback=parse_counts,
    help="Anything else to offer, by count.",
)
@click.option(
    "-q",
    "--queue",
    "queues",
    metavar="QUEUE",
    multiple=True,
    default=["default"],
    help="A queue to serve; earlier ones go first. Default: default.",
)
@click.option("--sessions", type=int, default=16, metavar="N", help="Live sessions. Default: 16.")
@click.option("--name", metavar="NAME", help="Default: the host's name.")
@click.option("--data", metavar="DIR", help="Where workspaces lie. Default: your state folder.")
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
@pairs_option("--label", "labels", help="A label that jobs can ask for with --on.")
@click.option("--burst", is_flag=True, help="Exit when its queues are empty.")
@click.option("--run-as", metavar="USER", help="Run jobs as this user. Needs root.")
@click.option("--require-sandbox", is_flag=True, help="Run every job in a sandbox.")
@click.option(
    "--mount",
    "mounts",
    metavar="PATH[:rw]",
    multiple=True,
    help="With --require-sandbox: a mount that jobs may ask for.",
)
@click.option("--secrets", metavar="DIR", help="A folder with a file for each secret.")
@click.option("--image-cache", metavar="SIZE", default="20G", help="Disk for images. Default: 20G.")
@click.option(
    "--keep-files", metavar="SIZE", default="20G", help="Disk for uncollected files. Default: 20G."
)
@click.option("--keep", metavar="D", default="7d", help="How long ended jobs stay. Default: 7d.")
@click.option(
    "--max-data", metavar="SIZE", default="1G", help="The most for all jobs in Redis. Default: 1G."
)
@click.option("--cache", metavar="SIZE", default="1G", help="Disk for synced trees. Default: 1G.")
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here.")
@click.option(
    "--log-format", type=click.Choice(["text", "json"]), default="text", help="Default: text."
)
def worker(**options: Any) -> int:
    """Run jobs on this machine. A first TERM or INT drains it, and a second ends its jobs."""
    from farhand_worker.config.logs import configure_logging

    try:
        _serve(options)
    except FarhandError as error:
        if options["log_format"] != "json":
            raise
        configure_logging("json", options["name"])
        logging.getLogger("farhand").error("%s", error)
        return OWN_FAILURE
    return 0


def _serve(options: dict[str, Any]) -> None:
    from farhand.local import cluster
    from farhand.local.home import Home
    from farhand_worker.config.settings import Settings
    from farhand_worker.daemon import run_worker

    source = click.get_current_context().get_parameter_source
    defaults = [name for name in options if source(name) is click.core.ParameterSource.DEFAULT]
    settings = Settings.parse(**options, defaults=defaults)
    typed_url = unquote(click.get_current_context().meta.get("url", ""))
    if settings.run_as and ("@" in typed_url or "password" in typed_url):
        raise InvalidInput("with --run-as, jobs could read --url in `ps`; set FARHAND_URL")
    if (url := given_url()) is None:
        cluster.start(home := Home.find())
        url = home.url
    run_worker(url, settings)


VERBS = (worker,)
