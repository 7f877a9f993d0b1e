"""Brings a job its tree and its parents' files, and afterwards collects or keeps its own."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import IO, Any

from msgspec.structs import replace

from farhand_protocol.archive.chunks import Spool
from farhand_protocol.model.entries import NoticeEntry, Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.spec import Spec, to_local
from farhand_protocol.model.states import State
from farhand_protocol.model.units import format_size
from farhand_protocol.store.archives import ArchiveStore
from farhand_worker.faults.owner import NOBODY
from farhand_worker.files.folders import JobFolders
from farhand_worker.files.helpers import Helpers
from farhand_worker.files.kept import KeptFiles
from farhand_worker.files.new_files import new_files
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.launch import Launcher
from farhand_worker.keeper.channel import Launch
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.access import Access

_REMOVALS, _REMOVE_AGAIN_AFTER = 20, 1.0


class FileTransfer:
    def __init__(
        self,
        archives: ArchiveStore,
        launcher: Launcher,
        pool: KeeperPool,
        cache_limit: int,
        kept: KeptFiles | None,
    ) -> None:
        self._kept = kept
        self._launcher = launcher
        self.helpers = Helpers(launcher, pool)
        self._open_folders = partial(JobFolders, archives, pool, cache_limit)
        self._folders: JobFolders | None = None

    async def unpack_in_sandbox(self, attempt: Attempt, tree: str, folder: str) -> None:
        try:
            await attempt.prepare(self._unpack(attempt, self._find_folders(), tree, folder))
        except (FarhandError, OSError) as error:
            raise outcomes.CannotStart(outcomes.sync_failed(error), error) from None

    @asynccontextmanager
    async def unpacked(self, attempt: Attempt, tree: str | None) -> AsyncIterator[str]:
        """Give a folder with the job's own copy of the tree, if any, and remove it afterwards."""
        folder = None
        try:
            try:
                folders = self._find_folders()
                self._launcher.give_to_job(folder := folders.make_folder())
                if tree:
                    await attempt.prepare(self._unpack(attempt, folders, tree, folder))
            except (FarhandError, OSError) as error:
                raise outcomes.CannotStart(outcomes.sync_failed(error), error) from None
            yield folder
        finally:
            if folder:
                await self._remove(folder)

    async def bring_files_of(self, attempt: Attempt, parents: list[str], folder: str) -> None:
        """Write what these jobs have collected into the folder, a later one's over an earlier's."""
        for parent in parents:
            try:
                await attempt.prepare(self._bring(attempt, parent, folder))
            except (FarhandError, OSError) as error:
                raise outcomes.CannotStart(outcomes.needs_failed(parent, error), error) from None

    async def collect(
        self, attempt: Attempt, spec: Spec, launch: Launch, outcome: Outcome
    ) -> Outcome:
        """Upload the files that the job asks for. Return `outcome` with how that went.

        If they do not fit, they are kept on the worker. If there are none, its new files are.
        """
        if spec.collect:
            if not (
                uploaded := await attempt.collect(self._upload(attempt, spec, launch, outcome))
            ):
                return outcomes.collect_cut_short(outcome)
            outcome = uploaded
        if outcome.uncollected or (attempt.own_folder and not outcome.collected):
            kept = await attempt.collect(self._keep(attempt, spec, launch, outcome))
            return kept or outcomes.collect_cut_short(outcome)
        return outcome

    def launch_sender(self, spec: Spec) -> Launch:
        """For the operation that prints a kept archive. Raises NotRun if that has gone."""
        if not (path := self._kept and self._kept.path_to_send(spec.command[-1])):
            terms = f", since it keeps files only {self._kept.terms}" if self._kept else ""
            raise outcomes.NotRun(Outcome(State.FAILED, "bad_cwd", f"they are gone{terms}"))
        launch = self._launcher.helper("farhand_worker.files.sending", [bytes(path)], None)
        return launch._replace(stdin="null")

    async def fetch(self, archive: str, file: IO[bytes]) -> None:
        await self._find_folders().cache.copy(archive, file)
        file.seek(0)

    async def empty_cache(self) -> None:
        if self._folders:
            await self._folders.cache.empty()

    async def _remove(self, folder: str, tries: int = _REMOVALS, delay: float = 0) -> None:
        """Removing takes descriptors and a thread. Without them it is tried again later."""
        if delay:
            await asyncio.sleep(delay)
        with suppress(RuntimeError):
            await asyncio.to_thread(remove_folder, folder)
        if tries > 1 and os.path.lexists(folder):
            NOBODY.start_task(self._remove(folder, tries - 1, _REMOVE_AGAIN_AFTER))

    def _find_folders(self) -> JobFolders:
        self._launcher.restore_temporary_folder()
        if self._folders and not self._folders.exists:
            self._folders.close()
            self._folders = None
        if self._folders is None:
            self._folders = self._open_folders()
        return self._folders

    async def _unpack(self, attempt: Attempt, folders: JobFolders, tree: str, folder: str) -> None:
        with tempfile.TemporaryFile() as chunks:
            await folders.cache.copy(tree, chunks)
            chunks.seek(0)
            report = await self.helpers.run({"folder": folder}, chunks, _writer(attempt))
        attempt.filled_at = report["stamp"]
        if (links := report["leaving"]) and not attempt.sandbox:
            notice = f"--sync: links lead out of the tree, to the worker's own files: {links}"
            attempt.output.add_mark(NoticeEntry(notice))

    async def _bring(self, attempt: Attempt, parent: str, folder: str) -> None:
        state, archive = await attempt.store.files_of(parent)
        if state is None:
            raise FarhandError("that job has been removed")
        if state != State.SUCCEEDED:
            raise FarhandError(f"that job has been retried, and its state is now {state}")
        if archive is None:
            raise FarhandError("that job collected none; check its --collect, or use --after")
        self._launcher.restore_temporary_folder()
        with tempfile.TemporaryFile() as chunks:
            await self.fetch(archive, chunks)
            order = {"folder": folder, "collected": True}
            report = await self.helpers.run(order, chunks, _writer(attempt), view=attempt.view)
            attempt.filled_at = report["stamp"]

    async def _upload(
        self, attempt: Attempt, spec: Spec, launch: Launch, outcome: Outcome
    ) -> Outcome:
        order = _matching(attempt, spec, launch) | {"limit": spec.max_collect}
        try:
            self._launcher.restore_temporary_folder()
            with tempfile.TemporaryFile() as file:
                report = await self.helpers.run(order, file, attempt.sandbox, view=attempt.view)
                for warning in report["warnings"]:
                    attempt.output.add_mark(NoticeEntry(f"--collect: {warning}"))
                if report["left_out"]:
                    outcome = outcomes.collected_in_part(outcome, report["left_out"])
                if not report["count"]:
                    return outcome
                await attempt.store.upload(attempt.id, spool := Spool(file))
        except (FarhandError, OSError) as error:
            return outcomes.collect_failed(outcome, error)
        return replace(outcome, upload=spool.upload_id, collected=report["count"])

    async def _keep(
        self, attempt: Attempt, spec: Spec, launch: Launch, outcome: Outcome
    ) -> Outcome:
        order, own, since = _matching(attempt, spec, launch), attempt.own_folder, attempt.filled_at
        try:
            if own and not outcome.uncollected:
                # A look at times alone spares most jobs the helper's start.
                if not await asyncio.to_thread(any, new_files(own, since, closed_too=True)):
                    return outcome
                order |= {
                    "patterns": [],
                    "copy": attempt.sandbox.folder if attempt.sandbox else own,
                    "since": since,
                }
            if not (kept := self._kept):
                raise FarhandError("it has no --data folder")
            if not kept.budget:
                return outcome
            room = kept.room()
            with kept.draft() as draft:
                order["room"] = room
                report = await self.helpers.run(order, draft, attempt.sandbox, view=attempt.view)
                if count := report["count"]:
                    name = await kept.add(draft)
                    outcome = replace(outcome, kept=count, kept_on=kept.disk_id, kept_as=name)
        except (FarhandError, OSError, RuntimeError) as error:
            return outcomes.not_kept(outcome, error)
        if report["left_out"]:
            limit = "worker --keep-files" if room == kept.budget else "its disk is nearly full"
            why = f"in {format_size(max(room, 0))} ({limit}), {report['left_out']}"
            return outcomes.not_kept(outcome, why)
        return outcomes.kept_instead(outcome, attempt.id.job) if outcome.uncollected else outcome


def _writer(attempt: Attempt) -> Access | None:
    """An image may have the job's folder, and keep that from the job's user."""
    return attempt.sandbox and attempt.sandbox.with_root()


def _matching(attempt: Attempt, spec: Spec, launch: Launch) -> dict[str, Any]:
    """What the helper needs to find the files that the job collects."""
    patterns = [to_local(pattern) for pattern in spec.collect]
    # In a folder that a batch's jobs share, an older file is another job's or an earlier batch's.
    is_shared = "FARHAND_SHARD" in spec.env and not (attempt.own_folder or spec.source)
    return {
        "folder": os.fsdecode(launch.cwd),
        "copy": launch.scratch,
        "patterns": patterns,
        "since": attempt.claimed_at if is_shared else 0,
    }
