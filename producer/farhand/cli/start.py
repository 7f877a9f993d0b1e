"""The verbs that start a job."""

import os
from typing import Any

from farhand.cli.job_options import COMMAND_SETTINGS, choose_command, job_options
from farhand.cli.options import connect, given_url, json_option, verb
from farhand.cli.screen import STDERR, STDOUT, emit, emit_json


@verb("farhand run --timeout 10m -- pytest -x", context_settings=COMMAND_SETTINGS)
@job_options
def run(shell: str | None, argv: tuple[str, ...], **options: Any) -> int:
    """Run a command, with its live output and its exit status."""
    from farhand.cli.foreground import run_in_foreground

    # Only one pipe keeps the order of what goes to one file.
    options["merge_stderr"] = os.path.sameopenfile(STDOUT, STDERR)
    return run_in_foreground(given_url(), choose_command(shell, argv), options)


@verb("id=$(farhand submit -c 'make && make test')", context_settings=COMMAND_SETTINGS)
@json_option
@job_options
def submit(shell: str | None, argv: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Queue a command and print its id."""
    job = connect().submit(choose_command(shell, argv), **options)
    if as_json:
        emit_json(job.status().to_dict())
    else:
        emit(job.id + "\n")


VERBS = (run, submit)
