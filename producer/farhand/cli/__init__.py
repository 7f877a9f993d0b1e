"""The `farhand` command. A verb imports what it needs only when it runs."""

import gc
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import click

import farhand
from farhand.cli import batches, control, diagnose, fleet, inspect, local, sessions, start, worker
from farhand.cli.exit_status import OWN_FAILURE
from farhand.cli.options import url_option
from farhand.cli.screen import say

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_EXAMPLE = "Example: farhand run -- echo hello"


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_EXAMPLE,
)
@click.version_option(farhand.__version__, message="farhand %(version)s")
@url_option
def cli() -> None:
    """Run commands on any machine of a fleet as if they were local processes."""


@cli.command(epilog='\b\nExample:\n  eval "$(farhand completion bash)"')
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that gives a shell completion."""
    from click.shell_completion import shell_complete

    root = context.find_root().command
    shell_complete(root, {}, "farhand", "_FARHAND_COMPLETE", f"{shell}_source")


for verb in (
    *start.VERBS,
    *batches.VERBS,
    *inspect.VERBS,
    *diagnose.VERBS,
    *control.VERBS,
    *sessions.VERBS,
    *fleet.VERBS,
    worker.worker,
    local.local,
):
    cli.add_command(verb)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def main() -> NoReturn:
    # Most of a short command's time goes to imports, whose objects all live to its end.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _open_standard_descriptors()
    logging.getLogger("farhand").addHandler(_Warnings(logging.WARNING))
    status = _run()
    gc.freeze()
    sys.exit(status)


def _run() -> int:
    try:
        return cli.main(prog_name="farhand", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = f" (see `{context.command_path} --help`)" if context else ""
        say(" ".join(error.format_message().split()) + hint)
    except farhand.FarhandError as error:
        say(str(error))
    except (click.Abort, KeyboardInterrupt):
        return _end_interrupted()
    return OWN_FAILURE


def _end_interrupted() -> int:
    # After Ctrl-C a shell leaves its loop or script only if the command died of the signal.
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == os.getpgrp() and os.getsid(0) != os.getpid():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
    return 128 + signal.SIGINT


def _open_standard_descriptors() -> None:
    """With one of them closed, a socket would take its number and get a job's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
