"""The verb that fetches the files of ended jobs."""

from pathlib import Path

import farhand
from farhand import State
from farhand.cli.arguments.common import (
    connect,
    job_argument,
    json_option,
    no_such_tag,
    pairs_option,
    require_jobs_or_tags,
    verb,
)
from farhand.cli.arguments.job_options import out_option
from farhand.cli.render.exit_status import OWN_FAILURE
from farhand.cli.render.screen import emit, emit_json, say
from farhand.results.text import printable, show_count, show_pairs

_MOST_NAMED = 20


@verb("farhand get $id --out results")
@job_argument(required=False)
@pairs_option("--tag", "tags", help="Every job with this tag, each into a folder of its own.")
@out_option
@json_option
def get(reference: str | None, tags: dict[str, str], out: str | None, as_json: bool) -> int:
    """Write the files that a job collected, or else those that it made, and list them."""
    require_jobs_or_tags(reference is not None, tags)
    fleet, root = connect(), "." if out is None else out
    if reference is None:
        paths, problems = _get_tagged(fleet, tags, root)
    else:
        paths, problems = fleet.job(reference).get(root), []
    for problem in problems:
        say(problem)
    if not (paths or problems):
        say("no files were collected")
    if as_json:
        emit_json([str(path) for path in paths])
    else:
        emit("".join(printable(str(path)) + "\n" for path in paths))
    return OWN_FAILURE if problems else 0


def _get_tagged(
    fleet: "farhand.Client", tags: dict[str, str], root: str
) -> tuple[list[Path], list[str]]:
    """One job whose files are missing keeps no other's back."""
    if not (tagged := list(fleet._stream_jobs(tags=tags, gone=True))):
        raise no_such_tag(tags)
    # A job that failed may have lost its files, which only `get` can tell.
    jobs = [
        job
        for job in reversed(tagged)
        if job.state.final and (job.collected or job.kept or job.message or job.state == State.LOST)
    ]
    with_files = [job for job in jobs if job.collected or job.kept]
    numbered = len({job.shard for job in with_files} - {None}) == len(with_files)
    paths, errors = [], []
    for job in jobs:
        try:
            paths += fleet.job(job.id).get(root, str(job.shard) if numbered else job.id)
        except (farhand.InvalidInput, farhand.RedisUnavailable):
            raise
        except farhand.FarhandError as error:
            errors.append(str(error))
    problems, tag = errors[:_MOST_NAMED], show_pairs(tags)
    if errors:
        problems.append(f"files of {len(errors)} of the {len(tagged)} jobs with {tag} are missing")
    if unended := sum(not job.state.final for job in tagged):
        count = show_count(unended, "job has", "jobs have")
        problems.append(
            f"with the tag {tag}, {count} not ended; `farhand wait --tag` waits for them"
        )
    elif not (paths or errors) and all(job.gone for job in tagged):
        problems.append(f"every job with the tag {tag} has been evicted or has expired")
    return paths, problems


VERBS = (get,)
