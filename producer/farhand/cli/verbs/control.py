"""The verbs that act on jobs."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import click

import farhand
from farhand import State
from farhand.cli.arguments.common import (
    connect,
    explain_error,
    given_url,
    job_argument,
    json_option,
    no_such_tag,
    pairs_option,
    require_jobs_or_tags,
    single_option,
    verb,
)
from farhand.cli.render.exit_status import OWN_FAILURE
from farhand.cli.render.screen import emit_json, emit_json_array, say
from farhand.results.text import show_count, show_pairs

_AT_ONCE = 2000
_MOST_SUGGESTIONS = 3  # Each reads the newest jobs.


@verb("farhand kill --grace 2s $id")
@job_argument("references", nargs=-1)
@pairs_option("--tag", "tags", help="Every job with this tag that has not ended.")
@click.option("--grace", metavar="D", help="The time from TERM to KILL. Default: the job's own.")
@json_option
def kill(
    references: tuple[str, ...], tags: dict[str, str], grace: str | None, as_json: bool
) -> int:
    """End jobs: TERM, then KILL. Returns when all their processes have gone."""
    require_jobs_or_tags(references, tags)
    if not tags:
        return _for_each(references, lambda job: job.kill(grace), as_json)
    fleet = connect()
    if not (killed := fleet.kill(tags=tags, grace=grace)) and not fleet.jobs(tags=tags, limit=1):
        say(str(no_such_tag(tags)))
    if as_json:
        emit_json([status.to_dict() for status in killed])
    return 0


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


@verb("farhand update --tag $batch --priority 5 -j 20")
@job_argument("references", nargs=-1)
@pairs_option("--tag", "tags", help="Every job with this tag that has not ended.")
@click.option("--priority", type=int, metavar="N", help="Higher goes first.")
@click.option("--hold", is_flag=True, help="Keep them from starting.")
@click.option("--release", is_flag=True, help="Undo --hold.")
@click.option(
    "-j", "--jobs", "concurrency", type=int, metavar="N", help="At most N of a batch at once."
)
@json_option
def update(
    references: tuple[str, ...],
    tags: dict[str, str],
    priority: int | None,
    hold: bool,
    release: bool,
    concurrency: int | None,
    as_json: bool,
) -> int:
    """Change when jobs start: their priority, a hold, or their batch's -j."""
    require_jobs_or_tags(references, tags)
    if hold and release:
        raise click.UsageError("give either --hold or --release, not both")
    held = hold if hold or release else None
    if priority is None and held is None and concurrency is None:
        raise click.UsageError("give --priority, --hold, --release or -j")
    if not tags:
        if concurrency is not None:
            raise click.UsageError("-j is for a whole batch, so give its --tag")
        return _for_each(
            references, lambda job: job.update(priority=priority, hold=held), as_json, in_order=True
        )
    fleet = connect()
    changed = fleet.update(tags=tags, priority=priority, hold=held, concurrency=concurrency)
    if not changed:
        has_ended = f"every job with the tag {show_pairs(tags)} has ended"
        say(has_ended if fleet.jobs(tags=tags, limit=1) else str(no_such_tag(tags)))
    if as_json:
        emit_json_array(status.to_dict() for status in changed)
    return 0


