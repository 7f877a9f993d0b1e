"""Reads a tar stream that may be damaged or hostile, in a fixed amount of memory.

`tarfile.TarFile` will not do: it takes a damaged header for the archive's end, reads a long name
of any size into memory, and makes up the content of sparse files.
"""

import re
import tarfile
from collections.abc import Iterator
from tarfile import BLOCKSIZE
from typing import Protocol

from farhand_protocol.archive.notes import Note, parse_notes
from farhand_protocol.archive.tar_headers import Header, read_header
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.units import KIB, MIB

_LONGEST_PATH = 4096  # Linux's PATH_MAX.
_LARGEST_EXTENSION = MIB
_PIECE = 256 * KIB
_END = bytes(BLOCKSIZE)
_LONG_NAMES = {tarfile.GNUTYPE_LONGNAME: b"path", tarfile.GNUTYPE_LONGLINK: b"linkpath"}
_EXTENSIONS = {*_LONG_NAMES, tarfile.XHDTYPE, tarfile.XGLTYPE}
_PAX_RECORD = re.compile(rb"([0-9]{1,7}) ([^=]+)=")


class Stream(Protocol):
    def read(self, size: int, /) -> bytes:
        """Fewer bytes only at its end."""


def read_members(
    stream: Stream, notes: dict[str, Note] | None = None
) -> Iterator[tuple[Header, Iterator[bytes]]]:
    """Each header, with the pieces of its content. Damage raises `ValueError`.

    The archive's notes are added to `notes` as they are read.
    """
    overrides: dict[bytes, bytes] = {}
    while (block := _read_exactly(stream, BLOCKSIZE)) != _END:
        member = read_header(block)
        if member.type in _EXTENSIONS:
            fields = _read_extension(stream, member)
            comment = from_bytes(fields.pop(b"comment", b""))
            if member.type != tarfile.XGLTYPE:
                overrides |= fields
                if sum(len(k) + len(v) for k, v in overrides.items()) > _LARGEST_EXTENSION:
                    raise ValueError("a file has too many extended headers")
            elif notes is not None:
                notes.update((note.name, note) for note in parse_notes(comment))
            continue
        if overrides or member.size < 0 or member.name.endswith(b"/"):
            member, overrides = _complete(member, overrides), {}
        content = _read_content(stream, member.size if member.type == tarfile.REGTYPE else 0)
        yield member, content
        for _ in content:  # What the caller has not taken.
            pass
    if overrides:
        raise ValueError("an extended header has no file after it")
    # To the very end, since a chunk's checksum is only checked there.
    while piece := stream.read(_PIECE):
        if piece.strip(b"\0"):
            raise ValueError("there is data after the archive's end")


def _read_exactly(stream: Stream, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ValueError("the archive is cut short")
    return data


def _read_content(stream: Stream, size: int) -> Iterator[bytes]:
    for start in range(0, size, _PIECE):
        yield _read_exactly(stream, min(size - start, _PIECE))
    _read_exactly(stream, -size % BLOCKSIZE)


def _read_extension(stream: Stream, header: Header) -> dict[bytes, bytes]:
    """What a GNU or pax header says about the member after it."""
    if not 0 <= header.size <= _LARGEST_EXTENSION:
        raise ValueError(f"an extended header claims {header.size} bytes")
    data = b"".join(_read_content(stream, header.size))
    if name := _LONG_NAMES.get(header.type):
        return {name: data.partition(b"\0")[0]}
    return _parse_pax(data)


def _parse_pax(data: bytes) -> dict[bytes, bytes]:
    """A record is `LENGTH KEY=VALUE` and a newline, and its length counts all of that."""
    fields, start = {}, 0
    while start < len(data):
        record = _PAX_RECORD.match(data, start)
        if not record or not record.end() < (start := start + int(record[1])) <= len(data):
            raise ValueError("a pax header is malformed")
        if record[2].startswith(b"GNU.sparse."):
            raise ValueError("it holds a sparse file")
        fields[record[2]] = data[record.end() : start - 1]
    return fields


def _complete(member: Header, overrides: dict[bytes, bytes]) -> Header:
    name, link = overrides.pop(b"path", member.name), overrides.pop(b"linkpath", member.link)
    size, shown = int(overrides.pop(b"size", member.size)), from_bytes(name)
    if size < 0:
        raise ValueError(f"{shown!r:.100} has a negative size")
    if max(len(name), len(link)) > _LONGEST_PATH:
        raise ValueError(f"the name or the target of {shown!r:.100} is too long")
    name = name.rstrip(b"/") if member.is_folder else name
    return member._replace(name=name, link=link, size=size, extra=overrides)
