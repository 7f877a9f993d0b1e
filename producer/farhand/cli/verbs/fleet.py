"""The verbs that look after a fleet."""

import os
import time

import click

import farhand
from farhand.cli.arguments.common import (
    completer,
    connect,
    given_url,
    json_option,
    pairs_option,
    verb,
)
from farhand.cli.render.exit_status import OWN_FAILURE
from farhand.cli.render.screen import STDIN, STDOUT, emit_json, emit_paragraph, emit_table, say
from farhand.results.text import show_load, show_pairs

_LOOK_EVERY = 0.2


@verb("farhand workers --json")
@json_option
def workers(as_json: bool) -> None:
    """List the workers."""
    found = connect().workers()
    if as_json:
        return emit_json([each.to_dict() for each in found])
    header = ["NAME", "HOST", "STATE", "JOBS", "SESSIONS", "QUEUES", "LABELS", "RESOURCES"]
    header.append("ENFORCES")
    if any(each.problem for each in found) and not os.isatty(STDOUT):
        return emit_table([*header, "PROBLEM"], ((*_row(each), each.problem) for each in found))
    emit_table(
        header, map(_row, found), spare=("ENFORCES", "HOST", "SESSIONS", "RESOURCES", "LABELS")
    )
    for each in found:
        if each.problem:
            emit_paragraph(f"{each.name}: {each.problem}")
    return None


def _row(each: "farhand.WorkerStatus") -> tuple[object, ...]:
    load, queues = f"{each.running}/{each.slots}", ",".join(each.queues)
    return (
        each.name,
        each.host,
        each.state,
        load,
        f"{each.sessions}/{each.max_sessions}",
        queues,
        show_pairs(each.labels),
        show_load(each.in_use, each.offered),
        ",".join(each.enforces),
    )


@verb("farhand drain --wait build-3")
@click.argument("name", metavar="WORKER", shell_complete=completer("worker"))
@click.option("--wait", is_flag=True, help="Return only when it has gone.")
@json_option
def drain(name: str, wait: bool, as_json: bool) -> None:
    """Have a worker take no more jobs, and exit when its own have ended."""
    fleet = connect()
    drained = fleet.drain(name)
    if wait:
        _wait_until_gone(fleet, {each.id for each in drained})
    if as_json:
        emit_json([each.to_dict() for each in drained])


def _wait_until_gone(fleet: "farhand.Client", ids: set[str]) -> None:
    last_states: dict[str, str] = {}
    while present := {each.id: each.state for each in fleet.workers() if each.id in ids}:
        last_states |= present
        time.sleep(_LOOK_EVERY)
    if silent := [worker for worker, state in last_states.items() if state == "unreachable"]:
        raise click.ClickException(
            f"worker {silent[0]} stopped answering, so its jobs may still run; "
            "if it returns, it takes no more"
        )


@verb("farhand doctor")
@json_option
def doctor(as_json: bool) -> int:
    """Check Redis and the fleet. Exits with 1 if it finds an error."""
    checks = connect().doctor()
    if as_json:
        emit_json([check.to_dict() for check in checks])
    if checks[0].level == "error":
        say(checks[0].message)
        return OWN_FAILURE
    if not as_json:
        rows = ((check.name, check.level, check.message) for check in checks)
        emit_table(("CHECK", "STATE", "FINDING"), rows, fold=True)
    return int(any(check.level == "error" for check in checks))


@verb("farhand top --tag $batch")
@pairs_option("--tag", "tags", help="Show only jobs with this tag.")
def top(tags: dict[str, str]) -> int:
    """Watch workers, queues and jobs. Open a job's output, ask why, pause or kill it."""
    if not (os.isatty(STDIN) and os.isatty(STDOUT)):
        raise click.ClickException("top needs a terminal; scripts have `ps` and `workers`")
    from farhand.cli.top.app import show_fleet

    return show_fleet(given_url(), tags)


VERBS = (workers, top, drain, doctor)