@verb("farhand retry --failed --tag $batch && farhand wait --tag $batch")
@job_argument("references", nargs=-1)
@pairs_option("--tag", "tags", help="Every ended job with this tag.")
@click.option("--failed", is_flag=True, help="Only those that did not succeed.")
@click.option("--force", is_flag=True, help="Also a lost job, which may still be running.")
@single_option("--sync", "sync", metavar="DIR", help="Run it on this tree as it is now.")
@click.option("--dependants", is_flag=True, help="Also the jobs that were skipped for them.")
def retry(
    references: tuple[str, ...],
    tags: dict[str, str],
    failed: bool,
    force: bool,
    sync: str | None,
    dependants: bool,
) -> int:
    """Queue another attempt of ended jobs."""
    import asyncio

    require_jobs_or_tags(references, tags)
    chosen, url = references or _ended(tags, only_failed=failed), given_url()
    if tags and dependants:  # Those that were retried earlier may have left some skipped too.
        earlier = [job for job in connect().jobs(tags=tags) if job.attempt > 1]
    else:
        earlier = []
    errors: dict[str, None] = {}

    async def retry_all() -> list[farhand.JobStatus]:
        async with farhand.AsyncClient(url) as fleet:
            retrial = fleet._retrial(force=force, sync=sync, dependants=dependants)
            retrial.add_parents(earlier)

            async def retry_one(reference: str) -> None:
                try:
                    job = await fleet.job(reference)
                    if (
                        tags
                        or not failed
                        or (status := await job.status()).state != State.SUCCEEDED
                    ):
                        await job._retry_in(retrial)
                    elif dependants:
                        retrial.add_parents([status])
                except farhand.FarhandError as error:
                    errors[str(error)] = None

            # A sync takes time, in which a dependant could overtake its parent.
            step = _AT_ONCE if sync is None else 1
            for start in range(0, len(chosen), step):
                await asyncio.gather(*map(retry_one, chosen[start : start + step]))
            if not dependants:
                return await retrial.left_skipped()
            await retrial.revive()
            return []

    skipped = asyncio.run(retry_all())
    for error in errors:
        say(error)
    if skipped:
        count = show_count(len(skipped), "dependant stays", "dependants stay")
        say(f"{count} skipped; `farhand retry --dependants` revives what was skipped")
    return OWN_FAILURE if errors else 0


@verb("farhand rm $id")
@job_argument("references", nargs=-1)
@pairs_option("--tag", "tags", help="Every ended job with this tag.")
def rm(references: tuple[str, ...], tags: dict[str, str]) -> int:
    """Delete ended jobs, with their output and files."""
    require_jobs_or_tags(references, tags)
    return _for_each(references or _ended(tags, only_failed=False), lambda job: job.remove())


def _ended(tags: dict[str, str], *, only_failed: bool) -> list[str]:
    """Oldest first, so that a parent is queued again before its dependants look at it."""
    states = {each for each in State if each.final} - ({State.SUCCEEDED} if only_failed else set())
    fleet = connect()
    if not (jobs := list(fleet._stream_jobs(states=states, tags=tags, gone=True))):
        if fleet.jobs(tags=tags, limit=1):
            ending = "failed" if only_failed else "ended"
            say(f"no job with the tag {show_pairs(tags)} has {ending}")
        else:
            say(str(no_such_tag(tags)))
    return [job.id for job in reversed(jobs)]


def _for_each(
    references: Sequence[str],
    act: Callable[["farhand.AsyncJob"], Awaitable["farhand.JobStatus | None"]],
    as_json: bool = False,
    *,
    in_order: bool = False,
) -> int:
    """Act on all at once. As with kill(1) and rm(1), one that fails does not spare the others.

    `in_order` takes one after another, oldest first, so that jobs keep their order in a queue.
    """
    import asyncio

    url = given_url()
    errors: dict[str, None] = {}

    async def act_on(fleet: farhand.AsyncClient, reference: str) -> farhand.JobStatus | None:
        try:
            return await act(await fleet.job(reference))
        except farhand.FarhandError as error:
            errors[str(error)] = None
            return None

    async def submitted_at(fleet: farhand.AsyncClient, reference: str) -> float:
        with suppress(farhand.FarhandError):  # Acting on it reports that.
            return (await (await fleet.job(reference)).status()).submitted_at.timestamp()
        return 0

    async def act_on_all() -> list[farhand.JobStatus | None]:
        async with farhand.AsyncClient(url) as fleet:
            if in_order:
                times = {each: await submitted_at(fleet, each) for each in references}
                return [await act_on(fleet, each) for each in sorted(times, key=times.__getitem__)]
            statuses = []
            for start in range(0, len(references), _AT_ONCE):
                page = references[start : start + _AT_ONCE]
                statuses += await asyncio.gather(*(act_on(fleet, each) for each in page))
            return statuses

    statuses = asyncio.run(act_on_all())
    for error in errors:
        say(explain_error(error) if len(errors) <= _MOST_SUGGESTIONS else error)
    if as_json:
        emit_json([status.to_dict() for status in statuses if status])
    return OWN_FAILURE if errors else 0


VERBS = (kill, send_signal, pause, resume, update, retry, rm)
