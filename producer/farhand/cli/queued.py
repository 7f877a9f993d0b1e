"""Says why a job has not started."""

from farhand import JobStatus, WorkerStatus


def why_queued(job: JobStatus, workers: list[WorkerStatus]) -> str:
    online = [worker for worker in workers if worker.state != "unreachable"]
    serving = [worker for worker in online if job.queue in worker.queues]
    taking = [worker for worker in serving if worker.state in ("idle", "busy")]
    if not online:
        return "no worker is online (start one with `farhand worker`)"
    if not serving:
        cause = f"no worker serves the queue {job.queue}"
    elif any(worker.state == "suspended" for worker in serving):
        return "the workers are suspended (see `rq resume`)"
    elif not taking:
        cause = f"every worker of the queue {job.queue} is draining"
    else:
        slots = sum(worker.slots for worker in taking)
        cause = f"the queue {job.queue} has {_count(slots, 'slot')}, and other jobs are ahead"
    return f"{cause} ({_count(len(online), 'worker')} online; see `farhand workers`)"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
