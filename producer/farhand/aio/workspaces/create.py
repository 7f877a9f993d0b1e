"""Creates a workspace: fills it, sets it up, and only then lets jobs in."""

import asyncio
import json
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.operations.dockerfile import sending_dockerfile
from farhand.aio.operations.references import local_path
from farhand.aio.workspaces.channel import log_notice, operation, run_unlisted, without_slot
from farhand.aio.workspaces.checkpoint import copying
from farhand.aio.workspaces.existing import refuse_other_options
from farhand.aio.workspaces.long_text import check_shell_text
from farhand.aio.workspaces.remove import remove_if_abandoned
from farhand.aio.workspaces.setup import (
    NoSandbox,
    OnOutput,
    digest_of,
    keep,
    removed_meanwhile,
    set_up,
    start_set_up,
)
from farhand.results.fit import Demand, could_take, why_none_could
from farhand.results.text import show_list
from farhand.submission.keywords import parse_needs, parse_sandbox
from farhand.submission.options import as_list, check_variables, current_user
from farhand_protocol.model.errors import FarhandError, InvalidInput, RequestRefused
from farhand_protocol.model.names import (
    check_identifier,
    check_pairs,
    format_route,
    new_id,
    parse_route,
)
from farhand_protocol.model.resources import (
    format_amounts,
    from_user_units,
    in_user_units,
    read_amounts,
)
from farhand_protocol.model.sandbox import (
    PackedDockerfile,
    SandboxSpec,
    abilities_for,
    abilities_in,
    add_abilities,
    encode_sandbox,
)
from farhand_protocol.model.spec import Spec, Word
from farhand_protocol.model.states import State
from farhand_protocol.model.units import Duration, parse_milliseconds
from farhand_protocol.store.workspaces import (
    CREATION_LEASE,
    Fork,
    NewWorkspace,
    NoWorker,
    encode_variables,
    other_queue,
)

_POLL = 0.1  # Seconds between two looks at a workspace that another client is creating.
_AT_ONCE = 32  # So many of one call's workspaces are filled at a time.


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
    tags: Mapping[str, str] | None = None
    detach: bool = False  # Do not wait for its set-up, or for its copy to be made.
    needs_whole: bool = False  # Its jobs fail once a move may have lost any of its work.
    needs: Mapping[str, float] = {}  # Of the job that it is made for, which its worker must offer.
    isolation: Mapping[str, object] = {}  # The keywords of `WorkspaceOptions`.
    is_for_job: bool = False  # A job's --sync makes it, and it does not keep that job's secrets.
    must_be_ready: bool = False  # One that has failed is refused, even if nothing else is asked.

    @classmethod
    def for_job(cls, options: Mapping[str, Any]) -> "Recipe":
        """For the workspace of a job or a session that has `sync`."""
        shared = ("sync", "queue", "on", "git_depth", "include", "exclude")
        recipe = cls(**{name: options.get(name) for name in shared})  # type: ignore[arg-type]
        return recipe._replace(needs=parse_needs(options), isolation=options, is_for_job=True)


class _Isolation(NamedTuple):
    sandbox: SandboxSpec | None
    secrets: list[str]

    @classmethod
    def of(cls, recipe: Recipe, packed: PackedDockerfile | None = None) -> "_Isolation":
        # A job's --cpus and --memory limit that job, and not the workspace that it makes.
        limits = {} if recipe.is_for_job else parse_needs(recipe.isolation)
        given = {**recipe.isolation, **({"dockerfile": packed} if packed else {})}
        sandbox, secrets = parse_sandbox(given | {"sandbox": True} if limits else given)
        if sandbox:
            in_workdir = sandbox.in_workdir and recipe.sync is None
            sandbox = replace(sandbox, **limits, in_workdir=in_workdir)
        return cls(sandbox, secrets)


async def get_or_create(
    backend: Backend, name: str, recipe: Recipe, on_output: OnOutput | None = None
) -> bool:
    """Returns whether it is new. `on_output` gets the output of its set-up."""
    return (await create_each(backend, [name], recipe, on_output))[0]


