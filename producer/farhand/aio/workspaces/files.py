"""Reads, writes and copies the files of a workspace."""

import asyncio
import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from io import BytesIO
from typing import NamedTuple

from farhand.aio.backend import Backend
from farhand.aio.job import input_bytes
from farhand.aio.operations.references import local_path
from farhand.aio.workspaces.channel import Channel, operation
from farhand.aio.workspaces.file_errors import as_os_errors, file_error
from farhand.aio.workspaces.shortcuts import try_read, try_write
from farhand.results.text import printable
from farhand_protocol.model.errors import FarhandError, InvalidInput, RequestRefused
from farhand_protocol.model.spec import Word, from_word, to_bytes
from farhand_protocol.model.units import Size, format_size, parse_size

_LONGEST_PATH = 4095
_MOST_NAMED = 10


class FilePlace(NamedTuple):
    """A workspace, and the user as whom its files are read and written."""

    backend: Backend
    workspace: str
    run_as: str | None

    def operation(self, name: str, **keywords: object) -> AbstractAsyncContextManager[Channel]:
        return operation(self.backend, self.workspace, name, self.run_as, **keywords)


async def read_file(place: FilePlace, given: Word, max_size: Size | None) -> bytes:
    limit = None if max_size is None else parse_size(max_size, "max_size")
    path = await _inner_path(place, given)

    def check_size(size: int) -> None:
        if limit is not None and size > limit:
            message = f"workspace {place.workspace}: {path!r} has more than {format_size(limit)}"
            raise file_error(errno.EFBIG, message)

    whole = await try_read(*place, path, None if limit is None else limit + 1)
    if whole is not None:
        check_size(len(whole))
        return whole
    # This follows a link that stays inside, and otherwise says what is wrong.
    content = BytesIO()
    with as_os_errors(place.workspace):
        async with place.operation("read", path=path) as channel:
            while isinstance(piece := await channel.receive(), bytes):
                content.write(piece)
                check_size(content.tell())
    return content.getvalue()


async def write_file(place: FilePlace, given: Word, data: bytes | str) -> None:
    path, content = await _inner_path(place, given), input_bytes(data)
    if path.endswith("/"):
        raise InvalidInput(f"{path!r:.200} names a folder, not a file")
    if not await try_write(*place, path, content):
        with as_os_errors(place.workspace):
            async with place.operation("write", path=path) as channel:
                await channel.send_file(BytesIO(content))


async def list_folder(place: FilePlace, given: Word) -> list[str]:
    path = await _inner_path(place, given)
    with as_os_errors(place.workspace):
        async with place.operation("list_folder", path=path) as channel:
            names = await channel.receive()
    if not isinstance(names, bytes):
        raise _damaged(place.workspace)
    return sorted(os.fsdecode(name) for name in names.split(b"\0") if name)


async def upload(place: FilePlace, local: Word, remote: Word) -> None:
    from farhand_protocol.archive.copying import mode_to_send, name_of, read_pieces

    source, path = local_path(local, "the source"), await _inner_path(place, remote)
    missed: list[str] = []
    with _reporting("read", source):
        mode, pieces = mode_to_send(source), read_pieces(source, missed)
        name = from_word(name_of(source), "the source")
        async with place.operation("upload", path=path, source_name=name, mode=mode) as channel:
            while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
                await channel.send(piece)
            await channel.send(None)
            if mode is None:
                missed += await channel.receive_as(list[str])
    _report_missed(source, missed)


async def download(place: FilePlace, remote: Word, local: Word) -> None:
    from farhand_protocol.archive.copying import choose_target, name_of, replacing, write_folder

    path, target = await _inner_path(place, remote), local_path(local, "the target")
    name = name_of(os.fsdecode(to_bytes(path)))
    with _reporting("write", target):
        async with place.operation("download", path=path) as channel:
            if not isinstance(mode := await channel.receive(), int | None):
                raise _damaged(place.workspace)
            target = choose_target(target, name, is_folder=mode is None)
            if mode is not None:
                with replacing(target, mode & 0o777) as file:
                    await channel.receive_file(file)
                return
            with tempfile.TemporaryFile() as archive:
                await channel.receive_file(archive)
                missed = await channel.receive_as(list[str])
                missed += await asyncio.to_thread(write_folder, archive, target)
    _report_missed(f"{place.workspace}:{path}", missed)


def _report_missed(folder: str, missed: list[str]) -> None:
    if missed:
        named = ", ".join(printable(each[:_LONGEST_PATH]) for each in missed[:_MOST_NAMED])
        more = f" and {len(missed) - _MOST_NAMED} more" if len(missed) > _MOST_NAMED else ""
        raise RequestRefused(f"copied all of {folder!r} except {named}{more}")


async def _inner_path(place: FilePlace, given: Word) -> str:
    path = from_word(given, "the path") or "."
    if "\0" in path or len(to_bytes(path)) > _LONGEST_PATH:
        raise InvalidInput(f"{path!r:.60} is not a path")
    if os.path.normpath(path).partition("/")[0] in ("", ".."):
        # In a sandbox any path is safe, and means what it does to a job there.
        found = await place.backend.store.workspaces.read(place.workspace)
        if found and found[0].status.sandbox is not None:
            return path
        raise InvalidInput(
            f"{path!r:.200} leads out of the workspace; give a path relative to its folder"
        )
    return path


@contextmanager
def _reporting(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FarhandError(f"cannot {verb} {error.filename or path!r}: {error.strerror}") from None


def _damaged(workspace: str) -> FarhandError:
    return FarhandError(f"workspace {workspace}: its worker's answer is damaged")
