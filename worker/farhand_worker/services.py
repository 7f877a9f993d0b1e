"""What all the jobs of a worker share."""

from collections.abc import Callable

from farhand_protocol.model.entries import Outcome
from farhand_protocol.store.worker import AttemptId, WorkerStore
from farhand_worker.faults.containment import Containment
from farhand_worker.files.kept import KeptFiles
from farhand_worker.files.transfer import FileTransfer
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.health import Health
from farhand_worker.job.inventory import Inventory
from farhand_worker.job.launch import Launcher
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.sandboxes import Sandboxes
from farhand_worker.sessions.session import HostedSession
from farhand_worker.settings import Settings
from farhand_worker.workspaces.background import Background
from farhand_worker.workspaces.checkpoints.restoring import Restorer
from farhand_worker.workspaces.checkpoints.saving import Saver
from farhand_worker.workspaces.disk import find_disk
from farhand_worker.workspaces.folders import WorkspaceFolders
from farhand_worker.workspaces.tools import Tools


class Services:
    def __init__(self, store: WorkerStore, settings: Settings) -> None:
        self.inventory = Inventory(settings)
        self.launcher = Launcher(settings)
        self.pool = KeeperPool(self.launcher.environment)
        self.secrets_folder = settings.secrets
        disk = find_disk(settings.data, settings.name)
        archives = store.archives
        self.kept = disk and KeptFiles(archives, disk.id, disk.path, settings.keep_files)
        self.files = FileTransfer(archives, self.launcher, self.pool, settings.cache, self.kept)
        self.sandboxes = Sandboxes(
            settings, self.pool, disk and disk.path, self.launcher.environment
        )
        self.workspaces = WorkspaceFolders(disk, self.launcher, self.sandboxes)
        self.background = Background()
        self.tools = tools = Tools(self.files, self.sandboxes)
        self.saver = Saver(store, tools, disk, settings, self._stop_workspace)
        self.restorer = Restorer(tools, self.saver.conversations)
        self.health = Health(settings.workdir, self.launcher, self.pool, self.files.empty_cache)
        self.containment = Containment(store, settings.name)
        self.attempts: dict[AttemptId, Attempt] = {}
        self.sessions: dict[str, HostedSession] = {}  # By the id of the job that hosts each.
        self.on_outcome: Callable[[Outcome, float], None] = lambda outcome, seconds: None

    def add_session(self, host: Attempt) -> None:
        """Call at the claim, since a turn's task may start before that of its host."""
        self.sessions[host.id.job] = HostedSession(host, self.launcher, self.pool)

    async def _stop_workspace(self, workspace_id: str) -> None:
        await self.background.stop(workspace_id, operations_too=True)
        await self.sandboxes.close(workspace_id)
