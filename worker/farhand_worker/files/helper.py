"""Unpacks an archive from stdin, or packs the files to collect or to keep on stdout.

It is a process of its own so that it has only the job's rights, can be killed, and takes no time
from the worker's loop. Its one argument and what it writes to stderr are JSON.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from farhand_protocol.archive.links import target_inside
from farhand_protocol.archive.unpacking import unpack
from farhand_protocol.model.errors import FarhandError
from farhand_worker.files.new_files import stamp
from farhand_worker.rights import take_jobs_rights

_LINKS_NAMED = 5


def main() -> None:
    order = json.loads(sys.argv[1])
    perform(_load_packer(order) if "patterns" in order else _unpack, order)


def perform(work: Callable[[dict[str, Any]], dict[str, Any]], order: dict[str, Any]) -> None:
    """Do it with the job's rights, and report."""
    try:
        take_jobs_rights()
        report = work(order)
    except FarhandError as error:
        report = {"error": str(error)}
    except OSError as error:
        report = {"error": error.strerror}
    print(json.dumps(report), file=sys.stderr)


def _unpack(order: dict[str, Any]) -> dict[str, Any]:
    root = order["folder"]
    if order.get("collected"):
        unpack(sys.stdin.buffer, root, exact=False)
        return {"stamp": stamp(root)}
    names = unpack(sys.stdin.buffer, root, exact=True)
    leaving = [
        f"{name!r:.200} -> {os.readlink(path)!r:.200}"
        for name in names
        if os.path.islink(path := f"{root}/{name}") and not target_inside(root, name)
    ]
    if (more := len(leaving) - _LINKS_NAMED) > 0:
        leaving[_LINKS_NAMED:] = [f"and {more} more"]
    return {"leaving": ", ".join(leaving), "stamp": stamp(root)}


def _load_packer(order: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    from farhand_worker.files.collecting import collect, keep  # Slow to import.

    return keep if "room" in order else collect


if __name__ == "__main__":
    main()
