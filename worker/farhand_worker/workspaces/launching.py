"""What a keeper executes for an operation, in place of a command."""

import json
import os
from contextlib import suppress

from farhand_protocol.model.spec import Spec, to_bytes
from farhand_worker.job.launch import Launcher
from farhand_worker.keeper.channel import Launch
from farhand_worker.sandbox.access import Access

_HELPER = "farhand_worker.workspaces.helper"
# These see what a job sees. The others need the worker's programs, or the workspace's records.
_AMONG_JOBS = {"read", "write", "list_folder", "upload", "download", "forward", "store_script"}


def operation_name(spec: Spec | None) -> str | None:
    return next(iter(spec.command[1:2]), "") if spec and spec.operation else None


def needs_tools(spec: Spec) -> bool:
    return spec.operation and operation_name(spec) not in _AMONG_JOBS


def fork_source(spec: Spec) -> str | None:
    if operation_name(spec) == "fork":
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(spec.command[2])["source"])
    return None


def launch_operation(launcher: Launcher, spec: Spec, root: str, sandbox: Access | None) -> Launch:
    arguments = [os.fsencode(root), *map(to_bytes, spec.command[1:])]
    launch = launcher.helper(_HELPER, arguments, sandbox)
    return launch._replace(stdin="pipe" if spec.stdin else "null", grace=spec.grace)
