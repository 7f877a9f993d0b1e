"""What a keeper executes for an operation, in place of a command."""

import os

from farhand_protocol.model.spec import Spec, to_bytes
from farhand_protocol.model.submission import READING_OPERATIONS
from farhand_worker.job.attempt import Attempt
from farhand_worker.job.launch import Launcher
from farhand_worker.keeper.channel import Launch

_HELPER = "farhand_worker.workspaces.helper"
# These see what a job sees. The others need the worker's programs, or the workspace's records.
_AMONG_JOBS = {"read", "write", "list_folder", "upload", "download", "forward", "store_script"}


def operation_name(spec: Spec | None) -> str | None:
    return next(iter(spec.command[1:2]), "") if spec and spec.operation else None


def needs_tools(spec: Spec) -> bool:
    return spec.operation and operation_name(spec) not in _AMONG_JOBS


def may_write(attempt: Attempt) -> bool:
    return operation_name(attempt.spec) not in READING_OPERATIONS


def launch_operation(launcher: Launcher, spec: Spec, root: str, attempt: Attempt) -> Launch:
    arguments = [os.fsencode(root), *map(to_bytes, spec.command[1:])]
    launch = launcher.helper(_HELPER, arguments, attempt.sandbox, view=attempt.view)
    return launch._replace(stdin="pipe" if spec.stdin else "null", grace=spec.grace)
