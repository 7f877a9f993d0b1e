"""Jobs that leave a record in their container, so that a test need not take Farhand's word."""

from collections import Counter

from farhand import Finished
from tests.compose.containers import Container
from tests.support.cluster import gate
from tests.support.waiting import wait_for_output

RECORD = "echo $FARHAND_JOB_ID >>/tmp/starts"
ANNOUNCE = f'{RECORD}; echo "attempt $FARHAND_ATTEMPT on $(hostname)"'
GATED = f"{ANNOUNCE}; {gate('/tmp/$FARHAND_JOB_ID.go')}; echo done"


def host_of(job):
    """The container of the job's first attempt, once that has announced itself."""
    return Container(wait_for_output(job, rb"attempt 1 on (\w+)\n")[1].decode())


def start_on(stack, worker, command=GATED, **options):
    job = stack.fleet.submit(command, on={"worker": worker.name}, **options)
    assert host_of(job) == worker
    return job


def release(job, worker):
    worker.shell(f"touch /tmp/{job.id}.go")


def starts(stack):
    """How often each job's command has started, in all containers together."""
    records = (worker.shell("[ ! -e /tmp/starts ] || cat /tmp/starts") for worker in stack.workers)
    return Counter(job_id for record in records for job_id in record.split())


def outcomes(job):
    return [event.state for event in job.events() if isinstance(event, Finished)]
