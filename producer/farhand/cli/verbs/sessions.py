"""The verbs for live sessions."""

from contextlib import suppress
from typing import Any

import click

import farhand
from farhand.cli.arguments.commands import Verbs
from farhand.cli.arguments.common import (
    F,
    completer,
    connect,
    given_url,
    job_argument,
    json_option,
    pairs_option,
    single_option,
    url_option,
    verb,
)
from farhand.cli.arguments.job_options import job_flags
from farhand.cli.render.screen import STDIN, emit_json, emit_line, emit_table, say, show_age
from farhand.results.text import printable, show_count
from farhand.submission.keywords import ShellOptions, TurnOptions

_SETUP = ShellOptions.__optional_keys__ - TurnOptions.__optional_keys__


def _turn_options(function: F) -> F:
    for option in (
        click.option("--detach", is_flag=True, help="Print the job's id, and do not wait for it."),
        click.option(
            "--wait/--no-wait", default=True, help="Wait for other turns, or fail at once."
        ),
        click.option("--fresh", is_flag=True, help="Start a new process, without the old context."),
        click.option(
            "--fingerprint", metavar="TEXT", help="Start a new process when this changes."
        ),
        click.option("--idle-expiry", metavar="D", help="Stop an idle process. Default: 10m."),
        job_flags(_SETUP | TurnOptions.__optional_keys__ - {"stdin"}),
    ):
        function = option(function)
    return function


def _read_text(text: str) -> str:
    if text != "-":
        return text
    from farhand.submission.turn_text import read_turn_text

    try:
        with open(STDIN, "rb", closefd=False) as stdin:
            return read_turn_text(stdin)
    except UnicodeError as error:
        raise click.ClickException(f"cannot read the input: {error}") from None
    except OSError as error:
        raise click.ClickException(f"cannot read the input: {error.strerror}") from None


@verb("farhand shell build 'cd src && make'", "farhand shell build 'make test'   # still in src")
@click.argument("key", shell_complete=completer("session"))
@click.argument("text")
@_turn_options
def shell(key: str, text: str, detach: bool, **options: Any) -> int:
    """Run TEXT (- for stdin) in a bash that keeps its directory, variables and functions."""
    from farhand.cli.foreground.entry import run_in_shell

    setup = {name: options.pop(name) for name in _SETUP}
    if not detach:
        return run_in_shell(given_url(), key, _read_text(text), setup, options)
    emit_line(connect().shell(key, **setup).submit(_read_text(text), **options).id)
    return 0


@click.group(
    cls=Verbs, epilog="\b\nExample:\n  farhand session ask review 'Review the diff' -- claude"
)
@url_option
def session() -> None:
    """Agents and shells that stay warm between turns."""


class _AskCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Without `--`, the rest of an unquoted text would replace the agent and be run."""
        after_dashes = len(args) - args.index("--") - 1 if "--" in args else 0
        rest = super().parse_args(ctx, args)
        if len(ctx.params.get("argv") or ()) > after_dashes and not ctx.resilient_parsing:
            raise click.UsageError("put TEXT in quotes, and a command after --", ctx)
        return rest


@verb(
    "farhand session ask review 'Review the diff' -- claude --model opus",
    "farhand session ask review 'Now fix the first finding'",
    cls=_AskCommand,
)
@click.argument("key", shell_complete=completer("session"))
@click.argument("text")
@click.argument("argv", metavar="[-- CMD [ARG]...]", nargs=-1, type=click.UNPROCESSED)
@click.option("--dialect", type=click.Choice(["claude", "acp"]), help="Default: claude.")
@single_option("--system-prompt", metavar="TEXT", help="Added to claude's own.")
@click.option(
    "--permissions",
    type=click.Choice(["ask", "allow", "deny", "wait"]),
    help="Default: ask, at this terminal. A detached turn waits for `approve` or `deny`.",
)
@click.option("--steer", is_flag=True, help="Add TEXT to the running turn, if there is one.")
@click.option("--max-cost", type=float, metavar="USD", help="Stop the session at this budget.")
@click.option(
    "--keep-context/--no-keep-context",
    default=None,
    help="If the set-up changes, keep the conversation (the default), or start anew.",
)
@click.option("--require-context", is_flag=True, help="Fail rather than start afresh.")
@_turn_options
@json_option
def ask(
    key: str, text: str, argv: tuple[str, ...], detach: bool, as_json: bool, **options: Any
) -> int:
    """Give an agent TEXT (- for stdin), and print its answer. A new session needs its CMD."""
    from farhand.cli.foreground.agent_turn import ask_and_print

    setup = {name: options.pop(name) for name in (*_SETUP, "dialect", "system_prompt")}
    command, text = list(argv) or None, _read_text(text)
    if not detach:
        return ask_and_print(given_url(), key, command, setup, text, options, as_json=as_json)
    job = connect().session(key, command, **setup).submit(text, **options)
    emit_json(job.status().to_dict()) if as_json else emit_line(job.id)
    return 0


@verb("farhand session result $id")
@job_argument()
@json_option
def result(reference: str, as_json: bool) -> int:
    """Wait for an agent's turn, and print its answer."""
    from farhand.cli.foreground.agent_turn import print_result

    return print_result(_find_turn(reference), as_json=as_json)


