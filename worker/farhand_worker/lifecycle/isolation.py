"""The steps that give a job its sandbox and its secrets. Each raises NotRun if it cannot."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import why_not_in_workspace
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.states import State
from farhand_protocol.store.worker import WorkspaceClaim
from farhand_worker.config.secret_files import read_secrets
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.sandbox.sandbox import Sandbox
from farhand_worker.sandbox.sandboxes import Sandboxes
from farhand_worker.streams.masking import Masker
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.launching import fork_source, needs_tools


async def give_sandbox(
    attempt: Attempt,
    spec: Spec,
    home: Home | None,
    beside: Attempt | None,
    sandboxes: Sandboxes,
    steps: AsyncExitStack,
) -> None:
    """Sets `attempt.sandbox`, which it may use until `steps` is closed."""

    async def enter(opening: AbstractAsyncContextManager[Sandbox | None]) -> None:
        attempt.sandbox = await steps.enter_async_context(opening)

    try:
        if opening := _choose(attempt, spec, home, beside, sandboxes):
            await attempt.prepare(enter(opening))
    except (FarhandError, OSError) as error:
        cause = (isinstance(error, OSError) and error.strerror) or error
        outcome = Outcome(State.FAILED, "no_sandbox", f"it cannot have its sandbox: {cause}")
        raise outcomes.CannotStart(outcome, error) from None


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


def _choose(
    attempt: Attempt, spec: Spec, home: Home | None, beside: Attempt | None, sandboxes: Sandboxes
) -> AbstractAsyncContextManager[Sandbox | None] | None:
    if beside:
        has = beside.sandbox.spec if beside.sandbox else None
        if problem := why_not_in_workspace(sandboxes.choose(spec.asked_sandbox, None), has):
            raise FarhandError(f"job {spec.beside} {problem}")
        if beside.sandbox and not beside.sandbox.holder.is_open:
            raise FarhandError(f"job {spec.beside}, which it was to run beside, has ended")
        return beside.sandbox.used_by(attempt.warn) if beside.sandbox else None
    if (claim := attempt.claim.workspace) and home:
        if not (chosen := sandboxes.choose(claim.asked_sandbox, claim.id)):
            return None
        if needs_tools(spec):
            sandboxes.check(chosen)
            return sandboxes.for_tools(home.root, fork_source(spec))
        return sandboxes.for_workspace(chosen, home.files, claim.idle_expiry / 1000, attempt.warn)
    chosen = sandboxes.choose(spec.asked_sandbox, None)
    if chosen and (seat := attempt.claim.seat) and seat.folder:
        return sandboxes.for_session(chosen, seat.folder, attempt.warn)
    return sandboxes.for_job(chosen, attempt.warn) if chosen else None
