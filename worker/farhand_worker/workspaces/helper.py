"""Runs one operation on a workspace, as a job's command.

Arguments: the workspace's folder, or '' in its jobs' own sandbox; the operation's name; and its
keywords as JSON. It is a process of its own, so that it has the job's rights and can be killed.
"""

import fcntl
import json
import os
import sys
from importlib import import_module
from pathlib import Path

from farhand_protocol.model.errors import FarhandError
from farhand_worker.process.rights import take_jobs_rights
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home, SandboxHome


def main() -> None:
    root, name, keywords = sys.argv[1:]
    if not name.isidentifier():
        sys.exit(f"{name!r} is no operation")
    try:
        operation = import_module(f"farhand_worker.workspaces.operations.{name}")
    except ModuleNotFoundError:
        sys.exit(f"its worker is too old for the operation {name}")
    if is_alone := getattr(operation, "ALONE", False):  # It reads or changes the baseline.
        from farhand_worker.workspaces.syncing.journal import lock_whole  # Slow to import.
    try:
        take_jobs_rights()
        home = Home(Path(root)) if root else SandboxHome()
        if is_alone:
            lock_whole(home, fcntl.LOCK_EX)
        operation.run(home, Channel(), **json.loads(keywords))
    except FarhandError as error:
        sys.exit(str(error))
    except OSError as error:
        place = f"{os.fsdecode(error.filename)!r}: " if error.filename else ""
        sys.exit(f"{place}{error.strerror}")


if __name__ == "__main__":
    main()
