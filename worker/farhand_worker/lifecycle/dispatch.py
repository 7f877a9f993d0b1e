"""A claimed job's whole life: wait until it is safe, prepare, run, collect, report."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.states import State
from farhand_protocol.store.worker import WorkspaceClaim
from farhand_worker.config.logs import log, log_end, log_start
from farhand_worker.faults.containment import Containment
from farhand_worker.files.transfer import FileTransfer
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt, Attempts
from farhand_worker.job.execution import Execution
from farhand_worker.job.health import Health
from farhand_worker.job.inventory import Inventory
from farhand_worker.lifecycle.isolation import check_fits_workspace, give_image, tenant_of
from farhand_worker.lifecycle.preparation import Preparer
from farhand_worker.lifecycle.reservations import Reservations
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sessions.session import HostedSession
from farhand_worker.sessions.turns import take_turn
from farhand_worker.streams.output import OutputStream
from farhand_worker.workspaces.background import Background
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.launching import may_write, needs_tools, operation_name
from farhand_worker.workspaces.workspaces import Workspaces, unusable

# Seconds before each further start, after a shortage that had passed when the worker checked.
_PAUSES = (0.01, 0.05, 0.2, 1.0)


@dataclass
class Dispatcher:
    preparer: Preparer
    pool: KeeperPool
    files: FileTransfer
    workspaces: Workspaces | None  # None without a --data folder.
    background: Background
    inventory: Inventory
    health: Health
    containment: Containment
    attempts: Attempts = field(default_factory=dict)
    sessions: dict[str, HostedSession] = field(default_factory=dict)  # By the id of the host's job.
    on_outcome: Callable[[Outcome, float], None] = lambda outcome, seconds: None

    def __post_init__(self) -> None:
        self.reservations = Reservations(self.inventory)

    def add_session(self, host: Attempt) -> None:
        """Call at the claim, since a turn's task may start before that of its host."""
        self.sessions[host.id.job] = HostedSession(host, self.preparer.launcher, self.pool)

    async def dispatch(self, attempt: Attempt, release: Callable[[], None]) -> None:
        """Return when Redis has the outcome. `release` is called just before that is sent."""
        started = time.monotonic()
        attempt.owner.adopt_task()
        attempt.owner.call(log_start, attempt.id, attempt.spec)
        self._note_writer(attempt)
        outcome = await self._run_or_hand_back(attempt)
        self._note_writer(attempt)

        # Report.
        try:
            outcome, seconds = attempt.end(outcome), time.monotonic() - started
            attempt.owner.call(log_end, attempt.id, outcome, seconds)
            attempt.store.totals.add(outcome, seconds)
            await attempt.output.finish(outcome, release)
        except Exception as error:
            log.exception("the end of job %s could not be stored", attempt.id.job)
            outcome, seconds = outcomes.worker_error(error), time.monotonic() - started
            await OutputStream(attempt.store, attempt.claim, None, 0).finish(outcome, release)
        finally:
            # Only now that Redis knows, or the next turn would be sent to the dead process.
            if attempt.hosts_session and (session := self.sessions.pop(attempt.id.job, None)):
                session.end(outcome)
        if outcome.reason in ("worker_error", "bad_spec"):
            self.containment.note("job", f"job {attempt.id.job}: {outcome.message}")
        self.on_outcome(outcome, seconds)
        if (workspace := attempt.claim.workspace) and workspace.id and self.workspaces:
            if workspace.is_throwaway:
                await self.workspaces.delete(workspace.id)
            else:
                self.workspaces.schedule.wanted.set()

    def _note_writer(self, attempt: Attempt) -> None:
        claim = attempt.claim.workspace
        if claim and claim.id and self.workspaces and may_write(attempt) and not claim.is_throwaway:
            self.workspaces.schedule.note_writer(claim.name, claim.id)

    async def _run_or_hand_back(self, attempt: Attempt) -> Outcome:
        health, pauses = self.health, iter(() if attempt.claim.seat else _PAUSES)
        while True:
            try:
                return await self._run(attempt)
            except outcomes.CannotStart as error:
                failure = error
            except outcomes.NotRun as not_run:
                return not_run.outcome
            except Exception as error:
                if attempt.has_begun or not outcomes.is_shortage(error):
                    log.exception("job %s could not be run", attempt.id.job)
                if attempt.has_begun:
                    return outcomes.worker_error(error)
                failure = outcomes.CannotStart(outcomes.worker_error(error), error)
            attempt.undo_start()
            if problem := await health.confirm_fault():
                hand_back = health.may_hand_back(attempt.id.job)
                return outcomes.worker_broken(problem, hand_back=hand_back)
            if not failure.may_pass or (pause := next(pauses, None)) is None:
                return failure.outcome
            await asyncio.sleep(pause)

    async def _run(self, attempt: Attempt) -> Outcome:
        workspace, spaces, home = attempt.claim.workspace, self.workspaces, None
        if workspace:
            if not spaces:
                raise unusable(workspace, workspace.problem or "is not on this worker")
            if workspace.id and operation_name(attempt.spec) == "stop":
                with suppress(outcomes.NotRun):  # Its processes can be ended even without a folder.
                    spaces.enter(workspace, spaces.find(workspace))
                return await spaces.stop(workspace.id, operations_too=False)
            home = spaces.find(workspace)
            # First of all, since Redis takes any end of a job to mean that it has a folder.
            if not workspace.checkpoint:
                spaces.enter(workspace, home)
        spec = await attempt.wait_until_safe()
        if operation_name(spec) == "kept":
            return await Execution(attempt, spec, self.pool).run(self.files.launch_sender(spec))
        if spec.operation and not (home or spec.beside):
            return outcomes.bad_spec("an operation needs a workspace, or a job to run beside")
        if workspace and spaces and home:
            await self._open_workspace(attempt, spec, workspace, spaces, home)
            if operation_name(spec) == "checkpoint":
                return await spaces.checkpoint(attempt, workspace)
            if operation_name(spec) == "open":
                return Outcome(State.SUCCEEDED, exit_code=0)
        session = self._find_session(attempt, spec)
        if session and spec.turn:
            return await take_turn(session, attempt, spec)
        async with AsyncExitStack() as steps:
            limits = workspace and workspace.asked_sandbox
            if self.workspaces and needs_tools(spec):
                await attempt.prepare(_enter(steps, self.workspaces.operations))
            is_command = not (spec.operation or spec.verbatim)
            if workspace and limits and (limits.cpus or limits.memory) and is_command:
                await steps.enter_async_context(
                    self.reservations.holding(attempt, workspace, limits)
                )
            spec, launch = await self.preparer.prepare(attempt, spec, home, self.attempts, steps)
            if self.inventory.offered.get("gpus") and "CUDA_VISIBLE_DEVICES" in spec.env:
                attempt.warn(
                    "its worker sets CUDA_VISIBLE_DEVICES, and ignores -e; ask with --gpus N"
                )
            if session:
                return await session.host(spec, launch)
            execution = Execution(attempt, spec, self.pool)
            outcome = await execution.run(launch)
            if workspace and workspace.id and execution.leftovers:
                self.background.keep(workspace.id, execution.leftovers)
                self.reservations.keep_for(workspace.id, execution.leftovers)
                if self.inventory.keep_for(attempt.booking, execution.leftovers):
                    attempt.warn(
                        "its GPUs and resources stay booked until its background processes end; "
                        f"`farhand workspace stop {workspace.name}` ends them"
                    )
            if outcome.reason != "worker_lost":
                outcome = await self.files.collect(attempt, spec, launch, outcome)
            return outcome

    async def _open_workspace(
        self, attempt: Attempt, spec: Spec, claim: WorkspaceClaim, spaces: Workspaces, home: Home
    ) -> None:
        if claim.checkpoint:
            await spaces.restore(attempt, claim, home, tenant_of(attempt, spec, None))
            spaces.enter(claim, home)
        check_fits_workspace(claim, spec, self.preparer.sandboxes)
        await give_image(attempt, spec, home, self.preparer.sandboxes)
        spaces.report_restore(attempt, spec, claim, home)
        await spaces.fill_from_image(attempt, claim, home)
        await spaces.tools.roll_back_killed_sync(home)

    def _find_session(self, attempt: Attempt, spec: Spec) -> HostedSession | None:
        """The session that the job hosts or is a turn of. None for an ordinary job."""
        if (seat := attempt.claim.seat) is None:
            if not (spec.turn or spec.hosting):
                return None
            refusal = outcomes.bad_spec("it belongs to a session, and cannot run by itself")
        elif seat.host not in self.sessions:
            refusal = outcomes.SESSION_GONE
        elif spec.turn or spec.hosting:
            return self.sessions[seat.host]
        else:
            refusal = outcomes.bad_spec("a session's job needs `turn` or `hosting` in its spec")
        raise outcomes.NotRun(refusal)


async def _enter(steps: AsyncExitStack, turns: asyncio.Semaphore) -> None:
    await steps.enter_async_context(turns)
