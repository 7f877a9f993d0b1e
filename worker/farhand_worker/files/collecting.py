"""Packs as many of the chosen files as the limit allows: for Redis, or to keep on the worker.

Each function writes the archive to stdout, and returns the helper's report.
"""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import IO, Any

from farhand_protocol.archive.packing import (
    MOST_EXPANSION,
    Limit,
    Member,
    TooLarge,
    pack,
    pack_whole,
)
from farhand_protocol.model.units import format_size
from farhand_worker.files.matching import Selection, select_files, select_new_files

_FILES_NAMED = 50
_SECOND_CHANCES = 8  # Each packs everything again.


def collect(order: dict[str, Any]) -> dict[str, Any]:
    selection = select_files(order["folder"], order["copy"], order["patterns"], order["since"])
    limit = Limit(order["limit"], "FARHAND_MAX_COLLECT")
    count, rest = _pack_what_fits(selection, sys.stdout.buffer, limit)
    left_out = rest and (
        f"they take more than {format_size(limit.size)} compressed, or {MOST_EXPANSION} times that "
        f"before ({limit.setting}), so {count} came back and {_name_the_rest(rest)}"
    )
    return {"count": count, "warnings": selection.warnings, "left_out": left_out}


def keep(order: dict[str, Any]) -> dict[str, Any]:
    """The files that the patterns match, or without any, those that the job has written."""
    if order["patterns"]:
        selection = select_files(order["folder"], order["copy"], order["patterns"], order["since"])
    else:
        selection = select_new_files(order["folder"], order["copy"], order["since"])
    by_size = _smallest_first(selection.members)
    fitting = bisect_right([*accumulate(each.found.st_size for each in by_size)], order["room"])
    kept, rest = by_size[:fitting], by_size[fitting:]
    pack_whole(kept, sys.stdout.buffer, selection.notes(kept))
    count = len(kept) + len(selection.bare_links)
    return {"count": count, "left_out": rest and f"{count} fitted and {_name_the_rest(rest)}"}


def _smallest_first(members: Sequence[Member]) -> list[Member]:
    """Reports and logs are small."""
    return sorted(members, key=lambda member: (member.found.st_size, member.name))


def _pack_what_fits(
    selection: Selection, spool: IO[bytes], limit: Limit
) -> tuple[int, list[Member]]:
    """Return how many it packed, and those that it left out."""
    by_size = _smallest_first(selection.members)

    def fits(files: Sequence[Member]) -> bool:
        spool.seek(0)
        spool.truncate()
        try:
            pack(files, spool, limit, notes=selection.notes(files))
        except TooLarge:
            return False
        return True

    if fits(by_size):
        return len(by_size) + len(selection.bare_links), []
    low, high = 0, len(by_size)  # Bisection finds how many fit.
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(by_size[:middle]) else (low, middle)
    kept, rest = by_size[:low], by_size[low:]
    # A larger file may compress better than the first that did not fit.
    for member in rest[1 : 1 + _SECOND_CHANCES]:
        if fits([*kept, member]):
            kept.append(member)
            rest.remove(member)
    if not (fits(kept) or rest):
        raise TooLarge(f"the links take more than {format_size(limit.size)} ({limit.setting})")
    return (len(kept) + len(selection.bare_links) if kept else 0), rest


def _name_the_rest(rest: Sequence[Member]) -> str:
    largest = rest[::-1][:_FILES_NAMED]
    named = ", ".join(f"{name!r:.200} ({format_size(at.st_size)})" for name, _, at in largest)
    return f"{len(rest)} did not; of those, the largest are {named}"
