"""The names that a fleet knows: for Tab, and for a suggestion after a mistyped one."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

import click
from click.shell_completion import CompletionItem

import farhand
from farhand.results.text import printable, show_command

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]

_NEWEST_JOBS = 200
_UNKNOWN = re.compile(
    r"(?:no such |there is no )(?P<kind>job|session|limit|worker|snapshot):? "
    r"(?P<name>'[^']*'|[^\s;]+)|\(--limit\): (?P<limit>\S+) was never set"
)


def _jobs(fleet: "farhand.Client") -> dict[str, str]:
    jobs = fleet.jobs(limit=_NEWEST_JOBS)
    ids = {job.id: f"{job.state}: {job.name or show_command(job.command)}" for job in jobs}
    return ids | {job.name: show_command(job.command) for job in reversed(jobs) if job.name}


# Each gives the names, with a few words about each.
_KNOWN: dict[str, Callable[["farhand.Client"], dict[str, str]]] = {
    "job": _jobs,
    "workspace": lambda fleet: {each.name: each.state for each in fleet.workspaces()},
    "snapshot": lambda fleet: {each.name: f"of {each.workspace}" for each in fleet.snapshots()},
    "source": lambda fleet: _KNOWN["workspace"](fleet) | _KNOWN["snapshot"](fleet),
    "session": lambda fleet: {each.key: each.state for each in fleet.sessions()},
    "limit": lambda fleet: {each.name: f"at most {each.limit}" for each in fleet.limits()},
    "worker": lambda fleet: {each.name: each.state for each in fleet.workers()},
}


def known_names(kind: str, find_url: Callable[[], str | None]) -> dict[str, str]:
    """Empty if the fleet cannot be asked."""
    from farhand.local.home import Home

    with suppress(farhand.FarhandError, click.ClickException):
        if (url := find_url()) is None:
            if not (home := Home.find()).is_open():
                return {}
            url = home.url  # By its URL, so that no cluster is started.
        with farhand.Client(url) as fleet:
            found = _KNOWN[kind](fleet)
        return {name: printable(about[:60]) for name, about in found.items() if name.isprintable()}
    return {}


def nearest(typed: str, names: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    lowered = {name.lower(): name for name in names if name != typed}
    return next((lowered[each] for each in get_close_matches(typed.lower(), lowered, 1)), None)


def add_nearest_name(message: str, find_url: Callable[[], str | None]) -> str:
    if not (unknown := _UNKNOWN.search(message)):
        return message
    typed = (unknown["name"] or unknown["limit"]).strip("'")
    name = nearest(typed, known_names(unknown["kind"] or "limit", find_url))
    return message if name is None else f"{message}. Did you mean {name!r}?"
