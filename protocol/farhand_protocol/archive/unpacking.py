"""Writes an archive's files into a folder, and nowhere else, whatever their names and links."""

import io
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import zstandard

from farhand_protocol.errors import FarhandError

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def unpack(
    chunks: IO[bytes], root: str, *, exact: bool, below: str = "", replace: bool = True
) -> list[str]:
    """Return the files' names. `chunks` holds the compressed chunks, one after another.

    An `exact` copy has the archive's links and modes. Otherwise a link is refused, and the umask
    applies. `below` is a folder to make inside `root` for everything.
    """
    names, name = [], below
    stream = zstandard.ZstdDecompressor().stream_reader(chunks, read_across_frames=True)
    try:
        os.makedirs(root, exist_ok=True)
        with tarfile.open(fileobj=io.BufferedReader(stream), mode="r|", encoding="utf-8") as tar:
            for member in tar:
                name = os.path.join(below, _as_path(member.name))
                parts = _parts(name)
                if replace or not os.path.lexists(os.path.join(root, name)):
                    _write(tar, member, root, parts, exact)
                if not member.isdir():
                    names.append(name)
    except OSError as error:
        target = os.path.join(root, name)
        raise FarhandError(f"cannot write {target!r}: {error.strerror}") from None
    except (tarfile.TarError, zstandard.ZstdError, ValueError) as error:
        raise FarhandError(f"the stored files are damaged: {error}") from None
    return names


def _as_path(text: str) -> str:
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def _parts(name: str) -> list[str]:
    if {"", ".", ".."}.intersection(parts := name.split("/")):
        raise ValueError(f"{name!r:.100} is not a name inside the folder")
    return parts


def _write(
    tar: tarfile.TarFile, member: tarfile.TarInfo, root: str, parts: list[str], exact: bool
) -> None:
    mode = member.mode & 0o777
    with _folder(root, parts if member.isdir() else parts[:-1]) as folder:
        if member.isdir():
            if exact:
                os.fchmod(folder, mode | stat.S_IRWXU)
        elif member.issym() and exact:
            os.symlink(_as_path(member.linkname), parts[-1], dir_fd=folder)
        elif member.type == tarfile.REGTYPE and (content := tar.extractfile(member)):
            with _new_file(folder, parts[-1], mode) as file:
                shutil.copyfileobj(content, file)
                if exact:
                    os.fchmod(file.fileno(), mode)
        else:
            raise ValueError(f"{member.name!r:.100} is not a plain file")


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
    """It replaces what has that name, once it is whole. Writing in place would follow a link."""
    draft = f".farhand-{os.urandom(6).hex()}"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(draft, flags, mode, dir_fd=folder), "wb") as file:
            yield file
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise
