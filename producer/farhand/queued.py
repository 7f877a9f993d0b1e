"""Says why a job has not started."""

from farhand.text import show_count, show_pairs
from farhand_protocol.status import JobStatus, WorkerStatus


def why_queued(job: JobStatus, workers: list[WorkerStatus]) -> str:
    online = [worker for worker in workers if worker.state != "unreachable"]
    serving = [worker for worker in online if job.queue in worker.queues]
    fitting = [worker for worker in serving if job.on.items() <= worker.labels.items()]
    taking = [worker for worker in fitting if worker.state in ("idle", "busy")]
    if not online:
        return "no worker is online (start one with `farhand worker`)"
    if not serving:
        cause = f"no worker serves the queue {job.queue}"
    elif not fitting:
        labels = "label" if len(job.on) == 1 else "labels"
        anywhere = any(job.on.items() <= worker.labels.items() for worker in online)
        scope = f" of the queue {job.queue}" if anywhere else ""
        cause = f"no worker{scope} has the {labels} {show_pairs(job.on)}"
    elif any(worker.state == "suspended" for worker in fitting):
        return "the workers are suspended (see `rq resume`)"
    elif not taking:
        cause = "every worker that could take it is draining"
    else:
        slots = sum(worker.slots for worker in taking)
        cause = f"other jobs are ahead of it for the {show_count(slots, 'slot')} that it could use"
    return f"{cause} ({show_count(len(online), 'worker')} online; see `farhand workers`)"
