"""Packs a folder in which programs are at work. No file's trouble keeps another out."""

import os
import stat
from collections.abc import Iterator
from typing import IO

import zstandard

from farhand_protocol.archive.packing import END_OF_ARCHIVE, Member, Shrank, member_pieces
from farhand_protocol.model.units import MIB

_TRIES = 3
_MOST_IN_MEMORY = 2 * MIB
_KINDS = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK  # Sockets, named pipes and devices hold nothing.


class _Unreadable(Exception):
    """The fault is the member's, and not that of the disk which the archive is written to."""


def pack_live_folder(root: str, archive: IO[bytes]) -> list[str]:
    """Write a `.tar.zst`. Returns what it lacks, each with the cause, but not what has vanished."""
    packer, missed = _Packer(archive), []
    pending = _names_in(root, "")
    while pending:
        name = pending.pop()
        for tries_left in reversed(range(_TRIES)):
            try:
                pending += packer.add(root, name)
                break
            except _Unreadable as cause:  # A new look may find that it has been replaced.
                if not tries_left:
                    missed.append(f"{name!r} ({cause})")
    packer.finish()
    return missed


def _names_in(root: str, folder: str) -> list[str]:
    """In reverse order. A file that is made anew during the listing can be listed twice."""
    names = set(os.listdir(os.path.join(root, folder) if folder else root))
    return [os.path.join(folder, each) for each in sorted(names, reverse=True)]


class _Packer:
    def __init__(self, archive: IO[bytes]) -> None:
        self._archive = archive
        self._compressor = zstandard.ZstdCompressor(write_checksum=True)
        self._frame = self._compressor.compressobj()

    def add(self, root: str, name: str) -> list[str]:
        """All of it or nothing. Returns the names in it, if it is a folder."""
        inside: list[str] = []
        held, start = bytearray(), None
        try:
            for piece in _read(root, name, inside):
                held += piece
                if len(held) > _MOST_IN_MEMORY:
                    if start is None:  # A large file begins a frame, so that it can be taken back.
                        self._next_frame()
                        start = self._archive.tell()
                    self._archive.write(self._frame.compress(held))
                    held.clear()
        except _Unreadable:
            if start is not None:
                self._archive.truncate(self._archive.seek(start))
                self._frame = self._compressor.compressobj()
            raise
        self._archive.write(self._frame.compress(held))
        return inside

    def finish(self) -> None:
        self._archive.write(self._frame.compress(END_OF_ARCHIVE) + self._frame.flush())

    def _next_frame(self) -> None:
        self._archive.write(self._frame.flush())
        self._frame = self._compressor.compressobj()


def _read(root: str, name: str, inside: list[str]) -> Iterator[bytes]:
    """Nothing, for what has vanished. The names in a folder are added to `inside`."""
    has_begun = False
    try:
        found = os.lstat(path := os.path.join(root, name))
        if stat.S_ISDIR(found.st_mode):
            inside += _names_in(root, name)
        if stat.S_IFMT(found.st_mode) in _KINDS:
            for piece in member_pieces(Member(name, path, found)):
                has_begun = True
                yield piece
    except Shrank:
        raise _Unreadable("it keeps changing size") from None
    except OSError as error:
        if has_begun or not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise _Unreadable(error.strerror) from None
