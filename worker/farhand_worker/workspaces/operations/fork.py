"""Fills a new workspace with a copy of another on the same disk."""

import fcntl
import os
import shutil
import subprocess
import sys

from farhand_protocol.model.errors import FarhandError
from farhand_worker.sandbox.places import WORKSPACES
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.syncing.journal import lock_whole

# Where the file system can, GNU cp shares the blocks until either side writes.
_COPY = ["cp", "-a", "--reflink=auto"] if sys.platform == "linux" else ["cp", "-a"]


def run(home: Home, channel: Channel, source: str) -> None:
    other = Home(home.root.with_name(source))
    if not other.root.exists():  # Nothing has run there.
        return
    lock_whole(other, fcntl.LOCK_SH)
    if other.setup.exists():
        shutil.copyfile(other.setup, home.setup)
    copies = [_start([*_COPY, f"{other.files}/.", str(home.files)])]
    if other.baseline.exists():
        # Its files are never changed in place, so links will do, except between two sandboxes.
        command = _COPY if home.root.parent == WORKSPACES else ["cp", "-al"]
        copies.append(_start([*command, str(other.baseline), str(home.baseline)]))
    for part in ("home", "upper") if home.root.parent == WORKSPACES else ():
        if os.path.isdir(f"{other.root}.{part}"):
            copies.append(_start([*_COPY, f"{other.root}.{part}/.", f"{home.root}.{part}"]))
    for copy in copies:
        complaint = copy.communicate()[1]
        if copy.returncode:
            raise FarhandError(complaint.strip().partition("\n")[0])


def _start(command: list[str]) -> subprocess.Popen[str]:
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace")
