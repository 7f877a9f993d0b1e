"""The verbs that look at jobs and change nothing."""

import os
from itertools import islice
from typing import Any

import click

import farhand
from farhand import State
from farhand.cli.arguments.common import (
    completer,
    connect,
    job_argument,
    json_option,
    pairs_option,
    require_jobs_or_tags,
    verb,
)
from farhand.cli.render.exit_status import TIMED_OUT, exit_status, explain
from farhand.cli.render.screen import (
    STDOUT,
    emit_fields,
    emit_json,
    emit_json_array,
    emit_line,
    emit_table,
    say,
    show_age,
)
from farhand.results.text import (
    format_duration,
    format_size,
    show_command,
    show_needs,
    show_pairs,
)

_ROWS_ON_A_TERMINAL = 100


@verb("farhand wait --timeout 1h $id")
@job_argument("references", nargs=-1)
@pairs_option("--tag", "tags", help="Every job with this tag.")
@click.option("--any", "first_only", is_flag=True, help="Return when one has ended.")
@click.option("--timeout", metavar="D", help="Give up after this long, with status 124.")
@json_option
def wait(
    references: tuple[str, ...],
    tags: dict[str, str],
    first_only: bool,
    timeout: str | None,
    as_json: bool,
) -> int:
    """Wait for jobs to end, and exit with the highest of their statuses. Never kills."""
    from farhand.cli.verbs.rejoin import TaggedJobs, wait_for_batch

    require_jobs_or_tags(references, tags)
    fleet = connect()
    ended = []
    jobs = [fleet.job(reference) for reference in references]
    has_summary = tags and not first_only
    try:
        if has_summary:
            results = wait_for_batch(fleet, tags, timeout)
        elif tags:
            results = TaggedJobs(fleet, tags).ends(timeout, output=False)
        else:
            results = fleet.as_completed(jobs, timeout, output=False)
        for result in results:
            ended.append(result.status)
            if not has_summary and (explanation := explain(result.status)):
                say(explanation)
            if first_only:
                break
    except farhand.WaitTimeout as error:
        say(str(error))
        return TIMED_OUT
    finally:
        if as_json:
            emit_json([status.to_dict() for status in ended])
    if first_only and not as_json:
        emit_line(ended[0].id)
    return max(map(exit_status, ended))


@verb("farhand logs -f --tail 20 $id")
@job_argument(required=False)
@pairs_option("--tag", "tags", help="Every job with this tag, each line behind its job's number.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Start N lines before the end.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Default: the latest.")
def logs(
    reference: str | None, tags: dict[str, str], follow: bool, tail: int | None, attempt: int | None
) -> int:
    """Print a job's stdout to stdout, and its stderr to stderr. Exit with 125 on a gap."""
    from farhand.cli.verbs.logs import print_logs, print_tagged_logs

    require_jobs_or_tags(reference is not None, tags)
    if reference is None:
        if attempt is not None:
            raise click.UsageError("--attempt is for one job, not for --tag")
        return print_tagged_logs(connect(), tags, follow=follow, tail=tail)
    return print_logs(connect().job(reference), follow=follow, tail=tail, attempt=attempt)


@verb("farhand events -f $id | jq .type")
@job_argument()
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--since", metavar="CURSOR", help="Start after the event that has this cursor.")
@click.option("--json", is_flag=True, expose_value=False, help="Events are always JSON.")
def events(reference: str, follow: bool, since: str | None) -> None:
    """Print a job's events, one JSON object a line."""
    for event in connect().job(reference).events(since=since, follow=follow):
        emit_json(event.to_dict())


@verb("farhand ps -a --tag team=web")
@click.option("-a", "--all", "everything", is_flag=True, help="Ended jobs too.")
@click.option(
    "--state",
    "states",
    type=click.Choice([state.value for state in State]),
    metavar="STATE",
    multiple=True,
    help="Only jobs in this state.",
)
@pairs_option("--tag", "tags", help="Only jobs with this tag.")
@click.option("--user", metavar="USER", help="Only this user's jobs.")
@click.option(
    "--worker",
    metavar="NAME",
    shell_complete=completer("worker"),
    help="Only jobs whose latest attempt is on this worker.",
)
@click.option("--name", metavar="NAME", help="Only jobs with this name.")
@click.option("--since", metavar="D", help="Only jobs submitted in the last D.")
@click.option(
    "--session",
    metavar="KEY",
    shell_complete=completer("session"),
    help="Only this session's turns and processes.",
)
@click.option(
    "-w",
    "--workspace",
    metavar="NAME",
    shell_complete=completer("workspace"),
    help="Only jobs in this workspace.",
)
@click.option("-n", "--limit", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@json_option
def ps(
    everything: bool, states: tuple[str, ...], limit: int | None, as_json: bool, **filters: Any
) -> None:
    """List the jobs that have not ended, newest first."""
    wanted = states or [state for state in State if everything or not state.final]
    screenful = limit is None and not as_json and os.isatty(STDOUT)
    jobs = connect()._stream_jobs(
        states=wanted, limit=_ROWS_ON_A_TERMINAL + 1 if screenful else limit, **filters
    )
    if as_json:
        return emit_json_array(job.to_dict() for job in jobs)
    shown = islice(jobs, _ROWS_ON_A_TERMINAL if screenful else None)
    header = "ID", "NAME", "STATE", "EXIT", "AGE", "WORKER", "COMMAND"
    emit_table(header, map(_row, shown), spare=("WORKER", "AGE"))
    if next(jobs, None):
        say(f"these are the newest {_ROWS_ON_A_TERMINAL}; -n shows more")
    return None


def _row(job: "farhand.JobStatus") -> tuple[object, ...]:
    ending, age = job.signal or job.exit_code, show_age(job.submitted_at)
    return job.id, job.name, job.state, ending, age, job.worker, show_command(job.command)


@verb("farhand show $id --json")
@job_argument()
@json_option
def show(reference: str, as_json: bool) -> None:
    """Print everything about a job but its output and variables."""
    job = connect().job(reference).status()
    if as_json:
        emit_json(job.to_dict())
    else:
        emit_fields(job.to_dict() | _readable_fields(job))


def _readable_fields(job: "farhand.JobStatus") -> dict[str, object]:
    return {
        "command": show_command(job.command),
        "tags": show_pairs(job.tags),
        "on": show_pairs(job.on),
        "after": ",".join(job.after),
        "after_any": ",".join(job.after_any),
        "resources": show_needs(job.resources),
        "limits": ",".join(job.limits),
        "elapsed": None if job.elapsed is None else format_duration(job.elapsed),
        "cpu_seconds": None if job.cpu_seconds is None else f"{job.cpu_seconds:.2f}",
        "max_rss": None if job.max_rss is None else format_size(job.max_rss),
    }


VERBS = (wait, logs, events, ps, show)
