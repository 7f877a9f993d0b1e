"""Which heading each verb and option has in `--help`."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import click

T = TypeVar("T")
Row = tuple[str, str]

# The summaries fit one line of 80 columns, which the first sentence of a verb's own help need not.
VERBS = {
    "Start jobs": {
        "run": "Run a command, with its live output and exit status",
        "submit": "Queue a command and print its id",
        "map": "Run a command for each item, row or shard",
    },
    "Look at jobs": {
        "ps": "List jobs",
        "top": "Watch jobs, batches and workers",
        "logs": "Print a job's output",
        "why": "Say what a job is doing, or why it ended",
        "show": "Print a job's details",
        "wait": "Wait for jobs to end",
        "get": "Fetch the files that a job collected",
        "events": "Print a job's events as JSON",
    },
    "Reach into a job": {
        "attach": "Join a running job",
        "send": "Type a line at a job, and print its reply",
        "exec": "Run a command beside a job, or in a workspace",
        "forward": "Reach a job's port from this machine",
    },
    "Control jobs": {
        "kill": "End jobs",
        "signal": "Send a signal to a job",
        "pause": "Stop jobs' processes for now",
        "resume": "Continue paused jobs",
        "retry": "Run ended jobs again",
        "update": "Change the priority of jobs, or hold them",
        "rm": "Delete ended jobs",
    },
    "Workspaces and agents": {
        "workspace": "Manage folders on workers that outlive their jobs",
        "snapshot": "Keep a workspace as it is, to start others from",
        "cp": "Copy files to or from a workspace",
        "diff": "Print what a workspace has changed",
        "apply": "Merge a workspace's changes into your files",
        "shell": "Run text in a bash that keeps its state",
        "session": "Talk to agents that stay warm between turns",
        "mcp": "Serve Farhand's tools to an agent",
    },
    "The fleet": {
        "worker": "Run jobs on this machine",
        "workers": "List the workers",
        "drain": "Have a worker finish its jobs and exit",
        "limit": "Cap how many jobs run at once",
        "usage": "Add up the time, CPU and memory that jobs used",
        "store": "Keep large data in a folder or a bucket",
        "doctor": "Check Redis and the fleet",
        "local": "Look at or stop the local cluster",
    },
}

_GENERAL = "--profile --json --url --fleet --help"
_JOB_OPTIONS = {
    "Items": "-a --null --csv --delimiter --shards --each-worker --path-parts",
    "The batch": "--jobs --halt-on-error --resume --dry-run",
    "The agent": "--dialect --system-prompt --permissions --max-cost",
    "The session": "--steer --wait --fresh --fingerprint --keep-context --require-context",
    "The workspace": "--from --setup --move-after",
    "The command": "-c --env --env-file --expand-env --secret --cwd",
    "Input and output": "--interactive --tty --askpass --watch --detach --live --keep-order "
    "--junit --max-output",
    "Files": "--sync --include --exclude --git-depth --workspace --collect --out",
    "Where it runs": "--queue --on --cpus --memory --gpus --resource",
    "When it starts": "--after --after-any --needs --delay --priority --front --limit",
    "When it ends": "--timeout --idle-timeout --queue-timeout --idle-expiry --max-memory --grace "
    "--retries",
    "Sandbox": "--sandbox --image --dockerfile --build-network --run-as --real-root --allow-host "
    "--network --mount --disk",
    "Finding it again": "--name --tag --idempotency-key",
    "General": _GENERAL,
}
_WORKER_OPTIONS = {
    "What it takes": "--name --queue --label",
    "What it offers": "--slots --cpus --memory --gpus --resource --sessions",
    "Isolation": "--run-as --require-sandbox --mount --secrets",
    "Storage": "--workdir --data --cache --image-cache --keep-files --keep --max-data",
    "When it stops": "--burst --drain-timeout --lease",
    "Monitoring": "--heartbeat --metrics --log-format",
    "General": _GENERAL,
}
OPTIONS = {"worker": _WORKER_OPTIONS} | dict.fromkeys(
    ["run", "submit", "map", "ask", "shell", "create", "exec"], _JOB_OPTIONS
)


def arrange(
    found: Mapping[str, T], groups: Mapping[str, Iterable[str]], rest: str
) -> dict[str, list[T]]:
    """What no group names comes last, under the heading `rest`."""
    left = dict(found)
    sections = {
        heading: [left.pop(name) for name in names if name in left]
        for heading, names in groups.items()
    }
    return sections | {rest: [*sections.get(rest, []), *left.values()]}


def write_sections(formatter: click.HelpFormatter, sections: Mapping[str, list[Row]]) -> None:
    """The second column starts at the same place in all of them."""
    width = max(len(term) for rows in sections.values() for term, _ in rows)
    width = min(width, 22)  # A longer term gets a line to itself.
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl([(term.ljust(width), text) for term, text in rows], width)


def show_examples(*examples: str) -> str:
    heading = "Example:" if len(examples) == 1 else "Examples:"
    return "\n  ".join([f"\b\n{heading}", *examples])
