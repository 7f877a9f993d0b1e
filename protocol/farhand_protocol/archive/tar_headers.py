"""Writes and reads one tar header. `tarfile` takes ten times as long, which a large tree shows."""

import struct
from collections.abc import Mapping
from tarfile import BLOCKSIZE, DIRTYPE, REGTYPE, SYMTYPE, XHDTYPE
from typing import NamedTuple

# Name, mode, uid, gid, size, time, checksum, type, link, magic, and two fields that GNU tar leaves
# empty: the nanoseconds of the time lie in its `atime`. Others have the name's prefix there.
_BLOCK = struct.Struct("100s8s8s8s12s12s8sc100s8s80x12s143s12x")
_GNU = b"ustar  \0"
_LONGEST_NAME = 100
_BLANK_CHECKSUM = b" " * 8
_NANOSECONDS = 10**9


class Header(NamedTuple):
    name: bytes
    type: bytes = REGTYPE
    mode: int = 0
    size: int = 0
    link: bytes = b""
    uid: int = 0
    gid: int = 0
    time: int = 0  # In nanoseconds.
    extra: Mapping[bytes, bytes] = {}  # Its pax records.

    @property
    def is_folder(self) -> bool:
        return self.type == DIRTYPE

    @property
    def is_link(self) -> bool:
        return self.type == SYMTYPE


def write_header(header: Header) -> bytes:
    name, kind, mode, size, link, uid, gid, time, extra = header
    if len(name) > _LONGEST_NAME or len(link) > _LONGEST_NAME:
        extra = {**extra, b"path": name, b"linkpath": link}
    seconds, nanoseconds = divmod(time, _NANOSECONDS)
    numbers = _field(mode, 8), _field(uid, 8), _field(gid, 8), _field(size, 12), _field(seconds, 12)
    rest = kind, link, _GNU, _field(nanoseconds, 12), b""
    block = _BLOCK.pack(name, *numbers, _BLANK_CHECKSUM, *rest)
    block = b"%s%06o\0 %s" % (block[:148], sum(block), block[156:])
    if not extra:
        return block
    records = b"".join(_pax_record(key, value) for key, value in extra.items())
    pax = write_header(Header(b"pax", XHDTYPE, size=len(records)))
    return pax + records + padding(len(records)) + block


def read_header(block: bytes) -> Header:
    """Without what an extended header says of it. Damage raises `ValueError`."""
    name, mode, uid, gid, size, time, checksum, kind, link, magic, *last = _BLOCK.unpack(block)
    if _number(checksum) != sum(block) - sum(checksum) + 8 * ord(" "):
        raise ValueError("a header has a bad checksum")
    name, nanoseconds = name.partition(b"\0")[0], 0
    if magic == _GNU:
        nanoseconds = _number(last[0])
    elif prefix := b"".join(last).partition(b"\0")[0]:
        name = prefix + b"/" + name
    return Header(
        *(name, kind, _number(mode), _number(size), link.partition(b"\0")[0]),
        *(_number(uid), _number(gid), _number(time) * _NANOSECONDS + nanoseconds),
    )


def padding(size: int) -> bytes:
    return bytes(-size % BLOCKSIZE)


def _field(number: int, width: int) -> bytes:
    """In octal if it fits, and else in GNU's base 256."""
    if 0 <= number < 1 << 3 * (width - 1):
        return b"%0*o" % (width - 1, number)
    return (b"\xff" if number < 0 else b"\x80") + (number % (1 << 8 * (width - 1))).to_bytes(
        width - 1
    )


def _number(field: bytes) -> int:
    if field[0] < 0x80:
        return int(field.strip(b"\0 ") or b"0", 8)
    return int.from_bytes(field, signed=True) if field[0] == 0xFF else int.from_bytes(field[1:])


def _pax_record(key: bytes, value: bytes) -> bytes:
    """Its length counts the digits of that length too."""
    body = b" %s=%s\n" % (key, value)
    length = len(body) + len(str(len(body)))
    return b"%d%s" % (len(body) + len(str(length)), body)
