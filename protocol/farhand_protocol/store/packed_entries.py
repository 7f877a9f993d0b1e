"""Packs a job's entries into an archive, which store/job_entries.py reads."""

import hashlib
import io
from typing import IO

import msgspec
import zstandard

from farhand_protocol.archive.chunks import archive_id
from farhand_protocol.model.cursor import Stored
from farhand_protocol.model.names import new_id
from farhand_protocol.store.job_entries import Part


class PackedEntries:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._token = file, new_id()
        self._places: dict[str, tuple[int, int]] = {}  # Offset and size, by digest.
        self.parts: list[Part] = []

    def add_chunk(self, entries: list[Stored]) -> None:
        plain = msgspec.msgpack.encode(entries)
        digest, offset = hashlib.sha256(plain).hexdigest(), self._file.seek(0, io.SEEK_END)
        self._places[digest] = offset, self._file.write(zstandard.compress(plain, 1))
        self.parts.append(Part(*entries[-1][:2], digest))

    @property
    def digests(self) -> list[str]:
        return [each.digest for each in self.parts]

    @property
    def id(self) -> str:
        return archive_id(self.digests)

    @property
    def upload_id(self) -> str:
        return f"{self.id}:{self._token}"

    def read(self, digest: str) -> bytes:
        offset, size = self._places[digest]
        self._file.seek(offset)
        return self._file.read(size)
