"""Writes changed files as a layer: a tar stream with all that `cp -a` would keep of them.

docs/reference/wire-format.md describes what it adds to tar.
"""

import errno
import os
import stat
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO
from urllib.parse import quote

from farhand_protocol.archive.chunks import LARGE_CHUNKS, archive_id, digest_in, spool_entries
from farhand_protocol.archive.tar_headers import Header, padding, write_header
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import MIB
from farhand_worker.workspaces.checkpoints.parts import OPAQUE, Parts, read_attributes
from farhand_worker.workspaces.checkpoints.scanning import OBJECTS, Entry
from farhand_worker.workspaces.deflating import LARGE_OBJECT, level_of

DELETED = b"Z"  # A type of entry.
ATTRIBUTE, EXTENTS, DEFLATED = b"SCHILY.xattr.", b"FARHAND.extents", b"FARHAND.deflated"

_TYPES = {
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
}
_MOST_EXTENTS = 20_000
# Jobs need the disk more than a checkpoint does.
_LEAST_FREE = 128 * MIB
_GONE = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO


class Packer:
    def __init__(self, spool: IO[bytes], parts: Parts) -> None:
        self.unreadable: dict[str, str] = {}  # With the cause.
        self.moved: set[str] = set()  # Those that were gone, or were another file, by then.
        self._spool = spool
        self._own = (0, 0) if parts.has_users else parts.own_ids

    def pack(
        self, entries: Iterable[Entry], limit: int | None = None
    ) -> dict[str, int | str] | None:
        """Add a layer to the spool. None if it would take more than `limit` bytes when stored."""
        start, digests, sizes, stored = self._spool.tell(), [], set(), 0
        for chunk in spool_entries(self._stream(entries), LARGE_CHUNKS):
            digests.append(digest := digest_in(chunk))
            stored += 0 if digest in sizes else len(chunk)
            sizes.add(digest)
            if limit is not None and stored > limit:
                self._spool.truncate(self._spool.seek(start))
                return None
            if len(digests) % 32 == 0:
                _check_room(self._spool)
            self._spool.write(chunk)
        return {"id": archive_id(digests), "offset": start, "size": self._spool.tell() - start}

    def _stream(self, entries: Iterable[Entry]) -> Iterator[bytes]:
        first_names: dict[tuple[str, int, int], bytes] = {}  # Of the files that have several.
        for entry in entries:
            try:
                pieces = self._describe(entry, first_names)
                yield next(pieces)
            except OSError as error:
                if error.errno in _GONE:  # Since the scan. The next one sees what took its place.
                    self.moved.add(entry.name)
                    yield write_header(Header(os.fsencode(entry.name), DELETED))
                else:
                    self.unreadable[entry.name] = error.strerror or "it cannot be read"
                continue
            yield from pieces
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _describe(
        self, entry: Entry, first_names: dict[tuple[str, int, int], bytes]
    ) -> Iterator[bytes]:
        """It raises before its first piece, unless the disk fails."""
        name, found = os.fsencode(entry.name), entry.found
        if found is None:
            yield write_header(Header(name, DELETED))
            return
        uid, gid = (0 if it == own else it for it, own in zip(found[4:6], self._own, strict=True))
        header = Header(name, mode=found.st_mode & 0o7777, uid=uid, gid=gid, time=found.st_mtime_ns)
        if (inode := entry.inode) and inode in first_names:
            yield write_header(header._replace(type=tarfile.LNKTYPE, link=first_names[inode]))
            return
        if kind := _TYPES.get(stat.S_IFMT(found.st_mode)):
            link = os.readlink(os.fsencode(entry.path)) if kind == tarfile.SYMTYPE else b""
            extra = _attributes(entry.path) if kind == tarfile.DIRTYPE else {}
            extra |= {ATTRIBUTE + OPAQUE.encode(): b"y"} if entry.is_opaque else {}
            if inode:
                first_names[inode] = name
            yield write_header(header._replace(type=kind, link=link, extra=extra))
            return
        descriptor = os.open(entry.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            now = os.fstat(descriptor)
            if not stat.S_ISREG(now.st_mode):
                raise OSError(errno.EINVAL, "it is no file any more")
            if now.st_ino != found.st_ino:
                self.moved.add(entry.name)
            size, extra, content = _content(entry.name, descriptor, now)
            if inode:
                first_names[inode] = name
            yield write_header(header._replace(size=size, extra=extra | _attributes(descriptor)))
            yield from content
            yield padding(size)
        finally:
            os.close(descriptor)


def _content(
    name: str, descriptor: int, found: os.stat_result
) -> tuple[int, dict[bytes, bytes], Iterator[bytes]]:
    """Its size in the layer, the pax records that say how it is stored there, and its pieces."""
    size = found.st_size
    if (
        size > LARGE_OBJECT
        and 512 * found.st_blocks < size / 2
        and (extents := _extents(descriptor, size))
    ):
        numbers = " ".join(f"{start} {length}" for start, length in extents)
        total = sum(length for _, length in extents)
        return total, {EXTENTS: numbers.encode()}, _read(descriptor, extents)
    # Inflated, it shares its chunks with the file that it is a version of.
    if size > LARGE_OBJECT and OBJECTS.search(name.rpartition("/")[0]):
        with suppress(zlib.error):
            total = sum(map(len, _inflate(descriptor, size)))
            level = level_of(os.pread(descriptor, 7, 0))
            return total, {DEFLATED: b"%d" % level}, _inflate(descriptor, size)
    return size, {}, _read(descriptor, [(0, size)])


def _read(descriptor: int, extents: list[tuple[int, int]]) -> Iterator[bytes]:
    """A file that shrinks meanwhile is filled up with zeros. The next checkpoint has it again."""
    for start, length in extents:
        for offset in range(start, start + length, MIB):
            wanted = min(start + length - offset, MIB)
            yield os.pread(descriptor, wanted, offset).ljust(wanted, b"\0")


def _extents(descriptor: int, size: int) -> list[tuple[int, int]] | None:
    """Where a sparse file has data. The last one is empty, and lies at its end."""
    extents, end = [], 0
    try:
        while (start := os.lseek(descriptor, end, os.SEEK_DATA)) < size:
            end = min(os.lseek(descriptor, start, os.SEEK_HOLE), size)
            extents.append((start, end - start))
    except OSError as error:
        if error.errno != errno.ENXIO:  # That says that only a hole follows.
            return None
    return [*extents, (size, 0)] if len(extents) < _MOST_EXTENTS else None


def _inflate(descriptor: int, size: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    for piece in _read(descriptor, [(0, size)]):
        while piece and not inflater.eof:
            yield inflater.decompress(piece, MIB)
            piece = inflater.unconsumed_tail
    if not inflater.eof or inflater.unused_data:
        raise zlib.error("it is not one whole stream")


def _attributes(file: str | int) -> dict[bytes, bytes]:
    found = read_attributes(file).items()
    return {ATTRIBUTE + quote(os.fsencode(name)).encode(): value for name, value in found}


def _check_room(spool: IO[bytes]) -> None:
    disk = os.fstatvfs(spool.fileno())
    if disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE:
        raise FarhandError("its worker's disk has too little room to pack it")
