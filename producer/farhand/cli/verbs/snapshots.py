"""The verbs for snapshots."""

import click

import farhand
from farhand.cli.arguments.commands import Verbs
from farhand.cli.arguments.common import (
    completer,
    connect,
    json_option,
    single_option,
    url_option,
    verb,
)
from farhand.cli.render.exit_status import OWN_FAILURE
from farhand.cli.render.screen import emit_json, emit_table, say, show_age
from farhand.results.text import format_size


@click.group(cls=Verbs, epilog="\b\nExample:\n  farhand snapshot create ready -w base")
@url_option
def snapshot() -> None:
    """Named copies of workspaces, to start others from."""


@verb("farhand snapshot create ready -w base")
@click.argument("name")
@single_option(
    *("-w", "--workspace", "workspace"),
    metavar="NAME",
    shell_complete=completer("workspace"),
    help="The workspace to take it of.",
)
@json_option
def create(name: str, workspace: str | None, as_json: bool) -> None:
    """Keep all that a workspace holds now, for --from."""
    if workspace is None:
        raise click.UsageError("name the workspace with -w")
    status = connect()._workspace(workspace).snapshot(name)
    if as_json:
        emit_json(status.to_dict())
    elif status.message:
        say(f"snapshot {name}: {status.message}")


@verb("farhand snapshot ls --json")
@json_option
def ls(as_json: bool) -> None:
    """List the snapshots."""
    found = connect().snapshots()
    if as_json:
        return emit_json([each.to_dict() for each in found])
    rows = (
        (it.name, it.user, it.workspace, format_size(it.size), show_age(it.created_at), it.message)
        for it in found
    )
    titles = "NAME", "USER", "WORKSPACE", "SIZE", "CREATED", "PROBLEM"
    return emit_table(titles, rows, spare=("CREATED", "SIZE"), fold=True)


@verb("farhand snapshot rm ready")
@click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=completer("snapshot")
)
@click.option("--force", is_flag=True, help="Also if it is another user's.")
@json_option
def rm(names: tuple[str, ...], force: bool, as_json: bool) -> int:
    """Remove these snapshots. What was made from them stays whole."""
    fleet, removed = connect(), []
    for name in dict.fromkeys(names):
        try:
            removed.append(fleet.remove_snapshot(name, force=force).to_dict())
        except (farhand.InvalidInput, farhand.RequestRefused) as error:
            say(str(error))
    if as_json:
        emit_json(removed)
    return 0 if len(removed) == len(set(names)) else OWN_FAILURE


for each_verb in (create, ls, rm):
    snapshot.add_command(each_verb)

VERBS = (snapshot,)
