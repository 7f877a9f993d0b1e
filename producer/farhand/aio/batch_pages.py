"""Submits a batch's jobs a page at a time, and kills them if it ends early."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.inputs import gather_inputs
from farhand.aio.operations.follow_many import batch_hold
from farhand.aio.operations.questions import for_passwords
from farhand.aio.operations.references import local_path
from farhand.aio.operations.resume import Earlier
from farhand.aio.scope import Scope
from farhand.aio.submit import launch
from farhand.aio.workspaces.create import check_workspaces
from farhand.submission.keywords import JobOptions
from farhand.submission.options import NO_INPUTS, Command, Inputs, as_list
from farhand.submission.plan import Plan, Task
from farhand_protocol.model.errors import RedisFull, RedisUnavailable
from farhand_protocol.model.names import derived_id, new_id
from farhand_protocol.model.spec import to_local
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.submission import Hold, Submission
from farhand_protocol.store.client import PAGE

if TYPE_CHECKING:
    from farhand.submission.tree_digest import TreeDigest

# Gathering the inputs without these sends nothing, and needs no parent to be stored still.
_NOT_COMPARED = "sync", "include", "exclude", "git_depth", "workspace", "after", "after_any"
_ANY_TREE = "0" * 64

Build = Callable[[list[Command], JobOptions, Inputs], list[Submission]]

log = logging.getLogger("farhand")


class BatchPages:
    """Jobs 1 to `submitted` are in Redis. Those of the next page may be, if its submit failed."""

    def __init__(self, backend: Backend, build: Build, plan: Plan, limit: int | None) -> None:
        self.id = new_id()
        self.submitted = 0
        self.is_halted = False
        self.hold: Hold | None = None
        self.earlier = Earlier()
        self._backend = backend
        self._build = build
        self._plan = plan
        self._limit = limit
        self._inputs = NO_INPUTS
        self._tree: TreeDigest | None = None
        self._page: list[Task] = []
        self._reserved: str | None = None
        self._reserved_shard = 0
        self._lease: Scope | None = None
        self._has_warned = self._has_lapsed = False
        # As `update` has left the reserved job. The jobs that are yet to come follow it.
        self._priority: int | None = None
        self._is_held = False

    @property
    def has_more(self) -> bool:
        return self.submitted < self._plan.total and not self.is_halted

    async def digest_tree(self) -> None:
        options = self._plan.options
        if (folder := options.get("sync")) is None:
            return
        from farhand.submission.tree_digest import digest_tree  # Slow to import.

        include, exclude = (
            [local_path(each, name) for each in as_list(options.get(name))]
            for name in ("include", "exclude")
        )
        own = [list(map(to_local, each)) for each in (self._plan.outputs, self._plan.collected)]
        root = local_path(folder, "sync")
        self._tree = await asyncio.to_thread(digest_tree, root, include, exclude, *own)

    async def refuse_changes(self) -> None:
        from farhand.aio.operations.resume_check import refuse_changes  # Slow to import.

        options = self._plan.options
        compared = {name: value for name, value in options.items() if name not in _NOT_COMPARED}
        async with gather_inputs(self._backend, cast("JobOptions", compared)) as inputs:
            if options.get("sync") is not None and options.get("workspace") is None:
                inputs = inputs._replace(tree=_ANY_TREE)

        def build(task: Task) -> Submission:
            return self._build([task.command], task.options, inputs)[0]

        await refuse_changes(self._backend, self._plan, self.earlier, build, self._tree)

    async def prepare(self) -> None:
        options, largest = self._plan.options, self._plan.largest
        if "workspace" in largest.filled:
            workspaces = [
                *dict.fromkeys(each.filled["workspace"] for each in self.tasks_to_queue())
            ]
            await check_workspaces(self._backend, workspaces, options)
            workspaces = workspaces if options.get("sync") is not None else workspaces[:1]
        elif self.earlier.kept and not self.earlier.last_to_queue:
            return
        else:
            workspaces = [options.get("workspace")]
        for name in workspaces:
            async with gather_inputs(self._backend, options | {"workspace": name}) as self._inputs:
                self._submission(largest)

    def rehearse(self) -> None:
        """Check the options as `prepare` does, but for those that name files and jobs."""
        self._submission(self._plan.largest)

    def tasks_to_queue(self, after: int = 0) -> Iterator[Task]:
        return (task for task in self._plan.tasks(after) if task.shard not in self.earlier.kept)

    async def take_over(self) -> None:
        """From the earlier run: end what waits for its client, and set what its first job set."""
        await self._backend.store.kill_tagged(self.earlier.reserved, None)
        await self._remove(self.earlier.spare)
        if 1 in self.earlier.kept and self.earlier.last_to_queue:
            for name, most in (self._plan.options.get("limits") or {}).items():
                if most is not None:
                    await self._backend.store.set_limit(name, most)

    async def clear_failures(self) -> None:
        """Of the items yet to be queued. Until they are, the reserved job stands for them."""
        shards = iter(list(self.earlier.replaced) if self.has_more and self._reserved else ())
        while page := list(islice(shards, PAGE)):
            await self._remove_replaced(page)

    async def reserve_last(self) -> None:
        """Then the batch has an unfinished job until all are in, to be waited for or killed."""
        if not (task := self.earlier.last_to_queue if self.earlier.kept else self._plan.last):
            return
        last = self._reservation(task)
        self._reserved, self._reserved_shard = last.id, task.shard
        await self._backend.store.submit([last])

    def _reservation(self, task: Task) -> Submission:
        """A job that waits until it is submitted again, and is killed if this client dies."""
        job, limits = self._submission(task), self._backend.limits
        if job.record.scope is None:
            self._lease = self._lease or Scope(self._backend, max(limits.hold_timeout, 1))
            job = self._lease.enrol(job)
        return replace(job, record=replace(job.record, reserved=1))

    def _next_to_reserve(self) -> Task | None:
        """The first job after this page, unless a later one is reserved already.

        Without it, a client that died between two pages would leave a batch that looks complete.
        """
        end = self._page[-1].shard
        last = self.earlier.last_to_queue if self.earlier.kept else self._plan.last
        if self._reserved_shard > end or not last or last.shard <= end:
            return None
        return next(self.tasks_to_queue(after=end), None)

    def close(self) -> None:
        if self._lease:
            self._lease.stop_renewing()

    async def submit_page(self) -> dict[str, Task]:
        """Return its jobs by id. Once under way it outlasts trouble: it then returns none."""
        try:
            if await self._was_killed():
                self.is_halted = True
                return {}
            if self._is_held:
                return {}
            self._page = self._page or self._plan.take(PAGE)
            new = [task for task in self._page if task.shard not in self.earlier.kept]
            submissions = [self._submission(task) for task in new]
            responder = for_passwords(self._plan.options.get("on_askpass"))
            ahead = self._next_to_reserve()
            reservations = [self._reservation(ahead)] if ahead else []
            await asyncio.gather(  # In one round trip, and in this order.
                launch(self._backend, submissions, responder, self.hold),
                self._backend.store.submit(reservations),
            )
            if ahead:
                self._reserved, self._reserved_shard = reservations[0].id, ahead.shard
            await self._remove_replaced(task.shard for task in new)
        except (RedisFull, RedisUnavailable) as error:
            if not self.submitted:
                raise
            if not self._has_warned:
                log.warning("the batch waits to submit more: %s", error)
            self._has_warned = True
            return {}
        page, self._page, self.submitted = self._page, [], self._page[-1].shard
        return {self._id_of(task.shard): task for task in page}

    async def halt(self, shards: Iterable[int]) -> list[str]:
        """Submit no more, and kill these. Return the jobs that still have processes."""
        self.is_halted = True
        in_doubt = [task.shard for task in reversed(self._page)]
        reserved = [self._reserved_shard] if self._reserved else []
        taken_over = [each for each in self.earlier.unfinished if each > self.submitted > 0]
        numbers = chain(reserved, reversed(taken_over), in_doubt, shards)
        dying = []
        while page := [self._id_of(shard) for shard in islice(numbers, PAGE)]:
            dying += await self._backend.store.kill_tagged(page, None)
        return dying

    async def _remove_replaced(self, shards: Iterable[int]) -> None:
        """Or the tag would still count a failure that the new job makes good."""
        ids = {shard: job for shard in shards if (job := self.earlier.replaced.get(shard))}
        await self._remove(list(ids.values()))
        for shard in ids:
            del self.earlier.replaced[shard]

    async def _remove(self, job_ids: list[str]) -> None:
        store = self._backend.store
        for job_id in job_ids:  # A client that was killed still holds their output for a while.
            store.hold(job_id, batch_hold(self._backend), release=True)
        await asyncio.gather(*map(store.remove, job_ids))

    def _id_of(self, shard: int) -> str:
        return self.earlier.kept.get(shard) or derived_id(self.id, shard)

    async def _was_killed(self) -> bool:
        if self._reserved is None or self._reserved_shard <= self.submitted:
            return False
        [status] = await self._backend.store.statuses([self._reserved])
        self._has_lapsed |= bool(status and status.reason == "scope_expired" and self._lease)
        if self._has_lapsed:  # This process was stopped or cut off, and has come back.
            await self._backend.store.remove(self._reserved)
            await self.reserve_last()
            self._has_lapsed = False
            return False
        if status is None or status.state.final:
            return True
        self._follow_update(status)
        return False

    def _follow_update(self, reserved: JobStatus) -> None:
        is_held = reserved.reason == "held"
        if is_held and not self._is_held:
            log.warning("the batch is held, and queues its other jobs once it is released")
        self._priority, self._is_held = reserved.priority, is_held

    def _submission(self, task: Task) -> Submission:
        [built] = self._build([task.command], task.options, self._inputs)
        record = replace(
            built.record,
            batch=self.earlier.batch or self.id,
            batch_limit=self._limit,
            shard=task.shard,
            fingerprint=task.fingerprint,
            item=json.dumps(task.label) if task.label else None,
            tree_digest=self._tree.value if self._tree else None,
        )
        if task.route:
            own = [pair for pair in (record.route or "").split("+") if pair.startswith("~")]
            record = replace(record, route="+".join([task.route, *own]))
        if self._priority is not None:
            record = replace(record, priority=self._priority)
        return replace(built, id=derived_id(self.id, task.shard), record=record)
