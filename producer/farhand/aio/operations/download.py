"""Writes the files that a job has collected, or that its worker keeps."""

import asyncio
import os
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

from farhand.aio.backend import Backend
from farhand.aio.operations.read_events import what_went
from farhand.aio.operations.references import local_path
from farhand.submission.synced import Synced, folder_id
from farhand_protocol.model.errors import FarhandError, InvalidInput, RequestRefused
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.spec import Word, to_local
from farhand_protocol.model.states import State
from farhand_protocol.model.status import JobStatus
from farhand_protocol.store.archives import CHUNKS_AT_ONCE

if TYPE_CHECKING:
    from farhand.aio.operations.edits import EditGuard
    from farhand_protocol.archive.notes import Note

_FILES_NAMED = 50


def check_folder(out: Word) -> str:
    """Before a job runs, so that it does not run in vain."""
    existing = _nearest_existing(root := local_path(out, "out"))
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)):
        raise InvalidInput(f"cannot write to {root!r}: {str(existing)!r} is not a writable folder")
    return root


def _nearest_existing(root: str) -> Path:
    path = Path(root).absolute()
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


async def get_files(
    backend: Backend,
    job_id: str,
    root: str,
    below: str = "",
    source: str | None = None,
    *,
    kept_too: bool = False,
    is_fetch: bool = True,
) -> list[Path]:
    """Write what can be had, and then raise if any are missing.

    `source` is the job's own folder, if that is on this machine. Unless it `is_fetch`, the caller
    only looks at the files, and so they stay safe from eviction.
    """
    archives = backend.store.archives
    job, stored = await archives.of_job(job_id)
    if not job.state.final:
        raise RequestRefused(f"cannot get the files of job {job_id}: it has not ended")
    out = _Destination(backend, job, stored.tree, root, below, source)
    if stored.files:
        with tempfile.TemporaryFile() as file:
            for page in pages(await archives.digests(stored.files), CHUNKS_AT_ONCE):
                file.writelines(await archives.chunks(page))
            await out.write(file, overwrites=True)
    if kept_too and stored.kept_on and stored.kept_as:
        from farhand.aio.operations.kept import fetch_kept

        # Beside their destination, since TMPDIR is often too small for a model.
        with tempfile.TemporaryFile(dir=_nearest_existing(root)) as file:
            await fetch_kept(backend, job, stored.kept_on, stored.kept_as, file)
            await out.write(file, overwrites=False)
    elif job.collected and not stored.files:
        raise what_went(job, "its files")
    out.raise_conflicts()
    if stored.files and is_fetch:
        await archives.note_fetched(job_id, stored.files)
    was_lost = job.state == State.LOST and (stored.collects or stored.tree)
    if kept_too and (stored.uncollected or was_lost):
        written = f"; the other {len(out.names)} are written" if out.names else ""
        cause = job.message or (job.gone and "they did not fit") or f"it was {job.state}"
        raise RequestRefused(f"files of job {job_id} are missing: {cause}{written}")
    return [Path(root, name) for name in out.names]


