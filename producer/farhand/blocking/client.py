"""`AsyncClient`, for callers that block."""

import asyncio
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any, Literal, Self, Unpack, overload

from farhand.aio.backend import Backend
from farhand.aio.client import AsyncClient
from farhand.aio.operations.follow_many import follow_jobs
from farhand.aio.operations.select import Selection, job_pages
from farhand.aio.operations.wait import refuse_held, wait_for_ends
from farhand.aio.workspaces.create import Recipe, create_each
from farhand.blocking.batch import Batch
from farhand.blocking.facade import Facade, awaited, called, entered, signed_as
from farhand.blocking.job import Job
from farhand.blocking.portal import Portal
from farhand.blocking.session import Session, Shell
from farhand.blocking.workspace import Workspace
from farhand.results.result import Result
from farhand.submission.config import choose_url
from farhand.submission.keywords import HasId, JobOptions, RunOptions
from farhand.submission.options import Command, check_list, ids_of
from farhand_protocol.model.events import Event, Output
from farhand_protocol.model.status import JobStatus
from farhand_protocol.model.units import Duration


class Client(Facade[AsyncClient]):
    """Uses `url`, else FARHAND_URL, else the local cluster.

    It may be shared between threads, called inside a running event loop, and used after a fork.
    """

    def __init__(self, url: str | None = None, *, fleet: str | None = None) -> None:
        portal = Portal(choose_url(url, fleet))
        super().__init__(portal, portal.client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Jobs go on."""
        if not self._latest_twin._scope:  # A scope shares its client's.
            self._portal.close()

    @contextmanager
    def scope(self, *, lease: Duration = 30) -> Iterator["Client"]:
        """Give a client whose jobs are killed when the block ends, or `lease` after we die."""
        with self._portal.enter(self._twin.scope(lease=lease)) as scoped:
            view = copy(self)
            view._latest_twin = scoped
            yield view

    stream = entered(AsyncClient.stream, Job)
    submit = awaited(AsyncClient.submit, Job)
    batch = entered(AsyncClient.batch, Batch)
    exec = entered(AsyncClient.exec, Job)
    forward = entered(AsyncClient.forward)
    job = awaited(AsyncClient.job, Job)
    jobs = awaited(AsyncClient.jobs)
    kill = awaited(AsyncClient.kill)
    wait = awaited(AsyncClient.wait)
    update = awaited(AsyncClient.update)
    usage = awaited(AsyncClient.usage)
    limits = awaited(AsyncClient.limits)
    set_limit = awaited(AsyncClient.set_limit)
    remove_limit = awaited(AsyncClient.remove_limit)
    store = awaited(AsyncClient.store)
    set_store = awaited(AsyncClient.set_store)
    session = called(AsyncClient.session, Session)
    shell = called(AsyncClient.shell, Shell)
    sessions = awaited(AsyncClient.sessions)
    close_sessions = awaited(AsyncClient.close_sessions)
    workspace = awaited(AsyncClient.workspace, Workspace)
    workspaces = awaited(AsyncClient.workspaces)
    snapshots = awaited(AsyncClient.snapshots)
    remove_snapshot = awaited(AsyncClient.remove_snapshot)
    workers = awaited(AsyncClient.workers)
    queues = awaited(AsyncClient.queues)
    drain = awaited(AsyncClient.drain)
    doctor = awaited(AsyncClient.doctor)
    _workspace = called(AsyncClient._workspace, Workspace)

    @overload
    def run(
        self, command: Command, *, text: Literal[False] = False, **options: Unpack[RunOptions]
    ) -> Result[bytes]: ...
    @overload
    def run(
        self, command: Command, *, text: Literal[True], **options: Unpack[RunOptions]
    ) -> Result[str]: ...
    @signed_as(AsyncClient.run)
    def run(self, *arguments: Any, **keywords: Any) -> Any:
        """Run a command and return all of its output. Interrupting this kills the job."""
        return self._call(lambda aio: aio.run(*arguments, **keywords))

    def map(self, commands: Iterable[Command], **options: Unpack[JobOptions]) -> list[Job]:
        """Queue many commands. All are checked before the first is stored."""
        # Iterate in the caller's thread: a generator may block, or use this very client.
        listed = list(check_list(commands, "map", "commands"))
        jobs = self._call(lambda aio: aio.map(listed, **options))
        return [Job(self._portal, job) for job in jobs]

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
        # Results change threads in groups.
        groups = self._portal.iterate(
            lambda: wait_for_ends(
                self._backend, refuse_held(self._backend, job_ids), timeout, output=output
            )
        )
        return (
            collector.result(status, text=text, check=check)
            for group in groups
            for status, collector in group
        )

    def _create_workspaces(
        self, names: list[str], on_output: Callable[[Output], None], **recipe: Any
    ) -> list[bool]:
        """As `workspace`, but it shows the set-up's output, and returns which are new."""

        async def show(output: Output) -> None:
            await asyncio.to_thread(on_output, output)  # A slow reader must not stop the renewals.

        return self._call(lambda aio: create_each(aio._backend, names, Recipe(**recipe), show))

    def _stream_jobs(self, *, gone: bool = False, **keywords: Any) -> Iterator[JobStatus]:
        """As `jobs`, with only one page in memory."""
        chosen = Selection(**keywords)
        pages = self._portal.iterate(lambda: job_pages(self._backend, chosen, gone=gone))
        return (job for page in pages for job in page)

    def _follow_jobs(self, places: Mapping[str, str | int]) -> Iterator[tuple[str, Event]]:
        """The events of many jobs as they come, each from its cursor or attempt."""
        groups = self._portal.iterate(lambda: follow_jobs(self._backend, places))
        return (each for group in groups for each in group)

    @property
    def _backend(self) -> Backend:
        return self._twin._backend

    def _after_fork(self, inherited: AsyncClient, client: AsyncClient) -> AsyncClient:
        return client._within(inherited._scope)
