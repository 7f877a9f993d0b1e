"""Sums up the files that a batch syncs, so that a resumed batch can tell whether they changed."""

import hashlib
import heapq
import os
import re
import stat
from collections.abc import Sequence
from typing import NamedTuple

from wcmatch import glob

from farhand.submission.tree import list_members
from farhand_protocol.archive.notes import digest_at
from farhand_protocol.archive.packing import Member
from farhand_protocol.model.units import MIB

# A larger file goes by its size and time, or a workspace's data would be read for every batch.
_LARGEST_READ = 16 * MIB
_AS_COLLECTED = glob.GLOBSTAR | glob.EXTGLOB | glob.BRACE | glob.DOTGLOB


class TreeDigest(NamedTuple):
    value: str
    newest: list[tuple[float, str]]  # The files that were written last, each after its time.


def digest_tree(
    root: str,
    include: Sequence[str],
    exclude: Sequence[str],
    outputs: Sequence[str],
    collect: Sequence[str],
) -> TreeDigest:
    """Leaves out what the batch itself writes here.

    That is each file of `outputs`, and what `collect` matches in their numbered folders.
    """
    places = "|".join(re.escape(os.path.realpath(each)) for each in outputs)
    written = re.compile(rf"(?:{places})(?:/\d+/(.+))?", re.DOTALL)
    patterns = [os.path.normpath(each) + below for each in collect for below in ("", "/**")]

    def is_result(path: str) -> bool:
        if not outputs or not (found := written.fullmatch(path)):
            return False
        return not found[1] or glob.globmatch(found[1], patterns, flags=_AS_COLLECTED)

    files = [
        (name, path, found)
        for name, path, found in list_members(root, include, exclude, quiet=True)  # The sync warns.
        if not stat.S_ISDIR(found.st_mode) and not is_result(path)
    ]
    digest = hashlib.blake2s(digest_size=12)
    for file in files:
        digest.update(os.fsencode(f"{file[0]}\0{_content(Member(*file))}\0"))
    newest = heapq.nlargest(3, ((found.st_mtime, name) for name, _, found in files))
    return TreeDigest(digest.hexdigest(), newest)


def _content(member: Member) -> str | None:
    _, path, found = member
    try:
        if stat.S_ISLNK(found.st_mode):
            return f"-> {os.readlink(path)}"
        if found.st_size > _LARGEST_READ:
            return f"{found.st_size} {found.st_mtime_ns}"
        return digest_at(path)
    except OSError:  # The sync reports it, if it ships the file.
        return None
