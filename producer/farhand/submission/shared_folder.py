"""Refuses a batch whose jobs would collect each other's files from a shared folder. No I/O."""

import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import pairwise

from farhand.submission.keywords import JobOptions, parse_sandbox
from farhand_protocol.model.errors import InvalidInput

_STARS = re.compile(r"\*[^/]*\*")


def has_own_folder(options: JobOptions, cwd: str) -> bool:
    if options.get("workspace") is not None:
        return False
    if options.get("sync") is not None or options.get("needs") or options.get("source"):
        return True
    sandbox, _ = parse_sandbox(options)
    return sandbox is not None and not (sandbox.mounts and cwd.startswith("/"))


def refusal(pattern: str, options: JobOptions, jobs: str = "the jobs") -> InvalidInput:
    own = "--sync DIR" + " and no -w" * (options.get("workspace") is not None)
    return InvalidInput(
        f"{jobs} share a folder, so --collect {pattern!r:.80} could bring back another job's file. "
        f"Give each job a folder of its own with {own}, or a file of its own, as in "
        "--collect 'result-{shard}.txt'"
    )


def find_overlap(paths: Iterable[tuple[str, int]]) -> tuple[int, int] | None:
    """Two jobs whose patterns name the same file. Each pattern comes with its job's number."""
    # One name can match both `*1*` and `*2*`, so what lies between two stars tells no jobs apart.
    ordered = sorted((_STARS.sub("*", posixpath.normpath(path)), shard) for path, shard in paths)
    orders = [ordered]
    if any("*" in path for path, _ in ordered):  # `1*` overlaps `10*`, and `*1` overlaps `*21`.
        orders.append(sorted(ordered, key=lambda each: each[0][::-1]))
    for order in orders:
        for (first, one), (second, other) in pairwise(order):
            if one != other and (_covers(first, second) or _covers(second, first)):
                return min(one, other), max(one, other)
    return None


def _covers(pattern: str, other: str) -> bool:
    if f"{other}/".startswith(f"{pattern}/"):  # A folder stands for all that it holds.
        return True
    return "*" in pattern and fnmatchcase(other.replace("*", ""), pattern)
