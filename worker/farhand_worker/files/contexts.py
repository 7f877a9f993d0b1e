"""Reads the archive of a Dockerfile and its folder, for a build."""

import io
import tempfile
from typing import IO

import zstandard

from farhand_protocol.archive.tar_reader import read_members
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import MIB, format_size
from farhand_worker.files.transfer import FileTransfer
from farhand_worker.process.cancelling import in_thread
from farhand_worker.sandbox.access import Access

_LARGEST_DOCKERFILE = 4 * MIB


class BuildContexts:
    def __init__(self, files: FileTransfer) -> None:
        self._files = files

    async def read_dockerfile(self, archive: str) -> str:
        with tempfile.TemporaryFile() as chunks:
            await self._files.fetch(archive, chunks)
            return await in_thread(_first_file, chunks)

    async def unpack(self, archive: str, folder: str, access: Access) -> None:
        with tempfile.TemporaryFile() as chunks:
            await self._files.fetch(archive, chunks)
            await self._files.helpers.run({"folder": folder}, chunks, access)


def _first_file(chunks: IO[bytes]) -> str:
    stream = zstandard.ZstdDecompressor().stream_reader(
        chunks, read_across_frames=True, closefd=False
    )
    try:
        member, content = next(read_members(io.BufferedReader(stream)))
        if member.size > _LARGEST_DOCKERFILE:
            raise FarhandError(f"it is over the limit of {format_size(_LARGEST_DOCKERFILE)}")
        return b"".join(content).decode("utf-8-sig")
    except UnicodeError:
        raise FarhandError("it is not UTF-8 text") from None
    except (StopIteration, ValueError, EOFError, zstandard.ZstdError):
        raise FarhandError("its archive is damaged") from None
