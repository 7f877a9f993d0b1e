"""The verbs that start a job."""

import os
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

import click

from farhand import RequestRefused
from farhand.cli.arguments.common import (
    connect,
    given_url,
    job_argument,
    json_option,
    pairs_option,
    require_jobs_or_tags,
    verb,
)
from farhand.cli.arguments.job_options import (
    COMMAND_SETTINGS,
    choose_command,
    choose_folder,
    command_and_options,
    out_option,
)
from farhand.cli.arguments.reports import junit_option
from farhand.cli.render.screen import (
    STDERR,
    STDIN,
    STDOUT,
    emit_json,
    emit_line,
    mention_unread_input,
    terminal_size,
)
from farhand.results.text import parse_duration


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Left to click, a bare `--watch` would take the command's first word for its value."""
        for index, (word, following) in enumerate(pairwise([*args, ""])):
            if word == "--watch" and not re.fullmatch(r"[\d.][\d.mshd]*", following):
                with suppress(click.UsageError):
                    argv = self.make_parser(ctx).parse_args([*args[:index], "--front"])[0]["argv"]
                    if not isinstance(argv, tuple | list) or not argv:
                        args[index] = "--watch=10s"
        return super().parse_args(ctx, args)


def adapt_to_own_streams(options: dict[str, Any]) -> None:
    """Complete the options of a job that runs in the foreground."""
    from farhand.cli.foreground.piped_input import has_piped_input

    # Only one pipe keeps the order of what goes to one file.
    options["merge_stderr"] = os.path.sameopenfile(STDOUT, STDERR)
    # A terminal has a keyboard, unless a pager may want it or the job's options rule input out.
    at_terminal = os.isatty(STDIN) and os.isatty(STDOUT)
    if (
        options["tty"]
        and at_terminal
        and not (options.get("retries") or options.get("idempotency_key"))
    ):
        options["stdin"] = True
    if not options["stdin"] and has_piped_input():
        options["stdin"] = "inherit"
    options["tty_size"] = terminal_size()


@verb(
    "farhand run --timeout 10m -- pytest -x",
    "farhand run --sync . --collect 'dist/*' --on os=linux -- make",
    context_settings=COMMAND_SETTINGS,
    cls=_RunCommand,
)
@click.option("--watch", metavar="[D]", help="Say what the job is doing, every D. Default: 10s.")
@out_option
@command_and_options()
def run(
    shell: str | None, argv: tuple[str, ...], watch: str | None, out: str | None, **options: Any
) -> int:
    """Run a command, with its live output and its exit status."""
    from farhand.cli.foreground.entry import run_in_foreground

    adapt_to_own_streams(options)
    command = choose_command(shell, argv)
    every = None if watch is None else parse_duration(watch, "--watch")
    return run_in_foreground(given_url(), command, options, every, choose_folder(out, options))


@verb(
    "id=$(farhand submit -c 'make && make test')",
    "farhand submit --after $id --retries 2 -- ./deploy",
    context_settings=COMMAND_SETTINGS,
)
@json_option
@command_and_options()
def submit(shell: str | None, argv: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Queue a command and print its id."""
    from farhand.submission.limits import Limits
    from farhand.submission.own_stdin import read_own_input

    command, data = choose_command(shell, argv), b""
    if not (options.get("stdin") or options.get("tty")):
        data = read_own_input(Limits.from_environment().unread, options.get("env_file") or ())
    if data and options.get("idempotency_key"):
        raise click.UsageError("--idempotency-key cannot tell if the piped input is the same")
    if data:
        options["stdin"] = True
    else:
        mention_unread_input("`farhand attach` can send it to a job that has -i")
    job = connect().submit(command, tty_size=terminal_size(), **options)
    if data:
        with suppress(RequestRefused):  # The job has ended, or has closed its stdin.
            job.write(data)
            job.close_stdin()
    if as_json:
        emit_json(job.status().to_dict())
    else:
        emit_line(job.id)


@verb("farhand attach $(farhand submit -it python3)")
@job_argument(required=False)
@pairs_option("--tag", "tags", help="Rejoin a batch. Ctrl-C leaves it running.")
@click.option("--read-only", is_flag=True, help="Only watch: send no keys or signals.")
@junit_option
@click.option("--out", metavar="DIR", help="Write a batch's collected files here.")
@json_option
def attach(
    reference: str | None,
    tags: dict[str, str],
    read_only: bool,
    junit: str | None,
    out: str | None,
    as_json: bool,
) -> int:
    """Join a job from the tail of its output. Ctrl-P Ctrl-Q leaves it running."""
    require_jobs_or_tags(reference is not None, tags)
    if reference is None:
        from farhand.cli.verbs.rejoin import attach_to_batch

        return attach_to_batch(connect(), tags, out=out, junit=junit, as_json=as_json)
    if junit is not None or out is not None or as_json:
        raise click.UsageError("--junit, --out and --json are for a batch, so give its --tag")
    from farhand.cli.foreground.entry import attach_to

    return attach_to(given_url(), reference, read_only=read_only)


VERBS = (run, submit, attach)
