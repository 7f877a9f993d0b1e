"""The verbs that look after a fleet."""

import time

import click

import farhand
from farhand.cli.exit_status import OWN_FAILURE
from farhand.cli.options import connect, json_option, verb
from farhand.cli.screen import emit_json, emit_table, say, show_pairs

_LOOK_EVERY = 0.2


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


@verb("farhand drain --wait build-3")
@click.argument("name", metavar="WORKER")
@click.option("--wait", is_flag=True, help="Return only when it has gone.")
@json_option
def drain(name: str, wait: bool, as_json: bool) -> None:
    """Have a worker take no more jobs, and exit when its own have ended."""
    fleet = connect()
    drained = fleet.drain(name)
    ids = {each.id for each in drained}
    while wait and ids & {each.id for each in fleet.workers()}:
        time.sleep(_LOOK_EVERY)
    if as_json:
        emit_json([each.to_dict() for each in drained])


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
        emit_table(("CHECK", "STATE", "FINDING"), rows, cut=False)
    return int(any(check.level == "error" for check in checks))


VERBS = (workers, drain, doctor)
