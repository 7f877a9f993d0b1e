"""Unpacks an archive from stdin, or packs the files to collect or to keep on stdout.

It runs in a process of its own: see `helpers.py`.
"""

import os
import sys
from contextlib import suppress
from typing import Any

from farhand_protocol.archive.links import target_inside
from farhand_protocol.archive.unpacking import unpack
from farhand_worker.files.collecting import collect, keep
from farhand_worker.files.new_files import stamp

_LINKS_NAMED = 5


def work(order: dict[str, Any]) -> dict[str, Any]:
    if "patterns" not in order:
        return _unpack(order)
    return keep(order) if "room" in order else collect(order)


def _unpack(order: dict[str, Any]) -> dict[str, Any]:
    root = order["folder"]
    if order.get("collected"):
        unpack(sys.stdin.buffer, root, exact=False)
        return {"stamp": stamp(root)}
    with suppress(OSError):  # An image may have the folder, as another user's.
        os.chown(root, os.geteuid(), -1)
    names = unpack(sys.stdin.buffer, root, exact=True)
    leaving = [
        f"{name!r:.200} -> {os.readlink(path)!r:.200}"
        for name in names
        if os.path.islink(path := f"{root}/{name}") and not target_inside(root, name)
    ]
    if (more := len(leaving) - _LINKS_NAMED) > 0:
        leaving[_LINKS_NAMED:] = [f"and {more} more"]
    return {"leaving": ", ".join(leaving), "stamp": stamp(root)}
