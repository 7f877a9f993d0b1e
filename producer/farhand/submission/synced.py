"""How a job's tree was chosen, so that a retry can choose today's in the same way."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from functools import partial
from typing import IO, TYPE_CHECKING

import msgspec

from farhand_protocol.model.spec import to_local

if TYPE_CHECKING:
    from farhand.submission.tree import Tree


class Synced(msgspec.Struct, frozen=True, omit_defaults=True):
    folder: str = ""  # See `folder_id`.
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    git_depth: int | None = None

    def encode(self) -> str:
        return json.dumps(msgspec.to_builtins(self))  # msgspec refuses names that are not UTF-8.

    @classmethod
    def decode(cls, stored: bytes | None) -> "Synced":
        """A job that was submitted without `sync` has none."""
        with suppress(ValueError, RecursionError):
            return msgspec.convert(json.loads(stored or b"{}"), cls)
        return cls()


def folder_id(path: str) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]


def pack(
    root: str, file: IO[bytes], limit: int, synced: Synced, collect: list[str], cwd: str
) -> "Tree":
    """`collect` and `cwd` are as in a spec."""
    from farhand.submission.tree import pack_tree  # Slow to import.

    include, exclude = list(synced.include), list(synced.exclude)
    packing = partial(pack_tree, root, file, limit, include, exclude)
    if not synced.git_depth:
        return packing()
    from farhand.submission.git_folder import build_git_folder

    patterns = [to_local(each) for each in collect]
    with tempfile.TemporaryDirectory() as scratch:
        return packing(
            more=partial(build_git_folder, root, synced, limit, scratch, patterns, to_local(cwd))
        )
