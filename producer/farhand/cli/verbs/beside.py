"""The verbs that reach into a running job or a workspace."""

import re
import signal
from typing import Any

import click

from farhand.cli.arguments.common import completer, connect, given_url, json_option, verb
from farhand.cli.arguments.job_options import COMMAND_SETTINGS, choose_command, command_and_options
from farhand.cli.render.screen import emit_json, emit_line, say
from farhand.cli.verbs.start import adapt_to_own_streams
from farhand.submission.keywords import EXEC_KEYWORDS, OPTIONS

_PLACE = "JOB | -w NAME"
_workspace_option = click.option(
    "-w",
    "--workspace",
    metavar="NAME",
    shell_complete=completer("workspace"),
    help="A workspace, not a job.",
)


class _ExecCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Options end at the command's first word, but may stand on both sides of JOB."""
        given = self.make_parser(ctx).parse_args(list(args))[0]
        words = given["argv"] if isinstance(given.get("argv"), tuple | list) else ()
        if words and not isinstance(given.get("workspace"), str):
            ctx.meta["job"] = args.pop(-len(words))
        return super().parse_args(ctx, args)


@verb(
    "farhand exec k3v9 -it bash",
    name="exec",
    cls=_ExecCommand,
    context_settings=COMMAND_SETTINGS,
    options_metavar=f"{_PLACE} [OPTIONS]",
)
@_workspace_option
@command_and_options("workspace", *OPTIONS.keys() - EXEC_KEYWORDS)
def exec_(shell: str | None, argv: tuple[str, ...], **options: Any) -> int:
    """Run a command beside a running job, or in a workspace. It needs no slot."""
    from farhand.cli.foreground.entry import run_beside

    adapt_to_own_streams(options)
    job = click.get_current_context().meta.get("job")
    return run_beside(given_url(), job, choose_command(shell, argv), options)


@verb("farhand forward -w dev 8080:3000")
@_workspace_option
@json_option
@click.argument(
    "words", metavar=f"{_PLACE} [LOCAL:]PORT", nargs=-1, shell_complete=completer("job")
)
def forward(workspace: str | None, words: tuple[str, ...], as_json: bool) -> None:
    """Reach a port on the worker's loopback from this machine's. LOCAL 0 takes any free port."""
    if len(words) != (2 if workspace is None else 1):
        raise click.UsageError("give either a job or -w NAME, and then [LOCAL:]PORT")
    if not (ports := re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", words[-1])):
        raise click.UsageError(f"{words[-1]!r:.60} is not PORT or LOCAL:PORT")
    fleet, port, wanted = connect(), int(ports[2]), int(ports[1] or ports[2])
    job = fleet.job(words[0]) if workspace is None else None
    signal.signal(signal.SIGTERM, _leave)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _leave)
    with fleet.forward(port, job=job, workspace=workspace, local_port=wanted) as local_port:
        if as_json:
            emit_json({"host": "127.0.0.1", "local_port": local_port, "port": port})
        else:
            place = f"job {job.id}" if job else f"workspace {workspace}"
            emit_line(f"127.0.0.1:{local_port} leads to port {port} of {place}")
        while job is None:
            signal.pause()
        say(f"job {job.id} has ended: {job.wait(output=False).state}")


def _leave(number: int, frame: object) -> None:
    """By an exception, so that the relay is ended and removed."""
    raise SystemExit(128 + number)


VERBS = (exec_, forward)
