"""The variables and the shell that a sandbox's jobs start with. None of the worker's is given."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from farhand_protocol.model.sandbox import Mount, SandboxSpec
from farhand_worker.process.commands import STANDARD_PATH
from farhand_worker.sandbox.places import FROM_WORKER, HOME, HOST_NAME

PLAIN_VARIABLES = {"LANG": "C.UTF-8", "USER": "sandbox", "LOGNAME": "sandbox"}
PLAIN_VARIABLES |= {"HOME": HOME, "PATH": STANDARD_PATH}

# Without other users, apt cannot give up root for downloads, and tar cannot restore owners.
APT_SETTINGS = {"apt.conf": 'APT::Sandbox::User "root";\n'}
_FOR_ONE_USER = {"APT_CONFIG": f"{FROM_WORKER}/apt.conf", "TAR_OPTIONS": "--no-same-owner"}


def path_with_local(path: str) -> str:
    return f"{HOME}/.local/bin:{path}"


def plain_variables(spec: SandboxSpec) -> dict[str, str]:
    return PLAIN_VARIABLES | {"PATH": path_with_local(_with_mounts(STANDARD_PATH, spec))}


def image_variables(spec: SandboxSpec, env: Mapping[str, str], *, has_root: bool) -> dict[str, str]:
    """As under Docker. Unless the image sets HOME, each job gets its user's."""
    # Claude Code lets root skip its permission prompts only where IS_SANDBOX is set.
    variables = {"PATH": STANDARD_PATH, "HOSTNAME": HOST_NAME, "IS_SANDBOX": "1"}
    variables |= {**({} if has_root else _FOR_ONE_USER), **env}
    return variables | {"PATH": _with_mounts(variables["PATH"], spec)}


def workers_shell() -> str:
    return shutil.which("bash", path=STANDARD_PATH) or "/bin/sh"


def _with_mounts(path: str, spec: SandboxSpec) -> str:
    """So that a program that the worker finds by name is found here too, once it is mounted."""
    mounts = [Mount.read(each).path for each in spec.mounts]
    mounted = (it for it in os.get_exec_path() if any(map(Path(it).is_relative_to, mounts)))
    return ":".join([*mounted, path])
