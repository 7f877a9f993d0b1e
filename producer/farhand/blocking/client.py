"""`AsyncClient`, for callers that block."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from copy import copy
from typing import Any, Literal, Self, Unpack, overload

from farhand.aio.batch import AsyncBatch, Running
from farhand.aio.client import AsyncClient
from farhand.aio.operations.doctor import Check
from farhand.aio.operations.follow_many import follow_jobs
from farhand.aio.operations.live_batch import OnEvent
from farhand.aio.operations.select import Selection, job_pages
from farhand.aio.operations.wait import refuse_held, wait_for_ends
from farhand.aio.scope import Scope
from farhand.aio.workspaces.create import Recipe, get_or_create
from farhand.blocking.batch import Batch
from farhand.blocking.beside import Beside
from farhand.blocking.job import Job
from farhand.blocking.portal import Portal, T
from farhand.blocking.session import Session, Shell
from farhand.blocking.workspace import Workspace
from farhand.results.result import Result
from farhand.results.usage import Usage
from farhand.submission.config import choose_url
from farhand.submission.keywords import (
    HasId,
    JobOptions,
    RunOptions,
    SandboxOptions,
    SessionOptions,
    ShellOptions,
)
from farhand.submission.options import Command, anchor, check_list, ids_of, refuse_unknown
from farhand.submission.placeholders import Braces
from farhand.submission.plan import Plan
from farhand.submission.rows import Item
from farhand.submission.sessions import define_agent, define_shell
from farhand_protocol.model.events import Event, Output
from farhand_protocol.model.spec import Word
from farhand_protocol.model.status import (
    JobStatus,
    LimitStatus,
    QueueStatus,
    SessionStatus,
    WorkerStatus,
    WorkspaceStatus,
)
from farhand_protocol.model.units import Duration, Size


class Client(Beside):
    """Uses `url`, else FARHAND_URL, else the local cluster.

    It may be shared between threads, called inside a running event loop, and used after a fork.
    """

    def __init__(self, url: str | None = None, *, fleet: str | None = None) -> None:
        self._portal = Portal(choose_url(url, fleet))
        self._scope: Scope | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Jobs go on."""
        if not self._scope:  # A scope shares its client's.
            self._portal.close()

    @contextmanager
    def scope(self, *, lease: Duration = 30) -> Iterator["Client"]:
        """Give a client whose jobs are killed when the block ends, or `lease` after we die."""
        with self._portal.enter(lambda aio: aio.scope(lease=lease)) as scoped:
            view = copy(self)
            view._scope = scoped._scope
            yield view

    @overload
    def run(
        self, command: Command, *, text: Literal[False] = False, **options: Unpack[RunOptions]
    ) -> Result[bytes]: ...
    @overload
    def run(
        self, command: Command, *, text: Literal[True], **options: Unpack[RunOptions]
    ) -> Result[str]: ...
    def run(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        text: Any = False,
        check: bool = False,
        out: Word | None = None,
        **options: Unpack[JobOptions],
    ) -> Result[Any]:
        """Run a command and return all of its output. Interrupting this kills the job."""
        result: Result[Any] = self._call(
            lambda aio: aio.run(command, input=input, text=text, check=check, out=out, **options)
        )
        return result

    @contextmanager
    def stream(
        self, command: Command, *, max_unread: Size | None = None, **options: Unpack[JobOptions]
    ) -> Iterator[Job]:
        """Start a job whose `events` lose no output: it is slowed to the pace of their reader.

        Leaving the block kills the job if it has not ended.
        """
        with self._portal.enter(
            lambda aio: aio._within(self._scope).stream(command, max_unread=max_unread, **options)
        ) as job:
            yield Job(self._portal, job)

    def submit(self, command: Command, **options: Unpack[JobOptions]) -> Job:
        """Queue a command: a string is shell text, and a list is argv."""
        return Job(self._portal, self._call(lambda aio: aio.submit(command, **options)))

    def map(self, commands: Iterable[Command], **options: Unpack[JobOptions]) -> list[Job]:
        """Queue many commands. All are checked before the first is stored."""
        # Iterate in the caller's thread: a generator may block, or use this very client.
        listed = list(check_list(commands, "map", "commands"))
        jobs = self._call(lambda aio: aio.map(listed, **options))
        return [Job(self._portal, job) for job in jobs]

    @contextmanager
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
    ) -> Iterator[Batch]:
        """Run a command for each item, shard or worker. Leaving the block kills what is left."""
        # In the caller's thread, as for `map`.
        plan = None
        if not each_worker:
            braces = Braces(fill, literal, path_parts)
            plan = Plan(command, items, shards, options, braces=braces, outputs=outputs)
        running = Running(concurrency, on_event, resume, allow_changes, dry_run)

        def begin(aio: AsyncClient) -> AbstractAsyncContextManager[AsyncBatch]:
            if plan:
                return aio._run_plan(plan, running)
            return aio.batch(
                command,
                items,
                shards=shards,
                each_worker=True,
                path_parts=path_parts,
                fill=fill,
                literal=literal,
                outputs=outputs,
                **running._asdict(),
                **options,
            )

        with self._portal.enter(lambda aio: begin(aio._within(self._scope))) as batch:
            yield Batch(self._portal, batch)

    @overload
    def as_completed(
        self,
        jobs: Iterable[HasId],
        timeout: Duration | None = None,
        *,
        text: Literal[False] = False,
        check: bool = False,
        output: bool = True,
    ) -> Generator[Result[bytes]]: ...
    @overload
    def as_completed(
        self,
        jobs: Iterable[HasId],
        timeout: Duration | None = None,
        *,
        text: Literal[True],
        check: bool = False,
        output: bool = True,
    ) -> Generator[Result[str]]: ...
    def as_completed(
        self,
        jobs: Iterable[HasId],
        timeout: Duration | None = None,
        *,
        text: bool = False,
        check: bool = False,
        output: bool = True,
    ) -> Generator[Result[Any]]:
        """Yield each job's result once, as it ends. `timeout` covers them all. Never kills."""
        job_ids = ids_of(jobs)
        groups = self._portal.iterate(
            lambda aio: wait_for_ends(
                aio._backend, refuse_held(aio._backend, job_ids), timeout, output=output
            )
        )
        return (
            collector.result(status, text=text, check=check)
            for group in groups
            for status, collector in group
        )

    def job(self, reference: str) -> Job:
        """Find a job by its id, else its name (the newest), else a prefix of its id."""
        return Job(self._portal, self._call(lambda aio: aio.job(reference)))

    def jobs(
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
        return self._call(lambda aio: aio.jobs(**selection._asdict()))

    def kill(self, *, tags: Mapping[str, str], grace: Duration | None = None) -> list[JobStatus]:
        """Kill the unfinished jobs that have all of `tags`. Returns when they have all gone."""
        return self._call(lambda aio: aio.kill(tags=tags, grace=grace))

    def wait(self, *, tags: Mapping[str, str], timeout: Duration | None = None) -> list[JobStatus]:
        """Wait for all jobs with all of `tags`, at the cost of one. Returns them as they ended."""
        return self._call(lambda aio: aio.wait(tags=tags, timeout=timeout))

    def update(
        self,
        *,
        tags: Mapping[str, str],
        priority: int | None = None,
        hold: bool | None = None,
        concurrency: int | None = None,
    ) -> list[JobStatus]:
        """Change the unfinished jobs with all of `tags`. Returns those changed, oldest first."""
        return self._call(
            lambda aio: aio.update(tags=tags, priority=priority, hold=hold, concurrency=concurrency)
        )

    def usage(
        self,
        *,
        since: Duration | None = None,
        tags: Mapping[str, str] | None = None,
        by: str = "user",
    ) -> list[Usage]:
        """What the stored jobs have used, by `user`, `queue`, `worker` or `tag:KEY`."""
        return self._call(lambda aio: aio.usage(since=since, tags=tags, by=by))

    def limits(self) -> list[LimitStatus]:
        return self._call(AsyncClient.limits)

    def set_limit(self, name: str, n: int) -> LimitStatus:
        """Let at most `n` jobs that name this limit run at once. Those that run go on."""
        return self._call(lambda aio: aio.set_limit(name, n))

    def remove_limit(self, name: str) -> LimitStatus:
        """Jobs that wait for it may then start. Returns it as it was."""
        return self._call(lambda aio: aio.remove_limit(name))

    def session(
        self, key: str, command: Sequence[Word] | None = None, **options: Unpack[SessionOptions]
    ) -> Session:
        """An agent that stays warm between turns. Once it has had a turn, the key is enough."""
        return Session(self._portal, self._scope, define_agent(key, command, options))

    def shell(self, key: str, **options: Unpack[ShellOptions]) -> Shell:
        """A bash that keeps its directory, variables and functions between commands."""
        return Shell(self._portal, self._scope, define_shell(key, options))

    def sessions(self) -> list[SessionStatus]:
        """Agents and shells, those with a process first."""
        return self._call(AsyncClient.sessions)

    def close_sessions(self, *, tags: Mapping[str, str]) -> list[str]:
        """Close the sessions that have a turn with these tags, and return their keys."""
        return self._call(lambda aio: aio.close_sessions(tags=tags))

    def workspace(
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
        **options: Unpack[SandboxOptions],
    ) -> Workspace:
        """Get a workspace that is ready, or create it. One that exists must fit the options."""
        refuse_unknown(options, SandboxOptions.__optional_keys__, "workspace")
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
            isolation=options,
        )
        self._call(lambda aio: get_or_create(aio._backend, name, recipe))
        return Workspace(self._portal, self._scope, name, recipe)

    def workspaces(self, *, user: str | None = None) -> list[WorkspaceStatus]:
        return self._call(lambda aio: aio.workspaces(user=user))

    def workers(self) -> list[WorkerStatus]:
        return self._call(AsyncClient.workers)

    def queues(self) -> list[QueueStatus]:
        """One for each queue, and for each set of labels that its jobs ask for."""
        return self._call(AsyncClient.queues)

    def drain(self, worker: str) -> list[WorkerStatus]:
        """Have the workers with this name or id finish their jobs and exit. Does not wait."""
        return self._call(lambda aio: aio.drain(worker))

    def doctor(self) -> list[Check]:
        """Look for what would break Farhand's promises in this Redis and this fleet."""
        return self._call(AsyncClient.doctor)

    def _workspace(self, name: str, **recipe: Any) -> Workspace:
        """A handle that creates nothing."""
        return Workspace(self._portal, self._scope, name, Recipe(**recipe))

    def _create_workspace(
        self, name: str, on_output: Callable[[Output], None], **recipe: Any
    ) -> bool:
        """As `workspace`, but it shows the set-up's output, and returns whether it is new."""

        async def show(output: Output) -> None:
            await asyncio.to_thread(on_output, output)  # A slow reader must not stop the renewals.

        return self._call(lambda aio: get_or_create(aio._backend, name, Recipe(**recipe), show))

    def _stream_jobs(self, *, gone: bool = False, **keywords: Any) -> Iterator[JobStatus]:
        """As `jobs`, with only one page in memory."""
        chosen = Selection(**keywords)
        pages = self._portal.iterate(lambda aio: job_pages(aio._backend, chosen, gone=gone))
        return (job for page in pages for job in page)

    def _follow_jobs(self, places: Mapping[str, str | int]) -> Iterator[tuple[str, Event]]:
        """The events of many jobs as they come, each from its cursor or attempt."""
        groups = self._portal.iterate(lambda aio: follow_jobs(aio._backend, places))
        return (each for group in groups for each in group)

    def _call(self, work: Callable[[AsyncClient], Awaitable[T]]) -> T:
        return self._portal.call(lambda aio: work(aio._within(self._scope)))
