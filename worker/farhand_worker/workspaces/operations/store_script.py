"""Keeps shell text that is too long for an argument, beside the workspace's files."""

import os
import shlex

from farhand_protocol.archive.copying import replacing
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.paths import enter


def run(home: Home, channel: Channel, script: str, once: bool) -> None:
    """Sends the short text that runs it."""
    enter(home)
    path = str(home.scripts / f".farhand-{script}")
    with replacing(path, 0o600) as file:
        if once:  # On the text's first line, so that its line numbers hold.
            file.write(os.fsencode(f"command -p rm -f {shlex.quote(path)}; "))
        channel.receive_file(file)
    channel.send(os.fsencode(f". {shlex.quote(path)}"))
