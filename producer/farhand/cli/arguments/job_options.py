"""The options of the verbs that start a job."""

import os
from collections.abc import Callable, Collection, Iterable
from typing import Any

import click

from farhand.cli.arguments.common import F, completer, pairs_option, single_option
from farhand.cli.arguments.profiles import with_profile
from farhand.submission.keywords import OPTIONS, Forwarded

# Options end at the first word of the command.
COMMAND_SETTINGS = {"allow_interspersed_args": False}


def _parse_variables(
    context: click.Context, parameter: click.Parameter, given: Iterable[str]
) -> dict[str, str]:
    variables = {}
    for assignment in given:
        name, equals, value = assignment.partition("=")
        if not equals and name not in os.environ:
            # Not quoted unless it looks like a name: it may be a secret that lost its `K=`.
            shown = name if name.isidentifier() and name.isupper() else "the variable"
            raise click.BadParameter(f"{shown} is not set here, so it cannot be forwarded")
        variables[name] = value if equals else Forwarded(os.environ[name])
    return variables


def parse_counts(
    context: click.Context, parameter: click.Parameter, given: Iterable[str]
) -> dict[str, int | None]:
    """Each is NAME=N, or NAME alone."""
    counts: dict[str, int | None] = {}
    for pair in given:
        name, equals, number = pair.partition("=")
        count = click.INT(number, parameter, context) if equals else None
        if counts.setdefault(name, count) != count:
            raise click.BadParameter(f"{name!r:.60} is given two values")
    return counts


_FORMS: dict[str, dict[str, Any]] = {
    "value": {},
    "integer": {"type": int},
    "switch": {"is_flag": True},
    "list": {"multiple": True},
    "counts": {"multiple": True, "callback": parse_counts},
    "variables": {"multiple": True, "callback": _parse_variables},
}
_NAMES = {"workspace": "workspace", "limits": "limit", "source": "source"}


def _flag(keyword: str) -> Callable[[F], F]:
    option = OPTIONS[keyword]
    flags = [word for word in option.usage.split() if word.startswith("-")]
    metavar = option.usage.split()[-1]
    kind = "job" if metavar == "JOB" else _NAMES.get(keyword)
    settings: dict[str, Any] = {"help": option.help, "shell_complete": kind and completer(kind)}
    if option.form == "pairs":
        return pairs_option(*flags, keyword, help=option.help)
    if option.form == "single":
        return single_option(*flags, keyword, metavar=metavar, **settings)
    return click.option(*flags, keyword, metavar=metavar, **settings, **_FORMS[option.form])


def job_flags(keywords: Collection[str]) -> Callable[[F], F]:
    """The flags of the job options among these keywords."""

    def declare(function: F) -> F:
        for keyword in reversed(OPTIONS):
            if keyword in keywords and OPTIONS[keyword].usage:
                function = _flag(keyword)(function)
        return with_profile(function) if "sandbox" in keywords else function

    return declare


def command_and_options(*but: str) -> Callable[[F], F]:
    shell = single_option("-c", "shell", metavar="TEXT", help="Run shell text (bash, else sh).")
    argv = click.argument("argv", metavar="[--] CMD [ARG]...", nargs=-1, type=click.UNPROCESSED)
    return lambda function: shell(job_flags(OPTIONS.keys() - but)(argv(function)))


out_option = click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, writable=True),
    help="Where collected files go. Default: here.",
)


def choose_folder(out: str | None, options: dict[str, Any]) -> str | None:
    if out is not None and not options["collect"]:
        raise click.UsageError("--out is for the files of --collect")
    return ("." if out is None else out) if options["collect"] else None


def choose_command(shell: str | None, argv: tuple[str, ...]) -> str | list[str]:
    if shell is not None and argv:
        raise click.UsageError("give either -c TEXT or a command, not both")
    return list(argv) if shell is None else shell
