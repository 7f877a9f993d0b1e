"""Dates the files that a sync writes, so that `make` misses no change."""

import os
import time
from collections.abc import Mapping

from farhand_protocol.model.syncing import unpack_stamp
from farhand_worker.workspaces.baseline import FROM_IMAGE, Entry
from farhand_worker.workspaces.syncing.blobs import Arrival

# In a larger workspace it is cheaper to assume that something was built.
_MOST_LOOKED_AT = 50_000
_STEP = 1000  # In nanoseconds.


def set_times(root: bytes, base: Mapping[bytes, Entry], writes: Mapping[bytes, Arrival]) -> None:
    """They keep the caller's times, unless something here may have been built without them."""
    times = {name: unpack_stamp(arrival.entry.stamp).mtime for name, arrival in writes.items()}
    goes_back = any(name in base and when <= _time_of(base[name]) for name, when in times.items())
    if times and (goes_back or _has_made_since(root, base, min(times.values()))):
        # In the caller's order, since one of them may be built from another.
        now, order = time.time_ns(), sorted(set(times.values()))
        later = {when: max(when, now + _STEP * rank) for rank, when in enumerate(order)}
        times = {name: later[when] for name, when in times.items()}
    for name, when in times.items():
        os.utime(writes[name].draft, ns=(when, when), follow_symlinks=False)


def _time_of(entry: Entry) -> int:
    return unpack_stamp(entry.stamp).mtime if entry.stamp not in (b"", FROM_IMAGE) else 0


def _has_made_since(root: bytes, base: Mapping[bytes, Entry], since: int) -> bool:
    folders, looked_at = [b""], 0
    try:
        while folders and looked_at < _MOST_LOOKED_AT:
            prefix = folders.pop()
            for each in list(os.scandir(root + b"/" + prefix)):
                name, looked_at = prefix + each.name, looked_at + 1
                if each.is_dir(follow_symlinks=False):
                    folders += [name + b"/"] if each.name != b".git" else []
                elif (when := each.stat(follow_symlinks=False).st_mtime_ns) >= since and (
                    name not in base or when != _time_of(base[name])
                ):
                    return True
    except OSError:  # A job is at work there, or has locked a folder.
        return True
    return bool(folders)
