"""Receives the caller's files, and keeps their bytes in the baseline as git's loose objects."""

import hashlib
import io
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import IO, NamedTuple

import zstandard

from farhand_protocol.archive.tar_reader import read_members
from farhand_protocol.changes.transaction import Transaction
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import MIB
from farhand_worker.workspaces.baseline import EXECUTABLE, FILE, LINK, Entry
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.deflating import LARGE_OBJECT, choose_level, deflate
from farhand_worker.workspaces.home import Home

_INFLATED_AT_ONCE = 64 * 1024  # It can grow a thousandfold.


class Arrival(NamedTuple):
    entry: Entry
    draft: bytes  # The file or link, ready to be moved into the workspace.
    loose: bytes  # Its object, ready to be moved into the baseline.


def receive_files(
    channel: Channel, stamps: Mapping[bytes, bytes], changes: Transaction
) -> dict[bytes, Arrival]:
    """The client sends just the files that `stamps` names."""
    with open(changes.draft(), "x+b") as archive:
        channel.receive_file(archive)
        archive.seek(0)
        return _unpack(archive, stamps, changes)


def _unpack(
    archive: IO[bytes], stamps: Mapping[bytes, bytes], changes: Transaction
) -> dict[bytes, Arrival]:
    arrivals = {}
    stream = zstandard.ZstdDecompressor().stream_reader(archive, read_across_frames=True)
    for member, content in read_members(io.BufferedReader(stream)):
        name, draft, loose = member.name, changes.draft(), changes.draft()
        if member.is_link:
            os.symlink(target := member.link, draft)
            mode, blob = LINK, _write_object(loose, len(target), [target])
        else:
            with open(draft, "xb") as file:
                blob = _write_object(loose, member.size, _copied(content, file))
                os.fchmod(file.fileno(), member.mode & 0o777)
            mode = _git_mode(member.mode)
        arrivals[name] = Arrival(Entry(mode, blob, stamps.get(name, b"")), draft, loose)
    if arrivals.keys() != stamps.keys():
        raise FarhandError("the client sent other files than were asked for")
    return arrivals


def identify(path: bytes, found: os.stat_result) -> tuple[int, str]:
    """The mode and the blob that git would give a file or a link."""
    if stat.S_ISLNK(found.st_mode):
        target = os.readlink(path)
        return LINK, hashlib.sha1(_header(len(target)) + target).hexdigest()
    digest = hashlib.sha1(_header(found.st_size))
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        while piece := file.read(MIB):
            digest.update(piece)
    return _git_mode(found.st_mode), digest.hexdigest()


def store_objects(home: Home, arrivals: Iterable[Arrival], changes: Transaction) -> None:
    changes.make_folder(bytes(home.baseline))
    changes.make_folder(objects := bytes(home.baseline / "objects"))
    for arrival in arrivals:
        if not os.path.exists(path := _object_path(objects, arrival.entry.blob)):
            changes.make_folder(os.path.dirname(path))
            changes.put(arrival.loose, path)


def store_file(home: Home, path: bytes) -> tuple[int, str] | None:
    """Put a file or a link straight into the baseline. Returns its mode and its blob."""
    os.makedirs(objects := bytes(home.baseline / "objects"), exist_ok=True)
    with suppress(FileNotFoundError):
        os.unlink(draft := objects + b"/draft")
    if os.path.islink(path):
        mode, blob = LINK, _write_object(draft, len(target := os.readlink(path)), [target])
    elif os.path.isfile(path):
        with open(path, "rb") as file:
            found, pieces = os.fstat(file.fileno()), iter(partial(file.read, MIB), b"")
            mode, blob = _git_mode(found.st_mode), _write_object(draft, found.st_size, pieces)
    else:
        return None
    os.makedirs(os.path.dirname(stored := _object_path(objects, blob)), exist_ok=True)
    os.rename(draft, stored)
    return mode, blob


def copy_object(
    home: Home, files: Mapping[bytes, Entry], changes: Transaction, name: bytes
) -> bytes:
    """Write a synced file's bytes to a draft, and return its path."""
    with open(draft := changes.draft(), "xb") as file:
        file.writelines(inflate_object(home, files[name].blob))
    return draft


def inflate_object(home: Home, blob: str) -> Iterator[bytes]:
    inflater, has_header = zlib.decompressobj(), True
    with open(object_of(home, blob), "rb") as source:
        while piece := source.read(_INFLATED_AT_ONCE):
            data = inflater.decompress(piece)
            yield data.partition(b"\0")[2] if has_header else data
            has_header = False


def large_objects(home: Home, arrivals: Iterable[Arrival]) -> dict[str, bytes]:
    """After `store_objects`: their paths, by blob."""
    paths = {each.entry.blob: object_of(home, each.entry.blob) for each in arrivals}
    return {blob: path for blob, path in paths.items() if os.path.getsize(path) > LARGE_OBJECT}


def object_of(home: Home, blob: str) -> bytes:
    return _object_path(bytes(home.baseline / "objects"), blob)


def drop_objects(home: Home, blobs: Set[str]) -> None:
    objects = bytes(home.baseline / "objects")
    for blob in blobs:
        with suppress(OSError):
            os.unlink(_object_path(objects, blob))


def _object_path(objects: bytes, blob: str) -> bytes:
    return objects + f"/{blob[:2]}/{blob[2:]}".encode()


def _git_mode(mode: int) -> int:
    return EXECUTABLE if mode & stat.S_IXUSR else FILE


def _header(size: int) -> bytes:
    return b"blob %d\0" % size


def _copied(pieces: Iterable[bytes], file: IO[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        file.write(piece)
        yield piece


def _write_object(path: bytes, size: int, pieces: Iterable[bytes]) -> str:
    digest, pieces = hashlib.sha1(), iter(pieces)
    first = next(pieces, b"")

    def hashed() -> Iterator[bytes]:
        for piece in chain([_header(size), first], pieces):
            digest.update(piece)
            yield piece

    with open(path, "xb") as file:
        file.writelines(deflate(hashed(), choose_level(size, first)))
    return digest.hexdigest()
