"""What a workspace's files looked like when a stack of layers was made, or was unpacked.

A full index lists every folder. Each later checkpoint stores only the folders that differ from
that, so a fork on an overlay shares its base's. Files are named after the stack that they describe,
so one whose checkpoint never reached Redis is never used.
"""

import marshal
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from farhand_protocol.model.units import MIB

# A file's inode number, change time, modification time and size. A folder's size is negative.
Stamp = tuple[int, int, int, int]
Listing = dict[str, Stamp]

_VERSION = 2  # Of marshal. Later ones write equal values differently.
# With more changes than this, a new full index is written.
_LARGEST_TAIL = 16 * MIB


class Totals(NamedTuple):
    taken_at: int = 0  # When its files were looked at, in nanoseconds.
    live: int = 0  # The bytes of its files.
    dead: int = 0  # The bytes that its layers hold of files that have since changed or gone.
    tail: int = 0  # The bytes that have been packed since the full index.


class Index(NamedTuple):
    totals: Totals = Totals()
    changed: Mapping[str, bytes | None] = {}  # Encoded listings, by the folder's name in a layer.
    full: Mapping[str, bytes] = {}
    full_name: str = ""
    full_totals: Totals = Totals()
    floor: int = 0  # How many layers the full index describes.

    def listing(self, folder: str) -> bytes | None:
        return self.changed[folder] if folder in self.changed else self.full.get(folder)

    def at_floor(self) -> "Index":
        return self._replace(totals=self.full_totals, changed={})


def encode(listing: Listing) -> bytes:
    return marshal.dumps(listing, _VERSION)


def decode(listing: bytes | None) -> Listing:
    return marshal.loads(listing) if listing else {}


def read_index(folder: Path, stack: str) -> Index | None:
    with suppress(OSError, EOFError, ValueError, TypeError):
        totals, changed, full_name = marshal.loads((folder / stack).read_bytes())
        full_totals, full, floor = marshal.loads((folder / full_name).read_bytes())
        return Index(Totals(*totals), changed, full, full_name, Totals(*full_totals), floor)
    return None


def write_index(folder: Path, index: Index, stack: str, layers: int, also_kept: set[str]) -> None:
    """`layers` is how many the stack has."""
    folder.mkdir(exist_ok=True)
    if not index.full_name or index.totals.tail > _LARGEST_TAIL:
        full = {name: it for name, it in {**index.full, **index.changed}.items() if it is not None}
        index = Index(index.totals._replace(tail=0), full_name=f"full-{stack}")
        _write(folder / index.full_name, (tuple(index.totals), full, layers))
    _write(folder / stack, (tuple(index.totals), dict(index.changed), index.full_name))
    for name in set(os.listdir(folder)) - {stack, index.full_name, *also_kept}:
        (folder / name).unlink()


def _write(path: Path, content: tuple[object, ...]) -> None:
    (draft := path.with_name("draft")).write_bytes(marshal.dumps(content, _VERSION))  # type: ignore[arg-type]
    draft.replace(path)
