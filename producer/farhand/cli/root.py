"""The group of all verbs, and what their failures come to."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

import click

import farhand
from farhand.cli.arguments.commands import Verbs
from farhand.cli.arguments.common import url_option
from farhand.cli.render import help as headings
from farhand.cli.render.exit_status import OWN_FAILURE
from farhand.cli.render.screen import say

# Each has a tuple `VERBS`. They are imported in this order until the verb is found.
_MODULES = (
    *("start", "inspect", "control", "diagnose", "beside", "patches", "get"),
    *("sessions", "workspaces", "snapshots", "batches", "fleet", "scheduling", "store"),
    *("local", "worker", "mcp"),
)
_EXAMPLES = (
    "farhand run -- echo hello",
    "farhand run --sync . -- make test",
    "ls *.wav | farhand map -- flac --best {}",
)


class _LazyGroup(Verbs):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return next((verb for verb in self._verbs() if verb.name == cmd_name), None)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(str(verb.name) for verb in self._verbs())

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        summaries = {name: text for each in headings.VERBS.values() for name, text in each.items()}
        rows = {
            name: (name, summaries.get(name) or verb.get_short_help_str(60).rstrip("."))
            for verb in self._verbs()
            if (name := verb.name)
        }
        headings.write_sections(formatter, headings.arrange(rows, headings.VERBS, "Other commands"))
        click.Command.format_options(self, ctx, formatter)

    def _verbs(self) -> Iterator[click.Command]:
        for module in _MODULES:
            yield from import_module(f"farhand.cli.verbs.{module}").VERBS
        yield completion


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=headings.show_examples(*_EXAMPLES)
    + "\n\n`farhand COMMAND --help` says more about each.",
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


cli.add_command(completion)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def run_verb() -> int:
    logging.getLogger("farhand").addHandler(_Warnings(logging.WARNING))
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
    except OSError as error:
        # `shutil.rmtree` closes a descriptor twice if a signal's exception comes between its steps.
        match error.__context__:
            case KeyboardInterrupt():
                return _end_interrupted()
            case SystemExit(code=int() as status):
                return status
        raise
    return OWN_FAILURE


def _end_interrupted() -> int:
    # After Ctrl-C a shell leaves its loop or script only if the command died of the signal.
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == os.getpgrp() and os.getsid(0) != os.getpid():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
    return 128 + signal.SIGINT
