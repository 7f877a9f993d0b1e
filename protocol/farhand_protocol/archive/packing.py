"""Reads files into a spool. No link is followed, and no header holds a time or an owner."""

import heapq
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import IO, NamedTuple

import zstandard

from farhand_protocol.archive.chunks import LARGEST_CHUNK, archive_id, digest_in, spool_entries
from farhand_protocol.archive.notes import Note, write_notes
from farhand_protocol.archive.tar_headers import Header, padding, write_header
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.units import format_size

# Files may be this many times the limit before compression: zeros shrink, but need room to unpack.
MOST_EXPANSION = 16
END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
_FILES_NAMED = 5


class Member(NamedTuple):
    name: str  # In the archive.
    path: str
    found: os.stat_result


class Limit(NamedTuple):
    size: int
    setting: str


class TooLarge(InvalidInput):
    """The files pass the limit."""


class Shrank(InvalidInput):
    """A file ended before the size that its header gives."""


def pack(
    members: Sequence[Member],
    spool: IO[bytes],
    limit: Limit,
    *,
    notes: Iterable[Note] = (),
    targets: Mapping[str, str] | None = None,
) -> str:
    """Return the id that the archive would have without its notes. `targets` redirect links."""
    if sum(member.found.st_size for member in members) > MOST_EXPANSION * limit.size:
        raise _too_large(members, limit, MOST_EXPANSION, "before compression")
    for stream in (write_notes(notes), _stream(members, targets or {})):
        digests = []
        for entry in spool_entries(stream):
            spool.write(entry)
            digests.append(digest_in(entry))
            if spool.tell() > limit.size:
                raise _too_large(members, limit, 1, "compressed")
    spool.flush()
    return archive_id(digests)


def pack_whole(members: Sequence[Member], file: IO[bytes], notes: Iterable[Note]) -> None:
    """Write a plain `.tar.zst`. That is quicker than a spool, but shares nothing in Redis."""
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    with compressor.stream_writer(file, closefd=False) as writer:
        for piece in chain(write_notes(notes), _stream(members, {})):
            writer.write(piece)
    file.flush()


def _stream(members: Sequence[Member], targets: Mapping[str, str]) -> Iterator[bytes]:
    for name, path, found in sorted(members):
        try:
            yield from member_pieces(Member(name, path, found), targets.get(name))
        except OSError as error:
            raise InvalidInput(f"cannot read {name!r}: {error.strerror}") from None
    yield END_OF_ARCHIVE


def member_pieces(member: Member, target: str | None = None) -> Iterator[bytes]:
    """Its part of a tar stream. A file that grows meanwhile has the size that it had at first."""
    name, path, found = member
    header = Header(os.fsencode(name), mode=found.st_mode & 0o777)
    if stat.S_ISLNK(found.st_mode):
        link = os.fsencode(target or os.readlink(path))
        yield write_header(header._replace(type=tarfile.SYMTYPE, link=link))
    elif stat.S_ISDIR(found.st_mode):
        yield write_header(header._replace(type=tarfile.DIRTYPE))
    else:
        yield from _file(header, path)


def _file(header: Header, path: str) -> Iterator[bytes]:
    # It may have become a link or a named pipe since it was listed.
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        left = size = os.fstat(file.fileno()).st_size
        yield write_header(header._replace(size=size))
        while left:
            if not (piece := file.read(min(left, LARGEST_CHUNK))):
                raise Shrank(f"{os.fsdecode(header.name)!r} shrank while it was being read")
            left -= len(piece)
            yield piece
    yield padding(size)


def _too_large(members: Sequence[Member], limit: Limit, factor: int, form: str) -> TooLarge:
    largest = heapq.nlargest(_FILES_NAMED, members, key=lambda member: member.found.st_size)
    named = ", ".join(f"{name!r} ({format_size(found.st_size)})" for name, _, found in largest)
    return TooLarge(
        f"the files take more than {format_size(factor * limit.size)} {form} ({limit.setting}); "
        f"the largest are {named}"
    )
