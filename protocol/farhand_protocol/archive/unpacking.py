"""Writes an archive's files into a folder, and nowhere else, whatever their names and links."""

import errno
import io
import os
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import IO

import zstandard

from farhand_protocol.archive.links import stays_inside
from farhand_protocol.archive.notes import Note, digest_at, digest_of
from farhand_protocol.archive.tar_headers import Header
from farhand_protocol.archive.tar_reader import read_members
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import MIB

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def unpack(
    chunks: IO[bytes],
    root: str,
    *,
    exact: bool,
    below: str = "",
    replace: bool = True,
    allows: Callable[[Note], bool] = lambda _: True,
    on_failure: Callable[[str, OSError], None] | None = None,
) -> list[str]:
    """Return the files' names. `chunks` holds the compressed chunks, one after another.

    An `exact` copy has the archive's links and modes. Otherwise the umask applies, and the only
    links are those in the notes that stay inside. `below` is a folder to make inside `root` for
    everything. `allows` is asked just before each is written. A file that a pattern reached through
    a link gets that name, or its real one if `root` has a link there too. With `on_failure`, a
    file that cannot be written does not keep the others from being written.
    """
    names: dict[str, None] = {}  # Each once, in order.
    notes: dict[str, Note] = {}
    folders: dict[str, int] = {}
    entered: set[str] = set()
    name = below

    def is_wanted(note: Note) -> bool:
        return (replace or not os.path.lexists(os.path.join(root, name))) and allows(note)

    try:
        with reporting_damage():
            os.makedirs(root, exist_ok=True)
            for member, content in read_members(_decompressed(chunks), notes):
                own_name = os.fsdecode(member.name)
                note = notes.pop(own_name, None) or Note(own_name)
                if note.real_name and not exact:
                    entered.update(parents := [str(it) for it in PurePath(own_name).parents[:-1]])
                    if any(os.path.islink(os.path.join(root, below, it)) for it in parents):
                        note = note._replace(name=note.real_name)
                parts = _parts(name := os.path.join(below, note.name))
                if is_wanted(note):
                    if not exact and _can_link(note, os.path.join(root, name)):
                        _write_link(note, root, parts)
                    else:
                        try:
                            _write(member, content, root, parts, exact, note.time)
                        except OSError as error:
                            if not on_failure:
                                raise
                            on_failure(name, error)
                    if member.is_folder and note.time:
                        folders[name] = note.time
                if not member.is_folder:
                    names[name] = None
            for note in notes.values():  # A link has no member, unless it may need one's content.
                if not exact and note.link and stays_inside(note.name, note.link):
                    parts = _parts(name := os.path.join(below, note.name))
                    if note.name in entered and not os.path.islink(os.path.join(root, name)):
                        continue  # It has just become a folder.
                    if is_wanted(note):
                        _write_link(note, root, parts)
                    if note.name not in entered:
                        names[name] = None
            for name, time in folders.items():  # Last, since each new file changes it.
                with _folder(root, _parts(name)) as folder:
                    _set_time(time, folder)
    except OSError as error:
        target = os.path.join(root, name)
        raise FarhandError(f"cannot write {target!r}: {error.strerror}") from None
    return list(names)


def read_digests(chunks: IO[bytes]) -> dict[str, str]:
    """Each file's, by its name and its real name. It leaves `chunks` at the start."""
    chunks.seek(0)
    digests, notes = {}, dict[str, Note]()
    with reporting_damage():
        for member, content in read_members(_decompressed(chunks), notes):
            digests[name := os.fsdecode(member.name)] = digest_of(content, member.mode)
            if real_name := notes.pop(name, Note(name)).real_name:
                digests[real_name] = digests[name]
    chunks.seek(0)
    return digests


def read_notes(first_chunks: bytes) -> tuple[dict[str, Note], bool]:
    """The notes in the start of an archive, and whether those are all."""
    notes: dict[str, Note] = {}
    try:
        with reporting_damage():
            next(read_members(_decompressed(io.BytesIO(first_chunks)), notes), None)
    except FarhandError:
        return notes, False
    return notes, True


def _decompressed(chunks: IO[bytes]) -> IO[bytes]:
    reader = zstandard.ZstdDecompressor().stream_reader
    return io.BufferedReader(reader(chunks, read_across_frames=True, closefd=False))


@contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except (zstandard.ZstdError, ValueError) as error:
        raise FarhandError(f"the stored files are damaged: {error}") from None


def _can_link(note: Note, path: str) -> bool:
    """A link whose file did not come with it needs that file here. Else its content is written."""
    if not (note.link and stays_inside(note.name, note.link)):
        return False
    target = os.path.realpath(os.path.join(os.path.dirname(path), note.link))
    return note.digest is None or note.digest == digest_at(target)


def _write_link(note: Note, root: str, parts: list[str]) -> None:
    with _folder(root, parts[:-1]) as folder, _draft(folder, parts[-1]) as draft:
        os.symlink(note.link or "", draft, dir_fd=folder)


def _set_time(time: int, descriptor: int) -> None:
    if time:
        with suppress(OSError, OverflowError):  # Some file systems take no times.
            os.utime(descriptor, ns=(time, time))


def _parts(name: str) -> list[str]:
    if {"", ".", ".."}.intersection(parts := name.split("/")):
        raise ValueError(f"{name!r:.100} is not a name inside the folder")
    return parts


def _write(
    member: Header,
    content: Iterator[bytes],
    root: str,
    parts: list[str],
    exact: bool,
    time: int,
) -> None:
    mode = member.mode & 0o777
    with _folder(root, parts if member.is_folder else parts[:-1]) as folder:
        if member.is_folder:
            if exact:
                os.fchmod(folder, mode | stat.S_IRWXU)
        elif member.is_link and exact:
            with _draft(folder, parts[-1]) as draft:
                os.symlink(member.link, draft, dir_fd=folder)
            if time:
                with suppress(OSError, OverflowError):
                    os.utime(parts[-1], ns=(time, time), dir_fd=folder, follow_symlinks=False)
        elif member.type == tarfile.REGTYPE:
            _check_room(folder, member.size)
            with _new_file(folder, parts[-1], mode) as file:
                file.writelines(content)
                if exact:
                    os.fchmod(file.fileno(), mode)
                file.flush()
                _set_time(time, file.fileno())
        else:
            raise ValueError(f"{os.fsdecode(member.name)!r:.100} is not a plain file")


def _check_room(folder: int, size: int) -> None:
    """A few bytes can unpack to terabytes, and a full disk would fail other jobs too."""
    if size > MIB:
        disk = os.fstatvfs(folder)
        if disk.f_blocks and size > disk.f_bfree * disk.f_frsize:  # Some give no figures.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def _folder(root: str, parts: list[str]) -> Iterator[int]:
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for part in parts:
            try:
                inner = os.open(part, _FOLDER, dir_fd=descriptor)
            except FileNotFoundError:
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=descriptor)
                inner = os.open(part, _FOLDER, dir_fd=descriptor)
            except NotADirectoryError as error:
                raise OSError(error.errno, f"{part!r} is a link or a file, not a folder") from None
            os.close(descriptor)
            descriptor = inner
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _new_file(folder: int, name: str, mode: int) -> Iterator[IO[bytes]]:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with (
        _draft(folder, name) as draft,
        open(os.open(draft, flags, mode, dir_fd=folder), "wb") as file,
    ):
        yield file


@contextmanager
def _draft(folder: int, name: str) -> Iterator[str]:
    """It replaces what has that name, once it is whole. Writing in place would follow a link."""
    draft = f".farhand-{os.urandom(6).hex()}"
    try:
        yield draft
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise
