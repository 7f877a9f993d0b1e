"""The verbs that act on jobs."""

from collections.abc import Awaitable, Callable, Sequence

import click

import farhand
from farhand import State
from farhand.cli.exit_status import OWN_FAILURE
from farhand.cli.options import connect, given_url, job_argument, json_option, pairs_option, verb
from farhand.cli.screen import emit_json, say


@verb("farhand kill --grace 2s $id")
@job_argument("references", nargs=-1)
@pairs_option("--tag", "tags", help="Every job with this tag that has not ended.")
@click.option("--grace", metavar="D", help="The time from TERM to KILL. Default: the job's own.")
@json_option
def kill(
    references: tuple[str, ...], tags: dict[str, str], grace: str | None, as_json: bool
) -> int:
    """End jobs: TERM, then KILL. Returns when all their processes have gone."""
    if bool(references) == bool(tags):
        raise click.UsageError("give either jobs or --tag")
    if tags:
        unfinished = [state for state in State if not state.final]
        # Newest first, so that no queued one takes the slot of one that was just killed.
        references = tuple(job.id for job in connect().jobs(states=unfinished, tags=tags))
    return _for_each(references, lambda job: job.kill(grace), as_json)


@verb("farhand signal $id INT", name="signal")
@job_argument()
@click.argument("name", metavar="SIGNAL")
def send_signal(reference: str, name: str) -> None:
    """Send a signal (INT, sigint, SIGINT or 2) to a job's process group."""
    connect().job(reference).send_signal(name)


@verb("farhand pause $id")
@job_argument("references", nargs=-1, required=True)
def pause(references: tuple[str, ...]) -> int:
    """Stop every process of running jobs. Returns once they all have."""
    return _for_each(references, lambda job: job.pause())


@verb("farhand resume $id")
@job_argument("references", nargs=-1, required=True)
def resume(references: tuple[str, ...]) -> int:
    """Continue paused jobs."""
    return _for_each(references, lambda job: job.resume())


@verb("farhand retry $id && farhand wait $id")
@job_argument("references", nargs=-1, required=True)
@click.option("--force", is_flag=True, help="Also a lost job, which may still be running.")
def retry(references: tuple[str, ...], force: bool) -> int:
    """Queue another attempt of ended jobs."""
    return _for_each(references, lambda job: job.retry(force=force))


@verb("farhand rm $id")
@job_argument("references", nargs=-1, required=True)
def rm(references: tuple[str, ...]) -> int:
    """Delete ended jobs and their output."""
    return _for_each(references, lambda job: job.remove())


def _for_each(
    references: Sequence[str],
    act: Callable[["farhand.AsyncJob"], Awaitable["farhand.JobStatus | None"]],
    as_json: bool = False,
) -> int:
    """Act on all at once. As with kill(1) and rm(1), one that fails does not spare the others."""
    import asyncio

    url = given_url()
    errors: dict[str, None] = {}

    async def act_on(fleet: farhand.AsyncClient, reference: str) -> farhand.JobStatus | None:
        try:
            return await act(await fleet.job(reference))
        except farhand.FarhandError as error:
            errors[str(error)] = None
            return None

    async def act_on_all() -> list[farhand.JobStatus | None]:
        async with farhand.AsyncClient(url) as fleet:
            return await asyncio.gather(*(act_on(fleet, each) for each in references))

    statuses = asyncio.run(act_on_all())
    for error in errors:
        say(error)
    if as_json:
        emit_json([status.to_dict() for status in statuses if status])
    return OWN_FAILURE if errors else 0


VERBS = (kill, send_signal, pause, resume, retry, rm)
