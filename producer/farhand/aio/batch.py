"""A batch: it keeps a window of jobs in the fleet, and reports their results."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from itertools import takewhile
from typing import Any, NamedTuple

from farhand.aio.backend import Backend
from farhand.aio.batch_pages import BatchPages, Build
from farhand.aio.news import Watch
from farhand.aio.operations.download import check_folder, get_files
from farhand.aio.operations.live_batch import LiveBatch, OnEvent, Step, take_steps
from farhand.aio.operations.wait import (
    Ended,
    fetch_output,
    in_groups,
    oldest_first,
    wait_until_ended,
)
from farhand.aio.operations.whole_output import WholeOutput
from farhand.results.result import BatchResult, Collector
from farhand.submission.plan import Plan, Task
from farhand_protocol.model.errors import FarhandError, InvalidInput, RedisUnavailable
from farhand_protocol.model.names import check_pairs
from farhand_protocol.model.option import parse_switch
from farhand_protocol.model.spec import Word, from_word, to_local
from farhand_protocol.model.states import State
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.units import parse_count
from farhand_protocol.store.client import PAGE
from farhand_protocol.store.records import EndReport
from farhand_protocol.store.replies import job_is_gone

# How many jobs are submitted and not yet reported, unless the fleet has slots for more.
_WINDOW = 2000
_ENDS_THE_BATCH = ("batch_ended", "scope_closed", "scope_expired")

log = logging.getLogger("farhand")


class Running(NamedTuple):
    """The keywords of `batch` that say how its plan is carried out."""

    concurrency: int | None
    on_event: OnEvent | None
    resume: bool
    allow_changes: bool
    dry_run: bool


class AsyncBatch:
    """Get one from `AsyncClient.batch`. `ended` counts results also before they are reported."""

    def __init__(self, backend: Backend, build: Build, plan: Plan, running: Running) -> None:
        concurrency, self._on_event, resume, allow_changes, dry_run = running
        limit = None if concurrency is None else parse_count(concurrency, "-j", 1, 10**6)
        self._backend = backend
        self._pages = BatchPages(backend, build, plan, limit)
        own_tags = check_pairs(plan.options.get("tags") or {}, "tag")
        self._resumes = parse_switch(resume or False, "resume")
        self._is_dry = parse_switch(dry_run or False, "dry_run")
        self._allows_changes = parse_switch(allow_changes or False, "allow_changes")
        if allow_changes and not resume:
            raise InvalidInput("allow_changes (--allow-changes) is for resume (--resume)")
        if resume and "batch" not in own_tags:
            raise InvalidInput("resume (--resume) needs the batch's tag: give --tag batch=NAME")
        self.tags = {"batch": own_tags.get("batch", self._pages.id)}
        plan.options["tags"] = own_tags | self.tags
        self._plan = plan
        self.total = plan.total
        self.ended = 0
        self._window = _WINDOW
        # In order. None once `detach` has begun: from then on any submitted job may be unfinished.
        self._unreported: dict[str, Task] | None = {}
        self._has_reader = self._is_detached = False
        # Unless the batch is detached, one of these sees that no output is lost.
        self._live: LiveBatch | None = None
        self._output: WholeOutput | None = None

    @property
    def submitted(self) -> int:
        return self._pages.submitted

    def commands(self) -> Iterator[dict[str, Any]]:
        """What is queued: `shard`, `item`, `command`, and each option that had a placeholder."""
        for task in self._pages.tasks_to_queue():
            words = ["sh", "-c", task.command] if isinstance(task.command, str) else task.command
            command = [from_word(word, "the command") for word in words]
            yield {"shard": task.shard, "item": task.item, "command": command, **task.filled}

    async def results(
        self,
        *,
        keep_order: bool = False,
        halt_on_error: bool = False,
        out: Word | None = None,
        text: bool = False,
    ) -> AsyncGenerator[BatchResult[Any]]:
        """Yield each job's result once. With `out`, its files go to `out/<shard>` first."""
        async with aclosing(self._steps(keep_order, halt_on_error, out, text)) as groups:
            async for group in groups:
                for result in take_steps(group):
                    yield result

    async def detach(self) -> None:
        """Submit all that is left, and let the jobs outlive the block."""
        self._refuse_if_dry()
        self._unreported = None
        self._stop_following()
        while self._pages.has_more:
            if not await self._pages.submit_page():
                await asyncio.sleep(1)
        self._is_detached = self.submitted == self.total

    def _follow(self) -> None:
        if self._on_event is None:
            self._output = WholeOutput(self._backend, self.tags)
            self._pages.hold = self._output.hold
        else:
            self._live = LiveBatch(self._backend, self._on_event)
            self._pages.hold = self._live.hold

    def _stop_following(self) -> None:
        if reader := self._live or self._output:
            reader.close()
        self._live = self._output = self._pages.hold = None

    def _steps(
        self, keep_order: bool, halt_on_error: bool, out: Word | None, text: bool
    ) -> AsyncGenerator[Sequence[Step]]:
        groups = self._results(keep_order, halt_on_error, out, text)
        return self._live.between(groups) if self._live else groups

    async def _open(self) -> None:
        self._follow()
        if self._resumes or not self._is_dry:
            await self._pages.digest_tree()
        if self._resumes:
            await self._pages.earlier.find(self._backend, self._plan, self.tags)
            if self._pages.earlier.kept and not self._allows_changes:
                await self._pages.refuse_changes()
            self._pages.earlier.announce(self._plan, self.tags)
        if self._is_dry:
            self._pages.rehearse()
            return
        await self._pages.prepare()
        if self.total > _WINDOW:
            slots = sum(worker.slots for worker in await self._backend.store.workers())
            self._window = max(_WINDOW, 2 * slots)
            await self._pages.reserve_last()
        name = self.tags["batch"]  # Only one that was given can be waited for this early.
        async with self._backend.store.queueing(None if name == self._pages.id else name):
            await self._pages.take_over()
            await self._feed()
            await self._pages.clear_failures()

    def _refuse_if_dry(self) -> None:
        if self._is_dry:
            raise InvalidInput("a dry run has no jobs, only `commands`")

    async def _close(self) -> None:
        self._pages.close()
        self._stop_following()
        if not (self._is_detached or self._is_dry) and self.ended < self.total:
            try:
                await wait_until_ended(self._backend, await self._halt())
            except RedisUnavailable as error:
                if self.submitted:
                    log.warning("jobs of batch=%s may still run: %s", self.tags["batch"], error)

    async def _halt(self) -> list[str]:
        # Newest first, so that no queued job takes the slot of one that was just killed.
        if self._unreported is None:
            return await self._pages.halt(range(self.submitted, 0, -1))
        return await self._pages.halt([task.shard for task in reversed(self._unreported.values())])

    async def _feed(self) -> None:
        tasks = self._unreported
        while tasks is not None and self._pages.has_more and len(tasks) + PAGE <= self._window:
            if not (page := await self._pages.submit_page()):
                if self._pages.is_halted:
                    await self._halt()
                return
            tasks |= page
            if self._live:
                self._live.follow(page)
            elif self._output:
                for job_id, task in page.items():
                    self._output.add(job_id, is_held=task.shard not in self._pages.earlier.kept)

    async def _results(
        self, keep_order: bool, halt_on_error: bool, out: Word | None, text: bool
    ) -> AsyncGenerator[list[BatchResult[Any]]]:
        self._refuse_if_dry()
        if self._has_reader or (tasks := self._unreported) is None:
            raise InvalidInput("a batch gives its results once, and none after `detach`")
        self._has_reader = True
        root = None if out is None else check_folder(out)
        ended: dict[str, EndReport] = {}
        # A job stays watched until it is reported, which keeps it from being evicted.
        with self._backend.watcher.watch("settled", []) as watch:
            while tasks or self._pages.has_more:
                await self._feed()
                watch.add(list(takewhile(lambda each: each not in watch.jobs, reversed(tasks))))
                news = await self._next_ends(watch, tasks, ended)
                if not self._pages.is_halted and any(_halts(each, halt_on_error) for each in news):
                    await self._halt()
                ready = takewhile(ended.__contains__, tasks) if keep_order else ended
                for group in in_groups([ended.pop(job_id) for job_id in list(ready)]):
                    results = []
                    for status, output in await self._fetch(group):
                        task = tasks.pop(status.id)
                        results.append(await self._conclude(task, status, output, root, text))
                        watch.drop(status.id, at_once=bool(status.collected))
                    yield results

    async def _fetch(self, group: list[EndReport]) -> list[Ended]:
        if whole := self._output:
            group = [await whole.complete(report) for report in group]
        ended = await fetch_output(self._backend, group, may_be_gone=True)
        if whole:
            for status, _ in ended:
                whole.release(status.id)
        return ended

    async def _next_ends(
        self, watch: Watch, tasks: dict[str, Task], ended: dict[str, EndReport]
    ) -> list[JobStatus]:
        ends = await watch.ends(self._backend.store)
        ends = {job_id: report for job_id, report in ends.items() if job_id not in ended}
        self.ended += len(ends)
        for job_id in [job_id for job_id, report in ends.items() if report is None]:
            log.warning("%s", job_is_gone(job_id))
            del tasks[job_id]
            watch.drop(job_id)
        news = oldest_first(ends.values())
        ended.update((report.status.id, report) for report in news)
        if self._output:
            self._output.note_ends(news)
        return [report.status for report in news]

    async def _conclude(
        self, task: Task, status: JobStatus, output: Collector, root: str | None, text: bool
    ) -> BatchResult[Any]:
        files, error = [], None
        if root and status.collected:
            try:
                files = await get_files(self._backend, status.id, root, str(task.shard))
                error = None if files else "its files are gone: it was retried or removed"
            except FarhandError as failure:
                error = str(failure)
        result, item = output.result(status, text=text, check=False), to_local(task.item)
        return BatchResult(
            **vars(result), item=item, shard=task.shard, files=files, files_error=error
        )


def _halts(status: JobStatus, on_error: bool) -> bool:
    return status.reason in _ENDS_THE_BATCH or (on_error and status.state != State.SUCCEEDED)
