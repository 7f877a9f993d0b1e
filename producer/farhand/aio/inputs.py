"""Reads and looks up what a job's options name: files of variables, parents and a tree."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from farhand.aio.backend import Backend
from farhand.aio.operations.dockerfile import sending_dockerfile
from farhand.aio.operations.references import local_path, resolve_parents
from farhand.aio.workspaces.checkpoint import copying
from farhand.aio.workspaces.create import Recipe, get_or_create
from farhand.submission.keywords import JobOptions
from farhand.submission.options import NO_INPUTS, Inputs, as_list
from farhand.submission.synced import Synced, folder_id, pack
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.spec import Word, from_word
from farhand_protocol.model.syncing import parse_git_depth
from farhand_protocol.scheduling.dependencies import BATCH_PREFIX

# Each parent's end has the others looked at again.
_MOST_PARENTS = 1000


@asynccontextmanager
async def gather_inputs(backend: Backend, options: JobOptions) -> AsyncIterator[Inputs]:
    """Files are sent as the block ends, so that a job refused there has changed nothing."""
    async with sending_dockerfile(backend, options) as packed, _gather(backend, options) as inputs:
        yield inputs._replace(dockerfile=str(packed)) if packed else inputs


@asynccontextmanager
async def _gather(backend: Backend, options: JobOptions) -> AsyncIterator[Inputs]:
    inputs = NO_INPUTS
    if paths := as_list(options.get("env_file")):
        from farhand.submission.saved_files import read_variables

        files = [read_variables(local_path(path, "env_file")) for path in paths]
        inputs = inputs._replace(env={k: v for each in files for k, v in each.items()})
    inputs = await _with_parents(backend, options, inputs)
    if options.get("collect"):
        inputs = inputs._replace(max_collect=(await backend.file_limits()).collect)
    include = [local_path(each, "include") for each in as_list(options.get("include"))]
    exclude = [local_path(each, "exclude") for each in as_list(options.get("exclude"))]
    folder, workspace = options.get("sync"), options.get("workspace")
    depth = parse_git_depth(options.get("git_depth"))
    if depth and folder is None:
        raise InvalidInput("--git-depth is for the repository of --sync, which is missing")
    if (source := options.get("source")) is not None:
        if folder is not None or workspace is not None:
            raise InvalidInput("--from gives a job a copy of its own, so it takes no --sync or -w")
        async with copying(backend, source, lingers=True) as fork:
            inputs = inputs._replace(source=fork.source)
    if folder is None:
        if include or exclude:
            raise InvalidInput(
                "--include and --exclude choose the files of --sync, which is missing"
            )
        yield inputs
        return
    root = local_path(folder, "sync")
    synced = Synced(folder_id(root), tuple(include), tuple(exclude), depth)
    inputs = inputs._replace(synced=synced.encode())
    if workspace is not None:
        yield inputs
        recipe = Recipe.for_job(options)._replace(include=include, exclude=exclude)
        await get_or_create(backend, workspace, recipe)
        return
    with tempfile.TemporaryFile() as file:
        limit = (await backend.file_limits()).sync
        collect = [_checked(each, "collect") for each in as_list(options.get("collect"))]
        cwd = _checked(options.get("cwd") or ".", "cwd")
        spool = await asyncio.to_thread(pack, root, file, limit, synced, collect, cwd)
        yield inputs._replace(tree=spool.id, upload=spool.upload_id, content=spool.content_id)
        await backend.store.archives.upload(spool)


async def sync_workspace(backend: Backend, name: str, root: str, synced: Synced) -> None:
    recipe = Recipe(
        root, git_depth=synced.git_depth, include=synced.include, exclude=synced.exclude
    )
    await get_or_create(backend, name, recipe)


def _checked(path: Word, what: str) -> str:
    return from_word(local_path(path, what), what)


async def _with_parents(backend: Backend, options: JobOptions, inputs: Inputs) -> Inputs:
    given = [as_list(options.get(name)) for name in ("after", "after_any", "needs")]
    if not any(given):
        return inputs
    if sum(map(len, given)) > _MOST_PARENTS:
        raise InvalidInput(f"a job can wait for at most {_MOST_PARENTS} others")
    after, after_any, needs = [await resolve_parents(backend, each) for each in given]
    if batches := [each for each in needs if each.startswith(BATCH_PREFIX)]:
        raise InvalidInput(
            f"--needs takes a job, and none is named {batches[0]!r:.80}; --after takes a batch"
        )
    after = list(dict.fromkeys(after + needs))
    return inputs._replace(after=after, after_any=after_any, files_of=needs)