class _Destination:
    """Writes a job's archives into `root/below`, and keeps the caller's own changes there."""

    def __init__(
        self,
        backend: Backend,
        job: JobStatus,
        tree: str | None,
        root: str,
        below: str,
        source: str | None,
    ) -> None:
        self._backend = backend
        self._job = job
        self._tree = tree
        self._root, self._below = root, below
        self._folder = os.path.realpath(Path(root, below))
        # A copy in place of the original would break its links, and whoever is writing to it.
        self._is_source = source is not None and os.path.realpath(source) == self._folder
        self.names: dict[str, None] = {}
        self._conflicts: dict[str, None] = {}

    async def write(self, file: IO[bytes], *, overwrites: bool) -> None:
        """Outside the synced folder, a file that differs is replaced only if it `overwrites`."""
        from farhand_protocol.archive.unpacking import read_digests, unpack

        guard = await _guard_edits(self._backend, self._job, self._tree, self._folder, file)
        write = partial(
            unpack, file, self._root, exact=False, below=self._below, replace=not self._is_source
        )
        if guard:
            write = partial(write, allows=guard.allows)
        elif not overwrites:
            is_empty = not (os.path.isdir(self._folder) and os.listdir(self._folder))
            digests = {} if is_empty else await asyncio.to_thread(read_digests, file)
            write = partial(write, allows=partial(self._is_new, digests))
        file.seek(0)
        self.names |= dict.fromkeys(await asyncio.to_thread(write))
        if guard:
            await asyncio.to_thread(guard.mark_written)
            self._conflicts |= dict.fromkeys(guard.conflicts)

    def raise_conflicts(self) -> None:
        if conflicts := list(self._conflicts):
            named, job_id = ", ".join(map(repr, conflicts[:_FILES_NAMED])), self._job.id
            more = f" and {len(conflicts) - _FILES_NAMED} more" if conflicts[_FILES_NAMED:] else ""
            raise RequestRefused(
                f"both job {job_id} and this folder changed {named}{more}. Yours are kept, and the "
                f"other files are written; `farhand get {job_id} --out DIR` gives the job's "
                "versions"
            )

    def _is_new(self, digests: Mapping[str, str], note: "Note") -> bool:
        from farhand_protocol.archive.notes import digest_at

        if not os.path.lexists(path := os.path.join(self._folder, note.name)):
            return True
        if os.path.islink(path):
            is_same = os.readlink(path) == note.link
        else:
            is_same = digests.get(note.name, "") == digest_at(path)
        if not is_same:
            self._conflicts[note.name] = None
        return False


async def _guard_edits(
    backend: Backend, job: JobStatus, tree: str | None, folder: str, files: IO[bytes]
) -> "EditGuard | None":
    """None unless `folder` is where the job's files, or its directory in those, came from."""
    from farhand_protocol.archive.notes import ORIGIN, Note
    from farhand_protocol.archive.unpacking import read_notes

    store = backend.store
    if job.gone or not os.path.isdir(folder):
        return None
    if tree is None:
        if not (job.workspace and await _is_callers_tree(backend, job.id, folder)):
            return None
        # What the workspace had is not known here, so any file that is newer than the job counts.
        return await _make_guard(backend, job, {ORIGIN: Note(ORIGIN, link=folder)}, folder, files)
    digests = await store.archives.digests(tree)
    head = b"".join(await store.archives.chunks(digests[:1]))
    notes, are_all = await asyncio.to_thread(read_notes, head)
    if ORIGIN not in notes or not (origin := notes[ORIGIN].link):
        return None
    if folder not in (origin, os.path.realpath(Path(origin, to_local(job.cwd or "")))):
        return None
    taken = 1
    while not are_all:
        if taken >= len(digests):
            raise FarhandError(f"the stored tree of job {job.id} is damaged")
        for page in pages(digests[taken : 2 * taken], CHUNKS_AT_ONCE):
            head += b"".join(await store.archives.chunks(page))
        taken *= 2
        notes, are_all = await asyncio.to_thread(read_notes, head)
    return await _make_guard(backend, job, notes, folder, files)


async def _is_callers_tree(backend: Backend, job_id: str, folder: str) -> bool:
    """For a job in a workspace, which need not have synced it itself."""
    _, synced = await backend.store.spec_and_sync(job_id)
    return Synced.decode(synced).folder == folder_id(folder) or os.path.samefile(folder, ".")


async def _make_guard(
    backend: Backend, job: JobStatus, notes: Mapping[str, "Note"], folder: str, files: IO[bytes]
) -> "EditGuard":
    from farhand.aio.operations.edits import EditGuard

    since = job.submitted_at.timestamp() + await _clock_lead(backend)
    return await asyncio.to_thread(EditGuard, job.id, notes, folder, since, files)


async def _clock_lead(backend: Backend) -> float:
    """How far this machine's clock is known to be ahead of Redis's."""
    before = time.time()
    now = (await backend.store.now()).timestamp()
    return min(max(now, before), time.time()) - now
