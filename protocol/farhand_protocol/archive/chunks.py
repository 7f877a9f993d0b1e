"""Content-defined chunking: an edit to a stream changes only the chunks around it."""

import hashlib
import io
import os
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import IO, TypeVar

import zstandard
from pyfastcdc import FastCDC

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import KIB, MIB

A = TypeVar("A")
B = TypeVar("B")

LARGEST_CHUNK = 2 * MIB
# Small chunks make an edit to a synced tree cheap to send. Large ones make fewer requests.
SMALL_CHUNKS = FastCDC(128 * KIB, min_size=32 * KIB, max_size=512 * KIB)
LARGE_CHUNKS = FastCDC(512 * KIB, min_size=128 * KIB, max_size=LARGEST_CHUNK)
_HEADER = struct.Struct("32sI")
# In a stream of several spools, this follows each.
END_OF_SPOOL = bytes(_HEADER.size)
_THREADS, _AHEAD = min(os.cpu_count() or 1, 4), 8


class Spool:
    """An archive's compressed chunks in a file, each behind its digest and its size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.digests: list[str] = []
        self._places: dict[str, tuple[int, int]] = {}  # Offset and size, by digest.
        end = file.seek(0, io.SEEK_END)
        file.seek(0)
        while file.tell() + _HEADER.size <= end:
            digest, size = _HEADER.unpack(file.read(_HEADER.size))
            self.digests.append(digest.hex())
            self._places[digest.hex()] = file.tell(), size
            file.seek(size, io.SEEK_CUR)
        if file.tell() != end:
            raise FarhandError("the packed files are cut short")
        self.id = archive_id(self.digests)
        self.upload_id = f"{self.id}:{os.urandom(8).hex()}"

    def read(self, digest: str) -> bytes:
        offset, size = self._places[digest]
        self._file.seek(offset)
        return self._file.read(size)

    @property
    def distinct_size(self) -> int:
        """The bytes that it takes once it is stored, where equal chunks are one."""
        return sum(size for _, size in self._places.values())


def archive_id(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def digest_in(entry: bytes) -> str:
    digest: bytes = _HEADER.unpack_from(entry)[0]
    return digest.hex()


def entry_header(digest: str, frame: bytes) -> bytes:
    return _HEADER.pack(bytes.fromhex(digest), len(frame))


def spool_entries(pieces: Iterable[bytes], chunker: FastCDC = SMALL_CHUNKS) -> Iterator[bytes]:
    """What a `Spool` of this stream holds."""
    return _in_threads(_as_entry, cut(pieces, chunker))


def read_spool(stream: IO[bytes], expected_id: str) -> Iterator[bytes]:
    """The plain chunks up to `END_OF_SPOOL`, each checked against its digest."""
    digests = []

    def entries() -> Iterator[tuple[bytes, bytes]]:
        while (header := stream.read(_HEADER.size)) != END_OF_SPOOL:
            if len(header) < _HEADER.size:
                raise ValueError("the archive is cut short")
            digest, size = _HEADER.unpack(header)
            digests.append(digest.hex())
            yield digest, stream.read(min(size, 2 * LARGEST_CHUNK))

    yield from _in_threads(_as_chunk, entries())
    if archive_id(digests) != expected_id:
        raise ValueError("the archive has other chunks than its id says")


def cut(pieces: Iterable[bytes], chunker: FastCDC = SMALL_CHUNKS) -> Iterator[memoryview]:
    pending: list[bytes | memoryview] = []
    size = 0
    for piece in pieces:
        pending.append(piece)
        if (size := size + len(piece)) >= 4 * chunker.max_size:
            # The last one may have ended only because the buffer does.
            *chunks, rest = (each.data for each in chunker.cut_buf(b"".join(pending)))
            yield from chunks
            pending, size = [rest], len(rest)
    if size:
        yield from (each.data for each in chunker.cut_buf(b"".join(pending)))


def _as_entry(chunk: memoryview) -> bytes:
    frame = zstandard.ZstdCompressor(write_checksum=True).compress(chunk)
    return _HEADER.pack(hashlib.sha256(chunk).digest(), len(frame)) + frame


def _as_chunk(entry: tuple[bytes, bytes]) -> bytes:
    digest, frame = entry
    with suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(frame) <= LARGEST_CHUNK:
            chunk = zstandard.ZstdDecompressor().decompress(frame, LARGEST_CHUNK)
            if hashlib.sha256(chunk).digest() == digest:
                return chunk
    raise ValueError(f"the chunk {digest.hex()} does not match its digest")


def _in_threads(function: Callable[[A], B], items: Iterator[A]) -> Iterator[B]:
    """As `map`. Hashing and compressing release the GIL. One item alone needs no thread."""
    if len(first := list(islice(items, 2))) < 2:
        yield from map(function, first)
        return
    with ThreadPoolExecutor(_THREADS) as pool:
        running: deque[Future[B]] = deque()
        for item in chain(first, items):
            running.append(pool.submit(function, item))
            if len(running) > _AHEAD:
                yield running.popleft().result()
        yield from (each.result() for each in running)
