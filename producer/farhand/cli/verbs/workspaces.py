"""The verbs for workspaces and their files."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import click
from click.shell_completion import CompletionItem

import farhand
from farhand.cli.arguments.commands import Verbs
from farhand.cli.arguments.common import (
    completer,
    connect,
    json_option,
    pairs_option,
    single_option,
    url_option,
    verb,
)
from farhand.cli.arguments.job_options import job_flags
from farhand.cli.render.exit_status import OWN_FAILURE
from farhand.cli.render.screen import (
    DESCRIPTORS,
    STDERR,
    emit_fields,
    emit_json,
    emit_table,
    say,
    show_age,
    write_all,
)
from farhand.results.text import format_size, show_pairs
from farhand.submission.keywords import OPTIONS, WorkspaceOptions

# As for scp, a slash before the first colon makes it a local path.
_REMOTE = re.compile(r"([^/:]+):(.*)", re.DOTALL)
_SANDBOX = WorkspaceOptions.__optional_keys__
_MOST_AT_ONCE, _REMOVED_AT_ONCE = 1000, 8


@click.group(
    cls=Verbs, epilog="\b\nExample:\n  farhand workspace create base --sync . --setup 'make build'"
)
@url_option
def workspace() -> None:
    """Folders on workers that outlive their jobs."""


@verb(
    "farhand workspace create base --sync . --setup 'make build'",
    "farhand workspace create try --from base --count 3",
)
@click.argument("name", shell_complete=completer("workspace"))
@single_option("--sync", metavar="DIR", help="Start from this tree's unignored files.")
@single_option(
    "--from",
    "source",
    metavar="SOURCE",
    shell_complete=completer("source"),
    help="Start from a copy of this snapshot or workspace.",
)
@single_option("--setup", metavar="TEXT", help="Shell text that runs once, before any job.")
@job_flags({"queue", "on", "env", "git_depth", "include", "exclude", *_SANDBOX})
@click.option("--idle-expiry", metavar="D", help="End idle background processes. Default: 1h.")
@click.option(
    "--move-after", metavar="D", help="Restore it elsewhere if its worker stays away. Default: 2m."
)
@click.option(
    "--count", type=click.IntRange(1, _MOST_AT_ONCE), metavar="N", help="Make NAME-1 to NAME-N."
)
@pairs_option("--tag", "tags", help="A tag to list or remove it by.")
@click.option("--detach", is_flag=True, help="Do not wait for its set-up, or for the copy.")
@json_option
def create(name: str, count: int | None, as_json: bool, **recipe: Any) -> None:
    """Create a workspace. One that exists must fit the options, and is synced again."""

    def show_output(output: "farhand.Output") -> None:
        with suppress(OSError):  # The set-up goes on without its reader.
            write_all(STDERR if as_json else DESCRIPTORS[output.stream], output.data)

    fleet = connect()
    names = [f"{name}-{number}" for number in range(1, count + 1)] if count else [name]
    recipe["isolation"] = {keyword: recipe.pop(keyword) for keyword in _SANDBOX}
    are_new = fleet._create_workspaces(names, show_output, must_be_ready=True, **recipe)
    for old in (each for each, is_new in zip(names, are_new, strict=True) if not is_new):
        from farhand.submission.options import current_user  # It imports RQ, which is slow.

        done = "only synced again" if recipe["sync"] else "left as it is"
        owner = fleet._workspace(old).status().user
        whose = "" if owner in (None, current_user()) else f", belongs to {owner}"
        say(f"workspace {old} exists already{whose}, and was {done}")
    if count and as_json:
        emit_json([fleet._workspace(each).status().to_dict() for each in names])
    else:
        _report(fleet._workspace(name), as_json)


@verb("farhand workspace ls --json")
@single_option("--user", metavar="USER", help="Only this user's workspaces.")
@pairs_option("--tag", "tags", help="Only those with this tag.")
@json_option
def ls(user: str | None, tags: dict[str, str], as_json: bool) -> None:
    """List the workspaces."""
    found = connect().workspaces(user=user, tags=tags)
    if as_json:
        return emit_json([each.to_dict() for each in found])
    rows = (
        (
            each.name,
            each.user,
            each.state,
            each.worker,
            each.running,
            show_age(each.used_at),
            each.message,
        )
        for each in found
    )
    return emit_table(
        ("NAME", "USER", "STATE", "WORKER", "RUNNING", "USED", "PROBLEM"),
        rows,
        spare=("USED", "RUNNING"),
        fold=True,
    )


@verb("farhand workspace show base")
@click.argument("name", shell_complete=completer("workspace"))
@json_option
def show(name: str, as_json: bool) -> None:
    """Print a workspace's status."""
    fields = connect()._workspace(name).status().to_dict()
    if as_json:
        return emit_json(fields)
    secrets = " ".join(fields["secrets"])
    fields["tags"] = show_pairs(fields["tags"])
    del fields["missing"]  # Its message says that too.
    return emit_fields(fields | {"sandbox": _as_flags(fields["sandbox"]), "secrets": secrets})


