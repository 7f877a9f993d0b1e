"""Retries jobs, perhaps on today's tree, and revives the jobs that were skipped for them."""

import asyncio
import logging
import tempfile
from functools import cached_property

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.operations.references import local_path
from farhand.aio.operations.select import Selection, job_pages
from farhand.results.dependants import skipped_for
from farhand.submission.synced import Synced, folder_id, pack
from farhand_protocol.model.errors import JobNotFound, RequestRefused
from farhand_protocol.model.spec import Spec, Word
from farhand_protocol.model.states import State
from farhand_protocol.model.status import JobStatus
from farhand_protocol.store.client import PAGE
from farhand_protocol.store.payload import decode_spec, encode_spec

log = logging.getLogger("farhand")

_WITHOUT_INPUT = (
    "the input of job %s was not stored. If it reads its stdin, it waits until you pipe that to "
    "`farhand attach %s`"
)


class Retrial:
    """For any number of jobs, which share the packing of the tree and the search for dependants."""

    def __init__(self, backend: Backend, *, force: bool, sync: Word | None, dependants: bool):
        self._backend = backend
        self._force = force
        self._root = None if sync is None else local_path(sync, "sync")
        self._revives = dependants
        self._has_told_of_input = False
        self._parents: dict[str, JobStatus] = {}
        self._trees: dict[object, asyncio.Task[str]] = {}
        self._workspaces: dict[str, asyncio.Future[object]] = {}

    async def retry(self, job_id: str) -> str:
        """Return an answer of lua/client/retry.lua."""
        job = await self._backend.store.status(job_id)
        if (
            self._revives
            and self._has_been_retried(job)
            and skipped_for([job], await self._skipped)
        ):
            answer = "applied"  # Only its dependants are left to do.
        else:
            answer = await self._again(job, self._root)
        if answer == "applied":
            if job.stdin and not self._has_told_of_input:
                self._has_told_of_input = True
                log.warning(_WITHOUT_INPUT, job.id, job.id)
            self._parents[job.id] = job
        return answer

    def add_parents(self, jobs: list[JobStatus]) -> None:
        """Their dependants count too, although they are not retried themselves."""
        self._parents |= {job.id: job for job in jobs}

    async def left_skipped(self) -> list[JobStatus]:
        """The dependants of the jobs that have been retried."""
        if not self._parents:
            return []
        found = skipped_for(self._parents.values(), await self._skipped)
        return [job for job in found if job.id not in self._parents]

    async def revive(self) -> None:
        """Call it after the parents' retries, or a dependant would only be skipped again."""
        jobs, store = await self.left_skipped(), self._backend.store
        for job in jobs:
            try:
                await self._again(job, await self._root_for_dependant(job))
            except JobNotFound as error:
                log.warning("%s", error)
        again = []
        for start in range(0, len(jobs), PAGE):
            page = await store.statuses([job.id for job in jobs[start : start + PAGE]])
            again += [job for job in page if job and job.state == State.SKIPPED]
        if again:
            others = f" (and so are {len(again) - 1} more)" if again[1:] else ""
            log.warning("job %s is skipped again%s: %s", again[0].id, others, again[0].message)

    @cached_property
    def _skipped(self) -> asyncio.Task[list[JobStatus]]:
        async def read() -> list[JobStatus]:
            pages = job_pages(self._backend, Selection(states=[State.SKIPPED]))
            return [job async for page in pages for job in page]

        return asyncio.create_task(read())

    def _has_been_retried(self, job: JobStatus) -> bool:
        return self._root is None and (job.state == State.SUCCEEDED or not job.state.final)

    async def _root_for_dependant(self, job: JobStatus) -> str | None:
        """Only one that was synced from that same folder gets today's tree."""
        if self._root is None:
            return None
        _, synced = await self._backend.store.spec_and_sync(job.id)
        return self._root if Synced.decode(synced).folder == folder_id(self._root) else None

    async def _again(self, job: JobStatus, root: str | None) -> str:
        store, tree = self._backend.store, None
        if root is not None and not job.session:
            if not job.state.final:
                return "unfinished"
            if job.workspace:
                await self._sync_workspace(job.id, job.workspace, root)
            else:
                tree = await self._with_new_tree(job, root)
        return await store.retry(job.id, force=self._force, tree=tree)

    async def _sync_workspace(self, job_id: str, name: str, root: str) -> None:
        if not await self._backend.store.workspaces.read(name):
            raise RequestRefused(f"cannot sync workspace {name}: it has been removed")
        _, stored = await self._backend.store.spec_and_sync(job_id)
        if name not in self._workspaces:
            syncing = self._backend.sync_workspace(name, root, Synced.decode(stored))
            self._workspaces[name] = asyncio.ensure_future(syncing)
        await self._workspaces[name]

    async def _with_new_tree(self, job: JobStatus, root: str) -> tuple[str, bytes]:
        data, stored = await self._backend.store.spec_and_sync(job.id)
        spec, synced = decode_spec(data), Synced.decode(stored)
        if not spec.tree:
            raise RequestRefused(f"cannot retry job {job.id} with --sync: it was started without")
        # All that the packed tree depends on.
        key = synced, (spec.cwd, *spec.collect) if synced.git_depth else None
        if key not in self._trees:
            self._trees[key] = asyncio.create_task(self._send(root, synced, spec))
        tree = await self._trees[key]
        return tree, encode_spec(replace(spec, tree=tree), self._backend.limits.spec)

    async def _send(self, root: str, synced: Synced, spec: Spec) -> str:
        limit, cwd = (await self._backend.file_limits()).sync, spec.cwd or "."
        with tempfile.TemporaryFile() as file:
            spool = await asyncio.to_thread(pack, root, file, limit, synced, spec.collect, cwd)
            await self._backend.store.archives.upload(spool)
        return spool.id
