"""Creates a workspace: fills it, sets it up, and only then lets jobs in."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from io import BytesIO
from typing import Any, NamedTuple

from farhand.aio.backend import Backend
from farhand.aio.operations.references import local_path
from farhand.aio.workspaces.channel import log_notice, operation, run_unlisted, without_slot
from farhand.aio.workspaces.long_text import check_shell_text, shorten
from farhand.results.fit import Demand, could_take, why_none_could
from farhand.results.text import plain, printable
from farhand.submission.keywords import parse_needs, parse_sandbox
from farhand.submission.options import as_list, check_variables, current_user
from farhand_protocol.model.errors import FarhandError, InvalidInput, RequestRefused
from farhand_protocol.model.events import Output
from farhand_protocol.model.names import check_identifier, format_route, new_id
from farhand_protocol.model.resources import format_amounts, from_user_units
from farhand_protocol.model.sandbox import (
    abilities_for,
    add_abilities,
    decode_sandbox,
    encode_sandbox,
    why_not_in_workspace,
)
from farhand_protocol.model.spec import Spec, Word
from farhand_protocol.model.states import State
from farhand_protocol.model.status import WorkspaceStatus
from farhand_protocol.model.units import Duration, parse_milliseconds
from farhand_protocol.store.workspaces import (
    CREATION_LEASE,
    Created,
    NewWorkspace,
    NoWorker,
    encode_variables,
    other_queue,
)

OnOutput = Callable[[Output], Awaitable[None]]

_POLL = 0.1  # Seconds between two looks at a workspace that another client is creating.
_TAIL_CHARACTERS, _TAIL_LINES = 2000, 10


class Recipe(NamedTuple):
    """The keywords of `workspace`, unchecked, and the workspace to fork."""

    sync: Word | None = None
    setup: str | None = None
    queue: str | None = None
    on: Mapping[str, str] | None = None
    env: Mapping[str, Word] | None = None
    git_depth: int | str | None = None
    include: Word | Sequence[Word] | None = None
    exclude: Word | Sequence[Word] | None = None
    idle_expiry: Duration | None = None
    move_after: Duration | None = None
    source: str | None = None
    needs: Mapping[str, float] = {}  # Of the job that it is made for, which its worker must offer.
    isolation: Mapping[str, object] = {}  # The keywords of `SandboxOptions`.
    is_for_job: bool = False  # A job's --sync makes it, and it does not keep that job's secrets.

    @classmethod
    def for_job(cls, options: Mapping[str, Any]) -> "Recipe":
        """For the workspace of a job or a session that has `sync`."""
        shared = ("sync", "queue", "on", "git_depth", "include", "exclude")
        recipe = cls(**{name: options.get(name) for name in shared})  # type: ignore[arg-type]
        return recipe._replace(needs=parse_needs(options), isolation=options, is_for_job=True)


async def get_or_create(
    backend: Backend, name: str, recipe: Recipe, on_output: OnOutput | None = None
) -> bool:
    """Returns whether it is new. `on_output` gets the output of its set-up."""
    check_identifier(name, "workspace")
    _check(recipe)
    store, token = backend.store.workspaces, new_id()[:8]
    while not (created := await _create(backend, name, token, recipe)):
        if recipe.source:
            raise RequestRefused(f"workspace {name} exists already, so it cannot be a new fork")
        if await _await_creation(backend, name, recipe):
            await sync_again(backend, name, recipe)
            return False
    async with _renewing(backend, name, token):
        await _fill(backend, name, token, recipe, created)
        await _set_up(backend, name, token, recipe.setup, on_output)
    if not await store.settle(name, token, "ready"):
        raise RequestRefused(f"workspace {name} was removed while it was being created")
    return True


async def check_workspaces(
    backend: Backend, names: Collection[Any], options: Mapping[str, Any]
) -> None:
    """Refuse a batch before it queues a job, if one of its workspaces would refuse a later one."""
    store, queue = backend.store.workspaces, options.get("queue")
    found = {each.status.name: each.status for each in await store.read(*names)}
    makes_them = options.get("sync") is not None or parse_sandbox(options)[0] is not None
    for name in names:
        if name not in found and not makes_them:
            raise await store.missing(name)
        if name in found and queue is not None and queue != found[name].queue:
            raise other_queue(name, found[name].queue, queue)


async def _create(backend: Backend, name: str, token: str, recipe: Recipe) -> Created | None:
    sandbox, secrets = parse_sandbox(recipe.isolation)
    kept = [] if recipe.is_for_job else secrets
    idle_expiry, move_after = (
        None if given is None else parse_milliseconds(given, what)
        for given, what in ((recipe.idle_expiry, "idle expiry"), (recipe.move_after, "move after"))
    )
    wanted = NewWorkspace(
        queue=check_identifier("default" if recipe.queue is None else recipe.queue, "queue"),
        user=current_user(),
        env=encode_variables(Spec(["true"], env=check_variables(recipe.env or {})).env),
        route=add_abilities(format_route(recipe.on or {}), abilities_for(sandbox, kept)),
        needs=format_amounts(from_user_units(recipe.needs)),
        idle_expiry=idle_expiry,
        move_after=move_after,
        sandbox=encode_sandbox(sandbox),
        secrets=" ".join(kept),
        is_for_job=recipe.is_for_job,
    )
    abilities = abilities_for(sandbox, secrets)
    try:
        return await backend.store.workspaces.create(
            name, token, wanted, recipe.source, add_abilities(None, abilities)
        )
    except NoWorker:
        demand = Demand(wanted.queue, recipe.on or {}, recipe.needs, (), None, abilities)
        workers = await backend.store.workers()
    if any(could_take(demand, each) for each in workers):
        cause = "those that fit are not taking jobs, or keep none (see `farhand workers`)"
    else:
        cause = why_none_could(demand, workers)
    raise RequestRefused(f"no worker of the queue {wanted.queue} can keep a workspace: {cause}")


async def sync_again(backend: Backend, name: str, recipe: Recipe, *, force: bool = False) -> None:
    if recipe.sync is not None:
        from farhand.aio.workspaces.sync import sync_folder  # Slow to import.

        await sync_folder(
            backend,
            name,
            local_path(recipe.sync, "sync"),
            force=force,
            git_depth=recipe.git_depth,
            include=[local_path(each, "include") for each in as_list(recipe.include)],
            exclude=[local_path(each, "exclude") for each in as_list(recipe.exclude)],
        )


def _check(recipe: Recipe) -> None:
    if recipe.setup is not None and not (
        isinstance(recipe.setup, str) and check_shell_text(recipe.setup, "the set-up").strip()
    ):
        raise InvalidInput("the set-up must be shell text, and not empty")
    if recipe.sync is None and (recipe.git_depth is not None or recipe.include or recipe.exclude):
        raise InvalidInput("--git-depth, --include and --exclude are for the files of --sync")
    if recipe.source is not None:
        check_identifier(recipe.source, "workspace")
        if recipe.sync is not None or recipe.queue is not None or recipe.on:
            raise InvalidInput("a fork takes no --sync, -q or --on: it has those of its source")
        if any(parse_sandbox(recipe.isolation)):
            raise InvalidInput("a fork has the sandbox and the secrets of its source, and no other")


def _check_has_sandbox(space: WorkspaceStatus, recipe: Recipe) -> None:
    """Whoever asks for one must never get a workspace without it."""
    asked, secrets = parse_sandbox(recipe.isolation)
    has = None if space.sandbox is None else decode_sandbox(json.dumps(space.sandbox))
    problem = why_not_in_workspace(asked, has)
    if not recipe.is_for_job and (missing := set(secrets) - set(space.secrets)):
        problem = problem or f"was made without --secret {min(missing)}; give that to each job"
    if problem:
        raise RequestRefused(f"workspace {space.name} {problem}")


async def _await_creation(backend: Backend, name: str, recipe: Recipe) -> bool:
    """False if it has been removed meanwhile."""
    # One that has failed is given only to a caller who expects nothing of it, as to remove it.
    must_work = recipe.sync is not None or recipe.setup is not None
    while found := await backend.store.workspaces.read(name):
        status = found[0].status
        if status.state == "failed" and must_work:
            raise RequestRefused(
                f"workspace {name} cannot be used: {status.message} "
                f"(remove it with `farhand workspace rm {name}`)"
            )
        _check_has_sandbox(status, recipe)
        if status.state != "creating":
            return True
        must_work = True
        await asyncio.sleep(_POLL)
    return False


@asynccontextmanager
async def _renewing(backend: Backend, name: str, token: str) -> AsyncIterator[None]:
    async def renew() -> None:
        while True:
            await asyncio.sleep(CREATION_LEASE / 6)
            with suppress(FarhandError):  # The creation itself meets whatever is wrong.
                await backend.store.workspaces.settle(name, token, "creating")

    renewal = asyncio.create_task(renew())
    try:
        yield
    finally:
        renewal.cancel()


async def _fill(backend: Backend, name: str, token: str, recipe: Recipe, created: Created) -> None:
    try:
        if created.source_id and recipe.source:
            # One that has just moved has no folder before a job. Retention sees the use too.
            await _use(backend, recipe.source, "cannot be forked")
            async with operation(backend, name, "fork", source=created.source_id):
                pass
        await sync_again(backend, name, recipe)
        sandbox, _ = parse_sandbox(recipe.isolation)
        if sandbox and (sandbox.image or sandbox.mounts or sandbox.network):
            # This pulls the image, and finds out whether the worker has and allows the rest.
            await _use(backend, name, "cannot be made")
    except BaseException:
        with suppress(FarhandError):  # Without its renewals it then counts as failed.
            for space in await backend.store.workspaces.read(name):
                if space.id == f"{name}-{token}":
                    await backend.store.workspaces.remove(space)
        raise


async def _use(backend: Backend, name: str, or_else: str) -> None:
    async with run_unlisted(backend, without_slot(backend, name, ":", {})) as job:
        async with aclosing(job.events(follow=True)) as events:
            async for event in events:
                log_notice(event)
        status = await job.status()
    if status.state != State.SUCCEEDED and status.reason != "not_found":  # An image without sh.
        raise RequestRefused(f"workspace {name} {or_else}: {status.message or status.state}")


async def _set_up(
    backend: Backend, name: str, token: str, text: str | None, on_output: OnOutput | None
) -> None:
    if text is None:
        return
    cause: str | None = "its set-up was interrupted"
    try:
        async with operation(backend, name, "keep_setup") as channel:
            await channel.send_file(BytesIO(check_shell_text(text, "the set-up")))
        cause, tail = await _run_setup(backend, name, text, on_output)
    except FarhandError as error:
        cause = f"its set-up could not be run: {error}"
        raise
    finally:
        if cause:
            with suppress(FarhandError):
                await backend.store.workspaces.settle(name, token, "failed", cause)
    if cause:
        lines = [printable(line) for line in plain(tail).split("\n") if line.strip()]
        ending = f"; it ended with: {' | '.join(lines[-_TAIL_LINES:])}" if lines else ""
        raise RequestRefused(f"workspace {name}: {cause}{ending}")


async def _run_setup(
    backend: Backend, name: str, text: str, on_output: OnOutput | None
) -> tuple[str | None, str]:
    """Why it failed, and the end of the output that nobody has been shown."""
    command, tail = await shorten(backend, name, text, once=True), ""
    submission = without_slot(backend, name, command, {"merge_stderr": on_output is None})
    async with run_unlisted(backend, submission) as job:
        async with aclosing(job.events(follow=True)) as events:
            async for event in events:
                log_notice(event)
                if isinstance(event, Output) and on_output:
                    await on_output(event)
                elif isinstance(event, Output):
                    tail = (tail + event.text)[-_TAIL_CHARACTERS:]
        status = await job.status()
    if status.state == State.SUCCEEDED:
        return None, tail
    code = status.exit_code and f"exit code {status.exit_code}"
    return f"its set-up failed ({status.message or status.signal or code or status.reason})", tail
