"""The steps that give a job its sandbox and its secrets. Each raises NotRun if it cannot."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.resources import CORE, read_amounts
from farhand_protocol.model.sandbox import why_not_in_workspace
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.states import State
from farhand_protocol.store.image_digests import Resolve
from farhand_protocol.store.transactions import Fence
from farhand_protocol.store.worker import WorkspaceClaim
from farhand_worker.config.secret_files import read_secrets
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.sandbox.access import Access
from farhand_worker.sandbox.sandboxes import Sandboxes
from farhand_worker.sandbox.tenant import NoSuchUser, Tenant
from farhand_worker.streams.masking import Masker
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.launching import needs_tools


async def give_sandbox(
    attempt: Attempt,
    spec: Spec,
    home: Home | None,
    beside: Attempt | None,
    sandboxes: Sandboxes,
    steps: AsyncExitStack,
) -> None:
    """Sets `attempt.sandbox`, which it may use until `steps` is closed."""

    async def enter(opening: AbstractAsyncContextManager[Access | None]) -> None:
        attempt.sandbox = await steps.enter_async_context(opening)

    attempt.sandbox = None
    with _or_no_sandbox():
        if opening := _choose(attempt, spec, home, beside, sandboxes):
            await attempt.prepare(enter(opening))
        elif spec.run_as:
            raise NoSuchUser("--run-as needs an image")
    if attempt.sandbox and not (spec.hosting or spec.verbatim or spec.operation):
        # Nobody reads the notices of those.
        while attempt.sandbox.sandbox.untold:
            attempt.warn(f"before it began, {attempt.sandbox.sandbox.untold.pop(0)}")


async def give_image(attempt: Attempt, spec: Spec, home: Home, sandboxes: Sandboxes) -> None:
    """Call before anything writes a workspace's folder, whose owner depends on its image."""
    claim = attempt.claim.workspace
    chosen = claim and sandboxes.choose(claim.asked_sandbox, claim.id)
    if chosen and chosen.has_image and not sandboxes.is_filled(home.root.name):

        async def prepare() -> None:
            tenant = tenant_of(attempt, spec, None)
            await sandboxes.prepare_image(chosen, home.files, tenant)

        with _or_no_sandbox():
            await attempt.prepare(prepare())


def check_fits_workspace(claim: WorkspaceClaim, spec: Spec, sandboxes: Sandboxes) -> None:
    if asked := spec.asked_sandbox:
        has = sandboxes.choose(claim.asked_sandbox, claim.id)
        if problem := why_not_in_workspace(asked, has):
            message = f"its workspace {claim.name} {problem}"
            raise outcomes.NotRun(Outcome(State.FAILED, "no_sandbox", message))


def give_secrets(attempt: Attempt, spec: Spec, beside: Attempt | None, folder: Path | None) -> None:
    """Sets `attempt.secrets`, and has them masked. An operation gets none: it moves files."""
    claim = attempt.claim.workspace
    names = [*spec.secrets, *(claim.secret_names if claim else ())]
    if spec.operation or spec.verbatim or not (names or (beside and beside.secrets)):
        return
    try:
        attempt.secrets = (beside.secrets if beside else {}) | read_secrets(folder, names)
    except FarhandError as error:
        raise outcomes.NotRun(Outcome(State.FAILED, "no_secret", str(error))) from None
    attempt.output.masker = Masker(attempt.secrets.values(), is_terminal=bool(spec.tty))


@contextmanager
def _or_no_sandbox() -> Iterator[None]:
    try:
        yield
    except NoSuchUser as error:
        raise outcomes.NotRun(Outcome(State.FAILED, "no_user", str(error))) from None
    except (FarhandError, OSError) as error:
        raise outcomes.CannotStart(outcomes.no_sandbox(error), error) from None


def _choose(
    attempt: Attempt, spec: Spec, home: Home | None, beside: Attempt | None, sandboxes: Sandboxes
) -> AbstractAsyncContextManager[Access | None] | None:
    if beside:
        sandbox = beside.sandbox and beside.sandbox.sandbox
        asked = sandboxes.choose(spec.asked_sandbox, None)
        if problem := why_not_in_workspace(asked, sandbox.spec if sandbox else None):
            raise FarhandError(f"job {spec.beside} {problem}")
        if sandbox and not sandbox.holder.is_open:
            raise FarhandError(f"job {spec.beside}, which it was to run beside, has ended")
        return sandboxes.join(sandbox, tenant_of(attempt, spec, beside)) if sandbox else None
    if (claim := attempt.claim.workspace) and home:
        if not (chosen := sandboxes.choose(claim.asked_sandbox, claim.id)):
            return None
        if needs_tools(spec):
            sandboxes.check(chosen)
            return sandboxes.for_tools(home.root)
        idle_expiry, tenant = claim.idle_expiry / 1000, tenant_of(attempt, spec, None)
        return sandboxes.for_workspace(chosen, home.files, idle_expiry, tenant)
    if not (chosen := sandboxes.choose(spec.asked_sandbox, None)):
        return None
    if (seat := attempt.claim.seat) and seat.folder:
        return sandboxes.for_session(chosen, seat.folder, tenant_of(attempt, spec, None))
    return sandboxes.for_job(chosen, tenant_of(attempt, spec, None))


def tenant_of(attempt: Attempt, spec: Spec, beside: Attempt | None) -> Tenant:
    store, claim = attempt.store, attempt.claim.workspace
    pin: Callable[[Resolve], Awaitable[str]]
    if spec.source:
        pin = partial(_as_pinned, spec.source.image_digest)
    elif claim and claim.id:
        pin = partial(store.image_digests.of_workspace, claim.name, claim.id)
    else:
        fence = Fence(attempt.id.job, store.worker_id, attempt.id.number)
        pin = partial(store.image_digests.of_job, fence, spec.image or spec.dockerfile or "")
    needs = attempt.claim.needs | read_amounts(claim.covered if claim else "")
    return Tenant(
        attempt.warn,
        attempt.stop_for_limit,
        pin,
        run_as=spec.run_as,
        real_root=spec.real_root,
        memory=spec.max_memory,
        cpus=needs.get("cpus", 0) / CORE or None,
        gpus=(beside or attempt).booking.gpus,
    )


async def _as_pinned(digest: str, resolve: Resolve) -> str:
    return digest or await resolve()
