"""Writes the zlib stream of a loose git object."""

import struct
import zlib
from collections.abc import Iterable, Iterator

from farhand_protocol.model.units import KIB

# From this size on, a checkpoint holds an object inflated, and a sync keeps it out of packs.
LARGE_OBJECT = 256 * KIB
STORED = 0  # The level for data that does not shrink. zlib takes 25 s a GB to find that out.

_BLOCK = 65535
_START = b"\x78\x01"
_LEVELS = 1, 5, 6, 9  # By the two bits in which a stream names its level.


def choose_level(size: int, sample: bytes) -> int:
    """`sample` is the start of the data."""
    is_dense = size > LARGE_OBJECT and len(zlib.compress(sample, 1)) > 0.95 * len(sample)
    return STORED if is_dense else zlib.Z_BEST_SPEED


def level_of(start: bytes) -> int:
    """The level that gives the same stream again, by its first seven bytes."""
    return STORED if start == _START + _block_header(_BLOCK, False) else _LEVELS[start[1] >> 6]


def deflate(pieces: Iterable[bytes], level: int) -> Iterator[bytes]:
    if level == STORED:
        yield from _store(pieces)
        return
    deflater = zlib.compressobj(level)
    yield from map(deflater.compress, pieces)
    yield deflater.flush()


def _store(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """zlib's own blocks would depend on the sizes of the pieces."""
    yield _START
    pending, checksum = b"", zlib.adler32(b"")
    for piece in pieces:
        pending, checksum = pending + piece, zlib.adler32(piece, checksum)
        whole = max(len(pending) - 1, 0) // _BLOCK * _BLOCK
        blocks = (pending[start : start + _BLOCK] for start in range(0, whole, _BLOCK))
        yield b"".join(_block_header(_BLOCK, False) + block for block in blocks)
        pending = pending[whole:]
    yield _block_header(len(pending), True) + pending + checksum.to_bytes(4)


def _block_header(size: int, is_last: bool) -> bytes:
    return struct.pack("<BHH", is_last, size, size ^ 0xFFFF)