def _find_turn(reference: str) -> "farhand.Job":
    """`session ls` shows a key and the job of a process, which never ends. Neither is a turn."""
    fleet, advice = connect(), "give a turn's id or --name, or see `session log KEY`"
    try:
        job = fleet.job(reference)
    except farhand.JobNotFound:
        with suppress(farhand.InvalidInput):
            if fleet.session(reference).status():
                raise click.ClickException(f"{reference!r} is a session: {advice}") from None
        raise
    if (status := job.status()).session is None or status.command[0] != "ask":
        raise click.ClickException(f"job {job.id} is not a turn of an agent: {advice}")
    return job


@verb("farhand session log review -f")
@click.argument("key", shell_complete=completer("session"))
@click.option("-f", "--follow", is_flag=True, help="Go on until no turn runs or waits.")
@json_option
def log(key: str, follow: bool, as_json: bool) -> int:
    """Print the whole conversation: prompts, tools, permissions and answers."""
    from farhand.cli.render.session_log import print_log

    events = (fleet := connect()).session(key).log(follow=follow)
    if not as_json:
        return print_log(fleet, events)
    for job_id, event in events:
        emit_json({"job": job_id} | event.to_dict())
    return 0


@verb("farhand session approve review")
@click.argument("key", shell_complete=completer("session"))
@json_option
def approve(key: str, as_json: bool) -> None:
    """Allow what an agent is waiting for. `session ls` shows that."""
    _report_answer("allowed", connect().session(key).approve(), as_json)


@verb("farhand session deny review")
@click.argument("key", shell_complete=completer("session"))
@json_option
def deny(key: str, as_json: bool) -> None:
    """Refuse what an agent is waiting for. Its turn goes on."""
    _report_answer("denied", connect().session(key).deny(), as_json)


def _report_answer(verdict: str, asked: "farhand.Permission", as_json: bool) -> None:
    from farhand.cli.render.conversation import show_input

    if as_json:
        return emit_json(asked.to_dict())
    return emit_line(printable(f"{verdict}: {asked.tool} {show_input(asked.input)}".rstrip()))


@verb("farhand session ls --json")
@json_option
def ls(as_json: bool) -> None:
    """List the agents and shells."""
    found = connect().sessions()
    if as_json:
        return emit_json([each.to_dict() for each in found])
    columns = "KEY", "DIALECT", "STATE", "TURNS", "COST", "USED", "WORKER", "JOB", "DOING"
    return emit_table(columns, map(_row, found), spare=("JOB", "DIALECT", "WORKER", "TURNS"))


def _row(each: "farhand.SessionStatus") -> tuple[object, ...]:
    from farhand.cli.render.conversation import show_cost, show_doing

    facts = each.turns, show_cost(each.cost), show_age(each.used_at), each.worker, each.job
    return each.key, each.dialect, each.state, *facts, show_doing(each)


@verb("farhand session interrupt review")
@click.argument("key", shell_complete=completer("session"))
def interrupt(key: str) -> None:
    """End the running turn of an agent or a shell."""
    handle = connect().session(key)
    if not handle.interrupt():
        if handle.status() is None:
            raise _no_such_session(key)
        say(f"session {key!r} has no running turn")


@verb("farhand session close review")
@click.argument("key", shell_complete=completer("session"), required=False)
@pairs_option("--tag", "tags", help="Close all that have a turn with this tag.")
@json_option
def close(key: str | None, tags: dict[str, str], as_json: bool) -> None:
    """End the turns and the process of an agent or a shell, and forget it."""
    if (key is None) == (not tags):
        raise click.UsageError("give either KEY or --tag")
    if key is not None and not connect().session(key).close():
        raise _no_such_session(key)
    closed = connect().close_sessions(tags=tags) if key is None else [key]
    if as_json:
        emit_json(closed)
    elif tags:
        say(f"closed {show_count(len(closed), 'session')}")


def _no_such_session(key: str) -> click.ClickException:
    return click.ClickException(f"no such session: {key!r:.80} (see `farhand session ls`)")


for each_verb in (ask, result, log, approve, deny, ls, interrupt, close):
    session.add_command(each_verb)

VERBS = (session, shell)
