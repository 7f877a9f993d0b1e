"""Packs what a workspace has changed since its checkpoint, as one layer or as few."""

import fcntl
import heapq
import os
import stat
import sys
from collections.abc import Sequence
from typing import Any

from farhand_protocol.archive.packing import MOST_EXPANSION
from farhand_protocol.model.checkpoints import stack_id
from farhand_protocol.model.units import MIB, format_size
from farhand_worker.workspaces.checkpoints.contents import list_edits
from farhand_worker.workspaces.checkpoints.index import Index, read_index, write_index
from farhand_worker.workspaces.checkpoints.packing import Packer
from farhand_worker.workspaces.checkpoints.parts import Parts, open_own_files
from farhand_worker.workspaces.checkpoints.scanning import OBJECTS, Entry, Scan
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.syncing.journal import lock_whole

Report = dict[str, Any]

# So many small layers are packed again as one. With the most in all, everything is.
_LONGEST_TAIL, _MOST_LAYERS = 8, 100
# Where not all files fit in Redis, the smallest are worth this much room. More would save little.
_LARGEST_PART = 32 * MIB
_MOST_NAMED = 3
_PLACES = {"files": "", "home": "~/", "tmp": "/tmp/", "upper": "/"}


def save(home: Home, order: dict[str, Any]) -> Report:
    """Its stdout gets the new layers. They go over as many of the old ones as it says to `keep`."""
    os.nice(order["nice"])
    lock_whole(home, fcntl.LOCK_SH)
    parts, layers, hidden = Parts(order), order["layers"], order["hidden"]
    old = read_index(home.index, stack := stack_id(layers))
    scan, keep = Scan(parts, old or Index(), hidden), len(layers) if old else 0
    if old and not scan.entries:
        return {"keep": keep, "layers": [], "unreadable": _name_unreadable(scan.unreadable)}
    totals = scan.index.totals
    if old and (totals.dead > max(totals.live, MIB) or keep >= _MOST_LAYERS):
        scan, keep = Scan(parts, Index(), hidden), 0
    elif old and keep - old.floor >= _LONGEST_TAIL:
        scan, keep = Scan(parts, old.at_floor(), hidden), old.floor
    if not (parts.has_users or all(it.found[0] & stat.S_IRUSR for it in scan.entries if it.found)):
        open_own_files()
    packer = Packer(sys.stdout.buffer, parts)
    new = _pack(home, scan, packer, _room(order, keep))
    # A write through a shared mapping need not change a file's times.
    mapped = set(order["mapped"])
    doubtful = {it.name for it in scan.entries if it.found and it.found.st_ino in mapped}
    # A folder that is renamed and renamed back leaves the stamps of its files as they were.
    for name in doubtful | packer.unreadable.keys() | packer.moved:
        scan.doubt(name)
    ids = [*layers[:keep], *(each["id"] for each in new)]
    write_index(
        home.index, scan.index, stack_id(ids), len(ids), {stack, (old or Index()).full_name}
    )
    unreadable = _name_unreadable(scan.unreadable | packer.unreadable)
    return {"keep": keep, "layers": new, "unreadable": unreadable}


def compare(home: Home, order: dict[str, Any]) -> Report:
    index = read_index(home.index, order["stack"])
    return {"differs": not index or bool(Scan(Parts(order), index, order["hidden"]).entries)}


def adopt(home: Home, order: dict[str, Any]) -> None:
    """Note that its files are now those of these layers. It may have its base's index."""
    layers, base = order["stack"], read_index(home.index, order["base_stack"])
    scan = Scan(Parts(order), base or Index())
    write_index(home.index, scan.index, stack_id(layers), len(layers), set())


def show_name(name: str) -> str:
    """As the workspace's jobs know the file."""
    top, _, below = name.partition("/")
    return f"{_PLACES[top] + below if below and top in _PLACES else name!r:.80}"


def _room(order: dict[str, Any], keep: int) -> tuple[int, int] | None:
    """The bytes that Redis has left for its edits, and for other files. None with a store."""
    if not order["room"]:
        return None
    for_edits, for_others = order["room"][keep]
    return for_edits, for_others


def _pack(home: Home, scan: Scan, packer: Packer, room: tuple[int, int] | None) -> list[Report]:
    """What does not fit goes in extra layers, so that it cannot keep the edits out of Redis."""

    def layer(entries: Sequence[Entry], limit: int | None = None, **flags: bool) -> list[Report]:
        packed = packer.pack(scan.with_folders(entries), limit)
        return [{**packed, **flags, "holds": _name_largest(entries)}] if packed else []

    if not room or _size(scan.entries) <= room[1]:
        return layer(scan.entries)
    names, by_size = list_edits(home), sorted(scan.entries, key=_priority)
    edits = [each for each in by_size if each.name in names or each.is_deletion]
    others = [each for each in by_size if each.name not in names and each.found]
    small, large = _split(others, room[1] - _size(edits))
    # The largest comes first in the spool, where its worker need not copy it.
    last = layer(large, is_extra=True) if large else []
    may_fit = _size(edits) <= MOST_EXPANSION * room[0]
    if may_fit and (first := layer(edits + small, room[0])):
        return first + last
    fitting, rest = _split(edits, room[0])
    middle = layer(rest, is_extra=True, has_edits=True) if rest else []
    return layer(fitting) + middle + last


def _priority(entry: Entry) -> tuple[int, int]:
    """Deletions, records and conversations come first, and git's objects after the files."""
    if OBJECTS.search(entry.name.rpartition("/")[0]) or "/.git/objects/" in entry.name:
        return 2, entry.size
    return int(not entry.is_deletion and entry.name.partition("/")[0] in _PLACES), entry.size


def _split(entries: list[Entry], room: int) -> tuple[list[Entry], list[Entry]]:
    """Those that fit, and the rest. What comes first of all is never left out."""
    fitting, rest = list[Entry](), list[Entry]()
    room = room if _size(entries) <= room else min(room, _LARGEST_PART)
    for entry in entries:
        is_needed = entry.is_deletion or entry.name in ("files", "baseline/manifest", "setup")
        if is_needed or entry.size <= room:
            fitting.append(entry)
            room -= entry.size
        else:
            rest.append(entry)
    return fitting, rest


def _size(entries: Sequence[Entry]) -> int:
    return sum(each.size for each in entries)


def _name_largest(entries: Sequence[Entry]) -> str:
    files = [each for each in entries if each.found and not stat.S_ISDIR(each.found.st_mode)]
    files = [each for each in files if each.name.partition("/")[0] in _PLACES] or files
    largest = heapq.nlargest(_MOST_NAMED, files, key=lambda each: each.size)
    named = [
        f"{show_name(it.name)} ({format_size(it.found.st_size)})" for it in largest if it.found
    ]
    return list_some(named, len(files))


def _name_unreadable(causes: dict[str, str]) -> str:
    named = [f"{show_name(name)} ({causes[name]})" for name in sorted(causes)[:_MOST_NAMED]]
    return list_some(named, len(causes))


def list_some(named: Sequence[str], total: int) -> str:
    more = total - len(named := named[:_MOST_NAMED])
    return ", ".join(named) + (f" and {more} more" if more else "")