async def create_each(
    backend: Backend, names: Sequence[str], recipe: Recipe, on_output: OnOutput | None = None
) -> list[bool]:
    """Side by side, and from one state of their source. One that fails does not stop the others."""
    for name in names:
        check_identifier(name, "workspace")
    _check(recipe)
    async with AsyncExitStack() as stack:
        fork, turns = None, asyncio.Semaphore(_AT_ONCE)
        if recipe.source is not None:
            await _refuse_existing(backend, names)
            fork = await stack.enter_async_context(copying(backend, recipe.source))
            fork = fork._replace(is_shared=fork.is_shared or len(names) > 1)

        async def create(name: str) -> bool:
            return await _get_or_create(backend, name, recipe, fork, turns, on_output)

        if len(names) == 1:
            return [await create(names[0])]
        results = await asyncio.gather(*map(create, names), return_exceptions=True)
    if errors := [each for each in results if isinstance(each, BaseException)]:
        if isinstance(errors[0], FarhandError):
            count = f"{len(errors)} of the {len(names)} workspaces could not be made"
            raise RequestRefused(f"{count}; the first: {errors[0]}")
        raise errors[0]
    return [each is True for each in results]


async def _refuse_existing(backend: Backend, names: Sequence[str]) -> None:
    for space in await backend.store.workspaces.read(*names):
        if not await remove_if_abandoned(backend, space):
            raise _no_new_fork(space.status.name)


def _no_new_fork(name: str) -> RequestRefused:
    return RequestRefused(f"workspace {name} exists already, so it cannot be a new fork")


async def _get_or_create(
    backend: Backend,
    name: str,
    recipe: Recipe,
    fork: Fork | None,
    turns: asyncio.Semaphore,
    on_output: OnOutput | None,
) -> bool:
    async with sending_dockerfile(backend, recipe.isolation) as packed:
        isolation = _Isolation.of(recipe, packed)
        token, wanted = new_id()[:8], _record_for(recipe, isolation)
    while not await _create(backend, name, token, recipe, wanted, isolation, fork):
        if fork:
            raise _no_new_fork(name)
        if await _await_creation(backend, name, recipe, wanted):
            async with turns:
                await sync_again(backend, name, recipe)
            return False
    try:
        async with _renewing(backend, name, token), turns:
            await _fill(backend, name, recipe, isolation.sandbox)
            command = None if recipe.setup is None else await keep(backend, name, recipe.setup)
    except BaseException:
        await _undo(backend, name, token)
        raise
    try:
        if command is not None and recipe.detach:
            await start_set_up(backend, name, token, command)
            return True
        if command is not None:
            await set_up(backend, name, token, command, on_output)
    except NoSandbox as error:
        await _undo(backend, name, token)
        raise RequestRefused(f"workspace {name} cannot be made: {error}") from None
    if not await backend.store.workspaces.settle(name, token, "ready"):
        raise removed_meanwhile(name)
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


def _record_for(recipe: Recipe, isolation: _Isolation) -> NewWorkspace:
    sandbox, secrets = isolation
    kept = [] if recipe.is_for_job else secrets
    idle_expiry, move_after = (
        None if given is None else parse_milliseconds(given, what)
        for given, what in ((recipe.idle_expiry, "idle expiry"), (recipe.move_after, "move after"))
    )
    return NewWorkspace(
        queue=check_identifier("default" if recipe.queue is None else recipe.queue, "queue"),
        user=current_user(),
        env=encode_variables(Spec(["true"], env=check_variables(recipe.env or {})).env),
        setups="" if recipe.setup is None else digest_of(recipe.setup),
        route=add_abilities(format_route(recipe.on or {}), abilities_for(sandbox, kept)),
        needs=format_amounts(from_user_units(recipe.needs or parse_needs(recipe.isolation))),
        idle_expiry=idle_expiry,
        move_after=move_after,
        sandbox=encode_sandbox(sandbox),
        context=(sandbox and sandbox.dockerfile) or "",
        secrets=" ".join(kept),
        tags=json.dumps(check_pairs(recipe.tags, "tag")) if recipe.tags else "",
        needs_whole=+recipe.needs_whole,
        is_for_job=recipe.is_for_job,
    )


