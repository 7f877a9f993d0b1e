"""Matches a batch's items with the jobs that an earlier run left under its tag."""

import logging
from collections import defaultdict
from collections.abc import Mapping

from farhand.aio.backend import Backend
from farhand.results.text import show_count, show_pairs
from farhand.submission.plan import Plan, Task
from farhand_protocol.model.states import State

_SUCCEEDED, _UNFINISHED, _TO_RUN_AGAIN = range(3)
_MOST_NAMED = 20

_Ranked = tuple[int, str]  # One of those, and a job's id.

log = logging.getLogger("farhand")


class Earlier:
    """Empty, unless the batch is resumed."""

    def __init__(self) -> None:
        self.kept: dict[int, str] = {}  # By shard: jobs that have succeeded, or still may.
        self.unfinished: list[int] = []
        self.replaced: dict[int, str] = {}
        self.spare: list[str] = []  # Further failures of items that have a job already.
        self.trees: dict[str, str] = {}  # By job: the digest of the files that it was synced from.
        self.reserved: list[str] = []  # Each waits for a client that will never queue it.
        self.batch: str | None = None  # Of jobs that still count toward -j.
        self.last_to_queue: Task | None = None
        self._others: list[_Ranked] = []
        self._without_results: set[str] = set()  # They succeeded, and were then evicted.

    async def find(self, backend: Backend, plan: Plan, tags: Mapping[str, str]) -> None:
        unmoved, jobs = _match_by_number(await self._read(backend, tags), plan)
        listed = set()
        for task in plan.tasks():
            if task.fingerprint in jobs:
                listed.add(task.fingerprint)
            # Each job stands for one item, so an item that is listed twice still runs twice.
            same = unmoved.pop(task.shard, None) or jobs.get(task.fingerprint)
            rank, job_id = same.pop() if same else (None, "")
            if rank in (_SUCCEEDED, _UNFINISHED):
                self.kept[task.shard] = job_id
            else:
                self.last_to_queue = task
            if rank == _UNFINISHED:
                self.unfinished.append(task.shard)
            elif rank == _TO_RUN_AGAIN:
                self.replaced[task.shard] = job_id
        for fingerprint, same in jobs.items():
            for rank, job_id in same:
                if rank == _TO_RUN_AGAIN and fingerprint in listed:
                    self.spare.append(job_id)
                else:
                    self._others.append((rank, job_id))

    def announce(self, plan: Plan, tags: Mapping[str, str]) -> None:
        log.warning(
            "resuming %s: %d succeeded, %d queued or running, %d to queue",
            show_pairs(tags),
            len(self.kept) - len(self.unfinished),
            len(self.unfinished),
            plan.total - len(self.kept),
        )
        if rerun := len(self._without_results.intersection(self.replaced.values())):
            log.warning("%d had succeeded, but run again: their output or files are gone", rerun)
        if self._others:
            count = show_count(len(self._others), "job")
            log.warning("left alone: %s with this tag, but another command or item", count)
        unusable = [job_id for rank, job_id in self._others if rank == _TO_RUN_AGAIN]
        if failed := [job_id for job_id in unusable if job_id not in self._without_results]:
            log.warning(
                "%d of those did not succeed, so `wait` and --after see the tag fail; "
                "to drop them: farhand rm %s",
                len(failed),
                " ".join(failed[:_MOST_NAMED]) + " ..." * (len(failed) > _MOST_NAMED),
            )

    async def _read(
        self, backend: Backend, tags: Mapping[str, str]
    ) -> dict[tuple[str, int], list[_Ranked]]:
        """By fingerprint and number."""
        jobs = defaultdict(list)
        async for ids in backend.store.list_ids(list(State), tags, gone=True):
            for job in await backend.store.batch_members(ids):
                is_unfinished = not job.state.final and not job.is_reserved
                rank = _UNFINISHED if is_unfinished else _TO_RUN_AGAIN
                if job.state == State.SUCCEEDED and job.has_lost_results:
                    self._without_results.add(job.id)
                elif job.state == State.SUCCEEDED:
                    rank = _SUCCEEDED
                jobs[job.fingerprint, job.shard].append((rank, job.id))
                if job.tree_digest:
                    self.trees[job.id] = job.tree_digest
                if is_unfinished:
                    self.batch = self.batch or job.batch
                if job.is_reserved and not job.state.final:
                    self.reserved.append(job.id)
        return jobs


def _match_by_number(
    jobs: dict[tuple[str, int], list[_Ranked]], plan: Plan
) -> tuple[dict[int, list[_Ranked]], dict[str, list[_Ranked]]]:
    """Each item's own job by its number, then the others by fingerprint, with the best last.

    Jobs with one command still differ in FARHAND_SHARD, name and the files that they collect.
    """
    unmoved = {}
    for task in plan.tasks() if jobs else ():
        if same := jobs.get((task.fingerprint, task.shard)):
            same.sort(reverse=True)
            unmoved[task.shard] = [same.pop()]
    others: dict[str, list[_Ranked]] = defaultdict(list)
    for (fingerprint, _), same in jobs.items():
        if same:
            others[fingerprint] += same
    for same in others.values():
        same.sort(reverse=True)
    return unmoved, others
