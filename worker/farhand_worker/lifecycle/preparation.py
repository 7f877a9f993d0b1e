"""From a spec to what its keeper executes: its sandbox, its secrets, its folder, its variables."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.spec import Spec
from farhand_protocol.store.worker import WorkspaceClaim
from farhand_worker.files.transfer import FileTransfer
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt, Attempts
from farhand_worker.job.beside import find_surroundings
from farhand_worker.job.launch import Launcher
from farhand_worker.job.variables import choose_terminal, expand
from farhand_worker.keeper.channel import Launch
from farhand_worker.lifecycle.isolation import give_sandbox, give_secrets
from farhand_worker.sandbox.places import WORKSPACES
from farhand_worker.sandbox.sandboxes import Sandboxes
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.launching import launch_operation, needs_tools
from farhand_worker.workspaces.workspaces import Workspaces


@dataclass
class Preparer:
    launcher: Launcher
    files: FileTransfer
    sandboxes: Sandboxes
    workspaces: Workspaces | None
    secrets_folder: Path | None

    async def prepare(
        self, attempt: Attempt, spec: Spec, home: Home | None, jobs: Attempts, steps: AsyncExitStack
    ) -> tuple[Spec, Launch]:
        """Raises NotRun. What must be undone after the job is added to `steps`."""
        folder, gpus, beside = (
            home.seen_in(attempt.view) if home else None,
            attempt.booking.gpus,
            None,
        )
        if spec.beside:
            spec, folder, gpus, beside = await find_surroundings(attempt, spec, jobs)
            attempt.view = beside.view
        give_secrets(attempt, spec, beside, self.secrets_folder)
        await give_sandbox(attempt, spec, home, beside, self.sandboxes, steps)
        sandbox = attempt.sandbox

        if spec.operation:
            root = str(home.root) if home else folder or ""
            if home and attempt.view and not needs_tools(spec):
                root = attempt.view[0][1]  # Links to its jobs' path then lead inside it.
            if sandbox:
                has_tools = home and not beside and needs_tools(spec)
                root = str(WORKSPACES / home.root.name) if home and has_tools else ""
            return spec, launch_operation(self.launcher, spec, root, attempt)

        if sandbox and not beside:
            folder = sandbox.folder
        has_files = bool(spec.tree or spec.files_of)
        if has_files and not (spec.hosting or home or beside):
            if not sandbox:
                folder = await steps.enter_async_context(self.files.unpacked(attempt, spec.tree))
            elif spec.tree:
                await self.files.unpack_in_sandbox(attempt, spec.tree, sandbox.folder)
        if not (spec.hosting or home or beside):
            attempt.own_folder = str(sandbox.sandbox.inside.files) if sandbox else folder
            if sandbox and not attempt.filled_at:  # The image's own files are older.
                attempt.filled_at = sandbox.sandbox.inside.older_than
        if spec.expand_env:
            bare = self.launcher.prepare(replace(spec, env={}), attempt.id, gpus, folder, sandbox)
            of_workspace = attempt.claim.workspace.variables if attempt.claim.workspace else {}
            spec = _expand(attempt, spec, bare.base_env | of_workspace | bare.env)
        launch = self.launcher.prepare(spec, attempt.id, gpus, folder, sandbox)
        launch = launch._replace(view=attempt.view) if attempt.view else launch
        if spec.tty and "TERM" not in spec.env:
            _fit_terminal(attempt, spec.tty.term, launch)
        launch.env.update(attempt.secrets)
        attempt.variables = spec.env
        attempt.cwd = launch.cwd
        if (claim := attempt.claim.workspace) and home:
            launch = await self._for_workspace(attempt, spec, launch, claim, home)
        # Beside another job, the folder stays that one's to remove. A sandbox's folder is no tree
        # unless files were brought, and then `collect` goes by the job's working directory.
        elif folder and (beside or not has_files):
            launch = launch._replace(scratch=None)
        if spec.files_of and folder:
            await self.files.bring_files_of(attempt, spec.files_of, folder)
        return spec, launch

    async def _for_workspace(
        self, attempt: Attempt, spec: Spec, launch: Launch, claim: WorkspaceClaim, home: Home
    ) -> Launch:
        """The folder outlives the job, and the job's own variables outweigh the workspace's."""
        lasts = not (spec.hosting or claim.is_throwaway)
        env = launch.env if spec.verbatim else claim.variables | launch.env
        launch = launch._replace(scratch=None, env=env, background=lasts)
        if spec.hosting and spec.hosting.dialect == "claude" and self.workspaces:
            # Even without a move: a replaced container keeps its data volume, but not its home.
            launch = await self.workspaces.bring_conversations(attempt, claim, home, launch)
        return launch


def _expand(attempt: Attempt, spec: Spec, usual: dict[bytes, bytes]) -> Spec:
    try:
        return expand(spec, usual, attempt.warn)
    except InvalidInput as error:  # A value has grown too long.
        raise outcomes.NotRun(outcomes.bad_spec(f"--expand-env: {error}")) from None


def _fit_terminal(attempt: Attempt, wanted: str, launch: Launch) -> None:
    root = f"/proc/{attempt.sandbox.entrance.holder}/root" if attempt.sandbox else ""
    if (chosen := choose_terminal(wanted, launch.base_env | launch.env, root)) != wanted:
        attempt.warn(f"its worker does not know the terminal {wanted!r:.60}, so TERM is {chosen}")
        launch.env[b"TERM"] = chosen.encode()
