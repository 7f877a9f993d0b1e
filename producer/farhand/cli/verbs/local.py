"""`farhand local`."""

import click

from farhand import RedisUnavailable
from farhand.cli.arguments.commands import Verbs
from farhand.cli.arguments.common import json_option
from farhand.cli.render.screen import emit_fields, emit_json, say


@click.group(cls=Verbs, epilog="\b\nExample:\n  farhand local status")
def local() -> None:
    """The private Redis and worker that are used when no URL is given."""


@local.command(epilog="\b\nExample:\n  farhand local status --json")
@json_option
def status(as_json: bool) -> None:
    """Say whether the local cluster runs, and where. Starts nothing."""
    from farhand.local.home import Home

    home = Home.find()
    home.require_access()
    if not (running := home.is_open()):
        try:
            home.require_room()
        except RedisUnavailable as error:
            say(str(error))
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
    """End its running jobs and stop it. Ended and queued jobs are kept, removed ones erased."""
    from farhand.local import cluster
    from farhand.local.home import Home

    if not cluster.stop(Home.find()):
        say("the local cluster is not running")


VERBS = (local,)
