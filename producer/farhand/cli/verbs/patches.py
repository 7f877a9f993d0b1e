"""The verbs that bring a workspace's changes back."""

import os

import click

from farhand.cli.arguments.common import completer, connect, json_option, single_option, verb
from farhand.cli.render.screen import STDOUT, emit, emit_json, emit_line, say
from farhand.results.text import printable


@verb("farhand diff try-1 src")
@click.argument("name", shell_complete=completer("workspace"))
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option("--stat", is_flag=True, help="Print only how much each file changed.")
@json_option
def diff(name: str, paths: tuple[str, ...], stat: bool, as_json: bool) -> None:
    """Print a git patch of all that a workspace has changed since it was synced."""
    patch = connect()._workspace(name).diff(paths, stat=stat)
    if as_json:
        emit_json({"workspace": name, "diff": patch.decode(errors="surrogateescape")})
    elif os.isatty(STDOUT):  # An escape sequence in a file could hide lines from its reviewer.
        lines = patch.decode(errors="surrogateescape").split("\n")
        emit("\n".join("\t".join(map(printable, line.split("\t"))) for line in lines))
    else:
        emit(patch)


@verb("farhand apply try-1 --branch fix")
@click.argument("name", shell_complete=completer("workspace"))
@single_option("--branch", metavar="B", help="Make this branch, and leave your files alone.")
@single_option(
    "--from",
    "source",
    metavar="REF",
    help="Make the branch of this other branch, tag or stash of the workspace.",
)
@json_option
def apply(name: str, branch: str | None, source: str | None, as_json: bool) -> None:
    """Merge a workspace's changes into the repository or folder that you are in."""
    from farhand.cli.render.batch_report import ending_on_signals  # Slow to import.

    with ending_on_signals():
        changed, others, is_all = connect()._workspace(name)._apply(None, branch, source)
    if as_json:
        emit_json({"workspace": name, "branch": branch, "changed": changed, "not_fetched": others})
        return
    for path in changed:
        emit_line(path)
    if not changed:
        place = "this folder" if branch is None else f"the branch {branch}"
        reason = f": {place} already has every change from workspace {name}"
        say(f"no file changed{reason if is_all else ''}")


VERBS = (diff, apply)
