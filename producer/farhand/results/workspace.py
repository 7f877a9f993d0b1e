"""Says what a job's workspace has to do with its wait. No I/O."""

from farhand.results.fit import Demand, could_take, missing_ability, pointer_to_workers
from farhand.results.text import show_amount, show_list, show_needs, show_pairs
from farhand_protocol.model.status import WorkerStatus
from farhand_protocol.store.workspaces import StoredWorkspace


def why_workspace_holds(
    demand: Demand, space: StoredWorkspace, workers: list[WorkerStatus]
) -> str | None:
    """None if the job only waits for the workspace's worker, as any other would."""
    status, subject = space.status, f"its workspace {space.status.name}"
    online = [each for each in workers if each.state != "unreachable"]
    if status.state == "creating":
        return f"{subject} is being created"
    if status.state == "failed":
        return f"{subject} cannot be used, so it will fail: {status.message}"
    if status.state == "unreachable":
        return (
            f"{subject} is on worker {status.worker}, which is not online; "
            "start a worker with its --data"
        ) + (", or it moves after its --move-after" if status.checkpointed_at else "")
    if worker := next((each for each in online if each.id == space.worker_id), None):
        lack = _what_it_lacks(demand, worker)
        return lack and f"{subject} is on worker {worker.name}, which {lack}"
    if any(could_take(demand, each) and each.state in ("idle", "busy") for each in online):
        return (
            f"{subject} has no worker: none that could take it keeps workspaces, which needs "
            f"a folder for --data {pointer_to_workers(online)}"
        )
    return None


def _what_it_lacks(demand: Demand, worker: WorkerStatus) -> str | None:
    if demand.queue not in worker.queues:
        return f"does not serve the queue {demand.queue}"
    if labels := {k: v for k, v in demand.on.items() if worker.labels.get(k) != v}:
        return f"is not labelled {show_pairs(labels)}"
    if lack := missing_ability(demand, worker):
        return lack
    lacks = [
        f"it needs {show_needs({name: amount})}, and that offers {show_amount(name, offered)}"
        for name, amount in demand.resources.items()
        if amount > (offered := worker.offered.get(name, 0))
    ]
    if lacks:
        return f"is too small: {show_list(lacks)}"
    return "is draining" if worker.state == "draining" else None
