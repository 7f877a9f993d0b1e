"""Finds a Redis server on this machine, and says how to run it privately."""

import shutil
from pathlib import Path

from farhand_protocol.model.errors import FarhandError

_INSTALL_LINES = {
    "apt-get": "sudo apt-get install redis-server",
    "dnf": "sudo dnf install valkey",
    "brew": "brew install redis",
    "pacman": "sudo pacman -S valkey",
    "apk": "sudo apk add redis",
}


def find_server() -> str:
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return str(Path(found).absolute())
    lines = (line for manager, line in _INSTALL_LINES.items() if shutil.which(manager))
    line = next(lines, "conda install -c conda-forge redis-server")
    raise FarhandError(
        "the local cluster needs redis-server or valkey-server on PATH: "
        f"run `{line}`, or set FARHAND_URL"
    )


def server_command(server: str, socket: Path) -> list[str]:
    """It keeps its data in the directory that it is started in."""
    return [
        *(server, "--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "600"),
        *("--appendonly", "yes", "--appendfsync", "always", "--save", ""),
        # Or it would drop a torn write by itself, with no copy and no word to the user.
        *("--aof-load-truncated", "no"),
        # A snapshot would keep deleted stream entries, and older servers could not read it.
        *("--aof-use-rdb-preamble", "no"),
        *("--loglevel", "warning"),
    ]