async def _create(
    backend: Backend,
    name: str,
    token: str,
    recipe: Recipe,
    wanted: NewWorkspace,
    isolation: _Isolation,
    fork: Fork | None,
) -> bool:
    abilities = abilities_for(*isolation)
    try:
        return await backend.store.workspaces.create(
            name, token, wanted, fork, add_abilities(None, abilities)
        )
    except NoWorker:
        like = fork.source if fork else wanted
        abilities = abilities_in(like.route) if fork else abilities
        needs = in_user_units(read_amounts(like.needs))
        demand = Demand(like.queue, parse_route(like.route), needs, (), None, abilities)
        workers = await backend.store.workers()
    able = [each for each in workers if could_take(demand, each)]
    if able and all(each.disk_full for each in able):
        cause = f"the --data disk of {show_list([each.name for each in able[:5]])} is full"
    elif able:
        cause = "those that fit are not taking jobs, or keep none (see `farhand workers`)"
    else:
        cause = why_none_could(demand, workers)
    raise RequestRefused(f"no worker of the queue {demand.queue} can keep a workspace: {cause}")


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
        check_identifier(recipe.source, "source")
        if recipe.sync is not None or recipe.queue is not None or recipe.on:
            raise InvalidInput("a fork takes no --sync, -q or --on: it has those of its source")
        if any(_Isolation.of(recipe)):
            raise InvalidInput(
                "a fork has the sandbox, limits and secrets of its source, and no other"
            )


async def _await_creation(
    backend: Backend, name: str, recipe: Recipe, wanted: NewWorkspace
) -> bool:
    """False if it has been removed meanwhile."""
    # One that has failed is given only to a caller who expects nothing of it, as to read its log.
    must_work = recipe.must_be_ready or recipe.sync is not None or recipe.setup is not None
    while found := await backend.store.workspaces.read(name):
        [space] = found
        if space.status.state == "failed" and must_work:
            if await remove_if_abandoned(backend, space):
                return False
            raise RequestRefused(
                f"workspace {name} cannot be used: {space.status.message} "
                f"(remove it with `farhand workspace rm {name}`)"
            )
        await refuse_other_options(backend, space, wanted, has_queue=recipe.queue is not None)
        if space.status.state != "creating":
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


async def _fill(backend: Backend, name: str, recipe: Recipe, sandbox: SandboxSpec | None) -> None:
    if recipe.source and not recipe.detach:  # Otherwise its first job has the copy made.
        async with operation(backend, name, "open"):
            pass
    # This gets the image, and finds out whether the worker has and allows the rest. A set-up does
    # both as it starts, and goes on if this client dies meanwhile.
    may_fail = sandbox and (sandbox.has_image or sandbox.mounts or sandbox.network)
    if may_fail and (recipe.setup is None or recipe.sync is not None):
        await _use(backend, name, "cannot be made")
    await sync_again(backend, name, recipe)


async def _undo(backend: Backend, name: str, token: str) -> None:
    with suppress(FarhandError):  # Without its renewals it then counts as failed.
        for space in await backend.store.workspaces.read(name):
            if space.id == f"{name}-{token}":
                await backend.store.workspaces.remove(space)


async def _use(backend: Backend, name: str, or_else: str) -> None:
    async with run_unlisted(backend, without_slot(backend, name, ":", {})) as job:
        async with aclosing(job.events(follow=True)) as events:
            async for event in events:
                log_notice(event)
        status = await job.status()
    if status.state != State.SUCCEEDED and status.reason != "not_found":  # An image without sh.
        raise RequestRefused(f"workspace {name} {or_else}: {status.message or status.state}")