def _as_flags(sandbox: dict[str, Any] | None) -> str | None:
    if sandbox is None:
        return None
    words = ["--sandbox"]
    for keyword, given in sandbox.items():
        for value in (given if isinstance(given, list) else [given]) if keyword in OPTIONS else ():
            shown = format_size(value) if keyword in ("memory", "disk") else str(value)
            shown = shown[:12] if keyword == "dockerfile" else shown  # The digest of its files.
            words += [OPTIONS[keyword].flag, *[shown] * (value is not True)]
    return " ".join(words)


@verb("farhand workspace sync base")
@click.argument("name", shell_complete=completer("workspace"))
@click.argument("folder", metavar="[DIR]", default=".")
@click.option(
    "--force", is_flag=True, help="Sync despite conflicts, waiting jobs or another owner."
)
@job_flags({"git_depth", "include", "exclude"})
@json_option
def sync(name: str, folder: str, force: bool, as_json: bool, **choice: Any) -> None:
    """Send what has changed in DIR, by default here, since the last sync."""
    space = connect()._workspace(name, **choice)
    space.sync(folder, force=force)
    _report(space, as_json)


@verb("farhand workspace checkpoint base")
@click.argument("name", shell_complete=completer("workspace"))
@json_option
def checkpoint(name: str, as_json: bool) -> None:
    """Save a workspace now, and wait until it is saved."""
    (space := connect()._workspace(name)).checkpoint()
    _report(space, as_json)


@verb("farhand workspace stop base")
@click.argument("name", shell_complete=completer("workspace"))
@json_option
def stop(name: str, as_json: bool) -> None:
    """End all that runs in a workspace, background processes too. Its files stay."""
    (space := connect()._workspace(name)).stop()
    _report(space, as_json)


@verb("farhand workspace rm try-1 try-2", "farhand workspace rm --tag run=7 --force")
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=completer("workspace"))
@pairs_option("--tag", "tags", help="All that have this tag.")
@click.option("--force", is_flag=True, help="Also if it has unapplied work, or is another user's.")
@json_option
def rm(names: tuple[str, ...], tags: dict[str, str], force: bool, as_json: bool) -> int:
    """Kill all that runs in these workspaces, and delete them with their files."""
    if bool(names) == bool(tags):
        raise click.UsageError("give either names or --tag")
    fleet = connect()
    if not (names := names or tuple(each.name for each in fleet.workspaces(tags=tags))):
        say(f"no workspace has the tags {show_pairs(tags)}")

    def remove(name: str) -> dict[str, Any] | str:
        try:
            status = (space := fleet._workspace(name)).status()
            space.remove(force=force)
        except (farhand.InvalidInput, farhand.RequestRefused) as error:
            return str(error)
        return status.to_dict()

    with ThreadPoolExecutor(_REMOVED_AT_ONCE) as pool:
        results = list(pool.map(remove, dict.fromkeys(names)))
    for refusal in (each for each in results if isinstance(each, str)):
        say(refusal)
    removed = [each for each in results if not isinstance(each, str)]
    if as_json:
        emit_json(removed)
    return 0 if len(removed) == len(set(names)) else OWN_FAILURE


def _complete_side(
    context: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    """A workspace if one starts like this, else a local file."""
    spaces = completer("workspace")(context, parameter, typed) if typed else []
    return [CompletionItem(f"{each.value}:") for each in spaces] or [CompletionItem(typed, "file")]


@verb("farhand cp try-1:build/report.html .")
@click.argument("source", shell_complete=_complete_side)
@click.argument("target", shell_complete=_complete_side)
@click.option("-r", "-R", is_flag=True, expose_value=False, hidden=True)
@click.option("--run-as", metavar="USER", help="With the rights of this user of its image.")
@json_option
def cp(source: str, target: str, run_as: str | None, as_json: bool) -> None:
    """Copy a file or a folder to or from a workspace, as `cp -r` would. One side is NAME:PATH."""
    match _REMOTE.fullmatch(source), _REMOTE.fullmatch(target):
        case re.Match() as remote, None:
            (space := connect()._workspace(remote[1])).download(remote[2], target, run_as=run_as)
        case None, re.Match() as remote:
            (space := connect()._workspace(remote[1])).upload(source, remote[2], run_as=run_as)
        case _:
            raise click.UsageError(
                "exactly one side must be NAME:PATH; write a local name with a colon as ./NAME"
            )
    _report(space, as_json)


def _report(space: "farhand.Workspace", as_json: bool) -> None:
    if as_json:
        emit_json(space.status().to_dict())


for each_verb in (create, ls, show, sync, checkpoint, stop, rm):
    workspace.add_command(each_verb)

VERBS = (workspace, cp)
