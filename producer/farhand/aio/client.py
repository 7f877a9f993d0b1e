"""The asynchronous client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, closing
from copy import copy
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.batch import AsyncBatch, Running
from farhand.aio.feed import feed_and_read
from farhand.aio.inputs import gather_inputs, sync_workspace
from farhand.aio.job import AsyncJob, input_bytes
from farhand.aio.operations.doctor import Check, examine
from farhand.aio.operations.download import check_folder
from farhand.aio.operations.each_worker import plan_for_each_worker
from farhand.aio.operations.limits import remove_limit, set_limit
from farhand.aio.operations.live_batch import OnEvent
from farhand.aio.operations.overview import read_overview
from farhand.aio.operations.questions import for_passwords
from farhand.aio.operations.retry import Retrial
from farhand.aio.operations.select import Selection, job_pages, kill_tagged, wait_tagged
from farhand.aio.operations.steering import tagged_keys
from farhand.aio.operations.update import check_change, update_tagged
from farhand.aio.operations.usage import add_up_usage
from farhand.aio.operations.wait import refuse_held, wait_for_ends
from farhand.aio.scope import Scope
from farhand.aio.session import AsyncSession, AsyncShell
from farhand.aio.submit import launch, launch_command
from farhand.aio.workspace import AsyncWorkspace
from farhand.aio.workspaces.beside import AsyncBeside
from farhand.aio.workspaces.checkpoint import remove_snapshot
from farhand.aio.workspaces.create import Recipe, get_or_create
from farhand.results.overview import BatchProgress
from farhand.results.result import Result
from farhand.results.usage import Usage
from farhand.submission.config import choose_url
from farhand.submission.keywords import (
    HasId,
    JobOptions,
    RunOptions,
    SessionOptions,
    ShellOptions,
    WorkspaceOptions,
)
from farhand.submission.options import (
    Command,
    Inputs,
    anchor,
    build_submissions,
    check_list,
    ids_of,
    refuse_unknown,
)
from farhand.submission.placeholders import Braces
from farhand.submission.plan import Plan
from farhand.submission.rows import Item
from farhand.submission.sessions import define_agent, define_shell
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import check_pairs, check_reference, check_text, new_id
from farhand_protocol.model.option import parse_switch
from farhand_protocol.model.spec import Word
from farhand_protocol.model.states import State
from farhand_protocol.model.status import (
    JobStatus,
    LimitStatus,
    QueueStatus,
    SessionStatus,
    SnapshotStatus,
    StoreStatus,
    WorkerStatus,
    WorkspaceStatus,
)
from farhand_protocol.model.submission import Submission
from farhand_protocol.model.units import Duration, Size
from farhand_protocol.store.lanes import queue_statuses


class AsyncClient(AsyncBeside):
    """Uses `url` or the named `fleet`, else FARHAND_URL, else the local cluster. For one loop."""

    def __init__(self, url: str | None = None, *, fleet: str | None = None) -> None:
        self._backend = Backend(choose_url(url, fleet))
        self._backend.sync_workspace = partial(sync_workspace, self._backend)
        self._scope: Scope | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Jobs go on."""
        if not self._scope:  # A scope shares its client's.
            await self._backend.close()

    @asynccontextmanager
    async def scope(self, *, lease: Duration = 30) -> AsyncIterator["AsyncClient"]:
        """Give a client whose jobs are killed when the block ends, or `lease` after we die."""
        scope = Scope(self._backend, lease)
        try:
            yield self._within(scope)
        finally:
            await scope.close()

    @overload
    async def run(
        self, command: Command, *, text: Literal[False] = False, **options: Unpack[RunOptions]
    ) -> Result[bytes]: ...
    @overload
    async def run(
        self, command: Command, *, text: Literal[True], **options: Unpack[RunOptions]
    ) -> Result[str]: ...
    async def run(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        text: bool = False,
        check: bool = False,
        out: Word | None = None,
        **options: Unpack[JobOptions],
    ) -> Result[Any]:
        """Run a command and return all of its output. Cancelling this kills the job."""
        raw = input_bytes(b"" if input is None else input)
        root = None if out is None else check_folder(out)
        if input is not None:
            options["stdin"] = True
        async with self._stream(command, True, **options) as job:
            data = raw if options.get("stdin") is True else None
            read = partial(job._wait, None, output=True)
            status, collector = await feed_and_read(job, data, read)
            if root and status.collected:  # While it is held, so that `rm` cannot come between.
                await job._get_collected(root)
        return collector.result(status, text=text, check=check)

    @asynccontextmanager
    async def stream(
        self, command: Command, *, max_unread: Size | None = None, **options: Unpack[JobOptions]
    ) -> AsyncIterator[AsyncJob]:
        """Start a job whose `events` lose no output: it is slowed to the pace of their reader.

        Leaving the block kills the job if it has not ended.
        """
        async with self._stream(command, False, max_unread=max_unread, **options) as job:
            yield job

    async def submit(self, command: Command, **options: Unpack[JobOptions]) -> AsyncJob:
        """Queue a command: a string is shell text, and a list is argv."""
        [job] = await self._submit(await self._prepare([command], options), options)
        return job

    async def map(
        self, commands: Iterable[Command], **options: Unpack[JobOptions]
    ) -> list[AsyncJob]:
        """Queue many commands. All are checked before the first is stored."""
        commands = check_list(commands, "map", "commands")
        if options.get("idempotency_key") is not None:
            raise InvalidInput("an idempotency key names one job, so map cannot take one")
        submissions = await self._prepare(commands, options)
        if len(submissions) > 1:
            submissions = _as_one_batch(submissions)
        # Each job goes in front of the one before it, so the last must go first.
        step = -1 if options.get("front") else 1
        batch = (options.get("tags") or {}).get("batch") if submissions else None
        async with self._backend.store.queueing(batch):
            return (await self._submit(submissions[::step], options))[::step]

    def batch(
        self,
        command: Command | None,
        items: Iterable[Item] | None = None,
        *,
        shards: int | None = None,
        concurrency: int | None = None,
        each_worker: bool = False,
        on_event: OnEvent | None = None,
        path_parts: bool = False,
        fill: str | Sequence[str] | None = None,
        literal: str | Sequence[str] | None = None,
        resume: bool = False,
        allow_changes: bool = False,
        outputs: Word | Sequence[Word] | None = None,
        dry_run: bool = False,
        **options: Unpack[JobOptions],
    ) -> AbstractAsyncContextManager[AsyncBatch]:
        """Run a command for each item, shard or worker. Leaving the block kills what is left."""
        braces = Braces(fill, literal, path_parts)
        make_plan = partial(Plan, command, braces=braces, outputs=outputs)
        running = Running(concurrency, on_event, resume, allow_changes, dry_run)
        if not each_worker:
            return self._run_plan(make_plan(items, shards, options), running)
        if items is not None or shards is not None:
            raise InvalidInput("with each_worker (--each-worker) a batch takes no items or shards")
        if path_parts:
            raise InvalidInput("path_parts (--path-parts) is for items, and a worker is no path")
        return self._run_on_each_worker(command, options, make_plan, running)

    @overload
    def as_completed(
        self,
        jobs: Iterable[HasId],
        timeout: Duration | None = None,
        *,
        text: Literal[False] = False,
        check: bool = False,
        output: bool = True,
    ) -> AsyncGenerator[Result[bytes]]: ...
    @overload
    def as_completed(
        self,
        jobs: Iterable[HasId],
        timeout: Duration | None = None,
        *,
        text: Literal[True],
        check: bool = False,
        output: bool = True,
    ) -> AsyncGenerator[Result[str]]: ...
    async def as_completed(
        self,
        jobs: Iterable[HasId],
        timeout: Duration | None = None,
        *,
        text: bool = False,
        check: bool = False,
        output: bool = True,
    ) -> AsyncGenerator[Result[Any]]:
        """Yield each job's result once, as it ends. `timeout` covers them all. Never kills."""
        job_ids = refuse_held(self._backend, ids_of(jobs))
        ends = wait_for_ends(self._backend, job_ids, timeout, output=output)
        async with aclosing(ends):
            async for group in ends:
                for status, collector in group:
                    yield collector.result(status, text=text, check=check)

    async def job(self, reference: str) -> AsyncJob:
        """Find a job by its id, else its name (the newest), else a prefix of its id."""
        job_id = await self._backend.store.resolve(check_reference(reference))
        return AsyncJob(self._backend, job_id)

    async def jobs(
        self,
        *,
        states: Iterable[str] | None = None,
        tags: Mapping[str, str] | None = None,
        limit: int | None = None,
        user: str | None = None,
        worker: str | None = None,
        name: str | None = None,
        since: Duration | None = None,
        session: str | None = None,
        workspace: str | None = None,
    ) -> list[JobStatus]:
        """The jobs in any of `states` that match all else that is given, newest first."""
        selection = Selection(states, tags, limit, user, worker, name, since, session, workspace)
        return [job async for page in job_pages(self._backend, selection) for job in page]

    async def kill(
        self, *, tags: Mapping[str, str], grace: Duration | None = None
    ) -> list[JobStatus]:
        """Kill the unfinished jobs that have all of `tags`. Returns when they have all gone."""
        return await kill_tagged(self._backend, tags, grace)

    async def wait(
        self, *, tags: Mapping[str, str], timeout: Duration | None = None
    ) -> list[JobStatus]:
        """Wait for all jobs with all of `tags`, at the cost of one. Returns them as they ended."""
        return await wait_tagged(self._backend, tags, timeout)

    async def update(
        self,
        *,
        tags: Mapping[str, str],
        priority: int | None = None,
        hold: bool | None = None,
        concurrency: int | None = None,
    ) -> list[JobStatus]:
        """Change the unfinished jobs with all of `tags`. Returns those changed, oldest first."""
        return await update_tagged(self._backend, tags, check_change(priority, hold, concurrency))

    async def usage(
        self,
        *,
        since: Duration | None = None,
        tags: Mapping[str, str] | None = None,
        by: str = "user",
    ) -> list[Usage]:
        """What the stored jobs have used, by `user`, `queue`, `worker` or `tag:KEY`."""
        return await add_up_usage(self._backend, since, tags, by)

    async def limits(self) -> list[LimitStatus]:
        """Every limit, with how many jobs hold a unit of it."""
        return await self._backend.store.limits()

    async def set_limit(self, name: str, n: int) -> LimitStatus:
        """Let at most `n` jobs that name this limit run at once. Those that run go on."""
        return await set_limit(self._backend, name, n)

    async def remove_limit(self, name: str) -> LimitStatus:
        """Jobs that wait for it may then start. Returns it as it was."""
        return await remove_limit(self._backend, name)

    async def store(self) -> StoreStatus:
        """Where the fleet keeps large data, and how much. `url` is None if Redis has it all."""
        return await self._backend.store.archives.setting.status()

    async def set_store(self, url: str, *, force: bool = False) -> StoreStatus:
        """Keep large data at file:///shared/folder or s3://bucket/prefix.

        It is refused while the old store holds data that `url` lacks, unless `force` gives that up.
        """
        await self._backend.store.archives.setting.change(url, force=force)
        return await self.store()

    def session(
        self, key: str, command: Sequence[Word] | None = None, **options: Unpack[SessionOptions]
    ) -> AsyncSession:
        """An agent that stays warm between turns. Once it has had a turn, the key is enough."""
        return AsyncSession(self._backend, self._scope, define_agent(key, command, options))

    def shell(self, key: str, **options: Unpack[ShellOptions]) -> AsyncShell:
        """A bash that keeps its directory, variables and functions between commands."""
        return AsyncShell(self._backend, self._scope, define_shell(key, options))

    async def sessions(self) -> list[SessionStatus]:
        """Agents and shells, those with a process first."""
        return await self._backend.store.sessions.read()

    async def close_sessions(self, *, tags: Mapping[str, str]) -> list[str]:
        """Close the sessions that have a turn with these tags, and return their keys."""
        if not tags:
            raise InvalidInput("give at least one tag, or this would close every session")
        keys = await tagged_keys(self._backend, Selection(tags=tags))
        await asyncio.gather(*(self.session(key).close() for key in keys))
        return keys

    async def workspace(
        self,
        name: str,
        *,
        sync: Word | None = None,
        setup: str | None = None,
        queue: str | None = None,
        on: Mapping[str, str] | None = None,
        env: Mapping[str, Word] | None = None,
        git_depth: int | str | None = None,
        include: Word | Sequence[Word] | None = None,
        exclude: Word | Sequence[Word] | None = None,
        idle_expiry: Duration | None = None,
        move_after: Duration | None = None,
        source: str | None = None,
        tags: Mapping[str, str] | None = None,
        require_whole: bool = False,
        **options: Unpack[WorkspaceOptions],
    ) -> AsyncWorkspace:
        """Get a workspace that is ready, or create it. One that exists must fit the options."""
        refuse_unknown(options, WorkspaceOptions.__optional_keys__, "workspace")
        recipe = Recipe(
            anchor(sync),
            setup,
            queue,
            on,
            env,
            git_depth,
            include,
            exclude,
            idle_expiry,
            move_after,
            source,
            tags,
            needs_whole=parse_switch(require_whole, "require_whole"),
            isolation=options,
        )
        space = AsyncWorkspace(self, name, recipe)
        await get_or_create(self._backend, name, recipe)
        return space

    async def workspaces(
        self, *, user: str | None = None, tags: Mapping[str, str] | None = None
    ) -> list[WorkspaceStatus]:
        """Every workspace, or those of one user that have all of `tags`."""
        user = None if user is None else check_text(user, "the user")
        wanted = check_pairs(tags or {}, "tag").items()
        found = (each.status for each in await self._backend.store.workspaces.read())
        return [it for it in found if user in (None, it.user) and wanted <= it.tags.items()]

    async def snapshots(self) -> list[SnapshotStatus]:
        """Every snapshot, by name."""
        return await self._backend.store.snapshots.read()

    async def remove_snapshot(self, name: str, *, force: bool = False) -> SnapshotStatus:
        """Its copies stay. Another user's needs `force`. Returns it as it was."""
        return await remove_snapshot(self._backend, name, force=parse_switch(force, "force"))

    async def workers(self) -> list[WorkerStatus]:
        """The workers that hold a lease."""
        return await self._backend.store.workers()

    async def queues(self) -> list[QueueStatus]:
        """One for each queue, and for each set of labels that its jobs ask for."""
        return queue_statuses(await self._backend.store.lanes())

    async def drain(self, worker: str) -> list[WorkerStatus]:
        """Have the workers with this name or id finish their jobs and exit. Does not wait."""
        chosen = [each for each in await self.workers() if worker in (each.name, each.id)]
        if not chosen:
            raise InvalidInput(f"no such worker: {worker!r:.80} (see `farhand workers`)")
        for each in chosen:
            await self._backend.store.drain(each.id)
        return [replace(each, state="draining") for each in chosen]

    async def doctor(self) -> list[Check]:
        """Look for what would break Farhand's promises in this Redis and this fleet."""
        return await examine(self._backend.store)

    @asynccontextmanager
    async def _stream(
        self,
        command: Command,
        waits_at_once: bool,
        /,
        *,
        max_unread: Size | None = None,
        **options: Unpack[JobOptions],
    ) -> AsyncIterator[AsyncJob]:
        [submission] = await self._prepare([command], options)
        held = launch_command(self._backend, submission, options, max_unread, waits_at_once)
        async with held as job:
            yield job

    @asynccontextmanager
    async def _run_on_each_worker(
        self,
        command: Command | None,
        options: JobOptions,
        make_plan: Callable[..., Plan],
        running: Running,
    ) -> AsyncIterator[AsyncBatch]:
        plan = await plan_for_each_worker(self._backend, command, options, make_plan)
        async with self._run_plan(plan, running) as batch:
            yield batch

    @asynccontextmanager
    async def _run_plan(self, plan: Plan, running: Running) -> AsyncIterator[AsyncBatch]:
        with closing(plan):
            batch = AsyncBatch(self._backend, self._build, plan, running)
            try:
                await batch._open()
                yield batch
            finally:
                await batch._close()

    async def _prepare(self, commands: Iterable[Command], options: JobOptions) -> list[Submission]:
        async with gather_inputs(self._backend, options) as inputs:
            return self._build(commands, options, inputs)

    def _build(
        self, commands: Iterable[Command], options: JobOptions, inputs: Inputs
    ) -> list[Submission]:
        caller, limits = self._backend.caller(), self._backend.limits
        submissions = build_submissions(commands, options, caller, limits, inputs)
        return [self._scope.enrol(each) for each in submissions] if self._scope else submissions

    async def _submit(self, submissions: list[Submission], options: JobOptions) -> list[AsyncJob]:
        if options.get("stdin") == "inherit":
            raise InvalidInput('stdin="inherit" needs `run`, `stream` or `exec`; give stdin=True')
        return await launch(self._backend, submissions, for_passwords(options.get("on_askpass")))

    def _retrial(self, *, force: bool, sync: Word | None, dependants: bool) -> Retrial:
        return Retrial(self._backend, force=force, sync=sync, dependants=dependants)

    async def _overview(
        self, groups: Sequence[tuple[Sequence[State], int]], tags: Mapping[str, str]
    ) -> list[JobStatus | BatchProgress]:
        return await read_overview(self._backend, groups, tags)

    async def _batch_progress(self, name: str) -> BatchProgress:
        return BatchProgress(name, *await self._backend.store.overview.tally(name))

    def _workspace(self, /, name: str, **recipe: Any) -> AsyncWorkspace:
        """A handle that creates nothing."""
        return AsyncWorkspace(self, name, Recipe(**recipe))

    def _within(self, scope: Scope | None) -> "AsyncClient":
        view = copy(self)
        view._scope = scope
        return view


def _as_one_batch(submissions: list[Submission]) -> list[Submission]:
    """They share one turn in fair share, and their name never means only the last of them."""
    batch = new_id()
    return [replace(each, record=replace(each.record, batch=batch)) for each in submissions]
