"""Turns a spec into what the keeper executes."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress

from farhand_protocol.environment import own_environment
from farhand_protocol.model.spec import Spec, to_bytes
from farhand_protocol.store.worker import AttemptId
from farhand_worker.config.settings import Settings
from farhand_worker.keeper.channel import Launch
from farhand_worker.keeper.views import View
from farhand_worker.process.rights import launch_helper
from farhand_worker.sandbox.access import Access

_IN_MEMORY = "/dev/shm"


class Launcher:
    def __init__(self, settings: Settings) -> None:
        self._worker_name = settings.name.encode()
        self._has_gpus = bool(settings.gpus)
        self._workdir = os.fsencode(settings.workdir)
        account = self._account = settings.run_as
        self.user = (account.uid, account.gid, account.groups) if account else None
        self._account_variables = _encode(account.variables) if account else {}
        self._shell = os.fsencode(shutil.which("bash") or "/bin/sh")
        # Farhand's own settings include the URL, and so the password.
        self.environment = _encode(
            {k: v for k, v in own_environment().items() if not k.startswith("FARHAND_")}
        )
        self.environment.pop(b"PWD", None)
        # Find TMPDIR now: Python tests it by writing a file, which fails if no descriptor is free.
        self.temporary_folder: str | None = None
        with suppress(OSError):
            self.temporary_folder = tempfile.gettempdir()

    def restore_temporary_folder(self) -> None:
        """Make TMPDIR again if it has gone, as a user's folder in /dev/shm does at a logout."""
        if not os.path.isdir(folder := tempfile.gettempdir()):
            os.makedirs(folder, 0o711 if self._account else 0o700, exist_ok=True)

    def restore_scratch(self, folder: str) -> bool:
        """Make the folder again if it has gone. False if someone else has taken its name."""
        if not os.path.lexists(folder):
            self.restore_temporary_folder()
            os.mkdir(folder, 0o700)
            if self._account:
                os.chmod(folder, 0o711)
        found = os.lstat(folder)
        return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()

    def make_scratch(self) -> str:
        """A folder whose files the job can open by name, but which only the worker can change."""
        in_memory = "TMPDIR" not in os.environ and os.access(_IN_MEMORY, os.W_OK)
        if not in_memory:
            self.restore_temporary_folder()
        folder = tempfile.mkdtemp(prefix="farhand-", dir=_IN_MEMORY if in_memory else None)
        if self._account:
            os.chmod(folder, 0o711)
        return folder

    def give_to_job(self, path: str) -> None:
        if self._account:
            os.chown(path, self._account.uid, self._account.gid, follow_symlinks=False)

    def helper(
        self,
        module: str,
        arguments: list[bytes],
        sandbox: Access | None,
        env: dict[bytes, bytes] | None = None,
        view: View | None = None,
    ) -> Launch:
        """One of the worker's modules, with the job's rights, and with `env` or a job's usual."""
        if env is None:
            own = self.environment | self._account_variables
            env = sandbox.helper_variables if sandbox else own
        entrance = sandbox.entrance if sandbox else None
        return launch_helper(module, arguments, self.environment, self.user, entrance, env, view)

    def prepare(
        self,
        spec: Spec,
        attempt: AttemptId,
        gpus: tuple[str, ...],
        folder: str | None,
        sandbox: Access | None = None,
    ) -> Launch:
        """`folder` is the job's own, in place of --workdir. It goes if the worker dies."""
        base = os.fsencode(folder) if folder else self._workdir
        cwd = os.path.join(base, to_bytes(spec.cwd)) if spec.cwd else base
        env = {b"PWD": os.path.normpath(cwd) if spec.cwd or folder else cwd}
        if spec.tty:
            env[b"TERM"] = to_bytes(spec.tty.term)
        if self._account and not sandbox:
            env |= self._account_variables
        if spec.env:
            env |= _encode(spec.env)
        env[b"FARHAND_JOB_ID"] = to_bytes(attempt.job)
        env[b"FARHAND_ATTEMPT"] = b"%d" % attempt.number
        env[b"FARHAND_WORKER"] = self._worker_name
        if self._has_gpus:
            visible = (sandbox and sandbox.visible_gpus) or ",".join(gpus)
            env[b"CUDA_VISIBLE_DEVICES"] = visible.encode()
        argv = list(map(to_bytes, spec.command))
        shell, base_env, inherited = self._shell, self.environment, spec.inherited
        if sandbox:
            shell, base_env, inherited = sandbox.shell, sandbox.variables, None
        if spec.shell is not None:
            argv[0] = shell
        return Launch(
            argv=argv,
            base_env=_encode(inherited.env) if inherited else base_env,
            env=env,
            cwd=cwd,
            umask=inherited.umask if inherited else None,
            user=sandbox.user if sandbox else self.user,
            shell=shell,
            stdin="tty" if spec.tty else "pipe" if spec.stdin else "null",
            grace=spec.grace,
            scratch=folder,
        )


def _encode(variables: dict[str, str]) -> dict[bytes, bytes]:
    return {to_bytes(name): to_bytes(value) for name, value in variables.items()}
