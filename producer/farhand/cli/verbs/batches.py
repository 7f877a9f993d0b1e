"""The verbs for batches and their files."""

from typing import IO, Any

import click

from farhand.cli.arguments.common import connect, json_option, verb
from farhand.cli.arguments.job_options import (
    COMMAND_SETTINGS,
    choose_folder,
    command_and_options,
    out_option,
)
from farhand.cli.arguments.reports import check_showing, junit_option
from farhand.cli.render.screen import emit, emit_json, say
from farhand.results.text import show_pairs

_EXAMPLES = (
    "ls *.wav | farhand map -j 8 -- flac --best {}",
    "farhand map -- ./train --lr {1} --seed {2} ::: 0.1 0.01 ::: 1 2 3",
)


@verb(*_EXAMPLES, name="map", context_settings=COMMAND_SETTINGS)
@click.option(
    "-a",
    "sources",
    type=click.File("rb"),
    multiple=True,
    help="The items, one a line. May be repeated. Default: stdin.",
)
@click.option("-0", "--null", is_flag=True, help="Items are separated by NUL.")
@click.option("--csv", "table", type=click.File("rb"), help="A job for each row; use {column}.")
@click.option("--delimiter", metavar="CHAR", help="The separator of --csv, where it is in doubt.")
@click.option("--path-parts", is_flag=True, help="Fill in {.}, {/}, {//} and {/.}.")
@click.option("--fill", metavar="{X}", multiple=True, help="This is a placeholder, not text.")
@click.option("--literal", metavar="{X}", multiple=True, help="This is text, not a placeholder.")
@click.option("--shards", type=int, metavar="N", help="Run N jobs, in place of items.")
@click.option("--each-worker", is_flag=True, help="Run one job on every worker that fits.")
@click.option("-j", "--jobs", "concurrency", type=int, metavar="N", help="At most N at once.")
@click.option("-k", "--keep-order", is_flag=True, help="Print in the order of the items.")
@click.option("--halt-on-error", is_flag=True, help="End the batch when a job fails.")
@click.option("--detach", is_flag=True, help="Queue the jobs, and print their tag.")
@click.option("--live", is_flag=True, help="Print lines as they come, behind their job's number.")
@junit_option
@click.option("--dry-run", is_flag=True, help="Print the commands, and queue nothing.")
@click.option("--resume", is_flag=True, help="Queue only what --tag batch=NAME still lacks.")
@click.option("--allow-changes", is_flag=True, help="Resume although options or files changed.")
@out_option
@json_option
@command_and_options("stdin", "idempotency_key", "askpass")
def run_batch(
    shell: str | None,
    argv: tuple[str, ...],
    sources: tuple[IO[bytes], ...],
    null: bool,
    table: IO[bytes] | None,
    delimiter: str | None,
    keep_order: bool,
    halt_on_error: bool,
    detach: bool,
    live: bool,
    junit: str | None,
    out: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Run a command for each item ({}), or for each {shard} of {shards}.

    After the command, `::: A B ::: 1 2` runs every combination, as {1} and {2}.
    With no command, each item is shell text.
    """
    from farhand.cli.arguments.items import choose_items
    from farhand.cli.render.batch_report import BatchOutput, ending_on_signals
    from farhand.cli.render.dry_run import print_commands

    check_showing(live=live, junit=junit, detach=detach, keep_order=keep_order)
    output = BatchOutput(as_json=as_json, junit=junit, live=live)
    options["on_event"] = output.show_event if live else None
    if detach and (keep_order or halt_on_error or out):
        raise click.UsageError("--keep-order, --halt-on-error and --out do not go with --detach")
    command, items, source = choose_items(shell, argv, sources, null, table, delimiter, options)
    fleet, folder = connect(), choose_folder(out, options)
    options["outputs"] = [path for path in (folder, junit) if path]
    with ending_on_signals(), fleet.batch(command, items, **options) as batch:
        if not batch.total:
            say(f"no items in {source}, so nothing is run")
        if options["dry_run"]:
            print_commands(batch, as_json=as_json)
            return 0
        if not detach:
            results = batch.results(keep_order=keep_order, halt_on_error=halt_on_error, out=folder)
            return output.report(fleet, batch, results, collects=folder is not None)
        batch.detach()
    if as_json:
        emit_json({"tag": show_pairs(batch.tags), "total": batch.total})
    else:
        emit(show_pairs(batch.tags) + "\n")
    return 0


VERBS = (run_batch,)
