"""What a parent means for the jobs that wait for it."""

from typing import NamedTuple

BATCH_PREFIX = "batch="  # Such a parent is a whole batch.
_RQ_ENDED = "finished", "failed", "stopped", "canceled"


class Verdict(NamedTuple):
    has_ended: bool
    failure: str = ""  # Why the jobs that need its success are skipped.


def judge_job(job_id: str, rq_status: str, *, is_running: bool, remembered: str) -> Verdict:
    """`remembered` is the state that is still known of a job that has gone."""
    # RQ calls a job canceled while its processes are still being ended.
    if rq_status and (rq_status not in _RQ_ENDED or is_running):
        return Verdict(False)
    if rq_status == "finished" or (not rq_status and remembered == "succeeded"):
        return Verdict(True)
    how = "did not succeed" if rq_status or remembered else "was removed"
    return Verdict(True, f"it needs job {job_id}, which {how}")


def judge_batch(
    batch: str, *, exists: bool, is_queueing: bool, has_unfinished: bool, failed_job: str
) -> Verdict:
    """A failure counts at once, but not while `map --resume` may still replace that job."""
    if is_queueing:
        return Verdict(False)
    how = f"has job {failed_job} that did not succeed" if exists else "was removed"
    has_failed = failed_job or not exists
    return Verdict(not has_unfinished, f"it needs {batch}, which {how}" if has_failed else "")
