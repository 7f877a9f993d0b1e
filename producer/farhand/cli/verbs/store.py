"""The verbs for the fleet's store."""

import click

import farhand
from farhand.cli.arguments.commands import Verbs
from farhand.cli.arguments.common import connect, json_option, url_option, verb
from farhand.cli.render.screen import emit_json, emit_table
from farhand.results.text import format_size


@click.group(cls=Verbs, epilog="\b\nExample:\n  farhand store set s3://bucket/farhand")
@url_option
def store() -> None:
    """The folder or bucket that keeps large data outside Redis."""


@verb("farhand store set file:///mnt/shared/farhand", name="set")
@click.argument("location", metavar="URL")
@click.option("--force", is_flag=True, help="Give up the stored data that URL lacks.")
@json_option
def set_store(location: str, force: bool, as_json: bool) -> None:
    """Keep the fleet's large data at file:///shared/folder or s3://bucket/prefix.

    Each machine reaches a bucket with its own AWS_* variables.
    """
    _emit(connect().set_store(location, force=force), as_json)


@verb("farhand store show --json", name="show")
@json_option
def show_store(as_json: bool) -> None:
    """Show the store's URL, and how much it holds."""
    _emit(connect().store(), as_json)


def _emit(status: "farhand.StoreStatus", as_json: bool) -> None:
    if as_json:
        return emit_json(status.to_dict())
    row = status.url or "none", status.chunks, format_size(status.size), status.problem
    return emit_table(("URL", "CHUNKS", "SIZE", "PROBLEM"), [row])


store.add_command(set_store)
store.add_command(show_store)

VERBS = (store,)
