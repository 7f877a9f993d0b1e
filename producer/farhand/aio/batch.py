"""Feeds a batch's jobs to the fleet a window at a time, and reports their results."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from itertools import chain, islice, takewhile
from typing import Any

from msgspec.structs import replace

from farhand.aio.answering import for_passwords
from farhand.aio.backend import Backend
from farhand.aio.getting import check_folder, get_files
from farhand.aio.inputs import gather_inputs
from farhand.aio.launching import launch
from farhand.aio.waiting import fetch_output, in_groups, wait_until_ended
from farhand.options import NO_INPUTS, Command, Inputs, JobOptions
from farhand.plan import Plan, Task
from farhand.result import BatchResult
from farhand_protocol.errors import InvalidInput, RedisFull, RedisUnavailable
from farhand_protocol.link import FOREVER
from farhand_protocol.names import check_pairs, derived_id, new_id
from farhand_protocol.spec import Word, to_bytes
from farhand_protocol.states import State
from farhand_protocol.status import JobStatus
from farhand_protocol.store.producer import PAGE, job_is_gone
from farhand_protocol.submission import Submission
from farhand_protocol.units import parse_count

Build = Callable[[list[Command], JobOptions, Inputs], list[Submission]]

# How many jobs are submitted and not yet reported, unless the fleet has slots for more.
_WINDOW = 2000
_ENDS_THE_BATCH = ("batch_ended", "scope_closed", "scope_expired")

log = logging.getLogger("farhand")


class AsyncBatch:
    """Get one from `AsyncClient.batch`. `ended` counts results also before they are reported."""

    def __init__(self, backend: Backend, build: Build, plan: Plan, concurrency: int | None) -> None:
        self._backend = backend
        self._build = build
        self._plan = plan
        self._id = new_id()
        self._limit = None if concurrency is None else parse_count(concurrency, "-j", 1, 10**6)
        own_tags = check_pairs(plan.options.get("tags") or {}, "tag")
        self.tags = {"batch": own_tags.get("batch", self._id)}
        plan.options["tags"] = own_tags | self.tags
        self.total = plan.total
        self.submitted = self.ended = self._forgotten = 0
        self._inputs = NO_INPUTS
        self._window = _WINDOW
        self._unsent: list[Task] = []
        self._unreported: dict[str, Task] = {}
        self._is_halted = self._is_detached = self._has_reader = self._has_warned = False

    async def results(
        self,
        *,
        keep_order: bool = False,
        halt_on_error: bool = False,
        out: Word | None = None,
        text: bool = False,
    ) -> AsyncGenerator[BatchResult[Any]]:
        """Yield each job's result once. With `out`, its files go to `out/<shard>` first."""
        async with aclosing(self._results(keep_order, halt_on_error, out, text)) as groups:
            async for group in groups:
                for result in group:
                    yield result

    async def detach(self) -> None:
        """Submit all that is left, and let the jobs outlive the block."""
        self._has_reader = True
        while self._has_more:
            self._unreported, self._forgotten = {}, self.submitted
            if not await self._submit_page():
                await asyncio.sleep(1)
        self._is_detached = True

    @property
    def _has_more(self) -> bool:
        return self.submitted < self.total and not self._is_halted

    async def _open(self) -> None:
        async with gather_inputs(self._backend, self._plan.options) as self._inputs:
            self._submission(self._plan.largest)
        if self.total > _WINDOW:
            slots = sum(worker.slots for worker in await self._backend.store.workers())
            self._window = max(_WINDOW, 2 * slots)
        await self._feed()

    async def _close(self) -> None:
        if not self._is_detached and self.ended < self.submitted + len(self._unsent):
            try:
                await wait_until_ended(self._backend, await self._halt())
            except RedisUnavailable as error:
                if self.submitted:
                    log.warning("jobs of batch=%s may still run: %s", self.tags["batch"], error)

    async def _halt(self) -> list[str]:
        """Return the jobs that may not have gone yet."""
        self._is_halted = True
        # Newest first, so that no queued job takes the slot of one that was just killed.
        forgotten = (derived_id(self._id, n) for n in range(self._forgotten, 0, -1))
        unsent = (derived_id(self._id, task.shard) for task in reversed(self._unsent))
        job_ids, dying = chain(unsent, list(reversed(self._unreported)), forgotten), []
        while page := list(islice(job_ids, PAGE)):
            dying += await self._backend.store.kill_tagged(page, None)
        return dying

    async def _feed(self) -> None:
        while self._has_more and len(self._unreported) + PAGE <= self._window:
            if not await self._submit_page():
                return

    async def _submit_page(self) -> bool:
        """Once the batch is under way it outlasts trouble: the same page is sent again."""
        self._unsent = self._unsent or self._plan.take(PAGE)
        submissions = [self._submission(task) for task in self._unsent]
        try:
            await launch(
                self._backend, submissions, for_passwords(self._plan.options.get("on_askpass"))
            )
        except (RedisFull, RedisUnavailable) as error:
            if not self.submitted:
                raise
            if not self._has_warned:
                log.warning("the batch waits to submit more: %s", error)
            self._has_warned = True
            return False
        self._unreported |= zip((each.id for each in submissions), self._unsent, strict=True)
        self.submitted, self._unsent = self._unsent[-1].shard, []
        return True

    def _submission(self, task: Task) -> Submission:
        [built] = self._build([task.command], task.options, self._inputs)
        record = replace(built.record, batch=self._id, batch_limit=self._limit, shard=task.shard)
        return replace(built, id=derived_id(self._id, task.shard), record=record)

    async def _results(
        self, keep_order: bool, halt_on_error: bool, out: Word | None, text: bool
    ) -> AsyncGenerator[list[BatchResult[Any]]]:
        if self._has_reader:
            raise InvalidInput("a batch gives its results once, and none after `detach`")
        self._has_reader = True
        root = None if out is None else check_folder(out)
        ended: dict[str, JobStatus] = {}
        # A job stays watched until it is reported, which keeps it from being evicted.
        with self._backend.watcher.watch("settled", []) as watch:
            while self._unreported or self._has_more:
                await self._feed()
                fresh = takewhile(lambda each: each not in watch.jobs, reversed(self._unreported))
                watch.add(list(fresh))
                news = await self._ends_among([i for i in await watch.stirred() if i not in ended])
                ended |= {status.id: status for status in news}
                self.ended += len(news)
                if not self._is_halted and any(_halts(each, halt_on_error) for each in news):
                    await self._halt()
                ready = takewhile(ended.__contains__, self._unreported) if keep_order else ended
                for group in in_groups([ended.pop(job_id) for job_id in list(ready)]):
                    results = await self._conclude(group, root, text)
                    for status in group:
                        watch.drop(status.id)
                    yield results

    async def _ends_among(self, job_ids: list[str]) -> list[JobStatus]:
        statuses = await self._backend.store.statuses(job_ids, FOREVER)
        if None in statuses:
            raise job_is_gone(job_ids[statuses.index(None)])
        return sorted(
            (status for status in statuses if status and status.state.final),
            key=lambda status: status.finished_at or status.submitted_at,
        )

    async def _conclude(
        self, group: list[JobStatus], root: str | None, text: bool
    ) -> list[BatchResult[Any]]:
        results = []
        for status, collector in await fetch_output(self._backend, group):
            task, files = self._unreported.pop(status.id), []
            if root and status.collected:
                files = await get_files(self._backend, status.id, root, str(task.shard))
            result, item = collector.result(status, text=text, check=False), to_bytes(task.item)
            results.append(
                BatchResult(**vars(result), item=os.fsdecode(item), shard=task.shard, files=files)
            )
        return results


def _halts(status: JobStatus, on_error: bool) -> bool:
    return status.reason in _ENDS_THE_BATCH or (on_error and status.state != State.SUCCEEDED)
