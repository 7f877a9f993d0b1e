"""Writes layers into a workspace's folders, each over the ones before it. Nothing runs there."""

import os
import stat
import tarfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO
from urllib.parse import unquote_to_bytes

from farhand_protocol.archive.chunks import read_spool
from farhand_protocol.archive.notes import Note
from farhand_protocol.archive.tar_headers import Header
from farhand_protocol.archive.tar_reader import read_members
from farhand_protocol.archive.unpacking import reporting_damage
from farhand_protocol.model.errors import FarhandError
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.workspaces.checkpoints.packing import ATTRIBUTE, DEFLATED, DELETED, EXTENTS
from farhand_worker.workspaces.checkpoints.parts import OPAQUE, Part, Parts, is_opaque
from farhand_worker.workspaces.deflating import deflate

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_NODES = {tarfile.FIFOTYPE: stat.S_IFIFO, tarfile.CHRTYPE: stat.S_IFCHR}
_IS_OPAQUE = ATTRIBUTE + OPAQUE.encode()


class _Joined:
    """Chunks as one stream."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk, self._offset = chunks, b"", 0

    def read(self, size: int, /) -> bytes:
        data = self._chunk[self._offset : self._offset + size]
        self._offset += size
        while len(data) < size and (chunk := next(self._chunks, None)) is not None:
            self._chunk, self._offset = chunk, size - len(data)
            data += chunk[: self._offset]
        return data


class Unpacker:
    """With `only`, it writes just the names whose first part is one of these."""

    def __init__(self, parts: Parts, only: Collection[str] | None = None) -> None:
        self.inexact: dict[str, None] = {}  # The names whose owners or attributes it could not set.
        self._parts, self._only = parts, only
        self._own = os.geteuid(), os.getegid()
        # By their paths. They stay open to their owner until the end.
        self._folders: dict[str, Header | None] = {}

    def unpack(self, stream: IO[bytes], layers: list[str]) -> None:
        os.umask(0)
        for layer in layers:
            notes, name = dict[str, Note](), ""
            try:
                with reporting_damage():
                    for header, content in read_members(_Joined(read_spool(stream, layer)), notes):
                        note = notes.pop(name := os.fsdecode(header.name), None)
                        self._apply(
                            name, header._replace(time=note.time) if note else header, content
                        )
            except OSError as error:
                raise FarhandError(f"cannot write {name!r:.200}: {error.strerror}") from None
        for path, folder in sorted(self._folders.items(), reverse=True):
            if folder:
                self._finish(path, folder)

    def _apply(self, name: str, header: Header, content: Iterator[bytes]) -> None:
        if self._only is not None and name.partition("/")[0] not in self._only:
            return
        if not (place := self._locate(name)):
            return
        part, below = place
        if not (below or header.is_folder):
            raise ValueError(f"{name!r:.100} must be a folder")
        path = f"{part.path}/{below}"
        if (parent := path.rpartition("/")[0]) not in self._folders and parent != part.path:
            self._make_parents(part, below)
        if header.type == tarfile.REGTYPE:
            self._write_file(path, header, content)
            return
        if header.is_folder:
            self._make_folder(part, below, header)
            return
        self._remove(path)
        if header.type == DELETED:
            if _is_in_lower(part, below):
                os.mknod(path, stat.S_IFCHR)
        elif header.type == tarfile.LNKTYPE and (first := self._locate(os.fsdecode(header.link))):
            os.link(f"{first[0].path}/{first[1]}", path, follow_symlinks=False)
        elif header.is_link:
            os.symlink(header.link, os.fsencode(path))
            self._finish(path, header)
        elif header.type in _NODES:
            os.mknod(path, _NODES[header.type] | 0o600)
            self._finish(path, header)
        else:
            raise ValueError(f"{name!r:.100} is of an unknown type")

    def _locate(self, name: str) -> tuple[Part, str] | None:
        if not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise ValueError(f"{name!r:.100} is not a name inside the workspace")
        return self._parts.locate(name)

    def _make_parents(self, part: Part, below: str) -> None:
        """A layer may leave out the folders above a file. None of them may then be a link."""
        path = part.path
        for name in below.split("/")[:-1]:
            if (path := f"{path}/{name}") not in self._folders:
                if not _is_folder(path):
                    self._remove(path)
                    os.mkdir(path, 0o755)
                self._folders[path] = None

    def _make_folder(self, part: Part, below: str, header: Header) -> None:
        path, lower = f"{part.path}/{below}", part.lower and f"{part.lower}/{below}"
        # What hides the image already must not hide the files that lie between them.
        hides = _IS_OPAQUE in header.extra and not (lower and is_opaque(lower))
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            if _is_folder(path) and (not hides or is_opaque(path)):
                os.chmod(path, 0o700)
            else:
                hides = hides or _is_in_lower(part, below)
                self._remove(path)
                os.mkdir(path, 0o700)
        _drop_attributes(path)  # Now, since new files would inherit a default ACL.
        if hides:
            os.setxattr(path, OPAQUE, b"y")
        self._folders[path] = header

    def _write_file(self, path: str, header: Header, content: Iterator[bytes]) -> None:
        try:
            descriptor = os.open(path, _NEW_FILE, 0o600)
        except FileExistsError:
            self._remove(path)
            descriptor = os.open(path, _NEW_FILE, 0o600)
        try:
            if EXTENTS in header.extra:
                _write_sparse(descriptor, list(map(int, header.extra[EXTENTS].split())), content)
            else:
                level = header.extra.get(DEFLATED)
                for piece in deflate(content, int(level)) if level else content:
                    _write_all(descriptor, piece)
            self._finish(descriptor, header)
        finally:
            os.close(descriptor)

    def _finish(self, file: str | int, header: Header) -> None:
        """The owner comes first, since changing it clears set-uid bits and capabilities."""
        follows = not header.is_link
        ids = header.uid, header.gid
        if not self._parts.has_users:
            ids = header.uid or self._own[0], header.gid or self._own[1]
        try:
            if ids != self._own or header.is_folder:
                os.chown(file, *ids, follow_symlinks=follows)
        except OSError:
            self.inexact[os.fsdecode(header.name)] = None
        for key, value in header.extra.items():
            try:
                if key.startswith(ATTRIBUTE) and key != _IS_OPAQUE:
                    os.setxattr(file, unquote_to_bytes(key.removeprefix(ATTRIBUTE)), value)
            except (OSError, AttributeError):
                self.inexact[os.fsdecode(header.name)] = None
        if follows:
            os.chmod(file, header.mode & 0o7777)
        os.utime(file, ns=(header.time, header.time), follow_symlinks=follows)

    def _remove(self, path: str) -> None:
        if not _is_folder(path):
            with suppress(FileNotFoundError):
                os.unlink(path)
            return
        os.chmod(path, 0o700)
        remove_folder(path)
        if path in self._folders:
            inside = path + "/"
            for each in [path, *(it for it in self._folders if it.startswith(inside))]:
                del self._folders[each]


def _is_folder(path: str) -> bool:
    with suppress(FileNotFoundError):
        return stat.S_ISDIR(os.lstat(path).st_mode)
    return False


def _is_in_lower(part: Part, below: str) -> bool:
    """Whether a sandbox would see the base's file of this name, if `upper` had none."""
    if not (part.lower and os.path.lexists(f"{part.lower}/{below}")):
        return False
    while below := below.rpartition("/")[0]:
        if is_opaque(f"{part.path}/{below}"):
            return False
    return True


def _drop_attributes(folder: str) -> None:
    """Those that an earlier layer, or the base, gave it."""
    with suppress(OSError, AttributeError):
        for name in os.listxattr(folder):
            if name.startswith(("user.", "system.posix_acl_")) and name != OPAQUE:
                os.removexattr(folder, name)


def _write_all(descriptor: int, data: bytes) -> None:
    while (written := os.write(descriptor, data)) < len(data):
        data = data[written:]


def _write_sparse(descriptor: int, numbers: list[int], content: Iterator[bytes]) -> None:
    stream = _Joined(content)
    for start, length in zip(numbers[::2], numbers[1::2], strict=True):
        os.ftruncate(descriptor, os.lseek(descriptor, start, os.SEEK_SET))
        for left in range(length, 0, -(1 << 20)):
            _write_all(descriptor, stream.read(min(left, 1 << 20)))
